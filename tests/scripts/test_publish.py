"""kernels/publish.py, on made-up archives and in a stand-in for the repository."""

import errno
import json
import shutil
import zipfile
from dataclasses import replace

import pandas as pd
import publish
import pytest
import torch
from cases import ROOT
from matplotlib.figure import Figure
from measuring import rehearsal
from publishing import comparison, pages, readme_figure

from experiments.budgets import SMOKE
from experiments.builtin.language import transformer
from experiments.run import Run
from tel_triton.bench import provenance, results

H100 = "NVIDIA H100 80GB HBM3"
# By source hash. Both hashes would be spoilt if they were read as numbers.
COMMITS = {"001e10": "aaaaaaaaaaaa", "000002": "bbbbbbbbbbbb"}
SHAPE = {"rows": 8192, "features": 64, "outputs": 10, "trees": 32}


def environment(device, source):
    return {
        "device": device,
        "torch": "2.13.0",
        "triton": "3.10",
        "commit": "untrue-label",
        "source_hash": source,
    }


def cells(case, method, graph_ms, eager_ms, peak_mb, step="forward_backward"):
    """One method's rows in both modes. A graph's memory must never be shown."""
    common = case | {"method": method, "status": "ok", "step": step, "leaves": 2.5}
    rows = []
    for mode, ms, megabytes in (("graph", graph_ms, 999.0), ("eager", eager_ms, peak_mb)):
        quartiles = {"q1_ms": ms, "median_ms": ms, "q3_ms": ms}
        rows.append(common | {"mode": mode, **quartiles, "peak_mb": megabytes})
    return rows


def suite(device=H100, source="001e10", dtypes=("bfloat16", "tf32", "float32")):
    """The layer gains on `deep` and `uneven`, and loses on `transformer`."""
    workloads = [("deep", 10, 0.2), ("uneven", 9, 1.0), ("transformer", 12, 8.0)]
    rows = []
    for dtype in dtypes:
        for workload, depth, graph_ms in workloads:
            case = {
                "part": "targets",
                "workload": workload,
                **SHAPE,
                "depth": depth,
                "gamma": 0.1,
                "dtype": dtype,
            }
            case |= {"target": 5} | environment(device, source)
            rows += cells(case, "triton", graph_ms, eager_ms=2.0, peak_mb=100.0)
            rows += cells(case, "dense_compiled", graph_ms=4.0, eager_ms=6.0, peak_mb=2500.0)
    return pd.DataFrame(rows)


def failed_suite():
    return suite().assign(status="failed").drop(columns=["step", "mode", "median_ms"])


