"""The arithmetic of the savings in size."""

import pandas as pd
import pytest

from paper_figures.builtin.size import compactness, matched_trees


@pytest.mark.parametrize(("tel_auc", "saving"), [(0.897, "20.0×"), (0.89, "")])
def test_a_saving_counts_only_at_competitive_auc(tel_auc, saving):
    # The first point is the XGBoost that validates best, so it is the reference.
    points = pd.DataFrame(
        [
            ("xgboost", 100, 2000, 0.90, 0.95),
            ("xgboost", 10, 500, 0.91, 0.93),
            ("tel", 4, 100, tel_auc, 0.9),
            ("tel", 1, 25, 0.80, 0.99),
        ],
        columns=["model", "max_trees", "parameters", "test_auc", "validation_auc"],
    )
    results = points.assign(dataset="any", depths="depth 2")

    row = compactness.tables(results)["compactness"].iloc[0]
    assert row["Saving, TEL"] == saving
    assert row["Saving, XGBoost"] == "4.0×"


def test_each_model_levels_off_near_its_own_best():
    points = pd.DataFrame(
        [
            ("tel", 1, 3, 0.897),
            ("tel", 10, 30, 0.9),
            ("tel", 30, 90, 0.89),
            ("xgboost", 1, 7, 0.8),
            ("xgboost", 10, 70, 0.9),
            ("xgboost", 30, 210, 0.91),
        ],
        columns=["model", "trees", "parameters", "test_auc"],
    )
    # The second seed is easier for both models alike, so the paired lead has no error.
    first_seed = points.assign(seed=0)
    second_seed = points.assign(seed=1, test_auc=points.test_auc + 0.01)
    results = pd.concat([first_seed, second_seed]).assign(dataset="any")

    row = matched_trees.tables(results)["matched_trees"].iloc[0]
    assert row["Saving in trees"] == "30.0×"
    assert row["Saving in parameters"] == "70.0×"
    assert row["Its lead"] == "−0.013 ± 0.000"
