"""Everything worth running on a GPU, from a bare checkout with no network, most valuable first.

Each stage writes its results and a log to OUT as it goes, and is stopped after eight minutes. One that
fails does not stop the rest. Afterwards, `make adopt OUT=...` turns the results into the tile table.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 470
GPU_TESTS = [
    f"tests/test_{name}.py"
    for name in ("accuracy", "faults", "kernels", "gpu", "interface", "layer", "sparsity", "torch_stack")
]
# torch.compile takes the most time, twice for each workload, so a stage has only a few.
HALVES = ("deep", "many trees", "small"), ("all soft", "network head", "very deep", "out of dense reach")


def stages(out: Path, is_rehearsal: bool) -> dict[str, list[list[str]]]:
    """Each stage's commands, which run side by side."""
    python, rehearse = sys.executable, ["--rehearse"] * is_rehearsal
    shards = 1 if is_rehearsal else min(12, os.cpu_count() or 1)  # the tests' time goes on compiling
    tests = [python, "-m", "pytest", "-v", *GPU_TESTS, *(["-k", "test_all_sizes_one"] * is_rehearsal)]
    small_cases = [python, "kernels/small_cases.py"]
    sanitizers = [
        ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *small_cases]
        for tool in ("memcheck", "racecheck")
    ]

    def suite(part: str, names: tuple[str, ...] = ()) -> list[list[str]]:
        only = [f"--workload={name}" for name in names]
        return [[python, "kernels/suite.py", str(out), f"--part={part}", *only, *rehearse]]

    return {
        "tests": [[*tests, f"--shard={shard}/{shards}"] for shard in range(shards)],
        "targets-1": suite("targets", HALVES[0]),
        "targets-2": suite("targets", HALVES[1]),
        "map": suite("map"),
        "sweep": [[python, "kernels/sweep.py", str(out), *rehearse]],
        "warm-speed": [[python, "kernels/warm_speed.py", *rehearse]],
        "speed": [[python, "-m", "tel_triton", "speed", "--out", str(out), *(["--quick"] * is_rehearsal)]],
        "sanitizer": [small_cases] if is_rehearsal else sanitizers,
        "bfloat16-1": suite("bfloat16", HALVES[0]),
        "bfloat16-2": suite("bfloat16", HALVES[1]),
        "scaling": suite("scaling"),
        "report": [[python, "kernels/report.py", str(out)]],
    }


def run_stage(commands: list[list[str]], log: Path, environment: dict[str, str]) -> str:
    deadline, processes = time.monotonic() + STAGE_SECONDS, []
    try:
        with log.open("w") as file:
            for command in commands:
                processes.append(
                    subprocess.Popen(
                        command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
                    )
                )
        codes = [process.wait(max(0, deadline - time.monotonic())) for process in processes]
        return "FAILED" if any(codes) else "passed"
    except (subprocess.TimeoutExpired, FileNotFoundError) as error:
        return f"FAILED: {error}"
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    names = list(stages(Path(), False))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--stage", choices=names, action="append", help="default: all")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes in the interpreter, with no GPU")
    arguments = parser.parse_args()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    if arguments.rehearse:
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif subprocess.call([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]):
        parser.error("PyTorch sees no GPU; use --rehearse to try the stages without one")
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in arguments.stage or names:
        # Without its cache, PyTorch gives each tensor an allocation of its own, whose bounds the sanitizer knows.
        extra = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "sanitizer" else {}
        start = time.monotonic()
        verdict = run_stage(stages(out, arguments.rehearse)[name], out / f"{name}.log", environment | extra)
        print(f"{name}: {verdict} after {time.monotonic() - start:.0f} s; see {out / name}.log", flush=True)
        failed |= verdict != "passed"
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
