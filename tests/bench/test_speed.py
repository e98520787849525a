"""`tel-triton speed` and its figures."""

import os
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from cases import DEVICE, ROOT, needs_triton, python
from matplotlib.figure import Figure

from tel_triton.__main__ import main
from tel_triton.bench import measure, results, speed, speed_figure

RELEASED = ROOT / "tests/bench/released"
without_gpu = pytest.mark.skipif(DEVICE == "cuda", reason="is about machines with no GPU")


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "QUICK", speed.SMOKE._replace(seconds_each=0))
    return lambda *options: main(["speed", "--quick", "--out", str(tmp_path), *options])


@pytest.fixture
def no_drawing(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **options: path.touch())


@pytest.fixture
def calls(monkeypatch):
    """The dtype, shapes and options of each call of the layer that is checked or timed."""
    seen, layer = [], measure.tree_ensemble

    def spy(x, split_weight, leaf_weight, *rest, **options):
        seen.append(
            (
                x.dtype,
                tuple(x.shape),
                tuple(leaf_weight.shape),
                options["routing"],
                options["backend"],
            )
        )
        return layer(x, split_weight, leaf_weight, *rest, **options)

    monkeypatch.setattr(measure, "tree_ensemble", spy)
    return seen


def test_it_writes_its_table_and_figures(command, tmp_path, capsys):
    command("--depths=2")
    frame = results.read(tmp_path / "speed.csv")
    assert set(frame.status) == {"ok"}
    assert set(frame.method) == {"auto", "logistic", "sparse_grad", "dense_eager"}
    assert set(frame[frame.method == "sparse_grad"].step) == {"training_step"}
    assert set(frame.step) == set(measure.STEPS)
    assert (frame[["median_ms", "peak_mb"]] > 0).all(axis=None)
    assert (
        frame[(frame.sweep == "gamma") & (frame.method == "auto")]
        .groupby("gamma")
        .leaves.first()
        .diff()
        .iloc[1]
        > 0
    )
    printed = capsys.readouterr().out
    assert frame.device[0] in printed
    assert "sparse_ms" in printed
    assert all(
        (tmp_path / name).stat().st_size > 10_000 for name in ("speed.png", "speed_details.png")
    )


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_users_shape_dtype_and_backend_are_what_runs(
    command, tmp_path, calls, no_drawing, outputs
):
    shape = "--dataset=random", "--rows=7", "--trees=2", "--features=5", f"--outputs={outputs}"
    command(
        *shape,
        "--depths=3",
        "--gammas=0.5",
        "--gamma-depth=1",
        "--dtype=bfloat16",
        "--backend=cpu_dense",
    )
    assert {call for call in calls if call[-1] != "reference"} == {
        (torch.bfloat16, (7, 5), (2, leaves, outputs), routing, "cpu_dense")
        for leaves in (8, 2)
        for routing in ("smooth_step", "logistic")
    }
    frame = results.read(tmp_path / "speed.csv")
    facts = frame[
        ["depth", "gamma", "rows", "trees", "features", "outputs", "dtype"]
    ].drop_duplicates()
    assert facts.to_numpy().tolist() == [
        [depth, gamma, 7, 2, 5, outputs, "bfloat16"] for depth, gamma in [(3, 1), (1, 0.5)]
    ]
    assert frame.test_accuracy.max() > 1 / max(2, outputs) + 0.1


@pytest.mark.parametrize(
    "options",
    [
        ["--dataset=nothing"],
        ["--dataset=503_wind"],
        ["--rows=0"],
        ["--trees=two"],
        ["--features=5"],
        ["--outputs=5"],
        ["--depths=2,25"],
        ["--depths=", "--gammas="],
        ["--gammas=1,nan"],
        ["--gammas=0"],
        ["--gamma-depth=0"],
        ["--dtype=float64"],
        ["--backend=fast"],
        [f"--out={__file__}"],
        ["--dtype=tf32", "--backend=cpu"],
        pytest.param(["--backend=triton"], marks=without_gpu),
    ],
    ids=lambda options: options[0][:18],
)
def test_a_bad_option_is_refused_by_name_before_any_work(
    command, tmp_path, monkeypatch, capsys, options
):
    monkeypatch.delattr(speed, "_measure_point")
    with pytest.raises(SystemExit, match=r"[12]"):
        command(*options)
    assert options[0].split("=")[0] in capsys.readouterr().err.splitlines()[-1]
    assert not any(tmp_path.iterdir())


@needs_triton
@without_gpu
def test_triton_with_nothing_to_run_on_is_refused(tmp_path):
    options = "speed", "--check-only", "--backend=triton", f"--out={tmp_path}"
    with pytest.raises(AssertionError, match="tel-triton: --backend 'triton' needs"):
        python("-m", "tel_triton", *options, env=os.environ | {"TRITON_INTERPRET": "0"})


