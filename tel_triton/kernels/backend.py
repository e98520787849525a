"""The Triton backends: which algorithms a call takes, and the memo that they leave."""

import sys
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..problem import NO_GRADIENTS, Gradients, NeedsGrad, Problem, SavedTensors, Shape, sum_dtype
from . import guard, passes
from .dense.launcher import DenseLauncher
from .dense.plan import HELD_SHARES
from .guard import Verdict
from .passes import Algorithms
from .probe import VOTE_BYTES, chose_dense
from .runtime import replay
from .runtime.device import launch_context, on_device_of
from .runtime.jit import larger, round_up, settle_hashes, smaller
from .runtime.job import Job, if_within
from .sparse import sparse_grad
from .sparse.launcher import TAPE_BYTES, SparseLauncher

DEEP = 12  # two whole tiers of blocks
MOST_TREE_BYTES = (
    16 * 10**6
)  # of a deeper tree's sums in float64, which the walk must fit beside the blocks' tape
FEW_ROWS = 63  # they do not fill a tile, so packing the trees is most of the blocks' work
TAPE_UNIT = 256  # bytes; see `_tape_bytes`
MOST_STREAMED_ROWS = (
    2**18
)  # each tile of them adds to the splits' gradients, and longer sums would be inexact

settle_hashes()


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, SavedTensors]:
    with on_device_of(problem.x, name):
        algorithms, tape_bytes = _choose(Job.of(problem), name)
        tape = (
            problem.x.new_empty(tape_bytes, dtype=torch.uint8) if keep or all(algorithms) else None
        )
        y, gamma = _run(algorithms, problem, tape)
    return y, (gamma, tape) if keep and tape is not None else (gamma,)


def backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients:
    with on_device_of(problem.x, name):
        algorithms, _ = _choose(_backward_job(problem, saved), name)
        return Gradients._make(
            _run(algorithms, problem, saved[1] if saved else None, grad_y, needs_grad)
        )


def sparse_backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients | None:
    with on_device_of(problem.x, name):
        (walk, blocks), tape_bytes = _choose(_backward_job(problem, saved), name)
        # Shallow trees have few weights to pass over, a large tape of the blocks leaves no room to list terms, and
        # soft trees have too many terms.
        is_dense = (
            problem.shape.depth < DEEP or tape_bytes > TAPE_BYTES + VOTE_BYTES + 2 * TAPE_UNIT
        )
        if not walk or (blocks and (is_dense or (saved and chose_dense(saved[1])))):
            return backward(problem, name, saved, grad_y, needs_grad)
        gradients = (
            sparse_grad.weight_gradients(walk, problem, grad_y, needs_grad)
            if any(needs_grad[1:])
            else NO_GRADIENTS
        )
    if gradients is None or not needs_grad.x:
        return gradients
    return gradients._replace(
        x=backward(problem, name, saved, grad_y, NeedsGrad(True, False, False, False)).x
    )


def memo_like(problem: Problem, name: str) -> SavedTensors:
    rows, *others = problem.shape
    with torch.cuda.device_of(problem.x):
        job = Job.of(problem)._replace(shape=Shape(rows, *map(int, others)))
        tape_bytes = _tape_bytes(job, *_fitting_candidates(job, name))
    tape = problem.x.new_empty(tape_bytes, dtype=torch.uint8)
    return problem.x.new_empty((), dtype=sum_dtype(problem.x)), tape


