"""`tel-triton speed`, run through its command line."""

import math
import os
from types import SimpleNamespace

import pytest
import torch
from cases import DEVICE, needs_triton, python
from matplotlib.figure import Figure

import tel_triton as tel
from tel_triton.__main__ import main
from tel_triton.bench import (
    baseline,
    measure,
    methods,
    results,
    speed,
    speed_figure,
    speed_models,
    timing,
)

without_gpu = pytest.mark.skipif(DEVICE == "cuda", reason="is about machines with no GPU")


@pytest.fixture
def command(tmp_path, monkeypatch):
    """A function that runs the command into `tmp_path`, at tiny sizes, with further options."""
    monkeypatch.setattr(speed, "QUICK", speed.SMOKE._replace(seconds_each=0))

    def run(*options):
        main(["speed", "--quick", "--out", str(tmp_path), *options])

    return run


@pytest.fixture
def no_drawing(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **options: path.touch())


@pytest.fixture
def layer_calls(monkeypatch):
    """The dtype, shapes, routing and backend of the layer's calls that are checked or timed."""
    calls = set()

    def spy(x, split_weight, leaf_weight, split_bias, **options):
        shapes = (tuple(x.shape), tuple(leaf_weight.shape))
        calls.add((x.dtype, *shapes, options["routing"], options["backend"]))
        return tel.tree_ensemble(x, split_weight, leaf_weight, split_bias, **options)

    monkeypatch.setattr(methods, "tree_ensemble", spy)
    return calls


