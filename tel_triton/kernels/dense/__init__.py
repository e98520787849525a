"""The dense algorithm: 64 rows through 64 nodes at a time, on tensor cores."""
