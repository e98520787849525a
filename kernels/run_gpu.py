"""Run everything worth running on a GPU, most valuable first, from a bare checkout with no network.

It stops when its time is up, and the same command carries on from there. OUT gets two files, both
current after every job: run.zip, with the results, the logs and the progress, and summary.md. The
exit status is 1 if a job has failed, 2 for a bad path or option, 3 if jobs are left, and else 0.
"""

import time

# The clock is read first, since importing PyTorch counts towards the time limit.
STARTED = time.monotonic()

import argparse
import os
import shlex
import shutil
import signal
import sys
import tempfile
import zipfile
from contextlib import closing, suppress
from pathlib import Path

# The package need not be installed. Position 0 is this script's own folder.
sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import pandas as pd
import torch
from measuring import archive, jobs, rehearsal, stages
from measuring.jobs import ROOT, Job
from measuring.progress import FILE_NAME as PROGRESS_NAME
from measuring.progress import Progress
from publishing import suite_tables

from tel_triton.bench import results
from tel_triton.bench.cli import files
from tel_triton.bench.cli.errors import CommandError, blaming, reporting
from tel_triton.bench.cli.options import read_count

# Kept back from the time limit, to stop the jobs and write the archive.
CLOSING_SECONDS = 5
# For all of a stage's warm-ups together. This and any job's own limit fit in a command of ten
# minutes, so a job that comes first in a command always gets a verdict. Otherwise every later
# command would start it again.
WARM_UP_SECONDS = 210
GPU_BYTES_FOR_A_WORKER = 4e9
# After these warnings the library goes on with a slower backend, whose times must not pass for
# those of the kernels.
FALLBACK_FILTERS = ("error:The tensor-core kernels", "error:Triton cannot run")

# How much the summary quotes from logs.
FAULTS_SHOWN_PER_STAGE = 3
LOG_CHARACTERS_SHOWN = 200
SUMMARY_NAME = "summary.md"

FAILED_STATUS = 1
REFUSED_STATUS = 2
UNFINISHED_STATUS = 3


class Runner:
    """Runs stages until a deadline, and keeps the archive and the summary current.

    Args:
        progress: The plan, and what has finished.
        chosen: The names of the stages to run, in order.
        folder: The folder that the archive is made from.
        scratch: A folder for what is not worth keeping.
        out: The folder for the archive and the summary.
        cores: The most warm-ups at a time.
        deadline: When to stop, by `time.monotonic`.
        environment: The jobs' environment variables.
    """

    def __init__(
        self,
        progress: Progress,
        chosen: list[str],
        *,
        folder: Path,
        scratch: Path,
        out: Path,
        cores: int,
        deadline: float,
        environment: dict[str, str],
    ) -> None:
        self.progress = progress
        self.chosen = chosen
        self.folder = folder
        self.out = out
        self.cores = cores
        self.deadline = deadline
        self.logs = folder / "logs"
        self.logs.mkdir(exist_ok=True)
        self.inductor_cache = scratch / "inductor"
        self.environment = environment | {"TORCHINDUCTOR_CACHE_DIR": str(self.inductor_cache)}
        # The warm-ups that were started beside an earlier stage. They are not part of the progress,
        # since the compilers' caches do not travel to the next command.
        self.early_warm_ups: set[str] = set()

    def run(self) -> None:
        """Run each chosen stage that has jobs left and is likely to fit before the deadline."""
        # The first runs in any case, or a short command might never do anything.
        is_first = True
        for name in self.chosen:
            seconds_left = self.deadline - time.monotonic()
            fits = seconds_left > self.progress.plan[name].least_seconds
            if self.progress.jobs_left(name) and (is_first or fits):
                self._warm_up(name)
                self._run_jobs(name)
                elapsed = time.monotonic() - STARTED
                print(f"{name}: {self.progress.verdict(name)}, at {elapsed:.0f} s", flush=True)
                is_first = False

    def save(self) -> None:
        """Write the archive and the summary."""
        with files.writing_to(self.folder):
            self.progress.save()
        archive.pack(self.folder, self.out)
        files.write_text(self.out / SUMMARY_NAME, summary(self.progress, self.folder))

    def exit_status(self) -> int:
        """Return the command's exit status, which depends only on the chosen stages."""
        if any(self.progress.faults(name) for name in self.chosen):
            return FAILED_STATUS
        if any(self.progress.jobs_left(name) for name in self.chosen):
            return UNFINISHED_STATUS
        return 0

    def _warm_up(self, name: str) -> None:
        """Compile what the stage needs, on every core."""
        deadline = min(self.deadline, time.monotonic() + WARM_UP_SECONDS)
        warm_ups = self._warm_ups_left(name)
        # What fails in a warm-up fails again in its job, so the outcomes are not kept.
        list(jobs.run(warm_ups, self.cores, deadline, self.logs, self.environment))

        # The baseline chose these tiles by timing them on a busy GPU. It must choose again, alone.
        for choice in self.inductor_cache.rglob("*.best_config"):
            choice.unlink()

    def _run_jobs(self, name: str) -> None:
        """Run the stage's own jobs, followed by a later stage's warm-ups if it has such a stage."""
        stage = self.progress.plan[name]
        queue = self.progress.jobs_left(name)
        if stage.warms_up in self.chosen:
            warm_ups = self._warm_ups_left(stage.warms_up)
            self.early_warm_ups.update(warm_up.name for warm_up in warm_ups)
            queue += warm_ups

        outcomes = jobs.run(queue, stage.workers, self.deadline, self.logs, self.environment)
        with closing(outcomes):
            for outcome in outcomes:
                if outcome.name not in self.early_warm_ups:
                    self.progress.record(outcome)
                    self.save()

    def _warm_ups_left(self, name: str) -> list[Job]:
        warm_ups = warm_ups_for(self.progress.jobs_left(name))
        return [warm_up for warm_up in warm_ups if warm_up.name not in self.early_warm_ups]


