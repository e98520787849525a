"""The experiment `transformer`: its tuning, the fairness of its runs, and its text."""

import math
from itertools import count

import numpy as np
import pytest
import torch

from experiments.builtin.language import transformer, trial
from experiments.builtin.language.blocks import MLP, SwiGLU, Trees
from experiments.builtin.language.sizes import SIZES, SMOKE
from experiments.builtin.language.trial import Length
from experiments.text import Text
from tel_triton import LazyAdam

SENTENCE = "the quick brown fox jumps over the lazy dog\n"
TEXT = Text("fox", np.frombuffer(SENTENCE.encode() * 50, np.uint8), "hash")


def train(block, length, rate=0.04):
    torch.manual_seed(0)
    model = SMOKE.model._replace(batch_size=8)
    return trial.trial(torch.device("cpu"), TEXT, model, block, rate, length, seed=0)


@pytest.mark.parametrize("block", SMOKE.blocks, ids=str)
def test_every_block_learns(block):
    row = train(block, Length(60, "steps"))
    assert row["steps"] == 60
    # The letters' frequencies alone give 3.07.
    assert row["test_loss"] < 2
    if isinstance(block, Trees):
        assert row["reached_leaves"] == pytest.approx(block.target_leaves, rel=0.3)
    else:
        assert row["reached_leaves"] is None


def test_a_timed_schedule_starts_after_the_warm_up_and_ends_with_the_time(monkeypatch):
    rates = []
    monkeypatch.setattr(
        LazyAdam, "step", lambda self: rates.append(self.param_groups[0]["lr"].item())
    )
    # The warm-up takes a hundred seconds for each of its three steps, and any later step one.
    monkeypatch.setattr(trial, "_clock", lambda _: 297 + len(rates) if rates else 0)
    row = train(MLP(8), Length(10, "seconds"), rate=8)
    assert (row["steps"], row["seconds"]) == (10, 10)
    assert rates == [0, 0, 0, 0, 4, 8, 7, 6, 5, 4, 3, 2, 1]


def test_a_seed_gives_every_block_the_same_batches(monkeypatch):
    batches = []
    loss = trial.next_byte_loss

    def recording_loss(model, windows):
        batches[-1].append(windows.tolist())
        return loss(model, windows)

    monkeypatch.setattr(trial, "next_byte_loss", recording_loss)
    for block in (MLP(8), SwiGLU(32)):
        batches.append([])
        train(block, Length(3, "steps"))
    assert batches[0] == batches[1]
    assert batches[0][3] != batches[0][4]


def test_each_rate_is_chosen_on_validation_text_and_inside_its_grid(new_run, monkeypatch):
    best_rates = {
        (Trees, "steps"): 0.32,
        (Trees, "seconds"): 0.08,
        (MLP, "steps"): 0.04,
        (MLP, "seconds"): 0.02,
        (SwiGLU, "steps"): 0.005,
        (SwiGLU, "seconds"): 0.005,
    }
    calls = count()

    def made_up_trial(device, text, model, block, rate, length, seed):
        next(calls)
        best = best_rates[type(block), length.unit]
        distance = abs(math.log2(rate / best))
        # A rate that is too high diverges.
        loss = math.nan if rate > 3 * best else distance
        return {"validation_loss": loss, "test_loss": -distance, "best": best}

    monkeypatch.setattr(transformer, "trial", made_up_trial)
    rows = list(transformer.compare(new_run(seeds=3), TEXT, SMOKE))
    tuning = [row for row in rows if row["comparison"] == "tuning"]
    reported = [row for row in rows if row["comparison"] != "tuning"]
    for row in reported:
        assert row["learning_rate"] == row["best"]
        search = [
            each["learning_rate"]
            for each in tuning
            if (each["block"], each["length_unit"]) == (row["block"], row["length_unit"])
        ]
        assert {0.02, 0.04, 0.08} <= set(search)
        assert min(search) < row["best"] < max(search)
    # Tuning supplies each block's first seed twice, and equal steps one of the targets.
    assert next(calls) == len(rows) - 2 * len(SMOKE.blocks) - 3


@pytest.mark.parametrize("name", ["cpu", "gpu", "gpu-deep"])
def test_both_rivals_come_at_the_usual_size_and_with_the_trees_parameters(name):
    sizes = SIZES[name]

    def parameters(block):
        with torch.device("meta"):
            return sum(map(torch.numel, block.build(sizes.model.width).parameters()))

    def has_one_near(blocks, kind, wanted):
        counts = [parameters(block) for block in blocks if isinstance(block, kind)]
        return pytest.approx(wanted, rel=0.02) in counts

    for kind in (MLP, SwiGLU):
        assert has_one_near(sizes.timed_blocks, kind, 8 * sizes.model.width**2)
        assert has_one_near(sizes.blocks, kind, parameters(sizes.trees))


def test_the_journal_knows_a_text_by_its_content(smoke, tmp_path):
    def run_on(name, contents):
        (tmp_path / name).write_bytes(contents.encode())
        return smoke("transformer", tmp_path, "--text", str(tmp_path / name), seeds=1)

    first = run_on("fox.txt", SENTENCE * 9)
    resaved = run_on("windows.txt", "\ufeff" + SENTENCE.replace("\n", "\r\n") * 9)
    assert resaved.equals(first.assign(dataset="windows.txt"))
    assert first.device.str.endswith("1 thread)").all()

    edited = run_on("fox.txt", SENTENCE.upper() * 9)
    assert edited.dataset_sha256[0] != first.dataset_sha256[0]
    assert edited.validation_loss[0] != first.validation_loss[0]
