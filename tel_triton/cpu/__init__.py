"""The CPU backend: Numba kernels, and the threads that run them. The kernels are loaded on first use."""

import ctypes
import os

import torch

# PyTorch loads its OpenMP runtime among the process's global symbols, and this handle searches those.
OPENMP = ctypes.pythonapi
SOFT_PAUSE = 1  # omp_pause_soft

# A forked child has none of its parent's OpenMP threads, and would wait for them for ever. If they are ended first,
# each process starts its own when it next needs them. A runtime older than OpenMP 5 leaves the child one thread.
if hasattr(OPENMP, "omp_pause_resource_all"):
    os.register_at_fork(before=lambda: OPENMP.omp_pause_resource_all(SOFT_PAUSE))
elif hasattr(OPENMP, "GOMP_parallel"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
