"""The hyperparameter search."""

import pytest

pytest.importorskip("optuna")

from optuna.distributions import FloatDistribution

from experiments.tuning import tune

ROUNDS = 8
OPTIMUM = 0.3


def test_an_interrupted_search_repeats_no_trial_and_ends_the_same(new_run, tmp_path):
    def search(folder, tried, interrupt_after=None):
        def validate(settings):
            if len(tried) == interrupt_after:
                raise KeyboardInterrupt
            tried.append(settings["a"])
            return {"score": -abs(settings["a"] - OPTIMUM), "loss": 0}

        run = new_run("routing_auc", tmp_path / folder, rounds=ROUNDS)
        space = {"a": FloatDistribution(0, 1), "b": 5}
        return tune(run, space, validate, seed=0, dataset="any")["settings"]

    tried_unbroken = []
    best = search("unbroken", tried_unbroken)
    assert len(set(tried_unbroken)) == ROUNDS
    assert best == {"a": min(tried_unbroken, key=lambda a: abs(a - OPTIMUM)), "b": 5}

    # Six rounds are past the random ones, so the later proposals depend on the stored scores.
    tried_broken = []
    with pytest.raises(KeyboardInterrupt):
        search("broken", tried_broken, interrupt_after=6)
    assert search("broken", tried_broken) == best
    assert tried_broken == tried_unbroken


def test_of_equal_scores_the_lowest_loss_wins(new_run):
    results = iter([{"score": 1, "loss": 2}, {"score": 1, "loss": 1}, {"score": 0, "loss": 0}])
    best = tune(new_run(rounds=3), {}, lambda settings: next(results), seed=0, dataset="any")
    assert best["round"] == 1
