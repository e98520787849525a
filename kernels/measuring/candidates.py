"""The changes to the kernels' settings that sweep.py tries.

This module imports no kernel, so the GPU run can still be planned if one of them is broken.
"""

from typing import NamedTuple

SPARSE = "triton_sparse"
DENSE = "triton_dense"

# By backend, the workloads on which its settings are judged.
WORKLOADS = {
    SPARSE: ("very-deep", "transformer"),
    DENSE: ("many-trees", "deep", "middle"),
}


class Candidate(NamedTuple):
    """One change to try.

    Attributes:
        backends: The backends that it affects.
        changes: Fields of the kernels' `Settings`, with the values that replace their defaults.
    """

    backends: tuple[str, ...]
    changes: dict[str, int]


CANDIDATES = [
    # The defaults, which the others are compared with.
    Candidate((SPARSE, DENSE), {}),
    Candidate((SPARSE,), {"walk_rows": 8}),
    Candidate((SPARSE,), {"walk_rows": 16}),
    Candidate((SPARSE,), {"walk_programs": 4}),
    Candidate((SPARSE,), {"walk_programs": 16}),
    Candidate((DENSE,), {"block_programs": 2}),
    Candidate((DENSE,), {"block_programs": 8}),
    Candidate((DENSE,), {"list_step": 4}),
    Candidate((DENSE,), {"list_step": 8}),
    Candidate((DENSE,), {"list_step": 32}),
]
