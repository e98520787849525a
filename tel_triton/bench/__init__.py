"""Measurement: the dense baseline, the timing code, and `tel-triton speed`."""
