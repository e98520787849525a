"""Two checks that the dense kernels must pass before a kind of layer uses them.

1. `fit_fault`: they compile, and fit the GPU. The compiler alone can tell that.
2. `verdict`: they agree with the sparse algorithm. Only a run on the GPU can tell that, and it is
   needed because some releases of Triton miscompile Hopper's wgmma.

Each check is made once, on a small job that compiles to the same kernels as the user's. A *kind* of
layer is all the calls that have the same small job. A kind that fails takes the sparse algorithm,
with a warning. A *fault* is the text that goes in that warning.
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

# The rows of a small job: a few whole tiles, and a ragged one.
ROWS = 200
# The depth of the deepest tree that is a single block.
BLOCK_DEPTH = 6
# The relative error above which the dense kernels count as wrong.
FLOAT32_TOLERANCE = 1e-3
HALF_TOLERANCE = 2e-2

Results = Sequence[Tensor | None]


class Verdict(Enum):
    """The outcome of comparing the dense algorithm with the sparse one."""

    PASSED = auto()
    FAILED = auto()
    # The check waits for the GPU, which is not allowed while a CUDA graph is captured.
    POSTPONED = auto()


# Each is a small job, whether it has gates, and its gradients, or None for forward.
_passed: set[tuple[Job, bool, NeedsGrad | None]] = set()
# A kind fails for good and in both passes, since backward must not read a tape that forward did
# not write.
_failed: set[Job] = set()


def fit_fault(dense: DenseLauncher, is_gated: bool) -> str | None:
    """Check that the dense kernels compile and fit the GPU.

    Backward is checked too, since the plan that is chosen lays out the tape for both passes.

    Args:
        dense: The dense algorithm, as it is planned for the user's job.
        is_gated: Whether it will be launched after the probe.

    Returns:
        The fault, or None if there is none, or if there is no compiler to ask.
    """
    if launch_context() is None:
        return None
    _, kind = _small_job(dense)
    return _fit_fault(kind, is_gated)


def verdict(algorithms: Algorithms, problem: Problem, needs_grad: NeedsGrad | None) -> Verdict:
    """Check that the dense algorithm agrees with the sparse one, and warn if that is not shown.

    Args:
        algorithms: What the call would launch. Without the dense algorithm, it passes.
        problem: The call's inputs. Only their device and the type of gamma matter.
        needs_grad: The gradients that the call computes, or None for a forward pass.

    Returns:
        The verdict. Unless it is PASSED, the call must take the sparse algorithm alone.
    """
    if algorithms.dense is None or INTERPRETED or problem.x.is_meta:
        return Verdict.PASSED
    job, kind = _small_job(algorithms.dense)
    is_gated = algorithms.sparse is not None
    check = (job, is_gated, needs_grad)
    if kind in _failed:
        return Verdict.FAILED
    if check in _passed:
        return Verdict.PASSED

    if is_capturing(problem.x):
        warnings.warn(
            "The tensor-core kernels cannot be checked while a CUDA graph is captured, so this "
            "graph takes the slower sparse algorithm. Run one step before the capture.",
            stacklevel=2,
        )
        return Verdict.POSTPONED

    fault = _result_fault(job, is_gated, needs_grad, problem)
    if fault:
        # The warning comes first. Where warnings are errors, every later call then raises too, and
        # none falls back unseen.
        warn_of_fallback(algorithms.dense, fault)
        _failed.add(kind)
        return Verdict.FAILED
    _passed.add(check)
    return Verdict.PASSED


def warn_of_fallback(dense: DenseLauncher, fault: str) -> None:
    """Warn, once for each kind of layer, that a fault has left it the sparse algorithm."""
    _, kind = _small_job(dense)
    message = f"The tensor-core kernels {fault}. This layer now takes the slower sparse algorithm."
    _warn_once(kind, message)


@cache
def _warn_once(kind: Job, message: str) -> None:
    warnings.warn(message, stacklevel=2)


@lru_cache(maxsize=1024)
def _small_job(dense: DenseLauncher) -> tuple[Job, Job]:
    """Return a small job with the same dense kernels, and its kind, which both passes share."""
    job = dense.job
    # Shallow trees share blocks, and this many of them need a second block.
    trees = dense.top_trees + 1 if job.shape.depth <= BLOCK_DEPTH else 1
    shape = job.shape._replace(rows=ROWS, trees=trees)
    # With these settings, programs loop over tiles, and the probe chooses the dense algorithm.
    settings = job.settings._replace(block_programs=0, dense_share=0)
    small_job = job._replace(shape=shape, settings=settings)
    return small_job, small_job._replace(is_deterministic=False)


@cache
def _fit_fault(job: Job, is_gated: bool) -> str | None:
    """Compile both passes of a small job over meta tensors, and return the fault if any."""

    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    problem, grad_y = _make_inputs(job, empty, gamma=1.0)
    backward_problem = problem._replace(gamma=empty(torch.float32))
    needs_grad = NeedsGrad(True, True, True, split_bias=problem.split_bias is not None)
    algorithms = _dense_algorithms(job, is_gated)
    calls = calls_of(partial(passes.run, algorithms, problem, None, None, None))
    calls += calls_of(partial(passes.run, algorithms, backward_problem, None, grad_y, needs_grad))

    # The kernels that have no choices need little shared memory.
    calls = [call for call in calls if call.choices is not compiler.NO_CHOICES]
    try:
        compiler.compile_together(calls)
        for call in calls:
            compiler.choose(call)
    except Exception as error:
        # The compiler's passes raise a plain RuntimeError, so no narrower class would do.
        return _compile_fault(error)
    return None


def _result_fault(
    job: Job, is_gated: bool, needs_grad: NeedsGrad | None, like: Problem
) -> str | None:
    """Run one pass of a small job by both algorithms, and return the fault if any."""
    problem, grad_y = _random_inputs(job, like)
    # The sparse algorithm alone gets an open gate, or else it would be compiled a second time.
    gate = None
    if is_gated:
        gate = torch.zeros(VOTES.value, dtype=torch.int32, device=like.x.device)

    def run(algorithms: Algorithms) -> Results:
        return passes.run(algorithms, problem, None, grad_y, needs_grad, gate)

    run_dense = partial(run, _dense_algorithms(job, is_gated))
    run_sparse = partial(run, Algorithms(SparseLauncher(job), None))
    compiler.compile_together(calls_of(run_dense) + calls_of(run_sparse))
    expected = run_sparse()
    try:
        found = run_dense()
    except torch.OutOfMemoryError:
        # That is no fault of the kernels.
        raise
    except Exception as error:
        # A variant for fewer gradients, or for deterministic mode, is first compiled here.
        return _compile_fault(error)
    return _accuracy_fault(job, found, expected)


def _dense_algorithms(job: Job, is_gated: bool) -> Algorithms:
    """Return the dense algorithm, with the sparse one if it is to be launched after the probe."""
    sparse = SparseLauncher(job) if is_gated else None
    return Algorithms(sparse, DenseLauncher(job))


def _random_inputs(job: Job, like: Problem) -> tuple[Problem, Tensor]:
    """Return a job's problem and grad_y, on the device of another problem."""
    # PyTorch's generator would raise inside a batched backward.
    generator = np.random.default_rng(0)

    def random(dtype: torch.dtype, *shape: int) -> Tensor:
        values = generator.standard_normal(shape, np.float32)
        return torch.from_numpy(values).to(like.x.device, dtype)

    # With this gamma, about a third of the logits are inside the band.
    gamma = job.shape.features**0.5
    if isinstance(like.gamma, Tensor):
        # A tensor of the call's dtype, so that the check compiles the very kernels that it needs.
        return _make_inputs(job, random, like.gamma.new_full((), gamma))
    return _make_inputs(job, random, gamma)


