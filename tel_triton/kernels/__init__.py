"""The Triton kernels, each beside its launcher."""
