"""Two checks that the blocks' kernels pass before a kind of layer uses them, each on a small job of that kind.

They must compile and fit the card, which the compiler can tell. And they must agree with the walk, which only the card
can tell, since some Triton releases miscompile wgmma.
"""

import warnings
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache, lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from ..checks import cause_of, is_capturing
from ..problem import NeedsGrad, Problem
from . import passes
from .dense.launcher import DenseLauncher
from .passes import Algorithms
from .runtime import compiler
from .runtime.device import INTERPRETED, launch_context
from .runtime.jit import VOTES
from .runtime.job import Job
from .runtime.replay import calls_of
from .sparse.launcher import SparseLauncher

ROWS = 200  # a few tiles, and a ragged one
ALL_GRADIENTS = NeedsGrad(True, True, True, True)

Pass = Callable[[], Sequence[Tensor | None]]


class Verdict(Enum):
    PASSED = auto()
    FAILED = auto()
    POSTPONED = (
        auto()
    )  # the check waits for the GPU, which is not allowed while a CUDA graph is captured


_passed: set[tuple[Job, bool, NeedsGrad | None]] = set()
_failed: set[Job] = (
    set()
)  # for good and in both passes, since backward must not read a tape that forward did not write


def fit_fault(blocks: DenseLauncher, is_gated: bool) -> str | None:
    """Why the blocks' kernels do not compile or fit the card, or None if they do.

    Backward counts too, since the plan that is chosen lays out the tape for both passes.
    """
    if launch_context() is None:  # there is no compiler to ask
        return None
    return _fit_fault(_small_job(blocks)[1], is_gated)


def verdict(algorithms: Algorithms, problem: Problem, needs_grad: NeedsGrad | None) -> Verdict:
    """Whether the blocks, if there are any, agree with the walk. `wanted` is None for a forward pass."""
    if algorithms.blocks is None or INTERPRETED or problem.x.is_meta:
        return Verdict.PASSED
    job, kind = _small_job(algorithms.blocks)
    check = job, algorithms.walk is not None, needs_grad
    if kind in _failed:
        return Verdict.FAILED
    if check in _passed:
        return Verdict.PASSED
    if is_capturing(problem.x):
        warnings.warn(
            "The tensor-core kernels cannot be checked while a CUDA graph is captured, so this graph takes the slower "
            "walk. Run one step before the capture.",
            stacklevel=2,
        )
        return Verdict.POSTPONED
    if fault := _result_fault(*check, problem):
        warn_of_walk(
            algorithms.blocks, fault
        )  # first, so that where warnings are errors no later call walks unseen
        _failed.add(kind)
        return Verdict.FAILED
    _passed.add(check)
    return Verdict.PASSED


def warn_of_walk(blocks: DenseLauncher, fault: str) -> None:
    """Once for each kind of layer."""
    _warn_once(
        _small_job(blocks)[1],
        f"The tensor-core kernels {fault}. This layer now takes the slower walk.",
    )


@cache
def _warn_once(kind: Job, message: str) -> None:
    warnings.warn(message, stacklevel=2)


@lru_cache(maxsize=1024)
def _small_job(blocks: DenseLauncher) -> tuple[Job, Job]:
    """A job that compiles to the same blocks, and its kind, which is the same in both passes."""
    job = blocks.job
    shape = job.shape._replace(rows=ROWS, trees=blocks.top_trees + 1 if job.shape.depth <= 6 else 1)
    # With these settings its programs loop, and a probe chooses its blocks.
    small = job._replace(
        shape=shape, settings=job.settings._replace(block_programs=0, dense_share=0)
    )
    return small, small._replace(is_deterministic=False)


@cache
def _fit_fault(job: Job, is_gated: bool) -> str | None:
    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    problem, grad_y = _inputs(job, empty, gamma=1.0)
    algorithms = Algorithms(SparseLauncher(job) if is_gated else None, DenseLauncher(job))
    calls = calls_of(partial(passes.run, algorithms, problem, None, None, None))
    needs_grad = ALL_GRADIENTS._replace(split_bias=problem.split_bias is not None)
    calls += calls_of(
        partial(
            passes.run,
            algorithms,
            problem._replace(gamma=empty(torch.float32)),
            None,
            grad_y,
            needs_grad,
        )
    )
    calls = [
        call for call in calls if call.choices is not compiler.NO_CHOICES
    ]  # the others need little memory
    try:
        compiler.compile_together(calls)
        for call in calls:
            compiler.choose(call)
    except Exception as error:  # the compiler's passes raise a plain RuntimeError
        return _describe(error)
    return None


def _result_fault(
    job: Job, is_gated: bool, needs_grad: NeedsGrad | None, like: Problem
) -> str | None:
    device = like.x.device
    generator = np.random.default_rng(0)  # PyTorch's would raise inside a batched backward

    def random(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.from_numpy(generator.standard_normal(shape, np.float32)).to(device, dtype)

    gamma: float | Tensor = job.shape.features**0.5  # a third of the splits are forks
    if isinstance(like.gamma, Tensor):  # so that the call's own kernels serve
        gamma = like.gamma.new_full((), float(gamma))
    problem, grad_y = _inputs(job, random, gamma)
    # The walk alone gets an open gate, or else it would be compiled a second time.
    gate = torch.zeros(VOTES.value, dtype=torch.int32, device=device) if is_gated else None
    blocks = Algorithms(SparseLauncher(job) if is_gated else None, DenseLauncher(job))
    run_blocks: Pass = partial(passes.run, blocks, problem, None, grad_y, needs_grad, gate)
    run_walk: Pass = partial(
        passes.run, Algorithms(SparseLauncher(job), None), problem, None, grad_y, needs_grad, gate
    )

    compiler.compile_together(calls_of(run_blocks) + calls_of(run_walk))
    expected = run_walk()
    try:
        found = run_blocks()
    except torch.OutOfMemoryError:  # that is no fault of the kernels
        raise
    except (
        Exception
    ) as error:  # a form for fewer gradients, or for deterministic mode, is first compiled here
        return _describe(error)
    tolerance = 1e-3 if all(dtype in (torch.float32, None) for dtype in job.dtypes) else 2e-2
    for ours, right in zip(found, expected, strict=True):
        if ours is not None and right is not None:
            difference = (ours.float() - right).norm() / right.float().norm()
            if not difference <= tolerance:
                return f"are wrong by {difference:.0e} as this release of Triton compiles them: try another"
    return None


def _inputs(job: Job, make: Callable[..., Tensor], gamma: float | Tensor) -> tuple[Problem, Tensor]:
    """The job's problem and grad_y, with each tensor from `make(dtype, *shape)`."""
    rows, features, outputs, trees, depth = job.shape
    dtypes = job.dtypes
    problem = Problem(
        x=make(dtypes.x, rows, features),
        split_weight=make(dtypes.split_weight, trees, 2**depth - 1, features),
        leaf_weight=make(dtypes.leaf_weight, trees, 2**depth, outputs),
        split_bias=None
        if dtypes.split_bias is None
        else make(dtypes.split_bias, trees, 2**depth - 1),
        gamma=gamma,
        routing=job.routing,
        sum_trees=job.sum_trees,
        output_dtype=dtypes.y,
    )
    return problem, make(dtypes.y, *problem.output_shape)


def _describe(error: Exception) -> str:
    return f"do not compile for this GPU, or do not fit it ({cause_of(error)})"
