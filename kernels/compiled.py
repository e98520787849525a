"""Check what the compiler makes of the GPU workloads on sm_90. Needs no GPU, and times nothing."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import triton
import workloads
from workloads import Workload

from tel_triton.bench import measure, results
from tel_triton.bench.offline import SHARED_BYTES, compile_launches, meta_problem
from tel_triton.problem import Shape

PRECISIONS = ("float32", "tf32", "bfloat16")
# No other kernel may spill. The forward ones have their registers capped, for more programs on a multiprocessor.
MOST_STACK_BYTES = {
    "dense_forward_kernel": 16,
    "dense_backward_kernel": 112,
    "product": 32,
    "sparse_forward_kernel": 32,
    "sparse_backward_kernel": 64,
}
MOST_INSTRUCTIONS = {
    "dense_forward_kernel": 2200,
    "dense_backward_kernel": 4100,
    "sparse_forward_kernel": 1200,
    "sparse_backward_kernel": 2900,
}
# At full precision the blocks take twice the products, on operands that are half as large again.
FLOAT32_MOST_STACK_BYTES = MOST_STACK_BYTES | {
    "dense_forward_kernel": 48,
    "dense_backward_kernel": 400,
}
FLOAT32_MOST_INSTRUCTIONS = MOST_INSTRUCTIONS | {
    "dense_forward_kernel": 2500,
    "dense_backward_kernel": 5100,
}
FLOAT32_WITH_ONE_PROGRAM = ("head", "uneven")  # their operands leave a second program no room


def describe(workload: Workload, precision: str) -> Iterator[dict[str, Any]]:
    with measure.precision(precision) as dtype:
        binaries = compile_launches(meta_problem(Shape(*workload[1:6]), dtype), "triton", "sm_90")
    for binary in binaries:
        atomics = [
            opcode for opcode in binary.opcodes if re.match(r"(RED|ATOM)G\S*\.ADD", opcode)
        ]  # not the flags'
        yield {
            "workload": workload.workload,
            "dtype": precision,
            "kernel": binary.name,
            "registers": binary.registers,
            "stack_bytes": binary.stack_bytes,
            "shared_bytes": binary.shared_bytes,
            "instructions": len(binary.opcodes),
            "wgmma": sum(opcode.startswith("HGMMA") for opcode in binary.opcodes),
            "loose_waits": len(re.findall(r"wgmma\.wait_group\S* [1-9]", binary.assembly)),
            "atomics": len(atomics),
            "atomics_of_16_bytes": sum("x4" in opcode for opcode in atomics),
            "triton": triton.__version__,
        }


def faults(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    blocks = table[table.kernel.str.startswith("dense")]
    may_be_alone = (blocks.dtype == "float32") & blocks.workload.isin(FLOAT32_WITH_ONE_PROGRAM)

    def limits(usual: dict[str, int], in_float32: dict[str, int]) -> pd.Series:
        return table.kernel.map(in_float32).where(table.dtype == "float32", table.kernel.map(usual))

    return {
        "spills": table[
            table.stack_bytes > limits(MOST_STACK_BYTES, FLOAT32_MOST_STACK_BYTES).fillna(0)
        ],
        "too long": table[
            table.instructions > limits(MOST_INSTRUCTIONS, FLOAT32_MOST_INSTRUCTIONS)
        ],
        "no tensor cores": table[(table.kernel == "product") & (table.wgmma == 0)],
        "a product still in flight, which some releases of ptxas get wrong": blocks[
            blocks.loose_waits > 0
        ],
        "no room for a second program": blocks[
            (2 * blocks.shared_bytes > SHARED_BYTES["sm_90"]) & ~may_be_alone
        ],
        "narrow atomics": table[(table.atomics > 8) & (table.atomics_of_16_bytes == 0)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--dtype", choices=PRECISIONS, action="append", help="default: all")
    arguments = parser.parse_args()
    dtypes = arguments.dtype or PRECISIONS
    table = pd.DataFrame(
        row for dtype in dtypes for workload in workloads.GPU for row in describe(workload, dtype)
    )
    print(table.to_string(index=False))
    if arguments.csv:
        results.write(arguments.csv, table.to_dict("records"), torch.device("cpu"))
    found = [
        f"{fault}:\n{rows.to_string(index=False)}"
        for fault, rows in faults(table).items()
        if len(rows)
    ]
    raise SystemExit("\n".join(found) or None)


if __name__ == "__main__":
    main()
