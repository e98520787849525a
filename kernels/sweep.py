"""Try one candidate for the kernels' settings, and add its times to OUT/sweep.csv. It is checked against float64 first.

`run_gpu.py --stage sweep` compiles all of `CANDIDATES` side by side, and then tries each in a process of its own: a
miscompiled kernel may give wrong gradients, or spoil the CUDA context for whatever runs after it.
The times are under TF32, for which the default settings were chosen.
"""

import argparse
import json
from pathlib import Path
from unittest.mock import patch

import rehearsal
import workloads

from tel_triton.bench.measure import Method, measure, precision

SPARSE, DENSE = "triton_sparse", "triton_dense"
WORKLOADS = {SPARSE: ("very-deep", "transformer"), DENSE: ("many-trees", "deep", "middle")}
CHOICES: dict[str, dict[str, tuple[int, ...]]] = {
    SPARSE: {"walk_rows": (8, 16), "walk_programs": (4, 16)},
    DENSE: {"block_programs": (2, 8), "list_step": (4, 8, 32)},
}
CANDIDATES: list[tuple[tuple[str, ...], dict[str, int]]] = [((SPARSE, DENSE), {})]
CANDIDATES += [
    ((backend,), {name: value})
    for backend in CHOICES
    for name, values in CHOICES[backend].items()
    for value in values
]


def try_candidate(out: Path, candidate: int, only_compile: bool, is_rehearsal: bool) -> bool:
    """Whether it was accurate, and was timed, on every workload."""
    from tel_triton.kernels.runtime import (
        job,  # the runner reads CANDIDATES, and must not depend on the kernels' health
    )
    from tel_triton.kernels.runtime.device import current_gpu

    backends, changes = CANDIDATES[candidate]
    device = rehearsal.pick_device(is_rehearsal)
    labels = {"changes": json.dumps(changes), "table_key": job.table_key(current_gpu())}
    rows = []
    with patch.object(job, "settings_for", lambda _: job.Settings(**changes)), precision("tf32"):
        for backend in backends:
            for workload in (workloads.find(name, workloads.GPU) for name in WORKLOADS[backend]):
                case = (workload.tiny() if is_rehearsal else workload).case(device)
                if only_compile:
                    Method(case, backend).forward_backward()
                    continue
                measured = measure(
                    case, [backend], ["forward_backward"], 0 if is_rehearsal else 0.2
                )
                rows += [labels | {"workload": workload.workload} | row for row in measured]
    if rows:
        rehearsal.record(out / "sweep.csv", rows, is_rehearsal, ["changes"])
    return all(row["status"] == "ok" for row in rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--candidate", type=int, choices=range(len(CANDIDATES)), required=True)
    parser.add_argument(
        "--only-compile", action="store_true", help="fill Triton's cache; write nothing"
    )
    parser.add_argument("--rehearse", action="store_true", help=rehearsal.HELP)
    options = parser.parse_args(argv)
    if not try_candidate(options.out, options.candidate, options.only_compile, options.rehearse):
        raise SystemExit(
            f"{CANDIDATES[options.candidate][1] or 'the defaults'} failed; see sweep.csv"
        )


if __name__ == "__main__":
    main()
