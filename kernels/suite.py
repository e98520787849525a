"""Microbenchmarks of every backend against the dense baseline, added to OUT/suite.csv."""

import argparse
import traceback
from pathlib import Path
from typing import Any

import floor
import results
import torch
import workloads
from tqdm import tqdm
from workloads import Workload

from tel_triton.bench.measure import BASELINES, measure

PARTS = ("targets", "bfloat16", "map", "scaling")


def plan(part: str, uses_triton: bool) -> tuple[list[Workload], tuple[str, ...], tuple[str, ...]]:
    """The part's workloads, methods and steps."""
    table = workloads.GPU if uses_triton else workloads.CPU
    named = ("triton_sparse", "triton_dense") if uses_triton else ("cpu", "cpu_dense")
    if part == "map":
        return workloads.sparsity_map(table[0]), ("auto", *named), ("forward_backward",)
    if part == "scaling":  # one sparse workload and one dense
        bases = (table[0], table[3]) if uses_triton else (table[2], table[1])
        return [each for base in bases for each in workloads.tenfold(base)], ("auto",), ("forward_backward",)
    return table, ("auto", *named, *BASELINES), ("forward", "forward_backward", "training_step")


def measure_workload(
    workload: Workload,
    methods: tuple[str, ...],
    steps: tuple[str, ...],
    device: torch.device,
    dtype: torch.dtype,
    budget: float,
) -> list[dict[str, Any]]:
    case = workload.case(device, dtype)
    reached = floor.reach(case)
    facts = {
        "splits": reached.splits,
        "leaves": reached.leaves,
        "inputs_mb": sum(tensor.nbytes for tensor in case.tensors) / 1e6,
    }
    rows = [facts | row for row in measure(case, methods, steps, budget, most_seconds=5)]
    for row in rows:
        if row["status"] == "ok":
            row |= floor.floor(case, reached, row["step"])
            row["share_of_floor"] = row["floor_ms"] / row["median_ms"]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--part", choices=PARTS, action="append", help="default: all that the device has")
    parser.add_argument("--workload", action="append", help="only those of this name")
    parser.add_argument("--rehearse", action="store_true", help="the GPU's plan, tiny, in the interpreter")
    arguments = parser.parse_args()
    device = results.pick_device(arguments.rehearse)
    uses_triton, failed = device.type == "cuda" or arguments.rehearse, False
    for part in arguments.part or [part for part in PARTS if uses_triton or part != "bfloat16"]:
        table, methods, steps = plan(part, uses_triton)
        table = [each for each in table if each.workload in (arguments.workload or [each.workload])]
        budget, dtype = (1.0 if part == "targets" else 0.3, torch.bfloat16 if part == "bfloat16" else torch.float32)
        if arguments.rehearse:
            table, budget = [each.tiny() for each in table[:: 7 if part == "map" else 2]], 0
            methods = tuple(name for name in methods if name != "dense_compiled")
        for workload in tqdm(table, desc=part):
            try:
                rows = measure_workload(workload, methods, steps, device, dtype, budget)
            except Exception as error:  # the other workloads are still worth having
                traceback.print_exc()
                rows = [{"method": "auto", "status": f"failed: {type(error).__name__}"}]
            failed |= any(
                row["status"].startswith(("failed", "inaccurate")) for row in rows if row["method"] not in BASELINES
            )
            labels = {"part": part, **workload._asdict(), "dtype": str(dtype).removeprefix("torch.")}
            key = ["part", "workload", "depth", "gamma"]
            results.record(arguments.out / "suite.csv", [labels | row for row in rows], device, arguments.rehearse, key)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
