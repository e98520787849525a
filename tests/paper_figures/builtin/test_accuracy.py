"""Comparing models across data sets."""

import pandas as pd
import pytest

from experiments import RESULTS
from experiments.budgets import STANDARD
from paper_figures.builtin.accuracy import paired


@pytest.mark.parametrize(
    ("name", "by", "models"), [("benchmark_auc", "model", 4), ("routing_auc", "routing", 2)]
)
def test_committed_comparisons_are_complete_and_tuned_alike(name, by, models):
    results = pd.read_csv(RESULTS / f"{name}.csv")
    assert set(results.dataset) == set(STANDARD.datasets)
    assert results.groupby(["dataset", "seed"])[by].nunique().eq(models).all()
    assert results.rounds.nunique() == 1


def test_the_paired_test_counts_data_sets_and_not_seeds():
    leads = [0.01, 0.02, 0.03, 0.04, 0.0005]
    rows = []
    for dataset, lead in enumerate(leads):
        for seed in range(3):
            rows.append((dataset, seed, "tel", 0.9 + lead))
            rows.append((dataset, seed, "cart", 0.9))
    results = pd.DataFrame(rows, columns=["dataset", "seed", "model", "test_auc"])

    cart = paired.summary_table(results, by="model", ours="tel").iloc[1]
    assert cart["Wins / ties / losses"] == "4 / 1 / 0"
    assert cart["TEL's lead"].startswith("+0.0201")
    # The chance that five observations all have one sign.
    assert float(cart["Wilcoxon p"]) == pytest.approx(2 / 2**5, abs=1e-3)
