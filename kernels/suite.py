"""Microbenchmarks of every backend against the dense baseline, added to OUT/suite.csv."""

import argparse
from pathlib import Path

import floor
import rehearsal
import torch
import workloads
from tqdm import tqdm
from workloads import Workload

from tel_triton.bench import measure
from tel_triton.bench.measure import BASELINES, STEPS, Case
from tel_triton.bench.results import Row
from tel_triton.dispatch import BACKENDS

PARTS = ("targets", "backends", "map", "scaling")
KEY = ["part", "workload", "depth", "gamma", "dtype", "method"]


def plan(
    part: str, chosen: list[Workload], uses_triton: bool
) -> tuple[list[Workload], list[str], list[str]]:
    """The part's workloads, which start from those chosen if any are, and its methods and steps."""
    table = workloads.GPU if uses_triton else workloads.CPU
    backends = (
        ["triton", "triton_sparse", "triton_dense"] if uses_triton else ["auto", "cpu", "cpu_dense"]
    )
    if part == "targets":
        return chosen or table, [backends[0], "dense_compiled"], ["forward_backward"]
    if part == "backends":
        return chosen or table, [*backends, *BASELINES], list(STEPS)
    if part == "map":
        wide = (
            [workloads.find("head", table)] if uses_triton else table
        )  # on a GPU, shapes settle the narrow ones
        return workloads.sparsity_map((chosen or wide)[0]), backends, ["forward_backward"]
    sparse_and_dense = (
        ("deep", "all-soft") if uses_triton else ("depth 10, gamma 1", "depth 8, gamma 100")
    )
    bases = chosen or [workloads.find(name, table) for name in sparse_and_dense]
    return (
        [each for base in bases for each in workloads.tenfold(base)],
        backends[:1],
        ["forward_backward"],
    )


def timed(case: Case, methods: list[str], steps: list[str], seconds_each: float) -> list[Row]:
    reached = floor.reach(case)
    facts = reached._asdict() | {"inputs_mb": sum(tensor.nbytes for tensor in case.tensors) / 1e6}
    rows = [facts | row for row in measure.measure(case, methods, steps, seconds_each)]
    for row in rows:
        if row["status"] == "ok":
            row |= floor.floor(case, reached, row["step"])
            row["share_of_floor"] = row["floor_ms"] / row["median_ms"]
    return rows


def compiled(case: Case, name: str, steps: list[str]) -> Row:
    with measure.noting_failure({"method": name, "status": "ok"}) as row:
        for step in (
            steps if name != "dense_eager" else ()
        ):  # it has nothing to compile, and takes the most memory
            measure.Method(case, name).call(step)()
    return row


def run(
    workload: Workload,
    dtype: str,
    methods: list[str],
    steps: list[str],
    options: argparse.Namespace,
) -> list[Row]:
    device = rehearsal.pick_device(options.rehearse)
    with measure.noting_failure({}) as failure, measure.precision(dtype) as torch_dtype:
        if options.rehearse:
            workload = workload.tiny()
        case = (workload.shortened() if options.check_only else workload).case(device, torch_dtype)
        if options.check_only:
            return [measure.check(case, name) for name in methods if name not in BASELINES]
        if options.only_compile:
            return [compiled(case, name, steps) for name in methods]
        return timed(
            case, methods, steps, 0 if options.rehearse else 0.25 if device.type == "cuda" else 0.5
        )
    return [{"method": name} | failure for name in methods]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path)
    add("--part", choices=PARTS, action="append", help="default: all, or with --workload, backends")
    add(
        "--workload",
        action="append",
        default=[],
        help="a name, or any B,p,k,T,depth,gamma; default: the device's",
    )
    add("--dtype", choices=measure.TOLERANCES, action="append", default=[], help="default: float32")
    add(
        "--method",
        choices=(*BACKENDS, *BASELINES),
        action="append",
        default=[],
        help="default: the part's",
    )
    add(
        "--check-only",
        action="store_true",
        help="compare with float64 on fewer rows and trees; write nothing",
    )
    add("--only-compile", action="store_true", help="fill the compilers' caches; write nothing")
    add("--rehearse", action="store_true", help=rehearsal.HELP)
    options = parser.parse_args(argv)
    uses_triton, faults = options.rehearse or torch.cuda.is_available(), []
    try:
        chosen = [
            workloads.find(text, workloads.GPU if uses_triton else workloads.CPU)
            for text in options.workload
        ]
    except ValueError as error:
        parser.error(f"argument --workload: {error}")
    if not uses_triton and any(
        name.startswith(("triton", "tf32")) for name in options.method + options.dtype
    ):
        parser.error("the Triton backends and tf32 need a GPU, or --rehearse")
    is_timed = not (options.check_only or options.only_compile)
    for part in options.part or (["backends"] if chosen or options.check_only else PARTS):
        table, methods, steps = plan(part, chosen, uses_triton)
        methods = options.method or methods
        if options.rehearse:  # compiling the baseline for a CPU would show nothing about a GPU
            table, methods = (
                table[:2],
                [*dict.fromkeys(name.replace("compiled", "eager") for name in methods)],
            )
        for dtype, workload in tqdm(
            [(dtype, each) for dtype in options.dtype or ["float32"] for each in table], part
        ):
            rows = run(workload, dtype, methods, steps, options)
            for row in rows:
                if measure.is_fault(row) or (options.check_only and row["status"] != "ok"):
                    faults.append(f"{workload.workload}, {dtype}, {row['method']}: {row['status']}")
                if not is_timed:
                    print(workload.workload, dtype, row)
            if is_timed:
                labels = {"part": part, **workload._asdict(), "dtype": dtype}
                labels["target"] = labels.pop("targets").get(dtype)
                rehearsal.record(
                    options.out / "suite.csv", [labels | row for row in rows], options.rehearse, KEY
                )
    raise SystemExit("; ".join(faults) or None)


if __name__ == "__main__":
    main()
