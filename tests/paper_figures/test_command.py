"""`python -m paper_figures`, on the committed results and on those of an earlier release."""

import os
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

from experiments import RESULTS
from paper_figures.__main__ import FOLDER, main
from paper_figures.summaries import SUMMARIES

# Some lines of each results file of release 0.1.0.
RELEASED = Path(__file__).with_name("released")
COMMITTED_NAMES = sorted(file.stem for file in RESULTS.glob("*.csv"))


def contrast(picture):
    """The standard deviation of a PNG's colours, which is 0 if it is blank."""
    return imread(picture)[..., :3].std()


@pytest.mark.parametrize("name", COMMITTED_NAMES)
def test_committed_results_draw_and_give_the_committed_tables(name, tmp_path, monkeypatch):
    savefig = Figure.savefig

    # Writing both files would lay the figure out four times, which is slow.
    def save_small_png(figure, file, **options):
        figure.set_layout_engine("none")
        if file.suffix == ".png":
            savefig(figure, file, dpi=30)

    monkeypatch.setattr(Figure, "savefig", save_small_png)
    main([name, "--results", str(RESULTS), "--out", str(tmp_path)])

    assert list(tmp_path.glob("*/*"))
    for picture in tmp_path.glob("figures/*"):
        assert contrast(picture) > 0.02
    for table in tmp_path.glob("tables/*"):
        committed = FOLDER / "tables" / table.name
        assert table.read_bytes() == committed.read_bytes(), "run `make figures`"


def test_a_folder_with_some_results_gets_only_their_figures(tmp_path):
    shutil.copy(RELEASED / "fractional_tree.csv", tmp_path)
    main(["--results", str(tmp_path)])

    pdf, png = sorted(tmp_path.glob("*/*"))
    assert pdf.read_bytes().startswith(b"%PDF")
    assert b"CreationDate" not in pdf.read_bytes()
    assert contrast(png) > 0.05


def test_released_results_still_draw(tmp_path, monkeypatch):
    figures = {}

    def keep_figure(figure, file, **options):
        figures[file.stem] = figure

    monkeypatch.setattr(Figure, "savefig", keep_figure)
    main(["--results", str(RELEASED), "--out", str(tmp_path)])

    for file in RELEASED.iterdir():
        name = file.stem
        if name in SUMMARIES:
            table = (tmp_path / "tables" / f"{name}.md").read_text(encoding="utf-8")
            assert re.search(r"\d\.\d{3}", table), name
        else:
            assert any(axes.has_data() for axes in figures[name].axes), name


def test_a_missing_results_file_is_named_before_anything_is_drawn(tmp_path, capsys):
    shutil.copy(RESULTS / "activations.csv", tmp_path)
    with pytest.raises(SystemExit):
        main(["activations", "fractional_tree", "--results", str(tmp_path)])
    assert "python -m experiments fractional_tree" in capsys.readouterr().err
    assert not (tmp_path / "figures").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-40],
        lambda text: text.replace("auc", "other"),
        lambda text: text.replace(",0.9", ",x0.9"),
    ],
    ids=["empty", "cut short", "lost column", "text for a number"],
)
def test_damaged_results_are_named_and_keep_the_earlier_table(damage, tmp_path, capsys):
    file = Path(shutil.copy(RESULTS / "single_tree.csv", tmp_path))
    main(["--results", str(tmp_path)])
    table = (tmp_path / "tables/single_tree.md").read_bytes()

    file.write_text(damage(file.read_text()))
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["--results", str(tmp_path)])
    (line,) = capsys.readouterr().err.splitlines()
    assert str(file) in line
    assert (tmp_path / "tables/single_tree.md").read_bytes() == table


@pytest.mark.parametrize("option", ["--results", "--out"])
def test_a_file_in_place_of_a_folder_is_named(option, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["single_tree", option, __file__])
    (line,) = capsys.readouterr().err.splitlines()
    assert __file__ in line


def test_only_the_committed_results_reach_the_committed_tables_and_the_docs(tmp_path, monkeypatch):
    page = tmp_path / "docs/page.md"
    page.parent.mkdir()
    marker = "<!-- copied from paper_figures/tables/single_tree.md -->\n"
    page.write_text(marker)
    monkeypatch.setattr("paper_figures.__main__.DOCS", page.parent)
    monkeypatch.setattr("paper_figures.__main__.FOLDER", tmp_path / "committed")
    monkeypatch.chdir(tmp_path)
    new = tmp_path / "out/standard"
    new.mkdir(parents=True)
    frame = pd.read_csv(RESULTS / "single_tree.csv")
    frame.assign(auc=0.125).to_csv(new / "single_tree.csv", index=False)

    main(["single_tree"])
    assert "| 0.125 |" in (new / "tables/single_tree.md").read_text()
    assert page.read_text() == marker
    assert not (tmp_path / "committed").exists()

    main(["single_tree", "--results", os.path.relpath(RESULTS)])
    committed = (FOLDER / "tables/single_tree.md").read_text()
    assert (tmp_path / "committed/tables/single_tree.md").read_text() == committed
    assert page.read_text() == marker + committed
