"""Everything worth running on a GPU, from a bare checkout with no network, most valuable first.

It stops when its time is up, and the same command carries on from there. OUT gets two files, both current after
every job: run.zip, with the results, the logs and the progress, and summary.md.
"""

import time

STARTED = time.monotonic()  # importing PyTorch counts towards the time limit

import argparse
import json
import os
import shlex
import signal
import sys
import tempfile
import zipfile
from contextlib import closing, suppress
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # the package need not be installed

import archive
import jobs
import pandas as pd
import rehearsal
import report
import stages
import torch
from jobs import ROOT, Job
from stages import Stage

from tel_triton.bench import provenance, results

CLOSING_SECONDS = 5  # to stop the jobs and write the archive
# For all of a stage's warm-ups. With any job's own limit it fits in a command of ten minutes, so a job that comes
# first in a command always gets a verdict, and is not started again in every later one.
WARM_UP_SECONDS = 210
GPU_BYTES_FOR_A_WORKER = 4e9
# After these warnings the library goes on with a slower backend, whose times must not pass for the kernels'.
FALLBACK_FILTERS = ("error:The tensor-core kernels", "error:Triton cannot run")


class Run:
    """The plan and its progress. `folder` holds what the archive does, and `scratch` what is not worth keeping."""

    def __init__(
        self, out: Path, folder: Path, scratch: Path, plan: dict[str, Stage], device: str
    ) -> None:
        self.out, self.folder, self.scratch, self.plan, self.device = (
            out,
            folder,
            scratch,
            plan,
            device,
        )
        self.code = provenance.source_hash()
        self.warmed_up: set[str] = (
            set()
        )  # by this command, since the compilers' caches do not travel to the next
        self.finished: dict[str, results.Row] = {}  # by job
        if (folder / "progress.json").exists():
            progress = json.loads((folder / "progress.json").read_text())
            if progress["device"] != device:
                raise ValueError(
                    f"the archive is from {progress['device']}; give {device} a folder of its own"
                )
            self.finished = progress["finished"]
        (folder / "logs").mkdir(exist_ok=True)

    def left(self, name: str) -> list[Job]:
        return [job for job in self.plan[name].jobs if job.name not in self.finished]

    def faults(self, name: str) -> list[str]:
        return [
            job.name for job in self.plan[name].jobs if self.finished.get(job.name, {}).get("fault")
        ]

    def reopen(self, names: list[str]) -> None:
        """Stages that are asked for by name run again, unless there is a run of this same code to carry on."""
        is_finished = not any(map(self.left, names))
        for job in (
            job.name for name in names for job in self.plan[name].jobs if job.name in self.finished
        ):
            if is_finished or self.finished[job]["code"] != self.code:
                del self.finished[job]

    def warm_ups_left(self, name: str) -> list[Job]:
        """Each one once, though jobs share some. The longest come first, so that all end at about the same time."""
        by_name = {}
        for job in self.left(name):
            for warm_up in job.warm_ups:
                if warm_up.name not in self.warmed_up:
                    by_name[warm_up.name] = warm_up._replace(most_seconds=WARM_UP_SECONDS)
        return sorted(by_name.values(), key=lambda warm_up: warm_up.planned_seconds, reverse=True)

    def run_stage(
        self, name: str, cores: int, deadline: float, environment: dict[str, str], chosen: list[str]
    ) -> None:
        """`chosen` names all the stages that this command may run."""
        stage = self.plan[name]
        logs = self.folder / "logs"
        caches = self.scratch / "inductor"
        environment = environment | {"TORCHINDUCTOR_CACHE_DIR": str(caches)}

        # What fails in a warm-up fails again in its job, so the outcomes are not kept.
        warm_up_deadline = min(deadline, time.monotonic() + WARM_UP_SECONDS)
        list(jobs.run(self.warm_ups_left(name), cores, warm_up_deadline, logs, environment))
        # The baseline chose these tiles by timing them on a busy GPU. It must choose again, alone.
        for choice in caches.rglob("*.best_config"):
            choice.unlink()

        later_warm_ups = []
        if stage.warms_up in chosen:
            later_warm_ups = self.warm_ups_left(stage.warms_up)
        self.warmed_up.update(warm_up.name for warm_up in later_warm_ups)
        queue = self.left(name) + later_warm_ups
        with closing(jobs.run(queue, stage.workers, deadline, logs, environment)) as outcomes:
            for job, fault, seconds in outcomes:
                if job not in self.warmed_up:
                    self.finished[job] = {"fault": fault, "seconds": seconds, "code": self.code}
                    self.save()

    def verdict(self, name: str) -> str:
        planned, left, failed = self.plan[name].jobs, len(self.left(name)), len(self.faults(name))
        words = [f"FAILED {failed} of {len(planned)}"] * bool(failed) + [
            f"{left} of {len(planned)} left"
        ] * bool(left)
        is_stale = any(
            self.finished[job.name]["code"] != self.code
            for job in planned
            if job.name in self.finished
        )
        return ", ".join(words or ["passed"]) + " (the code has changed since)" * is_stale

    def summary(self) -> str:
        def seconds(name: str) -> int:
            return round(
                sum(
                    self.finished.get(job.name, {}).get("seconds", 0)
                    for job in self.plan[name].jobs
                )
            )

        table = pd.DataFrame(
            {"stage": name, "verdict": self.verdict(name), "jobs' seconds": seconds(name)}
            for name in self.plan
        )
        sections = [
            f"# GPU run: {self.device}\n",
            f"Source: {self.code}\n",
            results.markdown(table),
        ]
        for name in self.plan:
            for job in self.faults(name)[:3]:
                last_line = (
                    (self.folder / f"logs/{job}.log")
                    .read_text(errors="replace")
                    .strip()
                    .split("\n")[-1]
                )
                sections.append(
                    f"logs/{job}.log, {self.finished[job]['fault']}: `{last_line[-200:]}`\n"
                )
        # A table with no results yet is left out, and one that cannot be made must not end the run.
        with suppress(Exception):
            suite = results.read(self.folder / "suite.csv")
            sections.append(results.markdown(report.targets_table(suite[suite.part == "targets"])))
        with suppress(FileNotFoundError):
            sections.append(
                results.markdown(results.read(self.folder / "rates.csv")[["rate", "value", "unit"]])
            )
        return "\n".join(sections)

    def save(self) -> None:
        (self.folder / "progress.json").write_text(
            json.dumps({"device": self.device, "finished": self.finished})
        )
        archive.pack(self.folder, self.out)
        (self.out / "summary.md").write_text(self.summary(), encoding="utf-8")


