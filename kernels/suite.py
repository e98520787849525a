"""Time the backends against the baselines on random weights, and add to OUT/suite.csv.

The suite has four parts:
    targets    the automatic backend beside compiled dense PyTorch and the MLP, forward and backward
    backends   every step, on every backend and baseline
    map        the sparse algorithm against the dense one, over depth and gamma
    scaling    time and memory at ten times the rows, the trees and the features
"""

import argparse
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from measuring import floor, rehearsal, workloads
from measuring.workloads import Workload
from tqdm import tqdm

from tel_triton.bench import measure
from tel_triton.bench.cli.errors import reporting
from tel_triton.bench.cli.options import available_bytes, check_memory
from tel_triton.bench.methods import (
    BASELINES,
    DENSE_BASELINES,
    EIGHT_CALLS,
    MLP,
    PRECISIONS,
    STEPS,
    Case,
    precision,
)
from tel_triton.bench.results import Row
from tel_triton.dispatch import BACKENDS

PARTS = ("targets", "backends", "map", "scaling")
# A new row replaces the earlier rows that equal it in these columns.
KEY = ["part", "workload", "depth", "gamma", "dtype", "method"]
# How long to run each cell for, by type of device.
SECONDS_EACH = {"cuda": 0.25, "cpu": 0.5}
WORKLOADS_IN_A_REHEARSAL = 2
# Each method's training step has a copy of the tensors, their gradients and Adam's two moments.
CPU_COPIES = 7


class Platform(NamedTuple):
    """What the suite measures by default, on a GPU or on a CPU.

    Attributes:
        workloads: The workloads that have names.
        automatic: The backend that chooses between the two algorithms.
        algorithms: The backends that always take the sparse algorithm, and the dense one.
        map_base: The workload whose sizes the map has.
        scaling_bases: A sparse workload and a dense one, which the part "scaling" enlarges.
    """

    workloads: list[Workload]
    automatic: str
    algorithms: tuple[str, str]
    map_base: str
    scaling_bases: tuple[str, str]


GPU = Platform(
    workloads=workloads.GPU,
    automatic="triton",
    algorithms=("triton_sparse", "triton_dense"),
    # Its rows are wide. For narrow rows, the shape mostly decides which algorithm runs.
    map_base="head",
    scaling_bases=("deep", "all-soft"),
)
CPU = Platform(
    workloads=workloads.CPU,
    automatic="auto",
    algorithms=("cpu", "cpu_dense"),
    map_base="depth 4, gamma 1",
    scaling_bases=("depth 10, gamma 1", "depth 8, gamma 100"),
)


class Plan(NamedTuple):
    """What one part measures: each of these steps, of each method, on each workload."""

    workloads: list[Workload]
    methods: list[str]
    steps: list[str]


def plan_part(part: str, chosen: list[Workload], platform: Platform) -> Plan:
    """Plan one of `PARTS`. Any `chosen` workloads replace those that it would start from."""
    backends = [platform.automatic, *platform.algorithms]
    if part == "targets":
        methods = [platform.automatic, "dense_compiled", MLP]
        return Plan(chosen or platform.workloads, methods, ["forward_backward", EIGHT_CALLS])
    if part == "backends":
        return Plan(chosen or platform.workloads, [*backends, *BASELINES], [*STEPS, EIGHT_CALLS])
    if part == "map":
        base = chosen[0] if chosen else workloads.find(platform.map_base, platform.workloads)
        return Plan(workloads.sparsity_map(base), backends, ["forward_backward"])

    bases = chosen or [workloads.find(name, platform.workloads) for name in platform.scaling_bases]
    enlarged = [workload for base in bases for workload in workloads.tenfold(base)]
    return Plan(enlarged, [platform.automatic], ["forward_backward"])


def for_rehearsal(plan: Plan) -> Plan:
    """Keep a few workloads, and use the eager baseline.

    Compiling the baseline for a CPU would show nothing about a GPU.
    """
    methods = ["dense_eager" if name in DENSE_BASELINES else name for name in plan.methods]
    without_repeats = list(dict.fromkeys(methods))
    return Plan(plan.workloads[:WORKLOADS_IN_A_REHEARSAL], without_repeats, plan.steps)


def run_part(part: str, plan: Plan, options: argparse.Namespace) -> list[str]:
    """Run every workload in every precision, record or print the rows, and return the faults."""
    is_timed = not (options.check_only or options.only_compile)
    faults = []
    runs = list(product(options.dtype or ["float32"], plan.workloads))
    for dtype, workload in tqdm(runs, desc=part):
        rows = run_workload(workload, dtype, plan.methods, plan.steps, options)
        for row in rows:
            # A check that could not be made, as for lack of memory, has not passed.
            is_unchecked = options.check_only and row["status"] != "ok"
            if measure.is_fault(row) or is_unchecked:
                faults.append(f"{workload.name}, {dtype}, {row['method']}: {row['status']}")

        if is_timed:
            labels = {"part": part} | workload.columns(dtype)
            labelled = [labels | row for row in rows]
            rehearsal.record(options.out / "suite.csv", labelled, options.rehearse, KEY)
        else:
            for row in rows:
                print(workload.name, dtype, row)
    return faults


