"""The experiments on a user's file."""

import pandas as pd
import pytest
from sklearn.datasets import load_iris

from experiments import own_table
from experiments.budgets import SMOKE
from paper_figures.__main__ import redraw
from tel_triton.bench.user_data.table import load_table


@pytest.fixture
def flowers():
    frame = load_iris(as_frame=True).frame
    frame["target"] = frame.target.map({0: "setosa", 1: "versicolor", 2: "virginica"})
    frame["soil [kind]"] = ["clay", "sand", None] * 50
    return frame


@pytest.fixture
def run_on(smoke, tmp_path):
    def run_on(name, frame, file_name="flowers.csv", target="target", **budget):
        file = tmp_path / file_name
        frame.to_csv(file, index=False)
        return smoke(name, tmp_path / "out", "--dataset", str(file), "--target", target, **budget)

    return run_on


def test_the_journal_knows_a_file_by_its_content(run_on, flowers, capsys):
    first = run_on("routing_auc", flowers, seeds=1)
    renamed = run_on("routing_auc", flowers, "renamed.csv", seeds=1)
    assert "reusing 6 finished" in capsys.readouterr().out
    assert set(renamed.dataset) == {"renamed.csv"}
    pd.testing.assert_series_equal(first.test_auc, renamed.test_auc)

    flowers.iloc[0, 0] += 1
    run_on("routing_auc", flowers, seeds=1)
    assert "reusing 0 finished" in capsys.readouterr().out


def test_a_files_name_stays_text(run_on, flowers, tmp_path):
    run_on("routing_auc", flowers, "[a] $^$ 5%.csv", seeds=1)
    redraw("routing_auc", tmp_path / "out", tmp_path)
    latex = (tmp_path / "tables/routing_auc.tex").read_text(encoding="utf-8")
    assert r"{}[a] \$\textasciicircum \$ 5\%.csv" in latex
    markdown = (tmp_path / "tables/routing_auc.md").read_text(encoding="utf-8")
    assert r"\[a\] \$^\$ 5%.csv" in markdown


def test_the_rivals_take_labels_with_gaps_and_a_numeric_target(run_on, flowers):
    results = run_on("estimator_catboost", flowers, target="petal width (cm)")
    assert results.model.tolist() == ["tel", "catboost", "xgboost"]
    assert results.loss.min() < flowers["petal width (cm)"].std() / 2


@pytest.mark.parametrize(
    ("name", "target", "rows", "cause"),
    [
        ("activations", "target", 150, "takes no --dataset"),
        ("reached_leaves", "petal width (cm)", 150, "holds numbers"),
        ("reached_leaves", "target", 103, "'virginica' of the target 'target' has 3"),
    ],
)
def test_what_cannot_be_done_is_refused(run_on, flowers, capsys, name, target, rows, cause):
    with pytest.raises(SystemExit):
        run_on(name, flowers[:rows], target=target)
    assert cause in capsys.readouterr().err


def test_cutting_a_table_keeps_its_rare_class(tmp_path):
    file = tmp_path / "rare.csv"
    pd.DataFrame({"x": range(2000), "y": [1] * 30 + [0] * 1970}).to_csv(file, index=False)
    table = load_table(file, "y")
    sample = table.examples.at_most(own_table.budget_for(table, SMOKE).max_rows)
    assert sample.y.sum() == own_table.MIN_CLASS_ROWS