def _make_inputs(
    job: Job, make: Callable[..., Tensor], gamma: float | Tensor
) -> tuple[Problem, Tensor]:
    """Return a job's problem and grad_y, with each tensor from `make(dtype, *shape)`."""
    rows, features, outputs, trees, depth = job.shape
    leaves = 2**depth
    dtypes = job.dtypes
    x = make(dtypes.x, rows, features)
    split_weight = make(dtypes.split_weight, trees, leaves - 1, features)
    leaf_weight = make(dtypes.leaf_weight, trees, leaves, outputs)
    split_bias = None if dtypes.split_bias is None else make(dtypes.split_bias, trees, leaves - 1)
    problem = Problem(
        x, split_weight, leaf_weight, split_bias, gamma, job.routing, job.sum_trees, dtypes.y
    )
    return problem, make(dtypes.y, *problem.output_shape)


def _accuracy_fault(job: Job, found: Results, expected: Results) -> str | None:
    is_float32 = all(dtype in (torch.float32, None) for dtype in job.dtypes)
    tolerance = FLOAT32_TOLERANCE if is_float32 else HALF_TOLERANCE
    for result, reference in zip(found, expected, strict=True):
        if result is None or reference is None:
            continue
        error = (result.float() - reference).norm() / reference.float().norm()
        # This test counts NaN as wrong.
        if not error <= tolerance:
            return f"are wrong by {error:.0e} as this release of Triton compiles them: try another"
    return None


def _compile_fault(error: Exception) -> str:
    return f"do not compile for this GPU, or do not fit it ({cause_of(error)})"
