"""kernels/run_gpu.py: its time limit, archive and warm-ups. Shell commands stand in for jobs."""

import os
import signal
import sys
import time
import zipfile
from types import SimpleNamespace

import pytest
import run_gpu
import torch
from measuring import rehearsal, stages
from measuring.jobs import Job
from measuring.stages import Stage

from tel_triton.bench import provenance

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a shell")

# The command's exit statuses.
PASSED = 0
FAILED = 1
REFUSED = 2
UNFINISHED = 3


def shell(name, script="true", **options):
    """A job that notes its name in the file $STARTED_JOBS, and then runs the script."""
    return Job(name, ["sh", "-c", f'echo {name} >> "$STARTED_JOBS"; {script}'], **options)


@pytest.fixture
def plan(monkeypatch):
    """The stages that the command runs, by name. A test fills this in."""
    by_name = {}
    monkeypatch.setattr(stages, "plan", lambda *_, **__: by_name)
    return by_name


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A function that runs the command, and returns its status and the jobs that it started."""
    started_jobs = tmp_path / "started"
    monkeypatch.setenv("STARTED_JOBS", str(started_jobs))
    # The command must not replace pytest's own signal handlers.
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run_command(*options, out="out"):
        started_jobs.write_text("")
        monkeypatch.setattr(run_gpu, "STARTED", time.monotonic())
        with pytest.raises(SystemExit) as stop:
            run_gpu.main([str(tmp_path / out), "--rehearse", *options])
        return stop.value.code, started_jobs.read_text().split()

    return run_command


def read_summary(out):
    return (out / "summary.md").read_text(encoding="utf-8")


def read_log(out, job):
    return zipfile.Path(out / "run.zip", f"logs/{job}.log").read_text()


def test_a_failure_is_counted_and_stops_nothing(plan, run, tmp_path):
    failing = [shell(name, f"echo {name} is wrong; exit 1") for name in "bc"]
    plan["sweep"] = Stage([shell("a"), *failing])
    plan["next"] = Stage([Job("d", ["no-such-program"]), shell("e")])
    assert run() == (FAILED, ["a", "b", "c", "e"])

    out = tmp_path / "out"
    summary = read_summary(out)
    assert "| sweep | FAILED 2 of 3 |" in summary
    assert "| next | FAILED 1 of 2 |" in summary
    assert "c is wrong" in summary
    assert sorted(path.name for path in out.iterdir()) == ["run.zip", "summary.md"]
    assert read_log(out, "b") == "b is wrong\n"


def test_it_stops_at_its_limit_and_carries_on_from_the_archive_alone(plan, run, tmp_path):
    warm_ups = [shell("compile-b")]
    plan["first"] = Stage([shell("a", "echo kept")])
    plan["second"] = Stage([shell("b", "sleep 600", warm_ups=warm_ups)], least_seconds=0)
    assert run(f"--seconds={run_gpu.CLOSING_SECONDS + 3}") == (UNFINISHED, ["a", "compile-b", "b"])
    assert "| second | 1 of 1 left |" in read_summary(tmp_path / "out")

    plan["second"] = Stage([shell("b", warm_ups=warm_ups)], least_seconds=0)
    resume = f"--resume={tmp_path / 'out/run.zip'}"
    assert run(resume, out="elsewhere") == (PASSED, ["compile-b", "b"])
    assert read_log(tmp_path / "elsewhere", "a") == "kept\n"
    assert run(out="elsewhere") == (PASSED, [])

    # Resuming from the first archive again would lose the progress that has been made there.
    assert run(resume, out="elsewhere") == (REFUSED, [])
    assert run(f"--resume={tmp_path / 'missing.zip'}", out="new") == (REFUSED, [])


def test_a_stage_that_does_not_fit_waits_for_the_next_command(plan, run):
    plan["a"] = Stage([shell("a")], least_seconds=0)
    plan["b"] = Stage([shell("b")], least_seconds=999)
    plan["c"] = Stage([shell("c")], least_seconds=0)
    assert run("--seconds=100") == (UNFINISHED, ["a", "c"])
    assert run("--seconds=100") == (PASSED, ["b"])


def test_a_named_stage_runs_again_and_older_code_is_noted(plan, run, tmp_path, monkeypatch):
    for name in "abc":
        plan[name] = Stage([shell(name)])
    assert run("--stage=a") == (PASSED, ["a"])
    assert run("--stage=a") == (PASSED, ["a"])
    assert run("--stage=a", "--stage=b") == (PASSED, ["b"])

    monkeypatch.setattr(provenance, "source_hash", lambda: "another")
    assert run("--stage=b", "--stage=c") == (PASSED, ["b", "c"])
    summary = read_summary(tmp_path / "out")
    assert "| a | passed (the code has changed since) |" in summary
    assert "| b | passed |" in summary


def test_the_files_are_current_after_each_job(plan, run, tmp_path):
    plan["a"] = Stage([shell("a")])
    plan["b"] = Stage([shell("b", f"cp -r '{tmp_path}/out' '{tmp_path}/copy'")])
    run()
    assert "| a | passed |" in read_summary(tmp_path / "copy")
    _, started = run("--stage=a", "--stage=b", out="copy")
    assert started == ["b"]


def test_the_draft_of_a_job_that_was_killed_does_not_spoil_the_archive(plan, run, tmp_path):
    plan["a"] = Stage([shell("a")])
    run()
    with zipfile.ZipFile(tmp_path / "out/run.zip", "a") as packed:
        packed.writestr(".draft-1/suite.csv", "part,workl")
    assert run("--stage=a") == (PASSED, ["a"])


def test_an_archive_from_another_device_is_refused(plan, run, monkeypatch):
    plan["a"] = Stage([shell("a")])
    run()
    monkeypatch.setattr(rehearsal, "LABEL", "another GPU")
    assert run("--stage=a") == (REFUSED, [])


def test_the_baseline_does_not_keep_tiles_chosen_on_a_busy_gpu(plan, run):
    cache = "$TORCHINDUCTOR_CACHE_DIR/k"
    warm_up = shell("compile", f"mkdir -p {cache}; touch {cache}/a.best_config {cache}/a.py")
    list_cache = shell("a", f'ls {cache} >> "$STARTED_JOBS"', warm_ups=[warm_up])
    plan["a"] = Stage([list_cache])
    assert run() == (PASSED, ["compile", "a", "a.py"])


def test_a_later_stages_warm_ups_run_once_beside_the_check(plan, run, tmp_path):
    # The check ends only after the second warm-up has run beside it.
    flag = tmp_path / "flag"
    check = shell("check", f"until test -e '{flag}'; do sleep 0.05; done", most_seconds=60)
    short = shell("short", f"touch '{flag}'; exit 1", planned_seconds=1)
    long = shell("long", planned_seconds=2)
    plan["check"] = Stage([check], workers=2, warms_up="timed")
    plan["timed"] = Stage([shell(name, warm_ups=[short, long]) for name in "ab"])

    status, started = run()
    assert status == PASSED
    assert sorted(started[:2]) == ["check", "long"]
    assert started[2:] == ["short", "a", "b"]
    assert run("--stage=check", out="alone") == (PASSED, ["check"])


def test_warm_ups_that_hang_leave_time_for_the_job(plan, run, monkeypatch):
    monkeypatch.setattr(run_gpu, "WARM_UP_SECONDS", 1)
    hanging = [shell(name, "sleep 600") for name in "xyz"]
    plan["a"] = Stage([shell("a", warm_ups=hanging)])
    assert run("--cores=1") == (PASSED, ["x", "a"])


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("The tensor-core kernels are wrong by 1e-1", FAILED),
        ("Triton cannot run on cuda:0", FAILED),
        ("Something else", PASSED),
    ],
)
def test_a_job_fails_if_the_library_falls_back(plan, run, monkeypatch, message, status):
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")
    command = [sys.executable, "-c", f"import warnings; warnings.warn({message!r})"]
    plan["a"] = Stage([Job("a", command)])
    assert run() == (status, [])


@pytest.mark.parametrize(("gigabytes", "workers"), [(80, 16), (24, 6), (2, 1)])
def test_a_gpus_memory_limits_the_jobs_at_a_time(monkeypatch, gigabytes, workers):
    properties = SimpleNamespace(name="a GPU", total_memory=gigabytes * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    assert run_gpu.choose_device(is_rehearsal=False, cores=16) == ("a GPU", workers)
