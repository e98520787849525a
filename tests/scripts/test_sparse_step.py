"""kernels/sparse_step.py."""

import pytest
import sparse_step

from tel_triton.bench.training import train


def test_both_steps_run_on_rows_that_reach_the_intended_leaves(instant_timer, capsys, monkeypatch):
    steps = []

    def spy(layer, x, y, optimizer, batches):
        steps.append((layer.sparse_grad, type(optimizer).__name__))
        train(layer, x, y, optimizer, batches)

    monkeypatch.setattr(sparse_step, "train", spy)
    sparse_step.main(["9"])
    assert steps == [(True, "LazyAdam"), (False, "Adam")]

    last_line = capsys.readouterr().out.strip().splitlines()[-1]
    leaves_reached = float(last_line.split("|")[2])
    assert leaves_reached == pytest.approx(1.5, abs=0.1)
