"""The Triton backends, as `dispatch` calls them, and their choice between the two algorithms.

The dense algorithm takes many rows through many nodes on tensor cores. The sparse algorithm follows
each row's own paths, and wins once the trees are deep and nearly hard. The choice has four steps:

1. `_rule_for` looks at the layer, and settles all that does not depend on the rows.
2. `_fitting_rule_for` narrows the dense kernels until they fit the GPU, or else gives them up.
3. `_apply_rule` looks at the number of rows.
4. If both algorithms are left, both are launched, and `probe` chooses on the GPU.

Before the dense kernels first serve a kind of layer, `guard` also checks their results.
"""

import sys
from enum import Enum, auto
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..problem import NO_GRADIENTS, Gradients, NeedsGrad, Problem, SavedTensors, Shape, sum_dtype
from . import guard, passes, probe, tape_size
from .dense.launcher import DenseLauncher
from .dense.plan import FULL_HEIGHT, HELD_FRACTIONS
from .guard import Verdict
from .passes import Algorithms
from .runtime import replay
from .runtime.device import launch_context, on_device_of
from .runtime.jit import settle_hashes, smaller
from .runtime.job import Job, if_within
from .sparse import sparse_grad
from .sparse.launcher import SparseLauncher

# The depth of two whole tiers of the dense algorithm's blocks. It follows from their size, and is
# not tuned. The thresholds that are tuned, such as `probe_depth`, are in `Settings`.
TWO_TIER_DEPTH = 2 * FULL_HEIGHT
# Past that depth, the most that one tree's gradients may take in float64. The sparse algorithm must
# find room for them beside the dense algorithm's tape.
MAX_TREE_BYTES = 16 * 10**6
# So few rows do not fill a tile, and packing the trees is then most of the dense algorithm's work.
FEW_ROWS = 63
# A limit for accuracy, not for speed. Each tile of streamed rows adds to the splits' gradients, and
# longer sums would be inexact.
MAX_STREAMED_ROWS = 2**18

ONLY_GRAD_X = NeedsGrad(x=True, split_weight=False, leaf_weight=False, split_bias=False)

# Every kernel has been imported by here.
settle_hashes()


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, SavedTensors]:
    """Compute y.

    Args:
        problem: The inputs.
        name: "triton", "triton_dense" or "triton_sparse".
        keep: Whether a backward pass may follow.

    Returns:
        y, and the saved tensors: a copy of gamma and, with `keep`, the tape, which may be empty.
    """
    with on_device_of(problem.x, name):
        algorithms, tape_bytes = _choose(Job.of(problem), name)
        # Two algorithms share one tape even if it is not saved, so that only one is allocated.
        tape = None
        if keep or all(algorithms):
            tape = problem.x.new_empty(tape_bytes, dtype=torch.uint8)
        y, gamma = _run(algorithms, problem, tape)
    if keep and tape is not None:
        return y, (gamma, tape)
    return y, (gamma,)


def backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients:
    """Compute the gradients.

    Args:
        problem: The inputs, with forward's copy of gamma.
        name: The backend, as in `forward`.
        saved: What `forward` saved, or an empty tuple to route the rows again.
        grad_y: The gradient of y.
        needs_grad: Which gradients to compute.

    Returns:
        The gradients, with None for those that are not needed.
    """
    tape = saved[1] if saved else None
    with on_device_of(problem.x, name):
        algorithms, _ = _choose(_backward_job(problem, tape), name)
        return Gradients._make(_run(algorithms, problem, tape, grad_y, needs_grad))


def sparse_backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients | None:
    """As `backward`, but the weights' gradients are row-sparse where that is the faster way.

    Returns:
        The gradients, or None to ask for a call with fewer rows.
    """
    tape = saved[1] if saved else None
    with on_device_of(problem.x, name):
        (sparse, dense), tape_bytes = _choose(_backward_job(problem, tape), name)
        if sparse is None or (dense and _prefers_dense_gradients(problem, tape, tape_bytes)):
            return backward(problem, name, saved, grad_y, needs_grad)
        gradients: Gradients | None = NO_GRADIENTS
        if needs_grad.split_weight or needs_grad.leaf_weight or needs_grad.split_bias:
            gradients = sparse_grad.weight_gradients(sparse, problem, grad_y, needs_grad)
    if gradients is None or not needs_grad.x:
        return gradients
    grad_x = backward(problem, name, saved, grad_y, ONLY_GRAD_X).x
    return gradients._replace(x=grad_x)


