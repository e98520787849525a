"""Try one candidate for the tile settings, and add its times to OUT/sweep.csv. It is checked against float64 first.

`run_gpu.py --stage sweep` compiles all of `CANDIDATES` side by side, and then tries each in a process of its own: a
miscompiled tile may give wrong gradients, or spoil the CUDA context for whatever runs after it.
"""

import argparse
import json
from pathlib import Path
from unittest.mock import patch

import rehearsal
import workloads

from tel_triton.bench.measure import Method, measure

SPARSE, DENSE = "triton_sparse", "triton_dense"
WORKLOADS = {SPARSE: ("deep", "very-deep"), DENSE: ("many-trees", "all-soft")}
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


def try_candidate(out: Path, candidate: int, only_compile: bool, is_rehearsal: bool) -> bool:
    """Whether it was accurate, and was timed, on every workload."""
    from tel_triton.kernels import tiles  # the runner reads CANDIDATES, and must not depend on the kernels' health

    backends, changes = CANDIDATES[candidate]
    device = rehearsal.pick_device(is_rehearsal)
    labels = {"changes": json.dumps(changes), "table_key": tiles.table_key(device)}
    rows = []
    with patch.object(tiles, "settings_for", lambda _: tiles.Settings(**changes)):
        for backend in backends:
            for workload in (workloads.find(name, workloads.GPU) for name in WORKLOADS[backend]):
                case = (workload.tiny() if is_rehearsal else workload).case(device)
                if only_compile:
                    Method(case, backend).forward_backward()
                    continue
                measured = measure(case, [backend], ["forward_backward"], 0 if is_rehearsal else 0.2)
                rows += [labels | {"workload": workload.workload} | row for row in measured]
    if rows:
        rehearsal.record(out / "sweep.csv", rows, is_rehearsal, ["changes"])
    return all(row["status"] == "ok" for row in rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--candidate", type=int, choices=range(len(CANDIDATES)), required=True)
    parser.add_argument("--only-compile", action="store_true", help="fill Triton's cache; write nothing")
    parser.add_argument("--rehearse", action="store_true", help=rehearsal.HELP)
    options = parser.parse_args(argv)
    if not try_candidate(options.out, options.candidate, options.only_compile, options.rehearse):
        raise SystemExit(f"{CANDIDATES[options.candidate][1] or 'the defaults'} failed; see sweep.csv")


if __name__ == "__main__":
    main()
