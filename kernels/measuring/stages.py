"""What a GPU run does, most valuable first.

The *main job* is `tel-triton speed`. It should end within five minutes of the start, on an H100
with 16 cores. Nearly half of that is compiling, so everything that it needs is first compiled side
by side, in *warm-ups*.

The planned seconds below are estimates, from counts of kernels and from that GPU's times on the
suite. No job is stopped for exceeding them.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from tel_triton.bench import speed

from . import workloads
from .candidates import CANDIDATES
from .jobs import Job

MAIN_DTYPES = ("bfloat16", "tf32")
DTYPES = (*MAIN_DTYPES, "float32")
PYTEST = [
    "-m",
    "pytest",
    "-v",
    "--tb=short",
    # A test file that imports a package which a bare machine lacks fails, but stops nothing.
    "--continue-on-collection-errors",
    # These are known to import such packages.
    "--ignore=tests/experiments",
    "--ignore=tests/paper_figures",
]
# A few of the tests marked "gpu" take 20 GB each, so only three run at a time.
GPU_TEST_SHARDS = 3
KERNEL_TEST_SHARDS = 48
# The main job's data set.
DIGITS_FEATURES = 64
DIGITS_CLASSES = 10
# The sizes at which the experiment `transformer` runs, and the folder of each one's results.
TRANSFORMER_FOLDERS = {"gpu": "transformer", "gpu-deep": "transformer-deep"}

# For a process to import PyTorch and open the GPU.
START_SECONDS = 10
# To compile the few kernels of one shallow layer.
CHECK_SECONDS = 25
# By depth, for one precision. That is 10 to 33 kernels, of 2 to 20 s each.
LAYER_COMPILE_SECONDS = {2: 40, 4: 40, 6: 40, 8: 90, 10: 90, 12: 90, 14: 60, 16: 60}
# For one depth and precision.
BASELINE_COMPILE_SECONDS = 30
# Deeper baselines do not fit in 80 GB, and are refused before anything is compiled.
DEEPEST_BASELINE = 12
# To trace a compiled baseline again, read it from the cache and choose its tiles.
BASELINE_LOAD_SECONDS = 3
# Five methods in three steps and two modes, and the training step with row-sparse gradients.
CELLS_PER_POINT = 31
# To train a layer, check it against float64 and capture the graphs.
POINT_SECONDS = 0.8
# The baselines from depth 10, and logistic routing from depth 14, take 5 to 160 ms a call. Each
# gets some 50 calls.
SLOW_CALLS_SECONDS = {"bfloat16": 17, "tf32": 30}
# At each depth, a method that takes up to 15 ms a call gets some 70 more, in eights.
EIGHT_CALLS_SECONDS = 4


class Stage(NamedTuple):
    """Jobs that are run, and judged, together.

    Attributes:
        jobs: They start in this order, after all their warm-ups.
        workers: The most jobs at a time. Whatever is timed must run alone.
        least_seconds: With less time left, the stage waits for the next command. It is a guess.
        warms_up: A later stage, whose warm-ups take the cores that this stage leaves idle.
    """

    jobs: list[Job]
    workers: int = 1
    least_seconds: float = 30
    warms_up: str | None = None


def plan(
    results: Path, scratch: Path, launcher: list[str], cores: int, is_rehearsal: bool
) -> dict[str, Stage]:
    """Plan a run.

    Args:
        results: The folder for the jobs' results.
        scratch: The folder for what the warm-ups write.
        launcher: The command that starts Python.
        cores: The most jobs at a time, in stages that time nothing.
        is_rehearsal: Whether to plan for tiny sizes and no GPU.

    Returns:
        The stages by name, in the order in which they run.
    """
    planner = Planner(results, scratch, launcher, is_rehearsal)
    stages = {
        "check": Stage(planner.first_checks(), cores, warms_up="speed"),
        "speed": Stage([planner.main_job(dtype) for dtype in MAIN_DTYPES], least_seconds=100),
    }
    # One precision at a time, since the baselines of all three would not fit in memory while they
    # compile.
    for dtype in DTYPES:
        stages[f"targets-{dtype}"] = Stage([planner.targets(dtype)], least_seconds=150)
    stages["gpu-tests"] = Stage(planner.gpu_tests(), GPU_TEST_SHARDS, least_seconds=90)
    stages["tests"] = Stage(planner.kernel_tests(), cores, least_seconds=90)
    stages["rates"] = Stage([planner.rates()])
    stages["transformer"] = Stage(planner.transformers(), least_seconds=180)
    stages["check-all"] = Stage(planner.all_checks(), cores, least_seconds=90)
    stages["sanitizer"] = Stage(planner.sanitizers(), workers=2, least_seconds=120)
    stages["sweep"] = Stage(planner.candidates(), least_seconds=90)
    stages["map"] = Stage([planner.sparsity_map()], least_seconds=120)
    stages["backends"] = Stage(planner.backends(), least_seconds=240)
    stages["scaling"] = Stage([planner.scaling()], least_seconds=60)
    return stages


def names() -> list[str]:
    """Return the stages' names, which are the same in every plan."""
    return list(plan(Path(), Path(), launcher=[], cores=1, is_rehearsal=False))


