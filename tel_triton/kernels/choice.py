"""The choice between the two algorithms.

The dense algorithm takes many rows through many nodes on tensor cores. The sparse algorithm follows
each row's own paths, and wins once the trees are deep and nearly hard. The choice has four steps:

1. `_rule_for` looks at the layer, and settles all that does not depend on the rows.
2. `_fitting_rule_for` narrows the dense kernels until they fit the GPU, or else gives them up.
3. `_apply_rule` looks at the number of rows.
4. If both algorithms are left, both are launched, and `probe` chooses on the GPU.

If the first three steps leave only the sparse algorithm, they are taken again for a dense plan with
compact lists, which fits the workspace at a greater depth.
"""

import sys
from enum import Enum, auto
from functools import lru_cache

import torch

from . import guard, tape_size
from .dense.launcher import DenseLauncher
from .dense.plan import FULL_HEIGHT, HELD_FRACTIONS
from .passes import Algorithms
from .runtime.jit import larger
from .runtime.job import Job, if_within
from .sparse.launcher import SparseLauncher
from .tape_size import Candidate

# The depth of two whole tiers of the dense algorithm's blocks. It follows from their size, and is
# not tuned. The thresholds that are tuned, such as `probe_depth`, are in `Settings`.
TWO_TIER_DEPTH = 2 * FULL_HEIGHT
# Past that depth, the most that one tree's gradients may take in float64. The sparse algorithm must
# find room for them beside the dense algorithm's tape.
MAX_TREE_BYTES = 16 * 10**6
# Compact lists shrink to leave that room, but larger trees would leave them next to none.
MAX_COMPACT_TREE_BYTES = 54 * 10**6
# So few rows do not fill a tile, and packing the trees is then most of the dense algorithm's work.
FEW_ROWS = 63
# A limit for accuracy, not for speed. Each tile of streamed rows adds to the splits' gradients, and
# longer sums would be inexact.
MAX_STREAMED_ROWS = 2**18


class Rule(Enum):
    """Which algorithms a layer launches, for each number of rows.

    Under any rule, rows that are too many to stream accurately take the sparse algorithm alone.
    """

    SPARSE = auto()
    DENSE = auto()
    # Both for so many rows that the plan `is_slow`, and the dense algorithm alone for fewer.
    PROBE_MANY_ROWS = auto()
    # The same, but both for up to FEW_ROWS rows too. It never streams.
    PROBE_FEW_OR_MANY_ROWS = auto()
    # Both. Past TWO_TIER_DEPTH, the sparse algorithm alone unless the job `_is_lean`.
    PROBE = auto()


@lru_cache(maxsize=1024)
def choose(job: Job, name: str) -> tuple[Algorithms, int]:
    """Return the algorithms to launch, and the size of their tape."""
    candidates = _candidates(job, name)
    tape_bytes = tape_size.tape_bytes(job, candidates)
    for dense, uses_dense, uses_sparse in candidates:
        if uses_dense:
            return Algorithms(dense.sparse_beside if uses_sparse else None, dense), tape_bytes
    return Algorithms(SparseLauncher(job), None), tape_bytes


def symbolic_tape_bytes(job: Job, name: str) -> int:
    """Return the size of the tape that `choose` gives, for rows that may be symbolic."""
    return tape_size.tape_bytes(job, _candidates(job, name))


def _candidates(job: Job, name: str) -> list[Candidate]:
    """Return the dense plans that may serve a job. The first is the one that cannot overflow."""
    candidates = []
    for is_compact in (False, True):
        rule, dense = _fitting_rule_for(job._replace(is_compact=is_compact), name)
        if dense is None:
            continue
        candidates.append(_apply_rule(rule, dense))
        if type(job.shape.rows) is int and candidates[-1].uses_dense:
            break
    return candidates


