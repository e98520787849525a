"""Compiling and launching kernels on the present GPU."""
