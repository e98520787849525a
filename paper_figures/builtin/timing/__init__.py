"""Figures and tables of the time of single steps and of whole runs."""
