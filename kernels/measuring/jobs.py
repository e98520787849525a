"""Child processes that have a log each, keep to a deadline, and never outlive their parent."""

import subprocess
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

# The repository's root, where every job starts.
ROOT = Path(__file__).resolve().parents[2]
POLL_SECONDS = 0.05

# Each job has a process group of its own, in which a watcher reads a pipe from the parent. The
# pipe closes when the parent closes it or dies, even of SIGKILL. The watcher then kills the group,
# and with it whatever the job has started.
WATCHER_SCRIPT = (
    # Keep the pipe, which is standard input, as descriptor 3.
    "exec 3<&0; "
    # In the background, wait for it to close, and then kill the group.
    "(read _ <&3; kill -9 0) & "
    # Become the job, without the pipe.
    'exec "$@" </dev/null 3<&-'
)


class Job(NamedTuple):
    """One command to run.

    Attributes:
        name: It is unique in the run, and names the log.
        command: The program and its arguments.
        warm_ups: Jobs that compile what this one needs. They may run beside any others.
        most_seconds: After this long, the job is stopped and has failed.
        planned_seconds: An estimate of its time, where the plan needs one.
    """

    name: str
    command: Sequence[str]
    warm_ups: Sequence["Job"] = ()
    most_seconds: float = 300
    planned_seconds: float = 0


class Outcome(NamedTuple):
    """How a job ended. `fault` is empty if it passed, and otherwise says why it did not."""

    name: str
    fault: str
    seconds: float


def run(
    jobs: Sequence[Job], workers: int, deadline: float, logs: Path, environment: Mapping[str, str]
) -> Generator[Outcome, None, None]:
    """Run the jobs in order. Closing the generator stops any that are still running.

    Args:
        jobs: What to run. Their warm-ups are not run.
        workers: The most jobs to run at a time.
        deadline: When to stop, by `time.monotonic`.
        logs: The folder that gets each job's output, as NAME.log.
        environment: The jobs' environment variables.

    Yields:
        Each job's outcome, as it ends. A job that the deadline cuts short has none.
    """
    waiting = list(jobs)
    # For each process, its job and when it started.
    running: dict[subprocess.Popen, tuple[Job, float]] = {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < workers:
                job = waiting.pop(0)
                process = _start(job, logs, environment)
                running[process] = (job, time.monotonic())

            time.sleep(POLL_SECONDS)

            for process, (job, started) in list(running.items()):
                status = process.poll()
                seconds = time.monotonic() - started
                if status is not None or seconds > job.most_seconds:
                    del running[process]
                    _stop(process)
                    yield Outcome(job.name, _describe_fault(status), seconds)
    finally:
        for process in running:
            _stop(process)


def _start(job: Job, logs: Path, environment: Mapping[str, str]) -> subprocess.Popen:
    with (logs / f"{job.name}.log").open("w") as log:
        return subprocess.Popen(
            # The second "sh" is the script's $0, so that "$@" is the whole command.
            ["sh", "-c", WATCHER_SCRIPT, "sh", *job.command],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _stop(process: subprocess.Popen) -> None:
    """Close the pipe, which makes the watcher kill the job's group, and wait for the job."""
    process.communicate()


def _describe_fault(status: int | None) -> str:
    if status is None:
        return "timed out"
    if status != 0:
        return f"exit status {status}"
    return ""
