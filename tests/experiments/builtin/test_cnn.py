"""The experiments on the layer as a CNN's head."""

import numpy as np
import pytest
import torch

pytest.importorskip("optuna")

from experiments import data
from experiments.builtin.cnn import cnn_calibration, cnn_head
from experiments.builtin.cnn.cnn_calibration import best_temperature, calibration_error
from experiments.builtin.cnn.network import build, size_within_limit
from experiments.training import count_parameters
from tel_triton.datasets import Examples


def invert_test_images(monkeypatch):
    training, test = data.load_images("mnist")
    inverted = Examples(255 - test.x, test.y)
    monkeypatch.setattr(data, "load_images", lambda name: (training, inverted))


def test_tuning_ignores_the_test_images(smoke, tmp_path, monkeypatch):
    monkeypatch.setattr(cnn_head, "OTHER_HEADS", ("tel_small",))
    honest = smoke("cnn_head", tmp_path / "honest", seeds=1)
    invert_test_images(monkeypatch)
    spoiled = smoke("cnn_head", tmp_path / "spoiled", seeds=1)

    changed = {column for column in honest if not honest[column].equals(spoiled[column])}
    assert "loss" in changed
    assert changed <= {"loss", "accuracy", "cpu_seconds", "tuning_cpu_seconds"}

    dense, small = honest.itertuples()
    assert small.max_parameters == dense.parameters // 8


def test_a_large_head_has_its_layers_and_its_temperature_ignores_the_test_images(
    smoke, tmp_path, monkeypatch
):
    monkeypatch.setattr(cnn_calibration, "HEADS", ("dense_large",))
    honest = smoke("cnn_calibration", tmp_path / "honest", seeds=1).iloc[0]
    invert_test_images(monkeypatch)
    spoiled = smoke("cnn_calibration", tmp_path / "spoiled", seeds=1).iloc[0]

    assert honest.loss != spoiled.loss
    assert honest.temperature == spoiled.temperature
    # Nearly all the parameters are in the square matrices between hidden layers.
    assert honest.parameters // honest.width**2 == honest.layers - 1


@pytest.mark.parametrize(
    "head", [{"depth": 3, "gamma": 1.0}, {"hidden_dropout": 0.1}], ids=["tel", "dense"]
)
def test_a_small_head_is_the_largest_within_its_limit(head):
    training, _ = data.images("mnist")
    channels = (8, 16)
    limit = 5000
    settings = head | {"dropout": 0.1, "max_parameters": limit}
    ((name, size),) = size_within_limit(settings, training, channels).items()

    chosen = build(settings | {name: size}, training, channels)
    next_larger = build(settings | {name: size + 1}, training, channels)
    assert count_parameters(chosen) <= limit < count_parameters(next_larger)


# A model that always predicts class 0 is right for 75% of these labels.
LABELS = np.array([0, 0, 0, 1])
NINETY_PERCENT_SURE = torch.tensor([[9.0, 1.0]] * 4).log()
SIXTY_PERCENT_SURE = torch.tensor([[6.0, 4.0]] * 4).log()


def test_the_temperature_undoes_over_confidence():
    assert calibration_error(NINETY_PERCENT_SURE, LABELS) == pytest.approx(0.15)
    assert best_temperature(NINETY_PERCENT_SURE, LABELS) == pytest.approx(2, rel=1e-3)


def test_under_confidence_does_not_cancel_over_confidence():
    logits = torch.cat([NINETY_PERCENT_SURE, SIXTY_PERCENT_SURE])
    assert calibration_error(logits, np.tile(LABELS, 2)) == pytest.approx(0.15)
