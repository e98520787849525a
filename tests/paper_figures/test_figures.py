"""Figures and tables from the committed results, and the arithmetic of the summaries."""

import re
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

from experiments import RESULTS
from experiments.budgets import STANDARD
from paper_figures import compactness, matched_trees, paired, speed, training_time
from paper_figures.__main__ import copy_into_docs, latex, main
from paper_figures.common import LOOKS
from paper_figures.fractional_tree import fractional_parents
from paper_figures.summaries import SUMMARIES
from tel_triton.bench import speed_figure

ROOT = Path(__file__).parents[2]
TABLES = ROOT / "paper_figures/tables"
RELEASED = Path(__file__).with_name("released")  # some lines of each results file of release 0.1.0


@pytest.mark.parametrize("name", sorted(file.stem for file in RESULTS.glob("*.csv")))
def test_committed_results_draw_and_give_the_committed_tables(name, tmp_path, monkeypatch):
    def render_once(figure, file, **_):  # writing both files would lay the figure out four times
        figure.set_layout_engine("none")
        if file.suffix == ".png":
            save(figure, file, dpi=30)

    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", render_once)
    main([name, "--out", str(tmp_path)])
    assert list(tmp_path.glob("*/*"))
    for picture in (tmp_path / "figures").iterdir():
        assert imread(picture)[..., :3].std() > 0.02  # not blank
    for table in (tmp_path / "tables").iterdir():
        assert table.read_bytes() == (TABLES / table.name).read_bytes(), "run `make figures`"


def test_a_folder_with_some_results_gets_their_figures_alone(tmp_path):
    (tmp_path / "fractional_tree.csv").write_bytes((RELEASED / "fractional_tree.csv").read_bytes())
    main(["--results", str(tmp_path)])
    pdf, png = sorted(tmp_path.glob("*/*"))
    assert pdf.read_bytes().startswith(b"%PDF")
    assert b"CreationDate" not in pdf.read_bytes()
    assert imread(png)[..., :3].std() > 0.05


def test_released_results_still_draw(tmp_path, monkeypatch):
    figures = {}
    monkeypatch.setattr(
        Figure, "savefig", lambda figure, file, **_: figures.update({file.stem: figure})
    )
    main(["--results", str(RELEASED), "--out", str(tmp_path)])
    for name in (file.stem for file in RELEASED.iterdir()):
        if name in SUMMARIES:
            assert re.search(
                r"\d\.\d{3}", (tmp_path / "tables" / f"{name}.md").read_text(encoding="utf-8")
            ), name
        else:
            assert any(axes.has_data() for axes in figures[name].axes), name


