"""The layer as the head of a convolutional network. Results: docs/paper.md."""