def file_names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_it_writes_its_table_and_figures(command, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(measure, "MOST_MS_FOR_EIGHT_CALLS", math.inf)
    command("--depths=2")
    frame = results.read(tmp_path / "speed.csv")
    assert set(frame.status) == {"ok"}
    assert set(frame.method) == {"auto", "logistic", "sparse_grad", "dense_eager", "mlp"}
    assert frame[frame.method == "mlp"].leaves.isna().all()
    assert set(frame[frame.method == "sparse_grad"].step) == {"training_step"}
    assert set(frame[frame.sweep == "gamma"].step) == set(methods.STEPS)
    assert set(frame[frame.sweep == "depth"].step) == {*methods.STEPS, methods.EIGHT_CALLS}
    assert (frame[["median_ms", "peak_mb"]] > 0).all(axis=None)

    gamma_sweep = frame[(frame.sweep == "gamma") & (frame.method == "auto")]
    leaves = gamma_sweep.groupby("gamma").leaves.first()
    assert leaves.loc[1] > leaves.loc[0.1]

    printed = capsys.readouterr().out
    assert frame.device[0] in printed
    assert "sparse_ms" in printed
    for figure in ("speed.png", "speed_details.png"):
        assert (tmp_path / figure).stat().st_size > 10_000


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_users_shape_dtype_and_backend_are_what_runs(
    command, tmp_path, layer_calls, no_drawing, outputs
):
    shape = ["--dataset=random", "--rows=7", "--trees=2", "--features=5", f"--outputs={outputs}"]
    points = ["--depths=3", "--gammas=0.5", "--gamma-depth=1"]
    command(*shape, *points, "--dtype=bfloat16", "--backend=cpu_dense")
    assert layer_calls == {
        (torch.bfloat16, (7, 5), (2, leaves, outputs), routing, "cpu_dense")
        for leaves in (8, 2)
        for routing in ("smooth_step", "logistic")
    }

    frame = results.read(tmp_path / "speed.csv")
    columns = ["depth", "gamma", "rows", "trees", "features", "outputs", "dtype"]
    assert frame[columns].drop_duplicates().to_numpy().tolist() == [
        [3, 1, 7, 2, 5, outputs, "bfloat16"],
        [1, 0.5, 7, 2, 5, outputs, "bfloat16"],
    ]
    chance = 1 / max(2, outputs)
    assert frame.test_accuracy.max() > chance + 0.1


@pytest.mark.parametrize(
    "options",
    [
        ["--dataset=nothing"],
        ["--dataset=503_wind"],
        ["--rows=0"],
        ["--rows=10000000000"],
        ["--rows=10000000000", "--dataset=random"],
        [f"--rows={10**400}"],
        ["--trees=100000", "--depths=24", "--gammas="],
        ["--features=10000000000", "--dataset=random"],
        ["--outputs=10000000000", "--dataset=random"],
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
        [f"--out={__file__}/below"],
        ["--dtype=tf32", "--backend=cpu"],
        pytest.param(["--backend=triton"], marks=without_gpu),
    ],
    ids=lambda options: options[0][:18],
)
def test_a_bad_option_is_refused_by_name_before_any_work(
    command, tmp_path, monkeypatch, capsys, options
):
    monkeypatch.setattr(speed_models, "train_layer", lambda *_, **__: pytest.fail("it trained"))
    with pytest.raises(SystemExit, match=r"[12]"):
        command(*options)
    option_name = options[0].split("=")[0]
    assert option_name in capsys.readouterr().err.splitlines()[-1]
    assert file_names(tmp_path) == []


@needs_triton
@without_gpu
def test_triton_with_nothing_to_run_on_is_refused(tmp_path):
    options = ["--check-only", "--backend=triton", f"--out={tmp_path}"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    with pytest.raises(AssertionError, match="tel-triton: --backend 'triton' needs"):
        python("-m", "tel_triton", "speed", *options, env=environment)


@pytest.mark.parametrize(
    ("error", "exit_status", "status_by_depth"),
    [
        (RuntimeError, 1, {1: "ok", 2: "failed", 3: "ok"}),
        (KeyboardInterrupt, 130, {1: "ok"}),
    ],
)
def test_finished_points_survive_an_error_or_an_interruption(
    command, tmp_path, monkeypatch, no_drawing, error, exit_status, status_by_depth
):
    train_layer = speed_models.train_layer

    def stops_at_depth_2(data, depth, **options):
        if depth == 2:
            raise error
        return train_layer(data, depth=depth, **options)

    monkeypatch.setattr(speed_models, "train_layer", stops_at_depth_2)
    with pytest.raises(SystemExit, match=f"^{exit_status}$"):
        command("--depths=1,2,3", "--gammas=")
    frame = results.read(tmp_path / "speed.csv")
    assert dict(zip(frame.depth, frame.status, strict=True)) == status_by_depth
    assert (tmp_path / "speed.png").exists()


def test_weights_that_do_not_fit_are_not_tried(command, tmp_path):
    wide = ["--dataset=random", "--features=2000", "--rows=4"]
    command("--check-only", "--depths=1,24", "--gammas=", *wide)
    assert results.read(tmp_path / "check.csv").status.tolist() == ["ok", "too large"]


def test_a_run_in_which_nothing_fits_keeps_the_earlier_results(
    command, tmp_path, monkeypatch, capsys
):
    (tmp_path / "speed.csv").write_text("earlier")
    monkeypatch.setattr(speed_models, "train_layer", lambda *_, **__: torch.empty(2**60))
    with pytest.raises(SystemExit, match=r"^1$"):
        command("--rows=5")
    assert "--rows 5" in capsys.readouterr().err.splitlines()[-1]
    assert (tmp_path / "speed.csv").read_text() == "earlier"


def test_check_only_trains_and_times_nothing(command, tmp_path, monkeypatch):
    monkeypatch.delattr(timing, "seconds")
    command("--check-only")
    assert file_names(tmp_path) == ["check.csv"]
    frame = results.read(tmp_path / "check.csv")
    assert frame.error.between(0, 1e-4, inclusive="neither").all()
    assert (frame.test_accuracy > 0.5).all()


def test_check_only_fails_on_a_wrong_result(command, tmp_path, monkeypatch):
    def wrong_when_soft(*tensors, gamma, **options):
        y = tel.tree_ensemble(*tensors, gamma=gamma, **options)
        return 1.001 * y if gamma > 1 else y

    monkeypatch.setattr(methods, "tree_ensemble", wrong_when_soft)
    with pytest.raises(SystemExit, match=r"^1$"):
        command("--check-only")
    assert results.read(tmp_path / "check.csv").status.tolist() == ["ok", "ok", "inaccurate"]


def test_only_compile_makes_the_timed_calls_of_the_layer_and_nothing_else(
    command, tmp_path, layer_calls, no_drawing, monkeypatch
):
    options = ["--depths=3", "--dtype=bfloat16"]
    command(*options, f"--out={tmp_path / 'timed'}")
    timed_calls = set(layer_calls)
    layer_calls.clear()

    monkeypatch.delattr(timing, "seconds")
    monkeypatch.delattr(baseline, "dense")
    out = tmp_path / "compiled"
    command(*options, f"--out={out}", "--only-compile")
    assert layer_calls == timed_calls
    assert file_names(out) == ["compile.csv"]
    assert set(results.read(out / "compile.csv").method) == {"auto", "logistic", "sparse_grad"}


def test_a_run_with_graphs_succeeds_where_the_baseline_does_not_fit(
    command, tmp_path, monkeypatch, capsys
):
    """The rows of a GPU's run: two modes, and no baseline for the deepest trees."""

    def as_cuda_graph(call):
        return timing.Replay(SimpleNamespace(replay=call), pool_bytes=10**6, call=call)

    def refuse_past_depth_2(case, numbers_per_leaf):
        _, _, leaf_weight, _ = case.tensors
        if leaf_weight.shape[1] > 2**2:
            raise MemoryError

    monkeypatch.setattr(timing, "modes", lambda device: ("eager", "graph"))
    monkeypatch.setattr(timing, "as_cuda_graph", as_cuda_graph)
    monkeypatch.setattr(methods, "_check_baseline_fits", refuse_past_depth_2)
    command("--depths=2,3", "--gammas=1")

    frame = results.read(tmp_path / "speed.csv")
    untimed = frame[frame.status != "ok"][["depth", "method", "status"]]
    assert untimed.to_numpy().tolist() == [[3, "dense_eager", "too large"], [3, "mlp", "too large"]]
    printed = capsys.readouterr().out
    assert all(heading in printed for heading in speed_figure.MODES.values())
    assert (tmp_path / "speed_details.png").exists()


@pytest.mark.parametrize(("target", "score"), [("sign", "test_accuracy"), ("double", "test_r2")])
def test_it_learns_a_users_file_and_prints_the_leaves(
    command, tmp_path, capsys, monkeypatch, target, score
):
    monkeypatch.setattr(speed, "QUICK", speed.QUICK._replace(batches=100, rivals=()))
    values = torch.linspace(-50, 50, 200).tolist()
    lines = [f"{value:.2f};{2 * value:.2f};{'up' if value > 0 else 'down'}" for value in values]
    # As a formula, this name would stop Matplotlib.
    file = tmp_path / "$^$.csv"
    file.write_text("\n".join(["value;double;sign", *lines]))
    command("--dataset", str(file), "--target", target, "--depths=2", "--gammas=")

    first = results.read(tmp_path / "speed.csv").iloc[0]
    assert (first.dataset, first.target_column) == (file.name, target)
    assert first[score] > 0.9
    printed = capsys.readouterr().out
    assert "leaves" in printed
    assert f" {first.leaves:.2f} " in printed
