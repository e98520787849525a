"""What a GPU run does, most valuable first."""

import sys
from pathlib import Path
from typing import NamedTuple

import sweep
import workloads
from jobs import Job

from tel_triton.bench import speed

DTYPES = ("float32", "bfloat16")
# The experiments' tests import packages that a bare machine lacks. Any other such file fails, but stops nothing.
PYTEST = (
    "-m pytest -v --tb=short --continue-on-collection-errors --ignore=tests/experiments --ignore=tests/paper_figures"
)


class Stage(NamedTuple):
    jobs: list[Job]
    workers: int = 1  # whatever is timed runs alone
    least_seconds: float = 30  # with less left, it waits for the next command; a guess


def plan(results: Path, scratch: Path, launcher: list[str], cores: int, is_rehearsal: bool) -> dict[str, Stage]:
    """Results go to `results`, and what warm-ups write to `scratch`. Python is started by `launcher`."""
    rehearse, names = ["--rehearse"] * is_rehearsal, [each.workload for each in workloads.GPU]
    small_cases = [*launcher, "kernels/small_cases.py"]
    if is_rehearsal:
        names = names[:1]

    def script(name: str, *options: str) -> list[str]:
        return [*launcher, f"kernels/{name}.py", str(results), *options, *rehearse]

    def suite(job: str, *options: str, chosen: list[str]) -> Job:
        each = [f"--workload={name}" for name in chosen]
        warm_ups = [script("suite", *options, one, "--only-compile") for one in each]
        return Job(job, script("suite", *options, *each), warm_ups)

    def tests(stage: str, marks: str, shards: int, *options: str) -> list[Job]:
        python = [sys.executable] if "--collect-only" in options else launcher
        command = [*python, *PYTEST.split(), "-m", marks, *options]
        return [Job(f"{stage}-{shard}", [*command, f"--shard={shard}/{shards}"]) for shard in range(shards)]

    def main_job(out: Path, *options: str) -> list[str]:
        return [*launcher, "-m", "tel_triton", "speed", f"--out={out}", *options]

    checks = [
        Job(f"check-{name}-{dtype}", script("suite", "--check-only", f"--workload={name}", f"--dtype={dtype}"))
        for name in names
        for dtype in DTYPES
    ]
    targets = [suite(f"targets-{dtype}", "--part=targets", f"--dtype={dtype}", chosen=names) for dtype in DTYPES]
    backends = [
        suite(f"backends-{name}-{dtype}", "--part=backends", f"--dtype={dtype}", chosen=[name])
        for dtype in DTYPES
        for name in names
    ]
    candidates = [
        Job(f"sweep-{index}", command := script("sweep", f"--candidate={index}"), [[*command, "--only-compile"]], 120)
        for index in range(2 if is_rehearsal else len(sweep.CANDIDATES))
    ]
    # At each depth the suite compiles the baseline at full size, and a short run of the main job our own kernels.
    (rows, trees), depths = speed.DEFAULT_SIZES["cuda"], speed.FULL.depths
    shapes = [f"--workload={rows},64,10,{trees},{depth},1" for depth in depths]  # digits: 64 features, 10 classes
    warm_ups = [script("suite", shape, "--method=dense_compiled", "--only-compile") for shape in shapes]
    for depth in depths:
        point = "--depths=", "--gammas=1", f"--gamma-depth={depth}", f"--rows={min(rows, 2**20 >> depth)}"  # in 5 GB
        warm_ups.append(main_job(scratch / str(depth), "--quick", *point))
    # Without its cache, PyTorch gives each tensor an allocation of its own, whose bounds the sanitizer knows.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"]
    sanitizers = [Job(tool, [*sanitizer, f"--tool={tool}", *small_cases]) for tool in ("memcheck", "racecheck")]
    stages = {
        "check": Stage([Job("check-small-cases", small_cases), *checks], cores),
        "targets": Stage(targets),
        "rates": Stage([Job("rates", script("rates"))]),
        # With its warm-ups it must end inside one command, or every later command would start it again.
        "speed": Stage([Job("speed", main_job(results), warm_ups, 390)], least_seconds=330),
        "sanitizer": Stage(sanitizers, 2, least_seconds=90),
        "sweep": Stage(candidates, least_seconds=60),
        "tests": Stage(tests("tests", "kernels and not gpu", 48), cores, least_seconds=90),
        "gpu-tests": Stage(tests("gpu-tests", "gpu", 3), 3, least_seconds=90),  # a few take 20 GB each
        "map": Stage([suite("map", "--part=map", chosen=names[:1])], least_seconds=120),
        "backends": Stage(backends, least_seconds=90),
        "scaling": Stage([Job("scaling", script("suite", "--part=scaling"))], least_seconds=60),
    }
    if is_rehearsal:  # what needs a GPU gives way to the nearest thing that does not
        stages |= {
            "speed": Stage(
                [Job("speed", main_job(results, "--quick", "--backend=triton", "--check-only"), most_seconds=540)]
            ),
            "sanitizer": Stage([Job("without-sanitizer", small_cases)]),
            "tests": Stage(tests("tests", "kernels and not gpu", 1, "-k", "test_all_sizes_one")),
            "gpu-tests": Stage(tests("gpu-tests", "gpu", 1, "--collect-only")),
        }
    return stages
