"""Running a kernel's parts on OpenMP's team, on a Python pool, or on the caller's thread alone."""

from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np
import pytest
import torch
from cases import CPU, assert_accurate, assert_close, exact, make, run

import tel_triton as tel
from tel_triton.cpu import dense, threads


@pytest.mark.parametrize("backend", CPU)
def test_the_output_does_not_depend_on_the_number_of_threads(backend, two_threads):
    tensors = make(300, 32, 4, 10, 6)
    on_two_threads = tel.tree_ensemble(*tensors, backend=backend)
    torch.set_num_threads(1)
    on_one_thread = tel.tree_ensemble(*tensors, backend=backend)
    assert torch.equal(on_two_threads, on_one_thread)


def test_several_python_threads_may_call_at_once(two_threads):
    tensors = make(256, 8, 2, 10, 6)
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(run, tensors, "cpu") for _ in range(6)]
        for future in futures:
            assert_close(future.result(), exact(tensors))


@pytest.mark.parametrize("backend", CPU)
def test_a_python_pool_stands_in_for_openmp(backend, kernel_log, monkeypatch):
    monkeypatch.setattr(threads, "HAS_OPENMP", False)
    pool_uses = threads._pool.cache_info()
    assert_accurate(make(200, 32, 4, 9, 7), backend)
    assert threads._pool.cache_info() != pool_uses
    assert set(kernel_log.parts) == {2}


@pytest.mark.skipif(not threads.HAS_OPENMP, reason="needs OpenMP")
@pytest.mark.parametrize(
    ("losses", "team_launches"),
    [
        pytest.param([0.02], 2, id="large"),
        pytest.param([0.04], 1, id="huge"),
        pytest.param([0.008], 4, id="small"),
        pytest.param([0.02, -0.02], 8, id="offset by gains"),
        pytest.param([0.02, 0.0, 0.0], 4, id="not offset"),
    ],
)
def test_a_team_that_keeps_losing_time_rests_and_the_results_stay_the_same(
    losses, team_launches, two_threads, monkeypatch
):
    tensors = make(300, 32, 4, 10, 6)
    expected = run(tensors, "cpu_dense")

    # The real team runs, but it reports the given losses, and the test sets the clock.
    launch_team = threads.team_launcher(dense.visit_nodes)
    reported_losses = cycle(losses)
    real_losses = []

    def launch_and_report(*arguments):
        real_losses.append(launch_team(*arguments))
        return next(reported_losses)

    def run_at(seconds):
        monkeypatch.setattr(threads, "perf_counter", lambda: seconds)
        return run(tensors, "cpu_dense")

    monkeypatch.setattr(threads, "team_launcher", lambda kernel: launch_and_report)
    monkeypatch.setattr(threads, "_alone_until", 0.0)
    monkeypatch.setattr(threads, "_net_loss", 0.0)
    monkeypatch.setattr(threads, "MAX_REST_SECONDS", 1)

    # Each run has two launches. Every rest here lasts more than 0.6 seconds, and less than 0.9.
    for seconds in (0.0, 0.0, 0.0, 0.6):
        assert all(map(torch.equal, run_at(seconds), expected))
    assert len(real_losses) == team_launches

    run_at(0.9)
    assert len(real_losses) > team_launches
    assert np.isfinite(real_losses).all()


def test_losses_within_the_error_of_their_estimate_never_add_up(monkeypatch):
    monkeypatch.setattr(threads, "MAX_REST_SECONDS", 1)
    for _ in range(1000):
        threads._record_loss(threads.MIN_LOSS_SECONDS / 2)
    assert not threads.is_alone()
