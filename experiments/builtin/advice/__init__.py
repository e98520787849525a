"""The measurements behind the advice in docs/training.md."""
