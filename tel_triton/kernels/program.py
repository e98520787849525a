"""What all the kernels share: their constants, and each program's part of the problem."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from ..problem import Gradients, Problem
from ..routing import HARD

# Sizes vary from call to call. Specialising on them would compile again for 1 and for multiples of 16.
launchable = triton.jit(do_not_specialize=["rows", "trees", "row_step", "step", "slab_bits"])
# Triton 3.10 will stop fusing multiplies and adds unless asked. Nothing here has a loop worth pipelining.
COMPILER_OPTIONS = {"enable_fp_fusion": True, "num_stages": 1}


def constants(problem: Problem) -> dict[str, int]:
    _, features, outputs, _, depth = problem.shape
    sizes = {"FEATURES": features, "OUTPUTS": outputs, "DEPTH": depth}
    return sizes | {"ROUTING": routing_code(problem), "SUM_TREES": problem.sum_trees} | COMPILER_OPTIONS


def routing_code(problem: Problem) -> int:
    if (code := (HARD if problem.routing == HARD.counting else problem.routing).code) is None:
        raise NotImplementedError(f"the Triton kernels do not take {problem.routing!r}")
    return code


def cdiv(size: int, step: int) -> int:
    """triton.cdiv goes through the compiler's front end, which takes microseconds."""
    return -(-size // step)


def exclusive_passes(gradients: Gradients) -> Iterator[Gradients]:
    """The deterministic backward's launches: one whose programs own rows, and one whose programs own trees."""
    if gradients.x is not None:
        yield Gradients(gradients.x, None, None, None)
    if any(gradient is not None for gradient in gradients[1:]):
        yield gradients._replace(x=None)


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled()


@triton.jit
def own_part(rows: tl.tensor, row_step: tl.tensor, size: tl.tensor, step: tl.tensor) -> tl.tuple:
    """This program's rows [first, stop), its trees or blocks [first, stop) of `size`, and their group's number.

    The grid has one axis, because the others end at 65,535. Neighbours share weights, which stay in cache.
    """
    row_groups = tl.cdiv(rows, row_step)
    first_row = tl.cast(tl.program_id(0) % row_groups, tl.int64) * row_step
    group = tl.cast(tl.program_id(0) // row_groups, tl.int64)
    return (
        first_row,
        tl.minimum(first_row + row_step, rows),
        group * step,
        tl.minimum((group + 1) * step, size),
        group,
    )
