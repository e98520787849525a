"""Figures and tables of the accuracy of tuned models."""
