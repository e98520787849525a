"""Check one candidate for the kernels' settings against float64, and add its times to sweep.csv.

`run_gpu.py --stage sweep` compiles all the candidates side by side, and then tries each in a
process of its own. That is because a miscompiled kernel may give wrong gradients, or spoil the CUDA
context for whatever runs after it. The times are under TF32, for which the default settings were
chosen.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from measuring import rehearsal, workloads
from measuring.candidates import CANDIDATES, WORKLOADS, Candidate

from tel_triton.bench.cli.errors import reporting
from tel_triton.bench.measure import measure
from tel_triton.bench.methods import Case, Method, precision

SECONDS_EACH = 0.2


def try_candidate(out: Path, candidate: Candidate, only_compile: bool, is_rehearsal: bool) -> bool:
    """Run the candidate's workloads with its settings in place of the library's.

    Args:
        out: The folder of sweep.csv.
        candidate: The settings to try.
        only_compile: Run each workload once to fill Triton's cache, and write nothing.
        is_rehearsal: Use tiny sizes and no GPU.

    Returns:
        Whether it was accurate, and was timed, on every workload.
    """
    # These need Triton, which the rest of the module does not.
    from tel_triton.kernels.runtime import job
    from tel_triton.kernels.runtime.device import current_gpu

    labels = {"changes": json.dumps(candidate.changes), "table_key": job.table_key(current_gpu())}
    settings = job.Settings(**candidate.changes)
    seconds_each = 0 if is_rehearsal else SECONDS_EACH
    rows = []
    with patch.object(job, "settings_for", lambda _: settings), precision("tf32"):
        for backend, workload, case in _cases(candidate, is_rehearsal):
            if only_compile:
                Method(case, backend).forward_backward()
                continue
            for row in measure(case, [backend], ["forward_backward"], seconds_each):
                rows.append(labels | {"workload": workload} | row)
    if rows:
        rehearsal.record(out / "sweep.csv", rows, is_rehearsal, key=["changes"])
    return all(row["status"] == "ok" for row in rows)


def _cases(candidate: Candidate, is_rehearsal: bool) -> Iterator[tuple[str, str, Case]]:
    """Each backend that the candidate affects, with each of its workloads' names and tensors."""
    device = rehearsal.pick_device(is_rehearsal)
    for backend in candidate.backends:
        for name in WORKLOADS[backend]:
            workload = workloads.find(name, workloads.GPU)
            if is_rehearsal:
                workload = workload.tiny()
            yield backend, name, workload.case(device)


@reporting("sweep.py")
def main(argv: list[str] | None = None) -> None:
    """Run the command. It fails unless the candidate was timed on every workload."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--candidate", type=int, choices=range(len(CANDIDATES)), required=True)
    parser.add_argument(
        "--only-compile", action="store_true", help="fill Triton's cache; write nothing"
    )
    parser.add_argument("--rehearse", action="store_true", help=rehearsal.HELP)
    options = parser.parse_args(argv)
    rehearsal.check_triton_runs(options.rehearse)
    if not options.only_compile:
        rehearsal.check_can_record(options.out / "sweep.csv", options.rehearse)

    candidate = CANDIDATES[options.candidate]
    if not try_candidate(options.out, candidate, options.only_compile, options.rehearse):
        raise SystemExit(f"{candidate.changes or 'the defaults'} failed; see sweep.csv")


if __name__ == "__main__":
    main()
