"""A check on the compiler. Some Triton releases miscompile wgmma, and only the card can show it.

The first time that a job needs the blocks' kernels, they run a small case of its kind, and must agree with the walk.
"""

import warnings
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..problem import Problem, Wanted
from . import passes
from .card import INTERPRETED
from .dense_launch import Blocks
from .job import Job
from .launch import VOTES
from .passes import Algorithms
from .replay import compile_together
from .sparse_launch import Walk

ROWS = 200  # a few tiles, and a ragged one

_passed: set[tuple[Job, bool, Wanted | None]] = set()
_failed: set[Job] = set()  # for good and in both passes, since backward must not read a tape that forward did not write


def trusted(algorithms: Algorithms, problem: Problem, wanted: Wanted | None) -> Algorithms:
    """The same, or else the walk alone. `wanted` is None for a forward pass."""
    if algorithms.blocks is None or INTERPRETED or problem.x.is_meta:
        return algorithms
    case, kind = _small_case(algorithms.blocks)
    check = case, algorithms.walk is not None, wanted
    if kind not in _failed and check not in _passed:
        if fault := _fault(*check, problem):
            _failed.add(kind)
            warnings.warn(f"The tensor-core kernels {fault}. This layer now takes the slower walk.", stacklevel=2)
        else:
            _passed.add(check)
    return Algorithms(algorithms.blocks.rival, None) if kind in _failed else algorithms


@lru_cache(maxsize=1024)
def _small_case(blocks: Blocks) -> tuple[Job, Job]:
    """A job that compiles to the same blocks, and its kind, which no flag of PyTorch's can change."""
    job = blocks.job
    shape = job.shape._replace(rows=ROWS, trees=blocks.top_trees + 1 if job.shape.depth <= 6 else 1)
    # Its programs loop, and a probe chooses its blocks.
    case = job._replace(shape=shape, settings=job.settings._replace(block_programs=0, dense_share=0))
    return case, case._replace(allows_tf32=False, is_deterministic=False)


def _fault(case: Job, is_gated: bool, wanted: Wanted | None, like: Problem) -> str | None:
    device, band = like.x.device, case.shape.features**0.5  # a third of the splits are forks
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "cannot be checked while a CUDA graph is captured: run one step before the capture"
    (rows, features, outputs, trees, depth), dtypes = case.shape, case.dtypes
    generator = np.random.default_rng(0)  # PyTorch's would raise inside a batched backward

    def random(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.from_numpy(generator.standard_normal(shape, np.float32)).to(device, dtype)

    problem = Problem(
        x=random(dtypes.x, rows, features),
        split_weight=random(dtypes.split_weight, trees, 2**depth - 1, features),
        leaf_weight=random(dtypes.leaf_weight, trees, 2**depth, outputs),
        split_bias=None if dtypes.split_bias is None else random(dtypes.split_bias, trees, 2**depth - 1),
        gamma=like.gamma.new_full((), band) if isinstance(like.gamma, Tensor) else band,  # so the call's kernels serve
        routing=case.routing,
        sum_trees=case.sum_trees,
        output_dtype=dtypes.y,
    )
    if (blocks := Blocks(case)).may_be_mild:  # a long split in every other block, which then takes the other terms
        problem.split_weight[-1, (2**depth - 2) % 64 :: 64] *= 32
    grad_y = random(dtypes.y, *problem.output_shape)
    sides = Algorithms(Walk(case) if is_gated else None, blocks), Algorithms(Walk(case), None)
    gate = torch.zeros(VOTES.value, dtype=torch.int32, device=device) if is_gated else None  # open: one walk to compile

    def run_both() -> list[Sequence[Tensor | None]]:
        return [passes.run(side, problem, None, grad_y, wanted, gate) for side in sides]

    compile_together(run_both)
    tolerance = 1e-3 if all(dtype in (torch.float32, None) for dtype in dtypes) else 2e-2
    for a, b in zip(*run_both(), strict=True):
        if a is not None and b is not None and not (error := (a.float() - b).norm() / b.float().norm()) <= tolerance:
            return f"are wrong by {error:.0e} as this release of Triton compiles them: try another"
    return None