def run_workload(
    workload: Workload,
    dtype: str,
    methods: list[str],
    steps: list[str],
    options: argparse.Namespace,
) -> list[Row]:
    """Check, compile or time the methods on one workload, as the options ask."""
    device = rehearsal.pick_device(options.rehearse)
    workload = as_run(workload, options)
    # On a CPU, the system would kill the process without raising anything.
    if needed_bytes(workload, dtype, device) > available_bytes(device):
        return [{"method": name, "status": "too large"} for name in methods]

    with measure.recording_failure({}) as failure, precision(dtype) as torch_dtype:
        case = workload.case(device, torch_dtype)
        if options.check_only:
            return [measure.check(case, name) for name in methods if name not in BASELINES]
        if options.only_compile:
            return [measure.compile_steps(case, name, steps) for name in methods]
        seconds_each = 0 if options.rehearse else SECONDS_EACH[device.type]
        return time_case(case, methods, steps, seconds_each)
    # This is reached only after a failure outside any one method, as in making the tensors.
    return [{"method": name} | failure for name in methods]


def as_run(workload: Workload, options: argparse.Namespace) -> Workload:
    """Return the workload at the sizes that a rehearsal or a check gives it."""
    if options.rehearse:
        return workload.tiny()
    if options.check_only:
        return workload.shortened()
    return workload


def needed_bytes(workload: Workload, dtype: str, device: torch.device) -> int:
    """Return the memory without which the workload is not tried. A full GPU raises by itself."""
    copies = CPU_COPIES if device.type == "cpu" else 1
    return copies * workload.least_bytes(dtype)


def check_before_work(
    chosen: list[Workload], platform: Platform, options: argparse.Namespace
) -> None:
    """Raise a `CommandError` if a shape of the user's cannot fit, or its results cannot be kept."""
    device = rehearsal.pick_device(options.rehearse)
    own_shapes = [workload for workload in chosen if workload not in platform.workloads]
    for workload, dtype in product(own_shapes, options.dtype or ["float32"]):
        needed = needed_bytes(as_run(workload, options), dtype, device)
        check_memory(needed, device, f"--workload {workload.name}")
    if options.rehearse:
        rehearsal.check_triton_runs(is_rehearsal=True)
    if not (options.check_only or options.only_compile):
        rehearsal.check_can_record(options.out / "suite.csv", options.rehearse)


def time_case(case: Case, methods: list[str], steps: list[str], seconds_each: float) -> list[Row]:
    """Return the rows of `measure.measure`, with the nodes reached and each step's floor."""
    reached = floor.reach(case)
    inputs_mb = sum(tensor.nbytes for tensor in case.tensors) / 1e6
    case_columns = reached._asdict() | {"inputs_mb": inputs_mb}
    # The floors come after all the timings, since the first one measures the device.
    rows = [case_columns | row for row in measure.measure(case, methods, steps, seconds_each)]
    for row in rows:
        if row["status"] == "ok" and row["method"] != MLP:
            row |= floor.floor(case, reached, row["step"])
            row["share_of_floor"] = row["floor_ms"] / row["median_ms"]
    return rows


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's options."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--part", choices=PARTS, action="append", help="default: all, or with --workload, backends"
    )
    parser.add_argument(
        "--workload",
        action="append",
        default=[],
        help="a name, or any B,p,k,T,depth,gamma; default: the device's",
    )
    parser.add_argument(
        "--dtype", choices=PRECISIONS, action="append", default=[], help="default: float32"
    )
    parser.add_argument(
        "--method",
        choices=(*BACKENDS, *BASELINES),
        action="append",
        default=[],
        help="default: the part's",
    )
    parser.add_argument(
        "--check-only",
        action="store_true",
        help="compare with float64 on fewer rows and trees; write nothing",
    )
    parser.add_argument(
        "--only-compile", action="store_true", help="fill the compilers' caches; write nothing"
    )
    parser.add_argument("--rehearse", action="store_true", help=rehearsal.HELP)
    return parser


@reporting("suite.py")
def main(argv: list[str] | None = None) -> None:
    """Run the command. It fails if the library raised or was inaccurate anywhere."""
    parser = build_parser()
    options = parser.parse_args(argv)
    platform = GPU if options.rehearse or torch.cuda.is_available() else CPU
    try:
        chosen = [workloads.find(text, platform.workloads) for text in options.workload]
    except ValueError as error:
        parser.error(f"argument --workload: {error}")
    asks_for_triton = any(name.startswith("triton") for name in options.method)
    if platform is CPU and (asks_for_triton or "tf32" in options.dtype):
        parser.error("the Triton backends and tf32 need a GPU, or --rehearse")
    asks_for_cpu = any(name.startswith("cpu") for name in options.method)
    if asks_for_cpu and platform is GPU and not options.rehearse:
        parser.error("--method: to time a CPU backend, hide the GPU with CUDA_VISIBLE_DEVICES=''")
    check_before_work(chosen, platform, options)

    default_parts = ["backends"] if chosen or options.check_only else PARTS
    faults = []
    for part in options.part or default_parts:
        plan = plan_part(part, chosen, platform)
        if options.method:
            plan = plan._replace(methods=options.method)
        if options.rehearse:
            plan = for_rehearsal(plan)
        faults += run_part(part, plan, options)
    if faults:
        raise SystemExit("; ".join(faults))


if __name__ == "__main__":
    main()
