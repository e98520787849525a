"""The backends as PyTorch operators, with their derivatives."""
