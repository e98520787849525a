"""Check what the compiler makes of the GPU workloads on sm_90. Needs no GPU, and times nothing."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import triton
import workloads
from workloads import Workload

from tel_triton.bench.offline import compile_launches, meta_problem
from tel_triton.kernels import tiles
from tel_triton.problem import Shape

MOST_STACK_BYTES = 64
MOST_WALK_INSTRUCTIONS = 50  # for a row and turn, forward and backward together, at 64 features


def describe(workload: Workload, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    problem = meta_problem(Shape(*workload[1:6]), dtype)
    plan = tiles.plan(problem.shape, True, False, tiles.settings_for(problem.x.device))
    # The rows or (row, node) pairs in one pass through each kernel's main loop.
    units = {"sparse_forward": plan.walk.rows, "sparse_backward": plan.walk.rows}
    units |= {"dense_forward": 64 * plan.dense_forward.rows, "dense_backward": 64 * plan.dense_backward.rows}
    binaries = compile_launches(problem, "triton", 90)
    if not any(binary.name == "sparse_forward" for binary in binaries):
        binaries += compile_launches(problem, "triton_sparse", 90)
    for binary in binaries:
        loads = [opcode for opcode in binary.opcodes if opcode.startswith("LDG")]
        yield {
            "workload": workload.workload,
            "features": workload.features,
            "dtype": str(dtype).removeprefix("torch."),
            "kernel": binary.name,
            "registers": binary.registers,
            "stack_bytes": binary.stack_bytes,
            "shared_bytes": binary.shared_bytes,
            "loop_instructions_per_unit": round(len(binary.loop) * binary.warps / units[binary.name], 2)
            if binary.name in units
            else None,
            "tensor_core_instructions": sum(opcode.startswith(("HMMA", "HGMMA")) for opcode in binary.opcodes),
            "wgmma_instructions": sum(opcode.startswith("HGMMA") for opcode in binary.opcodes),
            "loads": len(loads),
            "loads_of_16_bytes": sum(".128" in opcode for opcode in loads),
            "triton": triton.__version__,
        }


def faults(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    walks, dense = table[table.kernel.str.startswith("sparse")], table[table.kernel.str.startswith("dense")]
    turn = walks.groupby(["workload", "dtype"]).loop_instructions_per_unit.transform("sum")
    # Beside the rows there are scalars to load: gamma, the votes, and a bias or two for each thread's columns.
    rows_in_float32 = table[(table.dtype == "float32") & (table.kernel != "route")]
    return {
        "spills": table[(table.kernel != "dense_backward") & (table.stack_bytes > MOST_STACK_BYTES)],
        "a long turn": walks[(walks.features == 64) & (turn > MOST_WALK_INSTRUCTIONS)],
        "no tensor cores": dense[dense.tensor_core_instructions == 0],
        "narrow loads": rows_in_float32[rows_in_float32.loads_of_16_bytes < rows_in_float32.loads / 2],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], action="append", help="default: both")
    arguments = parser.parse_args()
    dtypes = [getattr(torch, name) for name in arguments.dtype or ("float32", "bfloat16")]
    table = pd.DataFrame(row for dtype in dtypes for workload in workloads.GPU for row in describe(workload, dtype))
    print(table.to_string(index=False))
    if arguments.csv:
        table.to_csv(arguments.csv, index=False)
    found = [f"{fault}:\n{rows.to_string(index=False)}" for fault, rows in faults(table).items() if len(rows)]
    raise SystemExit("\n".join(found) or None)


if __name__ == "__main__":
    main()
