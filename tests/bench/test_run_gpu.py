"""The GPU run's plan, time limit, archive and processes. Shell commands stand in for its jobs."""

import heapq
import os
import signal
import subprocess
import sys
import time
import zipfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from cases import ROOT

from tel_triton import __main__ as command_line
from tel_triton.bench import provenance, speed

sys.path.append(str(ROOT / "kernels"))

import jobs
import run_gpu
import stages
import suite
import sweep
import workloads
from jobs import Job
from stages import Stage

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a shell")


def shell(name, script="true", **options):
    """A job that notes its name in the file $RAN, and then runs the script."""
    return Job(name, ["sh", "-c", f'echo {name} >> "$RAN"; {script}'], **options)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run the command on the stages in `run.plan`. It gives the exit status, and the jobs that were started."""

    def command(*options, out="out"):
        (tmp_path / "ran").write_text("")
        monkeypatch.setattr(run_gpu, "STARTED", time.monotonic())
        with pytest.raises(SystemExit) as stop:
            run_gpu.main([str(tmp_path / out), "--rehearse", *options])
        return stop.value.code, (tmp_path / "ran").read_text().split()

    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(stages, "plan", lambda *_, **__: command.plan)
    command.summary = lambda out="out": (tmp_path / out / "summary.md").read_text(encoding="utf-8")
    return command


def test_a_failure_is_counted_and_stops_nothing(run, tmp_path):
    failing = [shell(name, f"echo {name} is wrong; exit 1") for name in "bc"]
    run.plan = {
        "sweep": Stage([shell("a"), *failing]),
        "next": Stage([Job("d", ["no-such-program"]), shell("e")]),
    }
    assert run() == (1, ["a", "b", "c", "e"])
    assert all(
        text in run.summary()
        for text in ("| sweep | FAILED 2 of 3 |", "| next | FAILED 1 of 2 |", "c is wrong")
    )
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["run.zip", "summary.md"]
    assert zipfile.Path(tmp_path / "out/run.zip", "logs/b.log").read_text() == "b is wrong\n"


def test_it_stops_at_its_limit_and_carries_on_from_the_archive_alone(run, tmp_path):
    slow = shell("b", "sleep 600", warm_ups=[shell("compile-b")])
    run.plan = {"first": Stage([shell("a", "echo kept")]), "second": Stage([slow], least_seconds=0)}
    assert run(f"--seconds={run_gpu.CLOSING_SECONDS + 3}") == (3, ["a", "compile-b", "b"])
    assert "| second | 1 of 1 left |" in run.summary()
    run.plan["second"].jobs[0] = slow._replace(command=shell("b").command)
    resume = f"--resume={tmp_path / 'out/run.zip'}"
    assert run(resume, out="elsewhere") == (0, ["compile-b", "b"])
    assert zipfile.Path(tmp_path / "elsewhere/run.zip", "logs/a.log").read_text() == "kept\n"
    assert run(out="elsewhere") == (0, [])
    assert run(resume, out="elsewhere") == (2, [])  # it would lose the progress made there
    assert run(f"--resume={tmp_path / 'missing.zip'}", out="new") == (2, [])


def test_a_stage_that_does_not_fit_waits_for_the_next_command(run):
    run.plan = {
        name: Stage([shell(name)], least_seconds=seconds)
        for name, seconds in [("a", 0), ("b", 999), ("c", 0)]
    }
    assert run("--seconds=100") == (3, ["a", "c"])
    assert run("--seconds=100") == (0, ["b"])


def test_a_named_stage_runs_again_and_older_code_is_noted(run, monkeypatch):
    run.plan = {name: Stage([shell(name)]) for name in "abc"}
    assert run("--stage=a") == run("--stage=a") == (0, ["a"])
    assert run("--stage=a", "--stage=b") == (0, ["b"])
    monkeypatch.setattr(provenance, "source_hash", lambda: "another")
    assert run("--stage=b", "--stage=c") == (0, ["b", "c"])
    assert "| a | passed (the code has changed since) |" in run.summary()
    assert "| b | passed |" in run.summary()


def test_the_files_are_current_after_each_job(run, tmp_path):
    run.plan = {
        "a": Stage([shell("a")]),
        "b": Stage([shell("b", f"cp -r '{tmp_path}/out' '{tmp_path}/copy'")]),
    }
    run()
    assert "| a | passed |" in run.summary("copy")
    assert run("--stage=a", "--stage=b", out="copy")[1] == ["b"]


def test_an_archive_from_another_device_is_refused(run, monkeypatch):
    run.plan = {"a": Stage([shell("a")])}
    run()
    monkeypatch.setattr(run_gpu.rehearsal, "LABEL", "another card")
    assert run("--stage=a") == (2, [])


def test_the_baseline_does_not_keep_tiles_chosen_on_a_busy_gpu(run):
    files = "$TORCHINDUCTOR_CACHE_DIR/k"
    warm_up = shell("compile", f"mkdir -p {files}; touch {files}/a.best_config {files}/a.py")
    run.plan = {"a": Stage([shell("a", f'ls {files} >> "$RAN"', warm_ups=[warm_up])])}
    assert run() == (0, ["compile", "a", "a.py"])


def test_a_later_stages_warm_ups_run_once_beside_the_check(run, tmp_path):
    check = shell("check", f"until test -e '{tmp_path}/flag'; do sleep 0.05; done", most_seconds=60)
    short = shell("short", f"touch '{tmp_path}/flag'; exit 1", planned_seconds=1)
    long = shell("long", planned_seconds=2)
    timed = [shell(name, warm_ups=[short, long]) for name in "ab"]
    run.plan = {"check": Stage([check], workers=2, warms_up="timed"), "timed": Stage(timed)}
    status, started = run()
    assert status == 0
    assert sorted(started[:2]) == ["check", "long"]
    assert started[2:] == ["short", "a", "b"]
    assert run("--stage=check", out="alone") == (0, ["check"])


def test_warm_ups_that_hang_leave_time_for_the_job(run, monkeypatch):
    monkeypatch.setattr(run_gpu, "WARM_UP_SECONDS", 1)
    hanging = [shell(name, "sleep 600") for name in "xyz"]
    run.plan = {"a": Stage([shell("a", warm_ups=hanging)])}
    assert run("--cores=1") == (0, ["x", "a"])


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("The tensor-core kernels are wrong by 1e-1", 1),
        ("Triton cannot run on cuda:0", 1),
        ("Something else", 0),
    ],
)
def test_a_job_fails_if_the_library_falls_back(run, monkeypatch, message, status):
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")
    command = [sys.executable, "-c", f"import warnings; warnings.warn({message!r})"]
    run.plan = {"a": Stage([Job("a", command)])}
    assert run() == (status, [])


def test_jobs_run_side_by_side_only_where_allowed(tmp_path):
    def faults(workers, most_seconds):
        waits = Job(
            "waits",
            ["sh", "-c", f"until rm '{tmp_path}/flag'; do sleep 0.05; done"],
            (),
            most_seconds,
        )
        both = [waits, Job("signals", ["touch", str(tmp_path / "flag")])]
        return {
            name: fault
            for name, fault, _ in jobs.run(both, workers, float("inf"), tmp_path, os.environ)
        }

    assert faults(2, 60) == {"waits": "", "signals": ""}
    assert faults(1, 0.5) == {"waits": "timed out", "signals": ""}


@pytest.mark.parametrize("stop", ["SIGKILL", "SIGINT"])
def test_nothing_outlives_the_runner(tmp_path, stop):
    script = """if True:
        import jobs, os, pathlib, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        job = jobs.Job("a", ["sh", "-c", "sleep 600 & echo $$ $!; wait"])
        list(jobs.run([job], 1, float("inf"), pathlib.Path(sys.argv[1]), os.environ))"""
    runner = subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], cwd=ROOT / "kernels", stderr=subprocess.DEVNULL
    )

    def eventually(condition):
        return any(time.sleep(0.05) or condition() for _ in range(600))

    def is_over(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert eventually(lambda: (tmp_path / "a.log").exists() and (tmp_path / "a.log").read_text())
    started = [psutil.Process(int(pid)) for pid in (tmp_path / "a.log").read_text().split()]
    runner.send_signal(getattr(signal, stop))
    runner.wait()
    assert eventually(lambda: all(map(is_over, started)))


@pytest.fixture
def plan(tmp_path):
    return stages.plan(tmp_path, tmp_path / "scratch", ["launcher"], 16, is_rehearsal=False)


def with_warm_ups(stage):
    warm_ups = {warm_up.name: warm_up for job in stage.jobs for warm_up in job.warm_ups}
    return [*stage.jobs, *warm_ups.values()]


def test_the_main_job_follows_the_check_and_the_targets_follow_it(plan):
    targets = ["targets-bfloat16", "targets-tf32", "targets-float32"]
    assert list(plan)[:8] == ["check", "speed", *targets, "gpu-tests", "tests", "rates"]


def test_the_plan_times_alone_and_gives_every_job_a_log_and_the_launcher(plan):
    untimed = {"check", "check-all", "sanitizer", "tests", "gpu-tests"}
    assert {name for name in plan if plan[name].workers > 1} == untimed
    assert {name for name in plan if plan[name].warms_up} <= untimed
    every = [job for stage in plan.values() for job in with_warm_ups(stage)]
    assert set(Counter(job.name for job in every).values()) == {1}
    assert all("launcher" in job.command for job in every)


def test_the_main_job_is_planned_to_end_within_five_minutes_on_16_cores(plan, tmp_path):
    assert plan["check"].warms_up == "speed"
    warm_ups = run_gpu.Run(tmp_path, tmp_path, tmp_path, plan, "a GPU").warm_ups_left("speed")
    side_by_side = plan["check"].jobs + warm_ups
    assert all(job.planned_seconds > 0 for job in side_by_side + plan["speed"].jobs)
    free_at = [stages.START_SECONDS] * plan["check"].workers
    for job in side_by_side:
        heapq.heapreplace(free_at, free_at[0] + job.planned_seconds)
    timed_seconds = sum(job.planned_seconds for job in plan["speed"].jobs)
    assert max(free_at) + timed_seconds <= 300


def test_every_job_gets_a_verdict_if_it_comes_first_in_a_command(plan):
    longest = max(job.most_seconds for stage in plan.values() for job in stage.jobs)
    overhead = stages.START_SECONDS + run_gpu.CLOSING_SECONDS
    assert (
        overhead + run_gpu.WARM_UP_SECONDS + longest < 570
    )  # the limit that the docs give for ten minutes


@pytest.fixture
def play(monkeypatch):
    """Hand a stage's commands to the real parsers, as if on a GPU. It gives what each would have gone on to run."""
    seen = []

    def note_suite(workload, dtype, methods, steps, options):
        seen.append(
            SimpleNamespace(
                workload=workload, dtype=dtype, methods=methods, steps=steps, options=options
            )
        )
        return []

    def note_speed(out, settings):
        seen.append(SimpleNamespace(out=out, settings=speed.for_device(settings, "cuda")))

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(suite, "run", note_suite)
    monkeypatch.setattr(suite.rehearsal, "record", lambda *_: None)
    monkeypatch.setattr(sweep, "try_candidate", lambda *_: True)
    monkeypatch.setattr(speed, "run", note_speed)
    mains = {
        "kernels/suite.py": suite.main,
        "kernels/sweep.py": sweep.main,
        "tel_triton": command_line.main,
    }

    def play_jobs(planned):
        seen.clear()
        for command in (job.command for job in planned):
            assert all(Path(ROOT, word).exists() for word in command if word.endswith(".py"))
            for script in mains.keys() & set(command):
                try:
                    mains[script](command[command.index(script) + 1 :])
                except SystemExit as stop:
                    assert not stop.code, command
        return list(seen)

    return play_jobs