def test_the_docs_quote_the_tables_as_they_are():
    page = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/*.md"))
    quotes = re.findall(
        r"<!-- (?:copied from )?paper_figures/tables/(\S+) -->\n((?:\|.*\n)+)", page
    )
    assert {"speed.md", "cnn_head.md"} <= dict(quotes).keys()
    for name, quote in quotes:
        assert set(quote.splitlines()) <= set(
            (TABLES / name).read_text(encoding="utf-8").splitlines()
        ), name


def test_a_copied_table_is_replaced_and_nothing_else(tmp_path):
    page = "<!-- copied from paper_figures/tables/a.md -->\n{}\nText.\n\n<!-- paper_figures/tables/a.md -->\n| old |\n"
    (docs := tmp_path / "docs").mkdir()
    (docs / "page.md").write_text(page.format("| old |\n| older |\n"))
    (tmp_path / "a.md").write_text("| new \\| one |\n")
    copy_into_docs(tmp_path / "a.md", docs)
    assert (docs / "page.md").read_text() == page.format("| new \\| one |\n")


def test_the_speed_figure_has_the_processes_median_and_the_table_their_range():
    def process(eager_ms, graph_ms, baseline_ms):
        times = {("auto", "eager"): eager_ms, ("auto", "graph"): graph_ms}
        times |= {("dense_compiled", mode): baseline_ms for mode in ("eager", "graph")}
        return [
            {"method": method, "mode": mode, "median_ms": ms}
            for (method, mode), ms in times.items()
        ]

    processes = [process(50, 1, 100), process(50, 8, 120), process(50, 2, 110)]
    point = pd.read_csv(RELEASED / "speed.csv").iloc[0].to_dict() | {
        "step": "forward_backward",
        "leaves": 2,
    }
    frame = pd.DataFrame(
        point | row | {"process": index} for index, rows in enumerate(processes) for row in rows
    )
    assert [text.get_text() for text in speed.draw(frame).axes[0].texts] == ["(2.2×)", "55×"]
    (line,) = speed.tables(frame)["speed"].to_dict("records")
    assert (line["Forward and backward, ms"], line["Speed-up"], line["Processes"]) == (
        "1 to 8",
        "15 to 100×",
        3,
    )
    (line,) = speed.tables(frame.query("process > 0 or method == 'auto'"))["speed"].to_dict(
        "records"
    )
    assert (line["Speed-up"], line["Processes"]) == ("15 to 55×", 2)


@pytest.mark.parametrize(
    ("name", "by", "models"), [("benchmark_auc", "model", 4), ("routing_auc", "routing", 2)]
)
def test_committed_comparisons_are_complete_and_tuned_alike(name, by, models):
    results = pd.read_csv(RESULTS / f"{name}.csv")
    assert set(results.dataset) == set(STANDARD.datasets)
    assert results.groupby(["dataset", "seed"])[by].nunique().eq(models).all()
    assert results.rounds.nunique() == 1


def test_a_missing_results_file_is_named_before_anything_is_drawn(tmp_path, capsys):
    (tmp_path / "activations.csv").write_bytes((RESULTS / "activations.csv").read_bytes())
    with pytest.raises(SystemExit):
        main(["activations", "fractional_tree", "--results", str(tmp_path)])
    assert "python -m experiments fractional_tree" in capsys.readouterr().err
    assert not (tmp_path / "figures").exists()


def test_the_fractional_tree_skips_one_way_splits():
    # Depth 3: the root splits; node 1 goes right to 4, which splits; node 2 goes left, and left again.
    parents = fractional_parents({0, 1, 2, 4, 5, 9, 10, 11}, depth=3)
    assert parents == {0: None, 4: 0, 9: 4, 10: 4, 11: 0}
    assert fractional_parents({0, 2, 5}, depth=2) == {5: None}


def test_the_paired_test_counts_data_sets_and_not_splits():
    leads = [0.01, 0.02, 0.03, 0.04, 0.0005]
    rows = [
        {
            "dataset": dataset,
            "seed": seed,
            "model": model,
            "test_auc": 0.9 + lead * (model == "tel"),
        }
        for dataset, lead in enumerate(leads)
        for seed in range(3)
        for model in ("tel", "cart")
    ]
    cart = paired.summary_table(pd.DataFrame(rows), "model", ours="tel").iloc[1]
    assert cart["Wins / ties / losses"] == "4 / 1 / 0"
    assert cart["TEL's lead"].startswith("+0.0201")
    assert float(cart["Wilcoxon p"]) == pytest.approx(2 / 2**5, abs=1e-3)


@pytest.mark.parametrize(("tel_auc", "saving"), [(0.897, "20.0×"), (0.89, "")])
def test_a_saving_counts_only_at_competitive_auc(tel_auc, saving):
    points = pd.DataFrame(
        [
            ("xgboost", 100, 2000, 0.90, 0.95),  # validates best, so it is the reference
            ("xgboost", 10, 500, 0.91, 0.93),
            ("tel", 4, 100, tel_auc, 0.9),
            ("tel", 1, 25, 0.80, 0.99),
        ],
        columns=["model", "max_trees", "parameters", "test_auc", "validation_auc"],
    )
    row = compactness.tables(points.assign(dataset="any", depths="depth 2"))["compactness"].iloc[0]
    assert (row["Saving, TEL"], row["Saving, XGBoost"]) == (saving, "4.0×")


def test_each_model_levels_off_near_its_own_best():
    curves = {"tel": (0.897, 0.9, 0.89), "xgboost": (0.8, 0.9, 0.91)}
    frame = pd.DataFrame(
        {
            "model": model,
            "trees": trees,
            "parameters": trees * len(model),
            "seed": seed,
            "test_auc": auc + seed / 100,
        }
        for model, aucs in curves.items()
        for trees, auc in zip((1, 10, 30), aucs, strict=True)
        for seed in range(2)
    )
    row = matched_trees.tables(frame.assign(dataset="any"))["matched_trees"].iloc[0]
    assert (row["Saving in trees"], row["Saving in parameters"]) == ("30.0×", "70.0×")
    assert row["Its lead"] == "−0.013 ± 0.000"


def test_speed_ups_compare_runs_at_one_rate_and_span_the_data_sets():
    times = {(0.1, "a"): (1, 10, 20), (0.1, "b"): (2, 10, 20), (0.003, "a"): (5, 10, 20)}
    frame = pd.DataFrame(
        {"learning_rate": rate, "dataset": dataset, "method": method, "seconds": seconds}
        for (rate, dataset), three in times.items()
        for method, seconds in zip(
            ("smooth_step", "logistic", "dense_compiled"), three, strict=True
        )
    )
    summary = training_time.summary(frame.assign(depth=10, reached_leaves=1, test_auc=0.9))
    assert list(summary["Over logistic"]) == ["2.0×", "5.0 to 10.0×"]
    assert list(summary["Over compiled dense"]) == ["4.0×", "10.0 to 20.0×"]


@pytest.mark.parametrize("name", ["smooth_step", "sparse_grad", "logistic", "dense_compiled"])
def test_a_model_has_the_colour_that_the_speed_figure_gives_it(name):
    assert LOOKS[name].color == speed_figure.LINES[name]["color"]


def test_latex_escapes_what_the_tables_hold():
    table = pd.DataFrame({"Data set": ["heart_c & #2"], "Loss (%)": ["−7 ± 1"], "Saving": ["8×"]})
    lines = latex(table).splitlines()
    assert lines[0] == r"\begin{tabular}{lrr}"
    assert lines[2] == r"Data set & Loss (\%) & Saving \\"
    assert lines[4] == r"heart\_c \& \#2 & $-$7 $\pm$ 1 & 8$\times$ \\"