def main_job(dtype, device=H100, source="001e10"):
    """The faster baseline is the compiled one in a graph, and the other in eager calls."""
    points = [("depth", 2, 1), ("depth", 6, 1), ("depth", 10, 1), ("gamma", 10, 10)]
    rows = []
    for sweep, depth, gamma in points:
        case = {
            "sweep": sweep,
            "depth": depth,
            "gamma": gamma,
            "dataset": "digits",
            "dtype": dtype,
            **SHAPE,
        }
        case |= {"test_accuracy": 0.9} | environment(device, source)
        rows += cells(case, "auto", graph_ms=0.5, eager_ms=1.0, peak_mb=10.0)
        rows += cells(case, "logistic", graph_ms=0.01, eager_ms=0.01, peak_mb=1.0)
        rows += cells(case, "dense_compiled", graph_ms=depth, eager_ms=3.0 * depth, peak_mb=20.0)
        rows += cells(case, "dense_eager", graph_ms=2.0 * depth, eager_ms=2.0 * depth, peak_mb=30.0)
        rows += cells(case, "auto", graph_ms=0.1, eager_ms=0.1, peak_mb=1.0, step="forward")
    return pd.DataFrame(rows)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A folder with only the two pages, which the script takes for the repository."""
    root = tmp_path / "repository"
    (root / "docs").mkdir(parents=True)
    for page in (pages.README, pages.BENCHMARKS):
        shutil.copy(ROOT / page, root / page)
    monkeypatch.setattr(publish, "ROOT", root)
    monkeypatch.setattr(provenance, "commit_with_source", COMMITS.get)

    # Rendering takes most of the time, so a figure's file gets only its title.
    def save_title(figure, path, **_):
        path.write_text(figure.get_suptitle(), encoding="utf-8")

    monkeypatch.setattr(Figure, "savefig", save_title)
    return root


@pytest.fixture
def run(repository, tmp_path):
    """A function that packs tables, by name, into an archive, and publishes that."""

    def publish_archive(files, *options, device=H100):
        with zipfile.ZipFile(tmp_path / "run.zip", "w") as packed:
            packed.writestr("progress.json", json.dumps({"device": device, "finished": {}}))
            for name, table in files.items():
                packed.writestr(name, table.to_csv(index=False))
        publish.main([str(tmp_path), *map(str, options)])

    return publish_archive


def read(path):
    return path.read_text(encoding="utf-8")


def generated(root, page):
    """The part of the page that the script writes."""
    return pages.find_markers(root / page)[0]


def marks(axes):
    return [text.get_text() for text in axes.texts]


def contents(root):
    """The bytes of every file under `root`."""
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_the_pages_are_what_the_committed_results_give():
    for page, text in pages.updated(ROOT, pages.readme_gpu(ROOT)).items():
        assert read(page) == text, "run kernels/publish.py"


def test_no_gpus_folder_holds_results_from_a_rehearsal_or_a_cpu():
    files = [path for folder in pages.gpu_folders(ROOT) for path in folder.rglob("*.csv")]
    assert files
    for path in files:
        assert not results.read(path).device.str.contains("rehearsal|CPU").any(), path


def test_the_speed_up_over_the_mlp_has_a_column_of_its_own(run, repository):
    timed = suite(dtypes=["bfloat16"])
    mlp = timed[timed.method == "triton"].assign(method="mlp", q1_ms=0.5, median_ms=0.5, q3_ms=0.5)
    run({"suite.csv": pd.concat([timed, mlp])})
    table = generated(repository, pages.README)
    assert "| Speed-up over an MLP:<br>graph, eager |" in table
    assert "| **20×**<br>0.200 / 4.00 | **3.0×**<br>2.00 / 6.00 | 2.5×, 0.25× |" in table


def test_eight_calls_have_a_column_of_their_own(run, repository):
    timed = suite(dtypes=["bfloat16"])
    eight = timed[timed["mode"] == "eager"].assign(step="eight_calls", peak_mb=800.0)
    eight["median_ms"] -= 1
    run({"suite.csv": pd.concat([timed, eight])})
    table = generated(repository, pages.README)
    assert "| **3.0×**<br>2.00 / 6.00 | **5.0×**<br>1.00 / 5.00 | 100 / 2,500 |" in table


def test_a_whole_run_is_published_under_its_true_commit(run, repository):
    rates = pd.DataFrame(
        [{"rate": "reads", "value": 1.5, "unit": "GB/s"} | environment(H100, "001e10")]
    )
    files = {"suite.csv": suite(), "rates.csv": rates}
    files |= {f"speed-{dtype}/speed.csv": main_job(dtype) for dtype in ("bfloat16", "tf32")}
    run(files)

    folder = repository / "kernels/results/h100"
    for name, table in files.items():
        relabelled = table.assign(commit="aaaaaaaaaaaa")
        assert read(folder / name) == relabelled.to_csv(index=False)
    drawn = {path.relative_to(folder).as_posix() for path in folder.rglob("*.png")}
    assert {"targets-tf32.png", "speed-tf32/speed.png", "speed-bfloat16/speed_details.png"} <= drawn
    assert "## Targets, tf32" in read(folder / "report.md")
    title = read(folder / "readme.png")
    assert "bfloat16" in title
    assert "trained on digits" in title
    assert generated(repository, pages.BENCHMARKS).count("Commit timed: aaaaaaaaaaaa.") == 5
    assert not any(b"untrue-label" in text for text in contents(repository).values())


def test_the_readmes_table_has_the_times_and_the_worst_shape(run, repository):
    readme = repository / pages.README
    prose = read(readme).replace(generated(repository, pages.README), "")
    run({"suite.csv": suite()})
    section = generated(repository, pages.README)
    assert [line for line in section.splitlines() if line.startswith("| 32 trees")] == [
        "| 32 trees of depth 10, γ = 0.1<br>8,192 rows, 64 features, 10 outputs | 2.50 "
        "| **20×**<br>0.200 / 4.00 | **3.0×**<br>2.00 / 6.00 | 100 / 2,500 |",
        "| 32 trees of depth 12, γ = 0.1<br>8,192 rows, 64 features, 10 outputs | 2.50 "
        "| **0.50×**<br>8.00 / 4.00 | **3.0×**<br>2.00 / 6.00 | 100 / 2,500 |",
    ]
    assert "in bfloat16" in section
    assert "In tf32, over all the shapes, the speed-up was 0.50× to 20× in a CUDA graph" in section
    assert read(readme).replace(section, "") == prose


def test_a_run_that_was_cut_short_leaves_earlier_results_their_own_commit(run, repository):
    run({"suite.csv": suite()})
    run({"speed-bfloat16/speed.csv": main_job("bfloat16", source="000002")})
    readme = generated(repository, pages.README)
    assert "Commit timed: bbbbbbbbbbbb." in readme
    assert "aaaaaaaaaaaa" not in readme
    assert "tf32" not in readme
    assert "| **20×**<br>0.500 / 10.0 | **20×**<br>1.00 / 20.0 | 10.0 / 30.0 |" in readme
    benchmarks = generated(repository, pages.BENCHMARKS)
    assert benchmarks.count("Commit timed: aaaaaaaaaaaa.") == 3
    assert benchmarks.count("Commit timed: bbbbbbbbbbbb.") == 1


def test_a_new_suite_leaves_nothing_of_the_old_one(run, repository):
    run({"suite.csv": suite()})
    run({"suite.csv": suite(source="000002", dtypes=["bfloat16"])})
    assert not any(b"aaaaaaaaaaaa" in text for text in contents(repository).values())
    figures = sorted(path.name for path in repository.rglob("*.png"))
    assert figures == ["readme.png", "targets-bfloat16.png"]


def test_a_run_whose_code_changed_names_each_lines_commit(run, repository):
    table = suite(dtypes=["bfloat16"])
    table.loc[table.workload == "deep", "source_hash"] = "000002"
    run({"suite.csv": table})
    benchmarks = generated(repository, pages.BENCHMARKS)
    assert "| `deep` | bbbbbbbbbbbb |" in benchmarks
    assert "| `uneven` | aaaaaaaaaaaa |" in benchmarks


@pytest.mark.parametrize(
    ("table", "label"),
    [
        (suite(source="fff"), "none (no commit has the source fff)"),
        (suite().drop(columns="source_hash"), "unknown (the run recorded no source hash)"),
    ],
    ids=["uncommitted code", "an older archive"],
)
def test_a_commit_that_is_not_found_is_not_made_up(run, repository, capsys, table, label):
    run({"suite.csv": table})
    assert f"Commit timed: {label}." in generated(repository, pages.README)
    assert label in capsys.readouterr().out


def test_a_shape_on_which_the_layer_failed_is_shown(run, repository):
    table = suite(dtypes=["bfloat16"])
    has_failed = (table.workload == "deep") & (table.method == "triton")
    table.loc[has_failed, ["step", "mode", "median_ms", "peak_mb"]] = None
    table.loc[has_failed, "status"] = "inaccurate"
    run({"suite.csv": table})
    assert "| inaccurate / 4.00 | inaccurate / 6.00 |" in generated(repository, pages.README)


def test_another_gpu_gets_its_own_folder_and_the_readme(run, repository):
    for device in (H100, "NVIDIA A100-SXM4-80GB", "NVIDIA A100-SXM4-40GB"):
        run({"suite.csv": suite(device, dtypes=["bfloat16"])}, device=device)
    folders = [folder.name for folder in pages.gpu_folders(repository)]
    assert folders == ["a100-sxm4", "h100", "nvidia-a100-sxm4-40gb"]
    assert "Device: NVIDIA A100-SXM4-40GB." in generated(repository, pages.README)
    assert generated(repository, pages.BENCHMARKS).count("### NVIDIA") == 3

    # With no archive, the script restores the figures and the pages from the results.
    published = contents(repository)
    for figure in list(repository.rglob("*.png")):
        figure.unlink()
    readme = repository / pages.README
    readme.write_text(read(readme).replace("**20×**", "**200×**"), encoding="utf-8")
    publish.main([])
    assert contents(repository) == published


def test_the_transformer_joins_a_gpus_earlier_results(run, repository, tmp_path):
    experiment = Run("transformer", replace(SMOKE, seeds=1), torch.device("cpu"), tmp_path)
    table = results.read(experiment.save(transformer.measure(experiment)))
    files = {"transformer-deep/transformer.csv": table.assign(**environment(H100, "000002"))}
    with pytest.raises(SystemExit):
        run(files)

    run({"suite.csv": suite(dtypes=["bfloat16"])})
    run(files)
    folder = repository / "kernels/results/h100/transformer-deep"
    assert set(results.read(folder / "transformer.csv").commit) == {"bbbbbbbbbbbb"}
    assert (folder / "figures/transformer_details.png").exists()
    assert "SwiGLU" in read(folder / "tables/transformer.md")


def test_a_rehearsal_goes_only_into_another_folder(run, repository, tmp_path, capsys):
    table = suite(rehearsal.LABEL).query("mode == 'eager'")
    files = {"suite.csv": table, "speed-bfloat16/speed.csv": main_job("bfloat16", rehearsal.LABEL)}
    before = contents(repository)
    for options in (
        [],
        ["--into", repository / "docs/.."],
        ["--into", repository / "kernels/results/h100"],
    ):
        with pytest.raises(SystemExit):
            run(files, *options, device=rehearsal.LABEL)
        assert "committed results" in capsys.readouterr().err
    run(files, "--into", tmp_path / "preview", device=rehearsal.LABEL)
    assert contents(repository) == before
    assert rehearsal.LABEL in generated(tmp_path / "preview", pages.README)
    assert rehearsal.LABEL in read(tmp_path / "preview/kernels/results/rehearsal/readme.png")


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({}, "has no times"),
        ({"suite.csv": suite().assign(part="map")}, "has no times"),
        ({"suite.csv": failed_suite()}, "has no times"),
        (
            {"speed-tf32/speed.csv": main_job("tf32", "A processor (CPU, 1 thread)")},
            "is from A processor",
        ),
    ],
    ids=["empty", "no targets", "all failed", "a CPU's"],
)
def test_an_archive_with_nothing_to_show_changes_nothing(run, repository, capsys, files, complaint):
    run({"suite.csv": suite(dtypes=["bfloat16"])})
    before = contents(repository)
    with pytest.raises(SystemExit):
        run(files)
    assert complaint in capsys.readouterr().err
    assert contents(repository) == before


def test_a_missing_archive_or_marker_is_named_before_anything_is_written(
    run, repository, tmp_path, capsys
):
    with pytest.raises(SystemExit):
        publish.main([str(tmp_path)])
    assert "run.zip is not the archive" in capsys.readouterr().err
    (repository / pages.BENCHMARKS).write_text("# Benchmarks\n")
    with pytest.raises(SystemExit):
        run({"suite.csv": suite()})
    assert "benchmarks.md has lost" in capsys.readouterr().err
    assert not (repository / "kernels").exists()


def test_the_main_jobs_figure_plots_each_modes_times():
    graphs, eager = readme_figure.draw(comparison.of_main_job(main_job("bfloat16"))).axes
    assert graphs.lines[0].get_xydata().tolist() == [[2, 0.5], [6, 0.5], [10, 0.5]]
    assert eager.lines[1].get_xydata().tolist() == [[2, 4], [6, 12], [10, 20]]
    assert marks(graphs) == ["4.0×", "12×", "20×"]


def test_the_main_jobs_figure_says_why_a_baseline_is_missing():
    table = main_job("bfloat16")
    table.loc[(table.depth == 10) & table.method.str.startswith("dense"), "status"] = "too large"
    graphs, _ = readme_figure.draw(comparison.of_main_job(table)).axes
    assert marks(graphs) == ["4.0×", "12×", "dense: too large at depth 10"]


def test_the_suites_figure_puts_each_shapes_times_and_words_on_one_line():
    graphs, eager = readme_figure.draw(comparison.of_suite(suite())[0]).axes
    assert graphs.lines[0].get_xydata().tolist() == [[1.0, 0], [0.2, 1], [8.0, 2]]
    by_line = {(text.xy[1], text.get_text()) for text in graphs.texts}
    assert {(1, "20×"), (1, "32 trees of depth 10, γ = 0.1"), (2, "0.50×")} <= by_line
    assert eager.lines[1].get_xdata().tolist() == [6.0] * 3


def test_a_disk_that_fills_while_drawing_changes_nothing(run, repository, capsys, monkeypatch):
    run({"suite.csv": suite(dtypes=["bfloat16"])})
    before = contents(repository)

    def fill_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Figure, "savefig", fill_disk)
    with pytest.raises(SystemExit):
        run({"suite.csv": suite(source="000002")})
    assert f"{repository}: No space left" in capsys.readouterr().err
    assert contents(repository) == before


@pytest.mark.parametrize("column", ["device", "part", "q1_ms"])
def test_results_that_have_lost_a_column_change_nothing(run, repository, capsys, column):
    before = contents(repository)
    with pytest.raises(SystemExit):
        run({"suite.csv": suite().drop(columns=column)})
    (line,) = capsys.readouterr().err.splitlines()
    assert "run.zip" in line
    assert column in line
    assert contents(repository) == before
