"""What a GPU run does, most valuable first.

The main job, `tel-triton speed`, should end within five minutes of the start on an H100 with 16 cores. Nearly half
of that is compiling, so everything that it needs is compiled side by side first. The planned seconds below are
estimates, from counts of kernels and from that GPU's times on the suite. No job is stopped for exceeding them.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import sweep
import workloads
from jobs import Job

from tel_triton.bench import speed

MAIN_DTYPES = ("bfloat16", "tf32")
DTYPES = (*MAIN_DTYPES, "float32")
# The experiments' tests import packages that a bare machine lacks. Any other such file fails, but stops nothing.
PYTEST = "-m pytest -v --tb=short --continue-on-collection-errors --ignore=tests/experiments --ignore=tests/paper_figures"
DIGITS_FEATURES = 64
DIGITS_CLASSES = 10

START_SECONDS = 10  # for a process to import PyTorch and open the GPU
CHECK_SECONDS = 25  # to compile the few kernels of one shallow layer
# One depth and precision needs 10 to 33 kernels, of 2 to 20 s each. Depths 8 to 12 need the most.
LAYER_COMPILE_SECONDS = {2: 40, 4: 40, 6: 40, 8: 90, 10: 90, 12: 90, 14: 60, 16: 60}
BASELINE_COMPILE_SECONDS = 30  # for one depth and precision
DEEPEST_BASELINE = (
    12  # deeper ones do not fit in 80 GB, and are refused before anything is compiled
)
BASELINE_LOAD_SECONDS = 3  # to trace it again, read it from the cache and choose its tiles
CELLS_PER_POINT = 25  # four methods in three steps and two modes, and the sparse training step
POINT_SECONDS = 0.8  # to train, check against float64 and capture the graphs
# The baselines from depth 10 and logistic routing from depth 14 take 5 to 160 ms a call, and each gets some 50 calls.
SLOW_CALLS_SECONDS = {"bfloat16": 15, "tf32": 29}


class Stage(NamedTuple):
    jobs: list[Job]
    workers: int = 1  # whatever is timed runs alone
    least_seconds: float = 30  # with less left, it waits for the next command; a guess
    warms_up: str | None = (
        None  # a later stage, whose warm-ups take the cores that this one's jobs leave idle
    )


def plan(
    results: Path, scratch: Path, launcher: list[str], cores: int, is_rehearsal: bool
) -> dict[str, Stage]:
    """Results go to `results`, and what warm-ups write to `scratch`. Python is started by `launcher`."""
    planner = Planner(results, scratch, launcher, is_rehearsal)
    stages = {
        "check": Stage(planner.first_checks(), cores, warms_up="speed"),
        "speed": Stage([planner.main_job(dtype) for dtype in MAIN_DTYPES], least_seconds=100),
    }
    # One precision at a time, since the baselines of all three would not fit in memory while they compile.
    for dtype in DTYPES:
        stages[f"targets-{dtype}"] = Stage([planner.targets(dtype)], least_seconds=150)
    stages["gpu-tests"] = Stage(planner.gpu_tests(), 3, least_seconds=90)  # a few take 20 GB each
    stages["tests"] = Stage(planner.kernel_tests(), cores, least_seconds=90)
    stages["rates"] = Stage([Job("rates", planner.script("rates"))])
    stages["check-all"] = Stage(planner.all_checks(), cores, least_seconds=90)
    stages["sanitizer"] = Stage(planner.sanitizers(), 2, least_seconds=120)
    stages["sweep"] = Stage(planner.candidates(), least_seconds=90)
    stages["map"] = Stage([planner.sparsity_map()], least_seconds=120)
    stages["backends"] = Stage(planner.backends(), least_seconds=240)
    stages["scaling"] = Stage([planner.scaling()], least_seconds=60)
    return stages


def main_job_seconds(dtype: str) -> float:
    """The planned time of `tel-triton speed` once everything is compiled."""
    settings = speed.for_device(speed.FULL, "cuda")
    points = len(settings.depths) + len(settings.gammas)
    point_seconds = POINT_SECONDS + CELLS_PER_POINT * settings.seconds_each
    depths_with_baseline = [depth for depth in settings.depths if depth <= DEEPEST_BASELINE]
    baseline_loads = len(depths_with_baseline) + 1  # the sweep over gamma loads its own
    return (
        START_SECONDS
        + points * point_seconds
        + baseline_loads * BASELINE_LOAD_SECONDS
        + SLOW_CALLS_SECONDS[dtype]
    )


class Planner:
    """Makes each stage's jobs. In a rehearsal, what needs a GPU gives way to the nearest thing that does not."""

    def __init__(
        self, results: Path, scratch: Path, launcher: list[str], is_rehearsal: bool
    ) -> None:
        self.results = results
        self.scratch = scratch
        self.launcher = launcher
        self.is_rehearsal = is_rehearsal
        self.workloads = [each.workload for each in workloads.GPU]
        if is_rehearsal:
            self.workloads = self.workloads[:1]

    def script(self, name: str, *options: str) -> list[str]:
        command = [*self.launcher, f"kernels/{name}.py", str(self.results), *options]
        if self.is_rehearsal:
            command.append("--rehearse")
        return command

    def first_checks(self) -> list[Job]:
        """They can be small, since every later job compares a method with float64 before it times it."""
        checks = []
        for dtype in MAIN_DTYPES:
            command = self.script("suite", "--check-only", "--workload=small", f"--dtype={dtype}")
            checks.append(
                Job(f"check-{dtype}", command, planned_seconds=START_SECONDS + CHECK_SECONDS)
            )
        return checks

    def all_checks(self) -> list[Job]:
        checks = [Job("check-small-cases", self._small_cases())]
        for workload in self.workloads:
            for dtype in DTYPES:
                command = self.script(
                    "suite", "--check-only", f"--workload={workload}", f"--dtype={dtype}"
                )
                checks.append(Job(f"check-{workload}-{dtype}", command))
        return checks

    def main_job(self, dtype: str) -> Job:
        name = f"speed-{dtype}"
        if self.is_rehearsal:
            command = [*self.launcher, "kernels/rehearsal.py", f"--dtype={dtype}"]
            warm_up = Job(f"compile-{name}", [*command, str(self.scratch / name), "--only-compile"])
            return Job(name, [*command, str(self.results / name)], [warm_up])
        warm_ups = [self._layer_warm_up(dtype, depth) for depth in speed.FULL.depths]
        warm_ups += [self._baseline_warm_up(depth) for depth in speed.FULL.depths]
        command = self._speed_command(self.results / name, dtype)
        return Job(name, command, warm_ups, planned_seconds=main_job_seconds(dtype))

    def targets(self, dtype: str) -> Job:
        name = f"targets-{dtype}"
        options = ["--part=targets", f"--dtype={dtype}"]
        warm_ups = []
        for method in ("triton", "dense_compiled"):
            for workload in self.workloads:
                command = self.script(
                    "suite", *options, f"--workload={workload}", f"--method={method}"
                )
                warm_ups.append(
                    Job(f"compile-{name}-{workload}-{method}", [*command, "--only-compile"])
                )
        chosen = [f"--workload={workload}" for workload in self.workloads]
        return Job(name, self.script("suite", *options, *chosen), warm_ups)

    def gpu_tests(self) -> list[Job]:
        if self.is_rehearsal:  # an emulator fails a program that launches no kernel
            return self._tests("gpu-tests", [sys.executable], 1, "-m", "gpu", "--collect-only")
        return self._tests("gpu-tests", self.launcher, 3, "-m", "gpu")

    def kernel_tests(self) -> list[Job]:
        if self.is_rehearsal:
            return self._tests(
                "tests", self.launcher, 1, "-m", "kernels and not gpu", "-k", "test_all_sizes_one"
            )
        return self._tests("tests", self.launcher, 48, "-m", "kernels and not gpu")

    def sanitizers(self) -> list[Job]:
        if self.is_rehearsal:
            return [Job("without-sanitizer", self._small_cases())]
        # Without its cache, PyTorch gives each tensor an allocation of its own, whose bounds the sanitizer knows.
        sanitizer = [
            "env",
            "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
            "compute-sanitizer",
            "--error-exitcode=1",
        ]
        warm_up = Job("compile-small-cases", self._small_cases())
        tools = ("memcheck", "racecheck")
        return [
            Job(tool, [*sanitizer, f"--tool={tool}", *self._small_cases()], [warm_up])
            for tool in tools
        ]

    def candidates(self) -> list[Job]:
        count = 2 if self.is_rehearsal else len(sweep.CANDIDATES)
        candidates = []
        for index in range(count):
            command = self.script("sweep", f"--candidate={index}")
            warm_up = Job(f"compile-sweep-{index}", [*command, "--only-compile"])
            candidates.append(Job(f"sweep-{index}", command, [warm_up], most_seconds=120))
        return candidates

    def sparsity_map(self) -> Job:
        return self._suite_job(
            "map", "--part=map", "--dtype=tf32", f"--workload={self.workloads[0]}"
        )

    def backends(self) -> list[Job]:
        jobs = []
        for dtype in MAIN_DTYPES:
            for workload in self.workloads:
                options = ["--part=backends", f"--dtype={dtype}", f"--workload={workload}"]
                jobs.append(self._suite_job(f"backends-{workload}-{dtype}", *options))
        return jobs

    def scaling(self) -> Job:
        return Job("scaling", self.script("suite", "--part=scaling", "--dtype=tf32"))

    def _layer_warm_up(self, dtype: str, depth: int) -> Job:
        """One point of the main job at its full size, since the number of rows decides which kernels run."""
        name = f"compile-speed-{dtype}-depth-{depth}"
        point = [f"--depths={depth}", "--gammas="]
        if (
            depth == speed.FULL.gamma_depth
        ):  # only the sweep over gamma trains with logistic routing too
            point = ["--depths=", "--gammas=1"]
        command = self._speed_command(self.scratch / name, dtype, "--only-compile", *point)
        return Job(name, command, planned_seconds=START_SECONDS + LAYER_COMPILE_SECONDS[depth])

    def _baseline_warm_up(self, depth: int) -> Job:
        """Both precisions take turns in one process, so that they do not hold their memory at the same time."""
        settings = speed.for_device(speed.FULL, "cuda")
        shape = f"{settings.rows},{DIGITS_FEATURES},{DIGITS_CLASSES},{settings.trees},{depth},1"
        dtypes = [f"--dtype={dtype}" for dtype in MAIN_DTYPES]
        command = self.script(
            "suite", f"--workload={shape}", *dtypes, "--method=dense_compiled", "--only-compile"
        )
        seconds = START_SECONDS
        if depth <= DEEPEST_BASELINE:
            seconds += len(MAIN_DTYPES) * BASELINE_COMPILE_SECONDS
        return Job(f"compile-speed-baseline-depth-{depth}", command, planned_seconds=seconds)

    def _speed_command(self, out: Path, dtype: str, *options: str) -> list[str]:
        return [
            *self.launcher,
            "-m",
            "tel_triton",
            "speed",
            f"--out={out}",
            f"--dtype={dtype}",
            *options,
        ]

    def _suite_job(self, name: str, *options: str) -> Job:
        command = self.script("suite", *options)
        warm_up = Job(f"compile-{name}", [*command, "--only-compile"])
        return Job(name, command, [warm_up])

    def _small_cases(self) -> list[str]:
        return [*self.launcher, "kernels/small_cases.py"]

    def _tests(self, stage: str, python: list[str], shards: int, *options: str) -> list[Job]:
        command = [*python, *PYTEST.split(), *options]
        return [
            Job(f"{stage}-{shard}", [*command, f"--shard={shard}/{shards}"])
            for shard in range(shards)
        ]
