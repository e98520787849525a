"""The plan of a real GPU run: its order, its time, and that the scripts accept its commands."""

import heapq
from types import SimpleNamespace

import pytest
import run_gpu
import suite
import sweep
import torch
import train_transformer
from cases import ROOT
from measuring import rehearsal, stages, workloads

from tel_triton import __main__ as command_line
from tel_triton.bench import environment, speed, speed_models

# The limit that the docs give for a command on a machine that is lent for ten minutes.
COMMAND_SECONDS = 570
# Each script's `main`, by the word of a command after which its arguments come.
MAINS = {
    "kernels/suite.py": suite.main,
    "kernels/sweep.py": sweep.main,
    "kernels/train_transformer.py": train_transformer.main,
    "tel_triton": command_line.main,
}


@pytest.fixture
def plan(tmp_path):
    return stages.plan(tmp_path, tmp_path / "scratch", ["launcher"], cores=16, is_rehearsal=False)


@pytest.fixture
def dry_run(monkeypatch, exit_status):
    """A function that hands jobs' commands to the real parsers, as if on a GPU.

    It returns what the suite and `tel-triton speed` would then have run.
    """
    runs = []

    def note_suite(workload, dtype, methods, steps, options):
        runs.append(SimpleNamespace(workload=workload, dtype=dtype, methods=methods, steps=steps))
        return []

    def note_speed(out, settings):
        runs.append(SimpleNamespace(out=out, settings=speed.for_device(settings, "cuda")))

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    gpu = SimpleNamespace(name="a GPU", total_memory=80 * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(environment, "timing_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(suite, "run_workload", note_suite)
    monkeypatch.setattr(rehearsal, "record", lambda *_: None)
    monkeypatch.setattr(sweep, "try_candidate", lambda *_: True)
    monkeypatch.setattr(speed, "run", note_speed)
    for function in ("compile_kernels", "run_experiment"):
        monkeypatch.setattr(train_transformer, function, lambda *_: None)

    def parse_commands(jobs):
        runs.clear()
        for job in jobs:
            for position, word in enumerate(job.command):
                if word.endswith(".py"):
                    assert (ROOT / word).exists()
                if word in MAINS:
                    assert not exit_status(MAINS[word], *job.command[position + 1 :]), job.command
        return list(runs)

    return parse_commands


def every_job(plan):
    """Each stage's jobs and its warm-ups."""
    jobs = []
    for stage in plan.values():
        jobs += stage.jobs
        jobs += run_gpu.warm_ups_for(stage.jobs)
    return jobs


def test_the_main_job_follows_the_check_and_the_targets_follow_it(plan):
    targets = ["targets-bfloat16", "targets-tf32", "targets-float32"]
    assert list(plan)[:8] == ["check", "speed", *targets, "gpu-tests", "tests", "rates"]


def test_the_transformer_follows_the_tests_and_comes_before_tuning(plan):
    names = list(plan)
    assert names.index("tests") < names.index("transformer") < names.index("sweep")


def test_nothing_runs_beside_a_job_that_is_timed(plan):
    untimed = {"check", "check-all", "sanitizer", "tests", "gpu-tests"}
    assert {name for name, stage in plan.items() if stage.workers > 1} == untimed
    assert {name for name, stage in plan.items() if stage.warms_up} <= untimed


def test_every_job_has_its_own_log_and_uses_the_launcher(plan):
    jobs = every_job(plan)
    assert len({job.name for job in jobs}) == len(jobs)
    assert all("launcher" in job.command for job in jobs)


def test_the_main_job_is_planned_to_end_within_five_minutes_on_16_cores(plan):
    assert plan["check"].warms_up == "speed"
    side_by_side = plan["check"].jobs + run_gpu.warm_ups_for(plan["speed"].jobs)
    assert all(job.planned_seconds > 0 for job in side_by_side + plan["speed"].jobs)

    # Each job goes to the worker that is free first.
    free_at = [stages.START_SECONDS] * plan["check"].workers
    for job in side_by_side:
        heapq.heapreplace(free_at, free_at[0] + job.planned_seconds)
    timed_seconds = sum(job.planned_seconds for job in plan["speed"].jobs)
    assert max(free_at) + timed_seconds <= 300


def test_every_job_gets_a_verdict_if_it_comes_first_in_a_command(plan):
    longest = max(job.most_seconds for stage in plan.values() for job in stage.jobs)
    overhead = stages.START_SECONDS + run_gpu.CLOSING_SECONDS
    assert overhead + run_gpu.WARM_UP_SECONDS + longest < COMMAND_SECONDS


def test_the_scripts_accept_the_commands_of_a_real_run(plan, dry_run):
    """A rehearsal runs other commands, so these would otherwise first be parsed on the GPU."""
    dry_run(every_job(plan))


@pytest.mark.parametrize("dtype", ["bfloat16", "tf32", "float32"])
def test_each_precision_has_every_target(plan, dry_run, dtype):
    runs = dry_run(plan[f"targets-{dtype}"].jobs)
    assert [run.workload for run in runs] == workloads.GPU
    for run in runs:
        assert run.dtype == dtype
        assert run.methods == ["triton", "dense_compiled", "mlp"]
        assert not run.workload.targets or dtype in run.workload.targets


def test_the_main_job_is_the_full_command_in_a_folder_for_each_precision(plan, dry_run, tmp_path):
    full = speed.for_device(speed.FULL, "cuda")
    assert [(run.out, run.settings) for run in dry_run(plan["speed"].jobs)] == [
        (tmp_path / "speed-bfloat16", full._replace(dtype="bfloat16")),
        (tmp_path / "speed-tf32", full._replace(dtype="tf32")),
    ]


def test_all_that_the_main_job_needs_is_compiled_first_at_its_own_size(plan, dry_run):
    for job in plan["speed"].jobs:
        (main_run,) = dry_run([job])
        full = main_run.settings
        data = speed_models.load_data(
            full.dataset, full.rows, full.features, full.outputs, torch.device("cpu")
        )
        sizes = (full.rows, data.features, data.outputs, full.trees)

        layer_depths = set()
        logistic_depths = set()
        baseline_depths = set()
        for warm_up in dry_run(job.warm_ups):
            if hasattr(warm_up, "settings"):
                settings = warm_up.settings
                with_every_point = settings._replace(depths=full.depths, gammas=full.gammas)
                assert with_every_point == full._replace(only_compile=True)
                layer_depths.update(settings.depths)
                if settings.gammas:
                    logistic_depths.add(settings.gamma_depth)
            elif warm_up.dtype == full.dtype:
                depth = warm_up.workload.depth
                assert warm_up.workload.shape == (*sizes, depth)
                assert warm_up.methods == ["dense_compiled"]
                assert warm_up.steps == list(full.steps)
                baseline_depths.add(depth)

        assert logistic_depths == {full.gamma_depth}
        assert layer_depths | logistic_depths == set(full.depths)
        assert baseline_depths == set(full.depths)
