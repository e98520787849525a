"""The accuracy of tuned models on tables. Results: docs/paper.md."""