def job_environment(is_interpreted: bool) -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONWARNINGS": ",".join(
            filter(None, [os.environ.get("PYTHONWARNINGS"), *FALLBACK_FILTERS])
        ),
        "PYTHONUNBUFFERED": "1",  # or a job that is stopped leaves an empty log
        "TRITON_INTERPRET": str(int(is_interpreted)),
        # Unless this is set, torch.compile moves Triton's cache in mid-process, and our kernels compile twice.
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", str(Path.home() / ".triton/cache")),
        # A job has one core. A pool of compilers would also still be starting while the first times are taken.
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, list(stages.plan(Path(), Path(), [], 1, is_rehearsal=False))
    add("out", type=Path)
    add(
        "--seconds",
        type=float,
        default=float("inf"),
        help="the time limit of this command (default: none)",
    )
    add(
        "--resume",
        type=Path,
        metavar="ARCHIVE",
        help=f"carry on from this one (default: OUT/{archive.NAME}, if any)",
    )
    add(
        "--stage",
        choices=names,
        action="append",
        help="only these; if they have finished, they run again",
    )
    add(
        "--cores",
        type=int,
        default=os.cpu_count(),
        help="the most jobs at a time (default: one for each core)",
    )
    add(
        "--launcher",
        type=shlex.split,
        metavar="COMMAND",
        help="starts each job, in place of python",
    )
    add(
        "--rehearse",
        action="store_true",
        help="tiny sizes with no GPU: under --launcher, or else in the interpreter",
    )
    options = parser.parse_args(argv)
    out, cores = options.out.resolve(), options.cores
    environment = job_environment(is_interpreted=options.rehearse and not options.launcher)
    if not (options.seconds > CLOSING_SECONDS and cores > 0):
        parser.error(f"--seconds must be over {CLOSING_SECONDS}, and --cores at least 1")
    if options.rehearse:
        device, environment["CUDA_VISIBLE_DEVICES"] = rehearsal.LABEL, ""
    elif torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        device, cores = (
            card.name,
            max(1, min(cores, int(card.total_memory / GPU_BYTES_FOR_A_WORKER))),
        )
    else:
        parser.error("PyTorch sees no GPU; use --rehearse to try the stages without one")
    own = out / archive.NAME
    if options.resume and own.exists() and options.resume.resolve() != own:
        parser.error(
            f"--resume would overwrite {own}; leave it out to carry on from that, or name another OUT"
        )

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        scratch, folder = Path(temporary), Path(temporary, "run")
        plan = stages.plan(
            folder, scratch, options.launcher or [sys.executable], cores, options.rehearse
        )
        try:
            folder.mkdir()
            if options.resume or own.exists():
                with zipfile.ZipFile(options.resume or own) as earlier:
                    earlier.extractall(folder)
            run = Run(out, folder, scratch, plan, device)
            out.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            parser.error(f"cannot carry on from {options.resume or own}: {error}")
        chosen = list(dict.fromkeys(options.stage or names))
        run.reopen(options.stage or [])
        run.save()
        deadline, has_worked = STARTED + options.seconds - CLOSING_SECONDS, False
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            for name in chosen:
                if run.left(name) and (
                    not has_worked or deadline - time.monotonic() > plan[name].least_seconds
                ):
                    run.run_stage(name, cores, deadline, environment, chosen)
                    print(
                        f"{name}: {run.verdict(name)}, at {time.monotonic() - STARTED:.0f} s",
                        flush=True,
                    )
                    has_worked = True
        run.save()
        print(run.summary())
        raise SystemExit(
            1 if any(map(run.faults, chosen)) else 3 if any(map(run.left, chosen)) else 0
        )


if __name__ == "__main__":
    main()
