"""Compile the GPU workloads for sm_90, print each kernel's counts, and fail if one passes a limit.

This needs no GPU, and times nothing.
"""

import argparse
import math
import re
from pathlib import Path

import pandas as pd
import torch
import triton
from measuring import workloads
from measuring.workloads import Workload

from tel_triton.bench import results
from tel_triton.bench.cli import files
from tel_triton.bench.cli.errors import reporting
from tel_triton.bench.methods import precision
from tel_triton.bench.offline import SHARED_BYTES, Binary, compile_launches, meta_problem
from tel_triton.bench.results import Row

ARCHITECTURE = "sm_90"
DTYPES = ("float32", "tf32", "bfloat16")

# The kernel for plain matrix products.
MATMUL_KERNEL = "matmul_kernel"
DENSE_KERNELS = ("dense_forward_kernel", "dense_backward_kernel")

# No other kernel may spill. The forward kernels do because their registers are capped, so that a
# multiprocessor holds more programs.
MOST_STACK_BYTES = {
    "dense_forward_kernel": 16,
    "dense_backward_kernel": 112,
    MATMUL_KERNEL: 32,
    "sparse_forward_kernel": 32,
    "sparse_backward_kernel": 64,
}
MOST_INSTRUCTIONS = {
    "dense_forward_kernel": 2200,
    "dense_backward_kernel": 4100,
    "sparse_forward_kernel": 1200,
    "sparse_backward_kernel": 2900,
}
# In full float32 the dense algorithm takes twice the products, on operands half as large again.
FLOAT32_MOST_STACK_BYTES = MOST_STACK_BYTES | {
    "dense_forward_kernel": 48,
    "dense_backward_kernel": 400,
}
FLOAT32_MOST_INSTRUCTIONS = MOST_INSTRUCTIONS | {
    "dense_forward_kernel": 2500,
    "dense_backward_kernel": 5100,
}
# The kernels that are known to pass those limits, by workload and dtype. Each is held to about what
# it takes, so that it cannot get worse unseen.
KNOWN_STACK_BYTES = {
    ("many-trees", "float32", "dense_forward_kernel"): 64,
    ("uneven", "float32", "sparse_backward_kernel"): 176,
    ("soft-16", "float32", "dense_backward_kernel"): 616,
    ("ffn", "bfloat16", MATMUL_KERNEL): 280,
}
KNOWN_INSTRUCTIONS = {
    ("uneven", "float32", "sparse_backward_kernel"): 4100,
    ("ffn", "bfloat16", "sparse_backward_kernel"): 3200,
    # The middle tier of a compact plan also numbers the visits.
    ("very-deep", "float32", "dense_forward_kernel"): 2700,
    ("soft-14", "float32", "dense_forward_kernel"): 2700,
    ("very-deep", "tf32", "dense_forward_kernel"): 2300,
    ("soft-14", "tf32", "dense_forward_kernel"): 2300,
    ("soft-16", "tf32", "dense_forward_kernel"): 2300,
}
# In float32, these workloads' operands leave no shared memory for a second program.
FLOAT32_WITH_ONE_PROGRAM = ("head", "uneven")
# A kernel with more atomic additions than this must have some that are 16 bytes wide.
MOST_NARROW_ATOMICS = 8

# An atomic addition to global memory. The atomics that set flags are not additions.
ATOMIC_ADD = re.compile(r"(RED|ATOM)G\S*\.ADD")
# A *loose wait* lets at least one tensor-core product stay in flight.
LOOSE_WAIT = re.compile(r"wgmma\.wait_group\S* [1-9]")


def compile_workload(workload: Workload, dtype: str) -> list[Row]:
    """Return a row of counts for each kernel of the workload's forward and backward pass."""
    with precision(dtype) as torch_dtype:
        problem = meta_problem(workload.shape, torch_dtype)
        binaries = compile_launches(problem, "triton", ARCHITECTURE)
    return [{"workload": workload.name, "dtype": dtype} | _counts(binary) for binary in binaries]


def _counts(binary: Binary) -> Row:
    atomics = [opcode for opcode in binary.opcodes if ATOMIC_ADD.match(opcode)]
    return {
        "kernel": binary.name,
        "registers": binary.registers,
        "stack_bytes": binary.stack_bytes,
        "shared_bytes": binary.shared_bytes,
        "instructions": len(binary.opcodes),
        "wgmma": sum(opcode.startswith("HGMMA") for opcode in binary.opcodes),
        "loose_waits": len(LOOSE_WAIT.findall(binary.assembly)),
        "atomics": len(atomics),
        "atomics_of_16_bytes": sum("x4" in opcode for opcode in atomics),
        "triton": triton.__version__,
    }


def faults(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return, for each kind of fault, the rows of the table that have it. There may be none."""
    is_float32 = table["dtype"] == "float32"
    is_dense = table.kernel.isin(DENSE_KERNELS)

    cases = table[["workload", "dtype", "kernel"]].apply(tuple, axis=1)

    def limits(
        usual: dict[str, int], in_float32: dict[str, int], known: dict[tuple[str, str, str], int]
    ) -> pd.Series:
        """Each row's limit. It is NaN for a kernel that has none."""
        by_kernel = table.kernel.map(in_float32).where(is_float32, table.kernel.map(usual))
        return cases.map(lambda case: known.get(case, math.nan)).fillna(by_kernel)

    most_stack_bytes = limits(MOST_STACK_BYTES, FLOAT32_MOST_STACK_BYTES, KNOWN_STACK_BYTES)
    most_instructions = limits(MOST_INSTRUCTIONS, FLOAT32_MOST_INSTRUCTIONS, KNOWN_INSTRUCTIONS)
    has_loose_wait = is_dense & (table.loose_waits > 0)
    is_alone = is_dense & (2 * table.shared_bytes > SHARED_BYTES[ARCHITECTURE])
    may_be_alone = is_float32 & table.workload.isin(FLOAT32_WITH_ONE_PROGRAM)
    has_narrow_atomics = (table.atomics > MOST_NARROW_ATOMICS) & (table.atomics_of_16_bytes == 0)
    return {
        "spills": table[table.stack_bytes > most_stack_bytes.fillna(0)],
        "too long": table[table.instructions > most_instructions],
        "no tensor cores": table[(table.kernel == MATMUL_KERNEL) & (table.wgmma == 0)],
        "a product still in flight, which some releases of ptxas get wrong": table[has_loose_wait],
        "no room for a second program": table[is_alone & ~may_be_alone],
        "narrow atomics": table[has_narrow_atomics],
    }


@reporting("compiled.py")
def main(argv: list[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--dtype", choices=DTYPES, action="append", help="default: all")
    options = parser.parse_args(argv)
    if options.csv:
        files.check_folder(options.csv.parent, [options.csv.name])

    rows = []
    for dtype in options.dtype or DTYPES:
        for workload in workloads.GPU:
            rows += compile_workload(workload, dtype)
    table = pd.DataFrame(rows)
    print(table.to_string(index=False))
    if options.csv:
        results.write(options.csv, rows, torch.device("cpu"))

    complaints = []
    for fault, kernels in faults(table).items():
        if len(kernels):
            complaints.append(f"{fault}:\n{kernels.to_string(index=False)}")
    if complaints:
        raise SystemExit("\n".join(complaints))


if __name__ == "__main__":
    main()
