"""Try tile settings, one change at a time, and add the times to OUT/sweep.csv.

Each candidate is checked against float64 before it is timed, in a process of its own: a miscompiled tile
may give wrong gradients, or spoil the CUDA context for whatever runs after it.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import results
import workloads

from tel_triton.bench.measure import Method, measure

SPARSE, DENSE = "triton_sparse", "triton_dense"
WORKLOADS = {SPARSE: ("deep", "very deep"), DENSE: ("many trees", "all soft")}
CANDIDATES: list[tuple[tuple[str, ...], dict[str, int]]] = [
    ((SPARSE, DENSE), {}),
    *(((SPARSE,), {"walk_rows": rows, "walk_warps": warps}) for rows, warps in [(8, 1), (16, 2), (16, 4), (8, 4)]),
    *(
        ((DENSE,), {"forward_rows": rows, "forward_warps": warps})
        for rows, warps in [(64, 2), (32, 4), (64, 4), (128, 4)]
    ),
    *(
        ((DENSE,), {"backward_rows": rows, "backward_warps": warps})
        for rows, warps in [(16, 2), (32, 4), (64, 4), (64, 8)]
    ),
    *(((DENSE,), {"dense_chunk": chunk}) for chunk in (16, 64)),
    *(((SPARSE, DENSE), {"programs": programs}) for programs in (1024, 4096, 8192)),
]
SECONDS_EACH = 150


def try_candidate(out: Path, candidate: int, only_compile: bool, is_rehearsal: bool) -> None:
    backends, changes = CANDIDATES[candidate]
    device = results.pick_device(is_rehearsal)
    from tel_triton.kernels import tiles  # only now is it settled whether Triton interprets

    labels = {"changes": json.dumps(changes), "table_key": tiles.table_key(device)}
    rows = []
    with patch.object(tiles, "settings_for", lambda _: tiles.Settings(**changes)):
        for backend in backends:
            for workload in (each for each in workloads.GPU if each.workload in WORKLOADS[backend]):
                case = (workload.tiny() if is_rehearsal else workload).case(device)
                if only_compile:
                    Method(case, backend).forward_backward()
                    continue
                measured = measure(case, [backend], ["forward_backward"], 0 if is_rehearsal else 0.2, most_seconds=5)
                rows += [labels | {"workload": workload.workload} | row for row in measured]
    if rows:
        results.record(out / "sweep.csv", rows, device, is_rehearsal, ["changes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="tiny, in the interpreter")
    parser.add_argument("--candidate", type=int, help="only this one, in this process")
    parser.add_argument("--only-compile", action="store_true")
    arguments = parser.parse_args()
    if arguments.candidate is not None:
        return try_candidate(arguments.out, arguments.candidate, arguments.only_compile, arguments.rehearse)

    def succeeds(candidate: int, *flags: str) -> bool:
        try:
            command = [sys.executable, *sys.argv, f"--candidate={candidate}", *flags]
            return subprocess.run(command, timeout=SECONDS_EACH, check=False).returncode == 0
        except subprocess.TimeoutExpired:
            return False

    candidates = [0, 8] if arguments.rehearse else list(range(len(CANDIDATES)))
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # compiling takes most of the time, and needs no quiet
        compiled = list(pool.map(lambda candidate: succeeds(candidate, "--only-compile"), candidates))
    for candidate, is_compiled in zip(candidates, compiled, strict=True):
        print(
            CANDIDATES[candidate][1] or "defaults",
            "ran" if is_compiled and succeeds(candidate) else "FAILED",
            flush=True,
        )
    raise SystemExit(not compiled[0])


if __name__ == "__main__":
    main()