def _rule_for(job: Job, name: str) -> tuple[Rule, DenseLauncher | None]:
    """Return a layer's rule, whatever its rows, and the dense algorithm unless it is ruled out."""
    # A routing with no gradient is a step. That is too sharp for tensor cores, which round a logit
    # in their own way.
    suits_tensor_cores = (
        job.routing.has_gradient and job.dtypes.x != torch.float64 and job.gpu.suits_dense
    )
    if name == "triton_sparse" or not suits_tensor_cores:
        return Rule.SPARSE, None

    is_always_dense = name == "triton_dense" or job.routing.reaches_everything
    depth = job.shape.depth
    # Compact lists give way to the sparse algorithm if they overflow. That would be slow where
    # every block may well be reached, as in shallower trees.
    if job.is_compact and (is_always_dense or depth <= TWO_TIER_DEPTH):
        return Rule.SPARSE, None

    if is_always_dense:
        # Wide rows are streamed only to follow row lists. Where those spare nothing, a plain matrix
        # product is faster.
        never_stream = job.settings._replace(stream_depth=sys.maxsize)
        return Rule.DENSE, DenseLauncher(job._replace(settings=never_stream))

    dense = DenseLauncher(job)
    if depth >= TWO_TIER_DEPTH and not dense.has_lists:
        return Rule.SPARSE, None
    max_tree_bytes = MAX_COMPACT_TREE_BYTES if job.is_compact else MAX_TREE_BYTES
    if depth > TWO_TIER_DEPTH and dense.sparse_beside.tree_bytes > max_tree_bytes:
        return Rule.SPARSE, None
    if job.is_compact:
        return Rule.PROBE, dense

    # Tensor cores may do every node sooner than the sparse algorithm does a single path.
    if dense.break_even(rows=1) <= depth:
        return Rule.PROBE_MANY_ROWS, dense

    # Narrow rows on row lists cost little more than their paths, up to a tuned depth. That is two
    # levels less if a tile costs twice as much as it does in bfloat16.
    probe_depth = job.settings.probe_depth - 2 * (dense.cost - 1)
    if dense.has_lists and not dense.streams and depth < probe_depth:
        return Rule.PROBE_FEW_OR_MANY_ROWS, dense
    return Rule.PROBE, dense


def _fitting_rule_for(job: Job, name: str) -> tuple[Rule, DenseLauncher | None]:
    """As `_rule_for`, with the widest dense kernels that fit the GPU. If none do, it warns."""
    narrowest = len(HELD_FRACTIONS) - 1
    for narrowing in range(narrowest + 1):
        rule, dense = _rule_for(job._replace(narrowing=narrowing), name)
        if dense is None:
            break
        # If no kernels that are left would serve these rows, none need be compiled.
        are_rows_known = type(job.shape.rows) is int
        is_deep_probe = rule is Rule.PROBE and job.shape.depth > TWO_TIER_DEPTH
        if is_deep_probe and are_rows_known:
            jobs_left = [job._replace(narrowing=each) for each in range(narrowing, narrowest + 1)]
            if not any(_uses_dense(each, name) for each in jobs_left):
                break
        fault = guard.fit_fault(dense, is_gated=rule is Rule.PROBE)
        if fault is None:
            return rule, dense
        if narrowing == narrowest:
            guard.warn_of_fallback(dense, fault)
    return Rule.SPARSE, None


def _uses_dense(job: Job, name: str) -> bool:
    """Return whether a job with known rows launches the dense algorithm, if its kernels fit."""
    rule, dense = _rule_for(job, name)
    return dense is not None and _apply_rule(rule, dense).uses_dense == 1


def _apply_rule(rule: Rule, dense: DenseLauncher) -> Candidate:
    """Say which algorithms the job's rows launch, with no branch on them: see `tape_size.py`."""
    rows = dense.job.shape.rows
    is_accurate = if_within(rows, MAX_STREAMED_ROWS) if dense.streams else 1
    if rule is Rule.DENSE:
        return Candidate(dense, uses_dense=is_accurate, uses_sparse=0)

    # The product of two indicators is their "and", and the larger is their "or".
    if rule is Rule.PROBE:
        suits_probe = _is_lean(dense) if dense.job.shape.depth > TWO_TIER_DEPTH else 1
        return Candidate(dense, uses_dense=is_accurate * suits_probe, uses_sparse=1)
    uses_sparse = dense.is_slow(rows) * _is_lean(dense)
    if rule is Rule.PROBE_FEW_OR_MANY_ROWS:
        uses_sparse = larger(uses_sparse, if_within(rows, FEW_ROWS))
    return Candidate(dense, uses_dense=is_accurate, uses_sparse=uses_sparse)


def _is_lean(dense: DenseLauncher) -> int:
    """Return 1 if the two algorithms each take the job in one chunk, with a tape, or else 0.

    The idle launches of several chunks would take longer than a walk through hard trees.
    """
    return dense.is_one_chunk * if_within(dense.job.shape.rows, dense.sparse_beside.chunk_rows)
