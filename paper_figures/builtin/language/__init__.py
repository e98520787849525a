"""Figures and tables for docs/transformer.md."""