def test_the_scripts_accept_the_commands_of_a_real_run(plan, play):
    """A rehearsal runs other commands, so these would otherwise first be read on the card."""
    for stage in plan.values():
        play(with_warm_ups(stage))


@pytest.mark.parametrize("dtype", ["bfloat16", "tf32", "float32"])
def test_each_precision_has_every_target(plan, play, dtype):
    runs = play(plan[f"targets-{dtype}"].jobs)
    assert [each.workload for each in runs] == workloads.GPU
    assert {each.dtype for each in runs} == {dtype}
    assert all(dtype in each.workload.targets or each.workload.most_mb for each in runs)


def test_the_main_job_is_the_whole_command_in_a_folder_for_each_precision(plan, play, tmp_path):
    whole = speed.for_device(speed.FULL, "cuda")
    assert [(each.out, each.settings) for each in play(plan["speed"].jobs)] == [
        (tmp_path / "speed-bfloat16", whole._replace(dtype="bfloat16")),
        (tmp_path / "speed-tf32", whole._replace(dtype="tf32")),
    ]


def test_all_that_the_main_job_needs_is_compiled_first_at_its_own_size(plan, play):
    for job in plan["speed"].jobs:
        whole = play([job])[0].settings
        data = speed._load(whole, torch.device("cpu"))
        shape = (whole.rows, data.x_train.shape[1], data.outputs, whole.trees)
        layer_depths = set()
        logistic_depths = set()
        baseline_depths = set()
        for warm_up in play(job.warm_ups):
            if settings := getattr(warm_up, "settings", None):
                assert settings._replace(
                    depths=whole.depths, gammas=whole.gammas
                ) == whole._replace(only_compile=True)
                layer_depths.update(settings.depths)
                if settings.gammas:
                    logistic_depths.add(settings.gamma_depth)
            elif warm_up.dtype == whole.dtype:
                assert warm_up.workload[1:5] == shape
                assert warm_up.methods == ["dense_compiled"]
                assert warm_up.steps == list(whole.steps)
                baseline_depths.add(warm_up.workload.depth)
        assert logistic_depths == {whole.gamma_depth}
        assert layer_depths | logistic_depths == baseline_depths == set(whole.depths)
