"""kernels/suite.py, and its workloads."""

import pytest
import suite
import torch
from cases import DEVICE
from measuring import floor, rehearsal, workloads
from publishing import suite_tables

import tel_triton as tel
from tel_triton.bench import baseline, methods, results

pytestmark = pytest.mark.usefixtures("instant_timer")
without_gpu = pytest.mark.skipif(DEVICE == "cuda", reason="is about machines with no GPU")

TINY = "--workload=6,3,2,2,3,0.5"
REHEARSE_DEEP = ("--rehearse", "--part=targets", "--workload=deep")


def distinct_rows(frame, columns):
    return frame[columns].drop_duplicates().to_numpy().tolist()


def test_it_takes_any_shape_and_adds_to_its_file(exit_status, tmp_path, monkeypatch):
    inputs = set()

    def spy(x, *weights, **options):
        inputs.add((x.dtype, x.shape))
        return tel.tree_ensemble(x, *weights, **options)

    monkeypatch.setattr(methods, "tree_ensemble", spy)
    for dtype in ("float32", "bfloat16", "float32"):
        assert not exit_status(suite.main, tmp_path, TINY, f"--dtype={dtype}", "--method=reference")
    assert inputs == {(torch.float32, (6, 3)), (torch.bfloat16, (6, 3))}

    # The second run in float32 has replaced the first.
    frame = results.read(tmp_path / "suite.csv").query("mode == 'eager'")
    assert frame["dtype"].tolist() == ["bfloat16"] * 3 + ["float32"] * 3
    shape_columns = frame.loc[:, "rows":"gamma"].columns
    assert distinct_rows(frame, shape_columns) == [[6, 3, 2, 2, 3, 0.5]]


@pytest.mark.parametrize(
    "text", ["depe", "1,2,3", "6,3,2,2,25,1", "6,0,2,2,3,1", "6,3,2,2,3,0", "a,3,2,2,3,1"]
)
def test_it_refuses_an_unknown_workload(exit_status, tmp_path, capsys, text):
    assert exit_status(suite.main, tmp_path, TINY, f"--workload={text}") == 2
    assert "argument --workload" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("options", [[], ["--check-only"]])
def test_it_fails_on_a_wrong_backend(exit_status, tmp_path, monkeypatch, options):
    def doubled(*tensors, **settings):
        return 2 * tel.tree_ensemble(*tensors, **settings)

    monkeypatch.setattr(methods, "tree_ensemble", doubled)
    assert "auto: inaccurate" in exit_status(suite.main, tmp_path, TINY, "--method=auto", *options)
    is_timed = "--check-only" not in options
    assert (tmp_path / "suite.csv").exists() == is_timed


@pytest.mark.parametrize(("name", "std"), [("uneven", 1), ("small", 0)])
def test_the_bias_has_the_workloads_standard_deviation(name, std):
    workload = workloads.find(name, workloads.GPU).shortened()
    _, _, _, split_bias = workload.case(torch.device("cpu")).tensors
    assert split_bias.std().item() == pytest.approx(std, abs=0.1)


@without_gpu
@pytest.mark.kernels
def test_a_rehearsal_runs_the_kernels_and_is_labelled(exit_status, tmp_path, launches):
    assert not exit_status(suite.main, tmp_path, *REHEARSE_DEEP, "--dtype=bfloat16")
    assert launches
    frame = results.read(tmp_path / "suite.csv")
    assert distinct_rows(frame, ["device", "status", "target"]) == [[rehearsal.LABEL, "ok", 40]]
    assert "verdict" not in suite_tables.targets_table(frame)


@without_gpu
def test_the_baseline_and_the_floor_use_tf32_when_the_layer_does(
    exit_status, tmp_path, monkeypatch
):
    seen = set()

    def spy_on(module, name, function):
        def spy(*arguments, **options):
            seen.add((name, torch.get_float32_matmul_precision()))
            return function(*arguments, **options)

        monkeypatch.setattr(module, name, spy)

    def reference_layer(*tensors, backend, **options):
        return tel.tree_ensemble(*tensors, backend="reference", **options)

    spy_on(methods, "tree_ensemble", reference_layer)
    spy_on(baseline, "dense", baseline.dense)
    spy_on(floor, "peak_rates", floor.peak_rates)
    for dtype, setting, target in [("tf32", "high", 70), ("float32", "highest", 2)]:
        seen.clear()
        assert not exit_status(suite.main, tmp_path, *REHEARSE_DEEP, f"--dtype={dtype}")
        assert seen == {(name, setting) for name in ("tree_ensemble", "dense", "peak_rates")}
        frame = results.read(tmp_path / "suite.csv")
        assert set(frame[frame["dtype"] == dtype].target) == {target}
    assert set(frame["dtype"]) == {"tf32", "float32"}
