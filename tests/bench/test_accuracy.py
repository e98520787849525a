"""The comparison with float64 that a method must pass before it is timed."""

import pytest
import torch
from cases import DEVICE

import tel_triton as tel
from tel_triton.bench import accuracy, baseline, measure, methods
from tel_triton.bench.methods import Case, precision


def scale_baseline_gradient(monkeypatch, argument, factor):
    """The baseline keeps its output, and the gradient of one of its arguments is multiplied."""
    dense = baseline.dense

    def wrong_dense(*tensors, gamma):
        tensors = list(tensors)
        tensors[argument] = tensors[argument].clone()
        if tensors[argument].requires_grad:
            tensors[argument].register_hook(lambda gradient: gradient * factor)
        return dense(*tensors, gamma)

    monkeypatch.setattr(baseline, "dense", wrong_dense)


@pytest.mark.parametrize("argument", range(4))
@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("float32", 1.001),
        ("tf32", 1.02),
        ("bfloat16", 1.06),
        ("float16", 1.02),
        ("bfloat16", torch.nan),
    ],
)
def test_a_baseline_with_a_wrong_gradient_is_never_timed(
    make_case, monkeypatch, name, factor, argument
):
    with precision(name) as dtype:
        case = make_case(dtype=dtype)
        assert measure.check(case, "dense_eager")["status"] == "ok"
        scale_baseline_gradient(monkeypatch, argument, factor)
        (row,) = measure.measure(case, ["dense_eager"], ["forward"], seconds_each=0)
    assert row["status"] == "inaccurate"
    assert "median_ms" not in row


@pytest.mark.parametrize("wrong_part", ["output", "gradients"])
def test_a_wrong_layer_is_never_timed(make_case, monkeypatch, wrong_part):
    def wrong_layer(*tensors, **options):
        y = tel.tree_ensemble(*tensors, **options)
        if wrong_part == "output":
            return y + 1e-3 * y.detach()
        return y + 1e-3 * (y - y.detach())

    monkeypatch.setattr(methods, "tree_ensemble", wrong_layer)
    (row,) = measure.measure(make_case(), ["auto"], ["forward"], seconds_each=0)
    assert row["status"] == "inaccurate"
    assert row["error"] == pytest.approx(1e-3, rel=0.05)
    assert "median_ms" not in row


def test_the_check_is_against_float64(make_case):
    """Against float32, the reference backend would agree with itself exactly."""
    assert 1e-9 < measure.check(make_case(), "reference")["error"] < 1e-5


def test_the_check_samples_rows_from_the_whole_batch(make_case, monkeypatch):
    case = make_case(rows=100)
    monkeypatch.setitem(accuracy.MOST_REFERENCE_PAIRS, DEVICE, case.row_leaf_pairs // 10)
    assert measure.check(case, "dense_eager")["status"] == "ok"

    dense = baseline.dense
    offset = torch.zeros(100, 1, device=DEVICE)
    offset[80:] = 1
    monkeypatch.setattr(baseline, "dense", lambda *tensors, gamma: dense(*tensors, gamma) + offset)
    assert measure.check(case, "dense_eager")["status"] == "inaccurate"


def test_the_check_allows_for_rounding_that_gamma_magnifies(make_case):
    x, split_weight, leaf_weight, split_bias = make_case(rows=64, trees=1, depth=1).tensors
    # Every logit is a small difference of large numbers.
    x = 1 + 1e-5 * x
    split_bias = torch.zeros_like(split_bias) - split_weight.sum()
    row = measure.check(Case([x, split_weight, leaf_weight, split_bias], gamma=1e-4), "reference")
    assert row["error"] > 1e-4
    assert row["status"] == "ok"