def warm_ups_for(planned: list[Job]) -> list[Job]:
    """Return the jobs' warm-ups, each only once.

    The longest come first, so that all of them end at about the same time.
    """
    by_name = {}
    for job in planned:
        for warm_up in job.warm_ups:
            by_name[warm_up.name] = warm_up._replace(most_seconds=WARM_UP_SECONDS)
    return sorted(by_name.values(), key=lambda warm_up: warm_up.planned_seconds, reverse=True)


def summary(progress: Progress, folder: Path) -> str:
    """Return summary.md: each stage's verdict, some failures, the targets and the GPU's rates."""
    verdicts = pd.DataFrame(
        {
            "stage": name,
            "verdict": progress.verdict(name),
            "jobs' seconds": round(progress.seconds(name)),
        }
        for name in progress.plan
    )
    sections = [
        f"# GPU run: {progress.device}\n",
        f"Source: {progress.source}\n",
        results.markdown(verdicts),
    ]

    for name in progress.plan:
        faults = list(progress.faults(name).items())
        for job, fault in faults[:FAULTS_SHOWN_PER_STAGE]:
            log = f"logs/{job}.log"
            last_line = (folder / log).read_text(errors="replace").strip().split("\n")[-1]
            sections.append(f"{log}, {fault}: `{last_line[-LOG_CHARACTERS_SHOWN:]}`\n")

    # A table with no results yet is left out, and one that cannot be made must not end the run.
    with suppress(Exception):
        suite = results.read(folder / "suite.csv")
        targets = suite_tables.targets_table(suite[suite.part == "targets"])
        sections.append(results.markdown(targets))
    with suppress(Exception):
        rates = results.read(folder / "rates.csv")
        sections.append(results.markdown(rates[["rate", "value", "unit"]]))
    return "\n".join(sections)


def job_environment(is_rehearsal: bool, has_launcher: bool) -> dict[str, str]:
    """Return this process's environment variables, with those that every job needs."""
    python_path = [str(ROOT), os.environ.get("PYTHONPATH")]
    # Of two warning filters that match, the later one wins.
    warning_filters = [os.environ.get("PYTHONWARNINGS"), *FALLBACK_FILTERS]
    # A rehearsal's launcher is an emulator, which runs the compiled kernels.
    is_interpreted = is_rehearsal and not has_launcher
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "PYTHONWARNINGS": ",".join(filter(None, warning_filters)),
        # Otherwise a job that is stopped leaves an empty log.
        "PYTHONUNBUFFERED": "1",
        "TRITON_INTERPRET": "1" if is_interpreted else "0",
        # Unless this is set, torch.compile moves Triton's cache in the middle of a process, and
        # our kernels compile twice.
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", str(Path.home() / ".triton/cache")),
        # A job has one core. A pool of compilers would also still be starting while the first
        # times are taken.
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    if is_rehearsal:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def choose_device(is_rehearsal: bool, cores: int) -> tuple[str, int]:
    """Return the device's name, and how many of `cores` jobs its memory can hold at a time."""
    if is_rehearsal:
        return rehearsal.LABEL, min(cores, os.cpu_count() or 1)
    gpu = torch.cuda.get_device_properties(0)
    most_workers = int(gpu.total_memory / GPU_BYTES_FOR_A_WORKER)
    return gpu.name, max(1, min(cores, most_workers))


