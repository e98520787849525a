"""The size of the tape, the one buffer that forward leaves for backward.

torch.compile asks for this size with a symbolic number of rows, and a branch on the rows would tie
the compiled graph to them. So a condition on the rows is an *indicator* here, an integer that is 1
or 0, and a size is multiplied by it in place of an `if`.

The size also carries one bit. The layout of a tape depends on whether forward allowed TF32, so
backward must know that, and the host cannot read the tape without waiting for the GPU. A tape is
therefore an odd number of TAPE_UNITs under TF32, and an even number otherwise.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .dense.launcher import DenseLauncher
from .probe import VOTE_BYTES
from .runtime.jit import larger, round_up, smaller
from .runtime.job import Job
from .sparse.launcher import SparseLauncher

TAPE_UNIT = 256


class Candidate(NamedTuple):
    """A plan of the dense algorithm that may serve a layer, for some numbers of rows.

    Attributes:
        dense: The plan.
        uses_dense: The indicator that it suits the job's rows.
        uses_sparse: The indicator that the sparse algorithm is then launched too.
    """

    dense: DenseLauncher
    uses_dense: int
    uses_sparse: int


def tape_bytes(job: Job, candidates: Sequence[Candidate]) -> int:
    """Return the size of a job's tape, which is 0 if nothing is saved.

    Args:
        job: The call. Its number of rows may be symbolic.
        candidates: The first that suits the rows is taken, or else the sparse algorithm alone.
    """
    needed = SparseLauncher(job).tape_bytes
    for dense, uses_dense, uses_sparse in reversed(candidates):
        # Only one algorithm does any work, so they share the bytes, even of a tape that is not
        # saved. The probe's votes come last.
        sparse_bytes = uses_sparse * dense.sparse_beside.tape_bytes
        shared = round_up(larger(sparse_bytes, dense.tape_bytes), VOTE_BYTES) + VOTE_BYTES
        needed = _select(uses_dense, shared, needed)

    even_size = round_up(needed, 2 * TAPE_UNIT)
    if not job.allows_tf32:
        return even_size
    has_tape = smaller(1, needed)
    return even_size + TAPE_UNIT * has_tape


def was_written_under_tf32(size: int) -> bool:
    """Return whether the forward that saved a tape of this many bytes, not 0, allowed TF32."""
    return size // TAPE_UNIT % 2 == 1


def _select(indicator: int, if_one: int, if_zero: int) -> int:
    """Return one of two sizes, with no branch."""
    return larger(indicator * if_one, (1 - indicator) * if_zero)
