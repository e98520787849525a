"""What the dense and the sparse algorithm share."""