def resume(earlier: Path, folder: Path, plan: dict[str, stages.Stage], device: str) -> Progress:
    """Unpack an earlier command's archive into `folder`, and return its progress.

    Raises:
        CommandError: The archive is damaged, or is from another device.
    """
    with blaming(earlier, "carry on from"), zipfile.ZipFile(earlier) as packed:
        if PROGRESS_NAME not in packed.namelist():
            raise CommandError(f"{earlier} is not the archive of a GPU run")
        # Every job that adds to a damaged file would fail, each after its work.
        for name in packed.namelist():
            if name.endswith(".csv") and files.DRAFT_PREFIX not in name:
                results.read(zipfile.Path(packed, name))
        with files.writing_to(folder):
            packed.extractall(folder)
        return Progress(folder, plan, device)


def check_launcher(launcher: list[str]) -> None:
    """Raise a `CommandError` if there is no such program, with which every job would fail."""
    program = launcher[0]
    # Jobs start in the repository's root.
    path = str(ROOT / program) if os.sep in program else program
    if shutil.which(path) is None:
        raise CommandError(f"--launcher: there is no program {program}")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's options."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--seconds",
        type=float,
        default=float("inf"),
        help="the time limit of this command (default: none)",
    )
    parser.add_argument(
        "--resume",
        type=Path,
        metavar="ARCHIVE",
        help=f"carry on from this one (default: OUT/{archive.NAME}, if any)",
    )
    parser.add_argument(
        "--stage",
        choices=stages.names(),
        action="append",
        help="only these; if they have finished, they run again",
    )
    parser.add_argument(
        "--cores",
        type=read_count,
        default=os.cpu_count(),
        help="the most jobs at a time (default: one for each core)",
    )
    parser.add_argument(
        "--launcher",
        type=shlex.split,
        metavar="COMMAND",
        help="starts each job, in place of python",
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="tiny sizes with no GPU: under --launcher, or else in the interpreter",
    )
    return parser


@reporting("run_gpu.py", status=REFUSED_STATUS)
def main(argv: list[str] | None = None) -> None:
    """Run the command. It always ends by raising SystemExit."""
    parser = build_parser()
    options = parser.parse_args(argv)
    out = Path(os.path.realpath(options.out))
    own_archive = out / archive.NAME
    if not options.seconds > CLOSING_SECONDS:
        parser.error(f"--seconds must be over {CLOSING_SECONDS}")
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU; use --rehearse to try the stages without one")
    if options.resume and own_archive.exists() and not options.resume.samefile(own_archive):
        parser.error(
            f"--resume would overwrite {own_archive}; "
            "leave it out to carry on from that, or name another OUT"
        )
    launcher = options.launcher or [sys.executable]
    check_launcher(launcher)
    files.check_folder(out, [archive.NAME, SUMMARY_NAME])
    device, cores = choose_device(options.rehearse, options.cores)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        scratch = Path(temporary)
        folder = scratch / "run"
        folder.mkdir()
        plan = stages.plan(folder, scratch, launcher, cores, options.rehearse)

        if options.resume or own_archive.exists():
            progress = resume(options.resume or own_archive, folder, plan, device)
        else:
            progress = Progress(folder, plan, device)
        progress.reopen(options.stage or [])

        runner = Runner(
            progress,
            # A stage that is named twice runs once.
            chosen=list(dict.fromkeys(options.stage or plan)),
            folder=folder,
            scratch=scratch,
            out=out,
            cores=cores,
            deadline=STARTED + options.seconds - CLOSING_SECONDS,
            environment=job_environment(options.rehearse, has_launcher=bool(options.launcher)),
        )
        runner.save()
        # SIGTERM ends the run as Ctrl-C does, with the archive written.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            runner.run()
        runner.save()
        print(summary(progress, folder))
        raise SystemExit(runner.exit_status())


if __name__ == "__main__":
    main()