def main_job_seconds(dtype: str) -> float:
    """Return the planned time of `tel-triton speed` once everything is compiled."""
    settings = speed.for_device(speed.FULL, "cuda")
    points = len(settings.depths) + len(settings.gammas)
    point_seconds = POINT_SECONDS + CELLS_PER_POINT * settings.seconds_each
    depths_with_baseline = [depth for depth in settings.depths if depth <= DEEPEST_BASELINE]
    # The sweep over gamma loads one more.
    baseline_loads = len(depths_with_baseline) + 1
    return (
        START_SECONDS
        + points * point_seconds
        + baseline_loads * BASELINE_LOAD_SECONDS
        + SLOW_CALLS_SECONDS[dtype]
        + EIGHT_CALLS_SECONDS
    )


class Planner:
    """Makes each stage's jobs. The arguments are those of `plan`.

    In a rehearsal, a job that needs a GPU is replaced by the nearest one that does not.
    """

    def __init__(
        self, results: Path, scratch: Path, launcher: list[str], is_rehearsal: bool
    ) -> None:
        self.results = results
        self.scratch = scratch
        self.launcher = launcher
        self.is_rehearsal = is_rehearsal
        self.workloads = [workload.name for workload in workloads.GPU]
        if is_rehearsal:
            self.workloads = self.workloads[:1]

    def first_checks(self) -> list[Job]:
        """Check one small layer. Every later job checks a method itself before it times it."""
        seconds = START_SECONDS + CHECK_SECONDS
        return [
            Job(f"check-{dtype}", self._check_command("small", dtype), planned_seconds=seconds)
            for dtype in MAIN_DTYPES
        ]

    def all_checks(self) -> list[Job]:
        """Run the small cases, and check every workload in every precision."""
        checks = [Job("check-small-cases", self._small_cases_command())]
        for workload in self.workloads:
            for dtype in DTYPES:
                command = self._check_command(workload, dtype)
                checks.append(Job(f"check-{workload}-{dtype}", command))
        return checks

    def main_job(self, dtype: str) -> Job:
        """Run `tel-triton speed` in one precision, with two warm-ups for each depth."""
        name = f"speed-{dtype}"
        if self.is_rehearsal:
            command = [*self.launcher, "kernels/rehearse_speed.py", f"--dtype={dtype}"]
            warm_up = Job(f"compile-{name}", [*command, str(self.scratch / name), "--only-compile"])
            return Job(name, [*command, str(self.results / name)], [warm_up])
        warm_ups = [self._layer_warm_up(dtype, depth) for depth in speed.FULL.depths]
        warm_ups += [self._baseline_warm_up(depth) for depth in speed.FULL.depths]
        command = self._speed_command(self.results / name, dtype)
        return Job(name, command, warm_ups, planned_seconds=main_job_seconds(dtype))

    def targets(self, dtype: str) -> Job:
        """Time every workload beside the compiled baseline, in one precision."""
        name = f"targets-{dtype}"
        options = ["--part=targets", f"--dtype={dtype}"]
        warm_ups = []
        for method in ("triton", "dense_compiled"):
            for workload in self.workloads:
                choice = [f"--workload={workload}", f"--method={method}"]
                command = [*self._script_command("suite", *options, *choice), "--only-compile"]
                warm_ups.append(Job(f"compile-{name}-{workload}-{method}", command))
        every_workload = [f"--workload={workload}" for workload in self.workloads]
        return Job(name, self._script_command("suite", *options, *every_workload), warm_ups)

    def gpu_tests(self) -> list[Job]:
        """Run the tests that need a real GPU."""
        selection = ["-m", "gpu"]
        if self.is_rehearsal:
            # This does not use the launcher, since an emulator fails a program that launches no
            # kernel.
            return _test_jobs("gpu-tests", [sys.executable], [*selection, "--collect-only"])
        return _test_jobs("gpu-tests", self.launcher, selection, GPU_TEST_SHARDS)

    def kernel_tests(self) -> list[Job]:
        """Run, compiled, the tests that Triton's interpreter runs where there is no GPU."""
        selection = ["-m", "kernels and not gpu"]
        if self.is_rehearsal:
            return _test_jobs("tests", self.launcher, [*selection, "-k", "test_all_sizes_one"])
        return _test_jobs("tests", self.launcher, selection, KERNEL_TEST_SHARDS)

    def rates(self) -> Job:
        """Measure the GPU's reads, atomics and launches."""
        return Job("rates", self._script_command("rates"))

    def transformers(self) -> list[Job]:
        """Train transformers with trees and with their rivals as the feed-forward block."""
        jobs = []
        for sizes, name in TRANSFORMER_FOLDERS.items():
            command = self._script_command("train_transformer", f"--sizes={sizes}")
            jobs.append(_with_warm_up(name, command))
        # In a rehearsal, all the sizes become the same tiny one.
        return jobs[:1] if self.is_rehearsal else jobs

    def sanitizers(self) -> list[Job]:
        """Run the small cases under compute-sanitizer's memcheck and racecheck."""
        small_cases = self._small_cases_command()
        if self.is_rehearsal:
            return [Job("without-sanitizer", small_cases)]
        # Without its cache, PyTorch gives each tensor an allocation of its own, whose bounds the
        # sanitizer knows.
        without_cache = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
        sanitizer = [*without_cache, "compute-sanitizer", "--error-exitcode=1"]
        warm_up = Job("compile-small-cases", small_cases)
        return [
            Job(tool, [*sanitizer, f"--tool={tool}", *small_cases], [warm_up])
            for tool in ("memcheck", "racecheck")
        ]

    def candidates(self) -> list[Job]:
        """Try each candidate for the kernels' settings, in a process of its own."""
        count = 2 if self.is_rehearsal else len(CANDIDATES)
        jobs = []
        for index in range(count):
            command = self._script_command("sweep", f"--candidate={index}")
            job = _with_warm_up(f"sweep-{index}", command)
            jobs.append(job._replace(most_seconds=120))
        return jobs

    def sparsity_map(self) -> Job:
        """Time the sparse algorithm against the dense one, over depth and gamma."""
        options = ["--part=map", "--dtype=tf32"]
        if self.is_rehearsal:
            options.append(f"--workload={self.workloads[0]}")
        return _with_warm_up("map", self._script_command("suite", *options))

    def backends(self) -> list[Job]:
        """Time every step of every backend and baseline, on each workload."""
        jobs = []
        for dtype in MAIN_DTYPES:
            for workload in self.workloads:
                options = ["--part=backends", f"--dtype={dtype}", f"--workload={workload}"]
                command = self._script_command("suite", *options)
                jobs.append(_with_warm_up(f"backends-{workload}-{dtype}", command))
        return jobs

    def scaling(self) -> Job:
        """Measure time and memory at ten times the rows, the trees and the features."""
        return Job("scaling", self._script_command("suite", "--part=scaling", "--dtype=tf32"))

    def _layer_warm_up(self, dtype: str, depth: int) -> Job:
        """One point of the main job, at full size, since the rows decide which kernels run."""
        name = f"compile-speed-{dtype}-depth-{depth}"
        if depth == speed.FULL.gamma_depth:
            # Only the sweep over gamma also trains with logistic routing.
            point = ["--depths=", "--gammas=1"]
        else:
            point = [f"--depths={depth}", "--gammas="]
        command = self._speed_command(self.scratch / name, dtype, "--only-compile", *point)
        return Job(name, command, planned_seconds=START_SECONDS + LAYER_COMPILE_SECONDS[depth])

    def _baseline_warm_up(self, depth: int) -> Job:
        """One process compiles both precisions, so that they do not hold memory at once."""
        settings = speed.for_device(speed.FULL, "cuda")
        shape = f"{settings.rows},{DIGITS_FEATURES},{DIGITS_CLASSES},{settings.trees},{depth},1"
        dtypes = [f"--dtype={dtype}" for dtype in MAIN_DTYPES]
        command = self._script_command(
            "suite", f"--workload={shape}", *dtypes, "--method=dense_compiled", "--only-compile"
        )
        seconds = START_SECONDS
        if depth <= DEEPEST_BASELINE:
            seconds += len(MAIN_DTYPES) * BASELINE_COMPILE_SECONDS
        return Job(f"compile-speed-baseline-depth-{depth}", command, planned_seconds=seconds)

    def _script_command(self, script: str, *options: str) -> list[str]:
        command = [*self.launcher, f"kernels/{script}.py", str(self.results), *options]
        if self.is_rehearsal:
            command.append("--rehearse")
        return command

    def _check_command(self, workload: str, dtype: str) -> list[str]:
        options = ["--check-only", f"--workload={workload}", f"--dtype={dtype}"]
        return self._script_command("suite", *options)

    def _speed_command(self, out: Path, dtype: str, *options: str) -> list[str]:
        program = [*self.launcher, "-m", "tel_triton", "speed"]
        return [*program, f"--out={out}", f"--dtype={dtype}", *options]

    def _small_cases_command(self) -> list[str]:
        return [*self.launcher, "kernels/small_cases.py"]


def _with_warm_up(name: str, command: list[str]) -> Job:
    """A job whose one warm-up is the same command with --only-compile."""
    warm_up = Job(f"compile-{name}", [*command, "--only-compile"])
    return Job(name, command, [warm_up])


def _test_jobs(stage: str, python: list[str], options: list[str], shards: int = 1) -> list[Job]:
    """The tests that `options` select, divided among jobs by the option in tests/conftest.py."""
    return [
        Job(f"{stage}-{shard}", [*python, *PYTEST, *options, f"--shard={shard}/{shards}"])
        for shard in range(shards)
    ]
