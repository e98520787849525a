"""kernels/mlp_step.py, at a small size."""

import mlp_step
import pytest


def test_each_optimizer_has_a_line_of_times_and_ratios(monkeypatch, capsys):
    for name, value in {"ROWS": 16, "TRAINING_STEPS": 2, "SECONDS_EACH": 0.001}.items():
        monkeypatch.setattr(mlp_step, name, value)
    mlp_step.main([])

    lines = capsys.readouterr().out.strip().splitlines()[-len(mlp_step.OPTIMIZERS) :]
    for line, optimizer in zip(lines, mlp_step.OPTIMIZERS, strict=True):
        name, *numbers = (cell.strip() for cell in line.strip("|").split("|"))
        mlp, new, new_ratio, trained, trained_ratio = map(float, numbers)
        assert name == optimizer
        assert [new_ratio, trained_ratio] == pytest.approx([new / mlp, trained / mlp], rel=0.02)
