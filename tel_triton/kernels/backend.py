"""The Triton backends: which algorithms a call takes, and the memo that they leave."""

import sys
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..problem import NO_GRADIENTS, Gradients, Memo, Problem, Shape, Wanted, sum_dtype
from . import guard, passes, replay, row_sparse
from .card import launch_context, on_device_of
from .dense_launch import Blocks
from .job import Job, if_within
from .launch import round_up, settle_hashes
from .passes import Algorithms
from .probe import VOTE_BYTES, chose_blocks
from .sparse_launch import TAPE_BYTES, Walk

DEEP = 12  # two whole tiers of blocks
MOST_TREE_BYTES = 16 * 10**6  # of a deeper tree's sums in float64, which the walk must fit beside the blocks' tape
FEW_ROWS = 63  # they do not fill a tile, so packing the trees is most of the blocks' work
MOST_STREAMED_ROWS = 2**18  # each tile of them adds to the splits' gradients, and longer sums would be inexact

settle_hashes()


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, Memo]:
    with on_device_of(problem.x, name):
        algorithms, tape_bytes = _choose(Job.of(problem), name)
        tape = problem.x.new_empty(tape_bytes, dtype=torch.uint8) if keep or all(algorithms) else None
        y, gamma = _run(algorithms, problem, tape)
    return y, (gamma, tape) if keep and tape is not None else (gamma,)


def backward(problem: Problem, name: str, memo: Memo, grad_y: Tensor, wanted: Wanted) -> Gradients:
    with on_device_of(problem.x, name):
        algorithms, _ = _choose(Job.of(problem, is_backward=True), name)
        return Gradients._make(_run(algorithms, problem, memo[1] if memo else None, grad_y, wanted))


def sparse_backward(problem: Problem, name: str, memo: Memo, grad_y: Tensor, wanted: Wanted) -> Gradients | None:
    with on_device_of(problem.x, name):
        walk, blocks = _choose(Job.of(problem, is_backward=True), name)[0]
        # Shallow trees have few weights to pass over, a large tape of the blocks leaves no room to list terms, and
        # soft trees have too many terms.
        tape_bytes = _choose(Job.of(problem), name)[1] - VOTE_BYTES
        is_dense = problem.shape.depth < DEEP or tape_bytes > TAPE_BYTES
        if not walk or (blocks and (is_dense or (memo and chose_blocks(memo[1])))):
            return backward(problem, name, memo, grad_y, wanted)
        gradients = row_sparse.weight_gradients(walk, problem, grad_y, wanted) if any(wanted[1:]) else NO_GRADIENTS
    if gradients is None or not wanted.x:
        return gradients
    return gradients._replace(x=backward(problem, name, memo, grad_y, Wanted(True, False, False, False)).x)


def memo_like(problem: Problem, name: str) -> Memo:
    rows, *others = problem.shape
    with torch.cuda.device_of(problem.x):
        job = Job.of(problem)._replace(shape=Shape(rows, *map(int, others)))
    tape = problem.x.new_empty(_tape_bytes(job, *_candidates(job, name)), dtype=torch.uint8)
    return problem.x.new_empty((), dtype=sum_dtype(problem.x)), tape


def _run(
    chosen: Algorithms,
    problem: Problem,
    tape: Tensor | None,
    grad_y: Tensor | None = None,
    wanted: Wanted | None = None,
) -> Any:
    algorithms = guard.trusted(chosen, problem, wanted)
    tape = tape if algorithms is chosen and tape is not None and tape.numel() else None
    work = partial(passes.run, algorithms, problem, tape, grad_y, wanted)
    if algorithms is not chosen or problem.x.is_meta or not algorithms.is_replayable:
        return work()
    return replay.run((algorithms, wanted, launch_context()), (*problem.inputs, problem.gamma, grad_y, tape), work)


@lru_cache(maxsize=1024)
def _choose(job: Job, name: str) -> tuple[Algorithms, int]:
    blocks, walk_rows = _candidates(job, name)
    tape_bytes, rows = _tape_bytes(job, blocks, walk_rows), job.shape.rows
    if blocks is None or (walk_rows is None and not _suits_probe(blocks)):
        return Algorithms(Walk(job), None), tape_bytes
    return Algorithms(blocks.rival if walk_rows is None or rows <= walk_rows else None, blocks), tape_bytes


def _candidates(job: Job, name: str) -> tuple[Blocks | None, int | None]:
    """Whatever the rows: the blocks if they may serve, and the most rows for which the walk may, or None for any."""
    depth, routing = job.shape.depth, job.routing
    # A step is too sharp for tensor cores, which round a logit in their own way.
    if (
        name == "triton_sparse"
        or not routing.has_gradient
        or job.dtypes.x == torch.float64
        or not job.card.suits_blocks
    ):
        return None, None
    if name == "triton_dense" or routing.reaches_everything:  # where lists spare nothing, `product` is faster
        return Blocks(job._replace(settings=job.settings._replace(stream_depth=sys.maxsize))), 0
    blocks = Blocks(job)
    if depth >= DEEP and not blocks.has_lists:
        return None, None
    if depth > DEEP and blocks.rival.tree_bytes > MOST_TREE_BYTES:
        return None, None
    if blocks.break_even(rows=1) <= depth:  # tensor cores do every node sooner than the walk does one path
        return blocks, 0
    is_probed = not blocks.has_lists or blocks.streams or depth + 2 * blocks.sum_order > job.settings.probe_depth + 1
    return blocks, None if is_probed else FEW_ROWS


def _suits_probe(blocks: Blocks) -> int:
    """Whether these rows suit blocks that a probe may choose, as 1 or 0."""
    rows, _, _, _, depth = blocks.job.shape
    are_sums_short = if_within(rows, MOST_STREAMED_ROWS) if blocks.streams else 1
    # Past two tiers, the idle launches of several chunks would take longer than a walk through hard trees.
    are_launches_few = torch.sym_min(1, blocks.tape_bytes) if depth > DEEP else 1
    return are_sums_short * are_launches_few


def _tape_bytes(job: Job, blocks: Blocks | None, walk_rows: int | None) -> int:
    """Only one algorithm does any work, so they share a tape, even one that is not kept."""
    if blocks is None:
        return Walk(job).tape_bytes
    walks = 1 if walk_rows is None else if_within(job.shape.rows, walk_rows)
    shared = round_up(torch.sym_max(walks * blocks.rival.tape_bytes, blocks.tape_bytes), VOTE_BYTES) + VOTE_BYTES
    has_blocks = _suits_probe(blocks) if walk_rows is None else 1
    return torch.sym_max(has_blocks * shared, (1 - has_blocks) * Walk(job).tape_bytes)
