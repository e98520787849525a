"""The parts of the CPU kernels that are written in LLVM IR, since Numba cannot express them.

    memory.py   an array at an address, prefetching, and reading bfloat16
    simd.py     dot products, scaled sums, compaction and a matrix product, in explicit vectors
    routing.py  a routing's formulas as vector loops, which kernels call by address
    openmp.py   the launch of a kernel's parts on PyTorch's OpenMP threads
    emit.py     the helpers that these share

Most functions here are Numba *intrinsics*. A kernel calls one like any function, without its first
argument. But its Python body runs at compile time: it is given the arguments' types, and returns a
signature and a function `emit`, which writes IR into the calling kernel. Its docstring describes
what that IR does at run time.
"""
