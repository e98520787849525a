"""The GPU run's child processes: how many run at once, and that none outlives the runner."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from cases import ROOT
from measuring import jobs
from measuring.jobs import Job

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a shell")

# It runs one job, which starts a child of its own and logs both their process ids.
RUNNER = """
import os, pathlib, signal, sys
from measuring import jobs

signal.signal(signal.SIGINT, signal.default_int_handler)
job = jobs.Job("a", ["sh", "-c", "sleep 600 & echo $$ $!; wait"])
list(jobs.run([job], 1, float("inf"), pathlib.Path(sys.argv[1]), os.environ))
"""


def eventually(condition):
    """Whether the condition comes true within half a minute."""
    for _ in range(600):
        time.sleep(0.05)
        if condition():
            return True
    return False


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("workers", "most_seconds", "fault"), [(2, 60, ""), (1, 0.5, "timed out")])
def test_jobs_run_side_by_side_only_where_allowed(tmp_path, workers, most_seconds, fault):
    flag = tmp_path / "flag"
    wait_for_flag = ["sh", "-c", f"until rm '{flag}'; do sleep 0.05; done"]
    both = [
        Job("waits", wait_for_flag, most_seconds=most_seconds),
        Job("signals", ["touch", str(flag)]),
    ]
    outcomes = jobs.run(both, workers, float("inf"), tmp_path, os.environ)
    assert {outcome.name: outcome.fault for outcome in outcomes} == {"waits": fault, "signals": ""}


@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_nothing_outlives_the_runner(tmp_path, signal_name):
    runner = subprocess.Popen(
        [sys.executable, "-c", RUNNER, tmp_path], cwd=ROOT / "kernels", stderr=subprocess.DEVNULL
    )
    log = tmp_path / "a.log"
    assert eventually(lambda: log.exists() and log.read_text())
    descendants = [psutil.Process(int(pid)) for pid in log.read_text().split()]

    runner.send_signal(getattr(signal, signal_name))
    runner.wait()
    assert eventually(lambda: all(has_ended(process) for process in descendants))
