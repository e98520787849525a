"""The CPU backend: Numba kernels, and the threads that run them.

A call takes one of three algorithms:

- The *sparse* algorithm walks each row down each tree, and visits only the nodes that it reaches.
- The *dense* algorithm visits every node, for a tile of rows that stays in the cache.
- The *wide* algorithm is the dense one for long rows, with its products left to PyTorch's BLAS.

Where to find what, in the order of a call:

    backend.py       forward, backward and sparse_backward, as `dispatch` specifies them
    choice.py        the choice of algorithm: a cost model, and the probe that feeds it
    arrays.py        how tensors reach a kernel, and how its work is divided
    sparse.py        the sparse algorithm
    tape.py          its lists of paths: their format, and how one is made and differentiated
    groups.py        adds a list's rows to their targets, group by group where that pays
    blocked_sums.py  keeps its gradients accurate over millions of rows
    sparse_grad.py   row-sparse gradients, from the tape
    dense.py         the dense algorithm
    wide.py          the wide algorithm

Kernels that serve other parts of the package:

    nodes.py         every node's probability, for `diagnostics`
    adam.py          the update of some rows, for `LazyAdam`

What all kernels stand on:

    threads.py       runs a kernel's parts side by side
    jit.py           the decorators that compile a kernel, and its cache on disk
    codegen/         the code that is written in LLVM IR, since Numba cannot express it

Words used throughout:

- A *part* is one thread's share of a kernel's work. Such a kernel starts with the arguments
  `(part, parts)`, much as a Triton kernel has a program id and a grid.
- Nodes are numbered level by level: split n has the children 2n + 1 and 2n + 2. A tree has
  `leaves - 1` splits, and leaf i is node `splits + i`.
- A *fractional node* is a split whose logit is inside the band, so both children are reached.
- The *mass* of a subtree, for one row, is the sum over its leaves of
  P(leaf) · (grad_y · leaf_weight[leaf]). A logit's gradient follows from its two children's masses.
- The *tape* is whatever an algorithm's forward keeps for its backward.

This file is imported with the package, and installs the hook that makes `os.fork` safe. The other
files, and Numba, are imported on first use.
"""

import ctypes
import os

import torch

# PyTorch loads its OpenMP runtime among the process's global symbols, which this handle searches.
OPENMP = ctypes.pythonapi
OMP_PAUSE_SOFT = 1


def _end_openmp_threads() -> None:
    """Parent and child will each start their own threads when they next need them."""
    OPENMP.omp_pause_resource_all(OMP_PAUSE_SOFT)


def _use_one_thread() -> None:
    torch.set_num_threads(1)


# A forked child has none of its parent's OpenMP threads, and would wait for them for ever.
#
# The hook cannot be put off until the backend's first use. Any of PyTorch's parallel operators
# starts those threads, so a child that is the first to use the backend would hang too. Nor can the
# child end them, since that also waits for them.
if hasattr(OPENMP, "omp_pause_resource_all"):
    os.register_at_fork(before=_end_openmp_threads)
elif hasattr(OPENMP, "GOMP_parallel"):
    # A runtime older than OpenMP 5 cannot end its threads, so the child does without any.
    os.register_at_fork(after_in_child=_use_one_thread)
