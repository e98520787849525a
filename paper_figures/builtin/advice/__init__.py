"""Figures and tables for docs/training.md."""
