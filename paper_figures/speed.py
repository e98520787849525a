"""Step time and memory against depth and gamma: the figure of `tel-triton speed`."""

from tel_triton.bench.speed_figure import draw

__all__ = ["draw"]
