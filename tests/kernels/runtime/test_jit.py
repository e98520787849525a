"""What makes Triton compile a kernel again."""

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.jit import mangle_type

from tel_triton.kernels.dense.plan import SLOW_JOB_PATHS


def variant_of(launch):
    """Return what Triton keys a compiled kernel by.

    That is each dtype and constant, and the type of each number. Unless it is told otherwise, it is
    also whether a number is 1, and whether it is a multiple of 16.
    """
    kernel = launch.kernel
    # An interpreted kernel keeps its decorator's options in `kwargs`.
    unspecialised = getattr(kernel, "kwargs", vars(kernel))["do_not_specialize"]
    key = [kernel]
    for name, value in launch.arguments.items():
        is_number = name.islower() and type(value) in (int, float)
        if not is_number:
            key.append((name, value))
        elif name in unspecialised:
            key.append((name, mangle_type(value)))
        else:
            key.append((name, mangle_type(value), value == 1, value % 16 == 0))
    return tuple(key)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("backend", "depth"), [("triton", 4), ("triton", 8), ("triton", 10), ("triton_sparse", 8)]
)
def test_new_rows_trees_and_gammas_compile_nothing(backend, depth, dtype, dry_step, dry_launches):
    dry_step((64, 8, 2, 1, depth), backend, dtype, gamma=1.0)
    dry_step((64, 8, 2, 2, depth), backend, dtype, gamma=1.0)
    # In full float32, a job this large also launches the probe and the sparse algorithm.
    if (backend, depth, dtype) == ("triton", 8, torch.float32):
        dry_step((SLOW_JOB_PATHS // 32, 8, 2, 32, depth), backend, dtype, gamma=1.0)
    first_variants = {variant_of(launch) for launch in dry_launches}

    for trees, rows in enumerate(range(65, 5000, 100), start=1):
        dry_step((rows, 8, 2, trees, depth), backend, dtype, gamma=trees / 7)
    assert {variant_of(launch) for launch in dry_launches} == first_variants