def memo_like(problem: Problem, name: str) -> SavedTensors:
    """Allocate what `forward` would save, for torch.compile. The rows may be symbolic."""
    rows, features, outputs, trees, depth = problem.shape
    # The other sizes decide which kernels are compiled, so they must be plain numbers.
    shape = Shape(rows, int(features), int(outputs), int(trees), int(depth))
    with torch.cuda.device_of(problem.x):
        job = Job.of(problem)._replace(shape=shape)
        rule, dense = _fitting_rule_for(job, name)
        uses_sparse, uses_dense = _apply_rule(rule, dense)
        tape_bytes = tape_size.tape_bytes(job, dense, uses_sparse, uses_dense)
    gamma = problem.x.new_empty((), dtype=sum_dtype(problem.x))
    tape = problem.x.new_empty(tape_bytes, dtype=torch.uint8)
    return gamma, tape


# The choice of algorithm.


class Rule(Enum):
    """Which algorithms a layer launches, for each number of rows.

    Under any rule, rows that are too many to stream accurately take the sparse algorithm alone.
    """

    SPARSE = auto()
    DENSE = auto()
    # Both for up to FEW_ROWS rows, and the dense algorithm alone for more. It never streams.
    PROBE_FEW_ROWS = auto()
    # Both for rows that `_suits_probe`, and the sparse algorithm alone for more.
    PROBE = auto()


@lru_cache(maxsize=1024)
def _choose(job: Job, name: str) -> tuple[Algorithms, int]:
    """Return the algorithms to launch, and the size of their tape."""
    rule, dense = _fitting_rule_for(job, name)
    uses_sparse, uses_dense = _apply_rule(rule, dense)
    tape_bytes = tape_size.tape_bytes(job, dense, uses_sparse, uses_dense)
    if dense is None or not uses_dense:
        return Algorithms(SparseLauncher(job), None), tape_bytes
    if not uses_sparse:
        return Algorithms(None, dense), tape_bytes
    return Algorithms(dense.sparse_beside, dense), tape_bytes


def _rule_for(job: Job, name: str) -> tuple[Rule, DenseLauncher | None]:
    """Return a layer's rule, whatever its rows, and the dense algorithm unless it is ruled out."""
    # A routing with no gradient is a step. That is too sharp for tensor cores, which round a logit
    # in their own way.
    suits_tensor_cores = (
        job.routing.has_gradient and job.dtypes.x != torch.float64 and job.gpu.suits_dense
    )
    if name == "triton_sparse" or not suits_tensor_cores:
        return Rule.SPARSE, None

    if name == "triton_dense" or job.routing.reaches_everything:
        # Wide rows are streamed only to follow row lists. Where those spare nothing, a plain matrix
        # product is faster.
        never_stream = job.settings._replace(stream_depth=sys.maxsize)
        return Rule.DENSE, DenseLauncher(job._replace(settings=never_stream))

    dense = DenseLauncher(job)
    depth = job.shape.depth
    if depth >= TWO_TIER_DEPTH and not dense.has_lists:
        return Rule.SPARSE, None
    if depth > TWO_TIER_DEPTH and dense.sparse_beside.tree_bytes > MAX_TREE_BYTES:
        return Rule.SPARSE, None

    # Tensor cores may do every node sooner than the sparse algorithm does a single path.
    if dense.break_even(rows=1) <= depth:
        return Rule.DENSE, dense

    # Narrow rows on row lists cost little more than their paths, up to a tuned depth. That is two
    # levels less if a tile costs twice as much as it does in bfloat16.
    probe_depth = job.settings.probe_depth - 2 * (dense.cost - 1)
    if dense.has_lists and not dense.streams and depth < probe_depth:
        return Rule.PROBE_FEW_ROWS, dense
    return Rule.PROBE, dense


