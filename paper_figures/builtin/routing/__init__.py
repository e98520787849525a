"""Figures of how few nodes a row reaches."""
