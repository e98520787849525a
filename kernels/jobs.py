"""Child processes that have a log each, keep to a deadline, and never outlive their parent."""

import subprocess
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# A job has a process group of its own, in which a watcher reads a pipe from the parent. When the pipe closes, as it
# does even if the parent is killed outright, the watcher kills the group, and with it whatever the job has started.
WATCHED = ["sh", "-c", 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@" </dev/null 3<&-', "sh"]


class Job(NamedTuple):
    name: str
    command: Sequence[str]
    warm_ups: Sequence["Job"] = ()  # they compile what it needs, and may run beside any others
    most_seconds: float = 300
    planned_seconds: float = 0  # an estimate, where the plan needs one


class Outcome(NamedTuple):
    name: str
    fault: str  # empty if the job passed
    seconds: float


def run(
    jobs: Sequence[Job], workers: int, deadline: float, logs: Path, environment: Mapping[str, str]
) -> Generator[Outcome, None, None]:
    """Run up to `workers` at a time. Those that `deadline`, by `time.monotonic`, cuts short have no outcome."""
    waiting = list(jobs)
    running: dict[subprocess.Popen, tuple[Job, float]] = {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < workers:
                job = waiting.pop(0)
                with (logs / f"{job.name}.log").open("w") as log:
                    process = subprocess.Popen(
                        [*WATCHED, *job.command],
                        cwd=ROOT,
                        env=environment,
                        stdin=subprocess.PIPE,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
                running[process] = job, time.monotonic()
            time.sleep(0.05)
            for process, (job, start) in list(running.items()):
                code, seconds = process.poll(), time.monotonic() - start
                if code is not None or seconds > job.most_seconds:
                    del running[process]
                    process.communicate()  # closes the pipe, and waits
                    fault = "timed out" if code is None else f"exit status {code}" if code else ""
                    yield Outcome(job.name, fault, seconds)
    finally:
        for process in running:
            process.communicate()