def _backward_job(problem: Problem, saved: SavedTensors) -> Job:
    """A tape is laid out for forward's precision, so backward keeps that, even if PyTorch's switch has moved since."""
    job = Job.of(problem, is_backward=True)
    tape_bytes = len(saved[1]) if saved else 0
    if tape_bytes == 0:
        return job
    return job._replace(allows_tf32=tape_bytes // TAPE_UNIT % 2 == 1)


def _run(
    algorithms: Algorithms,
    problem: Problem,
    tape: Tensor | None,
    grad_y: Tensor | None = None,
    needs_grad: NeedsGrad | None = None,
) -> Any:
    if tape is not None and tape.numel() == 0:
        tape = None
    work = partial(passes.run, algorithms, problem, tape, grad_y, needs_grad)
    verdict = guard.verdict(algorithms, problem, needs_grad)
    if verdict is not Verdict.PASSED:
        assert algorithms.blocks is not None
        if verdict is Verdict.POSTPONED and needs_grad is None and tape is not None:
            work()  # only for the tape, which backward will read if it runs outside the graph and passes its check
        return passes.run(
            Algorithms(algorithms.blocks.sparse_beside, None), problem, None, grad_y, needs_grad
        )
    if problem.x.is_meta or not algorithms.is_replayable:
        return work()
    return replay.run(
        (algorithms, needs_grad, launch_context()),
        (*problem.inputs, problem.gamma, grad_y, tape),
        work,
    )


@lru_cache(maxsize=1024)
def _choose(job: Job, name: str) -> tuple[Algorithms, int]:
    blocks, walk_rows = _fitting_candidates(job, name)
    tape_bytes, rows = _tape_bytes(job, blocks, walk_rows), job.shape.rows
    if blocks is None or (walk_rows is None and not _suits_probe(blocks)):
        return Algorithms(SparseLauncher(job), None), tape_bytes
    return Algorithms(
        blocks.sparse_beside if walk_rows is None or rows <= walk_rows else None, blocks
    ), tape_bytes


def _fitting_candidates(job: Job, name: str) -> tuple[DenseLauncher | None, int | None]:
    """`_candidates`, with the widest blocks that fit the card. If none do, it warns and leaves the walk."""
    for narrowing in range(len(HELD_SHARES)):
        blocks, walk_rows = _candidates(job._replace(narrowing=narrowing), name)
        if blocks is None:
            return None, None
        is_probed = walk_rows is None
        if (
            is_probed
            and job.shape.depth > DEEP
            and type(job.shape.rows) is int
            and not _suits_probe(blocks)
        ):
            return (
                None,
                None,
            )  # narrower blocks would not suit these rows either, so nothing need be compiled
        fault = guard.fit_fault(blocks, is_gated=is_probed)
        if fault is None:
            return blocks, walk_rows
        if narrowing == len(HELD_SHARES) - 1:
            guard.warn_of_walk(blocks, fault)
    return None, None


def _candidates(job: Job, name: str) -> tuple[DenseLauncher | None, int | None]:
    """Whatever the rows: the blocks if they may serve, and the most rows for which the walk may, or None for any."""
    depth, routing = job.shape.depth, job.routing
    # A step is too sharp for tensor cores, which round a logit in their own way.
    if (
        name == "triton_sparse"
        or not routing.has_gradient
        or job.dtypes.x == torch.float64
        or not job.gpu.suits_dense
    ):
        return None, None
    if (
        name == "triton_dense" or routing.reaches_everything
    ):  # where lists spare nothing, `product` is faster
        return DenseLauncher(
            job._replace(settings=job.settings._replace(stream_depth=sys.maxsize))
        ), 0
    blocks = DenseLauncher(job)
    if depth >= DEEP and not blocks.has_lists:
        return None, None
    if depth > DEEP and blocks.sparse_beside.tree_bytes > MOST_TREE_BYTES:
        return None, None
    if (
        blocks.break_even(rows=1) <= depth
    ):  # tensor cores do every node sooner than the walk does one path
        return blocks, 0
    is_probed = (
        not blocks.has_lists
        or blocks.streams
        or depth + 2 * blocks.cost > job.settings.probe_depth + 1
    )
    return blocks, None if is_probed else FEW_ROWS


def _suits_probe(blocks: DenseLauncher) -> int:
    """Whether these rows suit blocks that a probe may choose, as 1 or 0."""
    rows, _, _, _, depth = blocks.job.shape
    are_sums_short = if_within(rows, MOST_STREAMED_ROWS) if blocks.streams else 1
    # Past two tiers, the idle launches of several chunks would take longer than a walk through hard trees.
    are_launches_few = smaller(1, blocks.tape_bytes) if depth > DEEP else 1
    return are_sums_short * are_launches_few


def _tape_bytes(job: Job, blocks: DenseLauncher | None, walk_rows: int | None) -> int:
    """An odd number of TAPE_UNITs under TF32, and otherwise an even number.

    That tells backward which precision forward had. The host must know it, and cannot read the tape without waiting.
    """
    needed = _needed_tape_bytes(job, blocks, walk_rows)
    mark = TAPE_UNIT if job.allows_tf32 else 0
    return round_up(needed, 2 * TAPE_UNIT) + mark * smaller(1, needed)


def _needed_tape_bytes(job: Job, blocks: DenseLauncher | None, walk_rows: int | None) -> int:
    """Only one algorithm does any work, so they share a tape, even one that is not kept."""
    if blocks is None:
        return SparseLauncher(job).tape_bytes
    walks = 1 if walk_rows is None else if_within(job.shape.rows, walk_rows)
    shared = (
        round_up(larger(walks * blocks.sparse_beside.tape_bytes, blocks.tape_bytes), VOTE_BYTES)
        + VOTE_BYTES
    )
    has_blocks = _suits_probe(blocks) if walk_rows is None else 1
    return larger(has_blocks * shared, (1 - has_blocks) * SparseLauncher(job).tape_bytes)