def _fitting_rule_for(job: Job, name: str) -> tuple[Rule, DenseLauncher | None]:
    """As `_rule_for`, with the widest dense kernels that fit the GPU. If none do, it warns."""
    narrowest = len(HELD_FRACTIONS) - 1
    for narrowing in range(narrowest + 1):
        rule, dense = _rule_for(job._replace(narrowing=narrowing), name)
        if dense is None:
            break
        # Narrower kernels would not suit these rows either, so nothing need be compiled.
        are_rows_known = type(job.shape.rows) is int
        is_deep_probe = rule is Rule.PROBE and job.shape.depth > TWO_TIER_DEPTH
        if is_deep_probe and are_rows_known:
            _, uses_dense = _apply_rule(rule, dense)
            if not uses_dense:
                break
        fault = guard.fit_fault(dense, is_gated=rule is Rule.PROBE)
        if fault is None:
            return rule, dense
        if narrowing == narrowest:
            guard.warn_of_fallback(dense, fault)
    return Rule.SPARSE, None


def _apply_rule(rule: Rule, dense: DenseLauncher | None) -> tuple[int, int]:
    """Return whether the sparse algorithm is launched, and whether the dense one is.

    Each is 1 or 0, and is found with no branch on the rows, which may be symbolic. `tape_size.py`
    says why.
    """
    if dense is None:
        return 1, 0
    rows = dense.job.shape.rows
    is_accurate = if_within(rows, MAX_STREAMED_ROWS) if dense.streams else 1
    if rule is Rule.DENSE:
        return 1 - is_accurate, is_accurate
    if rule is Rule.PROBE_FEW_ROWS:
        return if_within(rows, FEW_ROWS), 1
    # The product of two such numbers is their "and".
    return 1, is_accurate * _suits_probe(dense)


def _suits_probe(dense: DenseLauncher) -> int:
    """Return 1 if the job has few enough rows for the probe to be worth its launches, or else 0."""
    if dense.job.shape.depth <= TWO_TIER_DEPTH:
        return 1
    # The idle launches of several chunks would take longer than a walk through hard trees. Only a
    # job of one chunk has a tape.
    return smaller(1, dense.tape_bytes)


def _prefers_dense_gradients(problem: Problem, tape: Tensor | None, tape_bytes: int) -> bool:
    """Return whether a layer that launches both algorithms should skip row-sparse gradients."""
    # Shallow trees have few weights to pass over.
    if problem.shape.depth < TWO_TIER_DEPTH:
        return True
    # A large tape leaves no room to list the gradients' terms.
    if tape_bytes > tape_size.MAX_SPARSE_TAPE_BYTES:
        return True
    # Soft trees have too many terms.
    return tape is not None and probe.chose_dense(tape)


# Running what was chosen.


def _backward_job(problem: Problem, tape: Tensor | None) -> Job:
    """Return backward's job. It keeps the tape's precision, even if PyTorch's setting has moved."""
    job = Job.of(problem, is_backward=True)
    tape_bytes = 0 if tape is None else tape.numel()
    if tape_bytes == 0:
        return job
    return job._replace(allows_tf32=tape_size.was_written_under_tf32(tape_bytes))


def _run(
    algorithms: Algorithms,
    problem: Problem,
    tape: Tensor | None,
    grad_y: Tensor | None = None,
    needs_grad: NeedsGrad | None = None,
) -> Any:
    """As `passes.run`, but with the guard's check first, and as a replay where that is possible."""
    if tape is not None and tape.numel() == 0:
        tape = None
    run_pass = partial(passes.run, algorithms, problem, tape, grad_y, needs_grad)

    verdict = guard.verdict(algorithms, problem, needs_grad)
    if verdict is not Verdict.PASSED:
        assert algorithms.dense is not None
        if verdict is Verdict.POSTPONED and needs_grad is None and tape is not None:
            # Fill the tape anyway: a backward outside the CUDA graph may pass its check and read
            # it. This y is discarded.
            run_pass()
        fallback = Algorithms(algorithms.dense.sparse_beside, None)
        return passes.run(fallback, problem, None, grad_y, needs_grad)

    if problem.x.is_meta or not algorithms.is_replayable:
        return run_pass()
    key = (algorithms, needs_grad, launch_context())
    return replay.run(key, (*problem.inputs, problem.gamma, grad_y, tape), run_pass)