@pytest.mark.parametrize(("error", "code"), [(RuntimeError, 1), (KeyboardInterrupt, 130)])
def test_what_is_done_is_kept(command, tmp_path, monkeypatch, no_drawing, error, code):
    train = speed._train

    def stops_at_depth_2(data, settings, depth, *rest):
        if depth == 2:
            raise error
        return train(data, settings, depth, *rest)

    monkeypatch.setattr(speed, "_train", stops_at_depth_2)
    with pytest.raises(SystemExit, match=f"^{code}$"):
        command("--depths=1,2,3", "--gammas=")
    statuses = dict(results.read(tmp_path / "speed.csv")[["depth", "status"]].to_numpy())
    assert statuses == ({1: "ok", 2: "failed", 3: "ok"} if error is RuntimeError else {1: "ok"})
    assert (tmp_path / "speed.png").exists()


def test_weights_that_do_not_fit_are_not_tried(command, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        command("--depths=24", "--gammas=", "--trees=100000")
    assert "too large" in capsys.readouterr().out


def test_check_only_trains_and_times_nothing(command, tmp_path, monkeypatch):
    monkeypatch.delattr(measure.timing, "seconds")
    command("--check-only")
    assert [path.name for path in tmp_path.iterdir()] == ["check.csv"]
    frame = results.read(tmp_path / "check.csv")
    assert ((frame.error > 0) & (frame.error < 1e-4) & (frame.test_accuracy > 0.5)).all()


def test_check_only_fails_on_a_wrong_result(command, tmp_path, monkeypatch):
    layer = measure.tree_ensemble

    def wrong_when_soft(*tensors, **options):
        return layer(*tensors, **options) * (
            1.001 if options["backend"] == "auto" and options["gamma"] > 1 else 1
        )

    monkeypatch.setattr(measure, "tree_ensemble", wrong_when_soft)
    with pytest.raises(SystemExit, match=r"^1$"):
        command("--check-only")
    assert results.read(tmp_path / "check.csv").status.tolist() == ["ok", "ok", "inaccurate"]


def test_only_compile_makes_the_timed_calls_of_the_layer_and_nothing_else(
    command, tmp_path, calls, monkeypatch
):
    monkeypatch.setattr(speed, "_present", lambda *_: None)
    command("--depths=3", "--dtype=bfloat16")
    timed_calls = {call for call in calls if call[-1] != "reference"}
    (tmp_path / "speed.csv").unlink()
    calls.clear()
    monkeypatch.delattr(measure.timing, "seconds")
    monkeypatch.delattr(measure.baseline, "dense")
    command("--depths=3", "--dtype=bfloat16", "--only-compile")
    assert set(calls) == timed_calls
    assert [path.name for path in tmp_path.iterdir()] == ["compile.csv"]
    assert set(results.read(tmp_path / "compile.csv").method) == {"auto", "logistic", "sparse_grad"}


def test_a_run_with_graphs_ends_well_where_the_baseline_does_not_fit(
    command, tmp_path, monkeypatch, capsys
):
    """The rows of a GPU's run: two modes, and no baseline for the deepest trees."""

    def as_graph(call):
        return measure.timing.Replay(SimpleNamespace(replay=call), pool_bytes=10**6, call=call)

    monkeypatch.setattr(measure.timing, "modes", lambda device: ("eager", "graph"))
    monkeypatch.setattr(measure.timing, "as_cuda_graph", as_graph)
    monkeypatch.setattr(
        measure, "_is_too_large_for_baseline", lambda case: case.tensors[2].shape[1] > 4
    )
    command("--depths=2,3", "--gammas=1")
    frame = results.read(tmp_path / "speed.csv")
    untimed = frame[frame.status != "ok"]
    assert untimed[["depth", "method", "status"]].to_numpy().tolist() == [
        [3, "dense_eager", "too large"]
    ]
    printed = capsys.readouterr().out
    assert all(heading in printed for heading in speed_figure.MODES.values())
    assert (tmp_path / "speed_details.png").exists()


def marks(axes):
    return [text.get_text() for text in axes.texts]


def test_released_results_still_draw():
    frame = results.read(RELEASED / "speed.csv")
    depth, gamma = speed_figure.draw(frame).axes
    assert marks(depth) == ["1.2×", "1.6×", "3.3×", "9.6×", "28×", "148×", "214×"]
    assert marks(gamma)[-3:] == ["29×", "11×", "1.6×"]
    assert len(speed_figure.draw_details(frame).axes) == 10


def test_the_figure_tells_graphs_from_eager_calls():
    eager = (
        results.read(RELEASED / "speed.csv")
        .replace({"step": {"forward": "training_step"}})
        .query("depth == 10")
    )
    graphs = eager.assign(
        mode="graph", median_ms=eager.median_ms.where(eager.method != "auto", eager.median_ms / 10)
    )
    figure = speed_figure.draw(pd.concat([eager, graphs], ignore_index=True))
    assert marks(figure.axes[0]) == ["(28×)", "282×"]
    assert "Training step" in figure.axes[2].get_ylabel()
    legend = {line.get_label(): line.get_linestyle() for line in figure.legends[0].get_lines()}
    assert (
        legend["CUDA-graph replays"]
        == figure.axes[0].lines[-1].get_linestyle()
        != figure.axes[0].lines[0].get_linestyle()
    )
