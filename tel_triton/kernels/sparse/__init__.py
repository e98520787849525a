"""The sparse algorithm: each row walks its own paths."""
