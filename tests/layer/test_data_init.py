"""Splits placed where the rows are."""

import pytest
import torch
from cases import assert_close
from sklearn.datasets import load_sample_image

import tel_triton as tel

DEPTH = 8


def normal(features=6, rows=4000):
    return torch.randn(rows, features)


SPREAD_OUT = {
    "normal": normal,
    "two features": lambda: normal(2),
    "wide": lambda: normal(100),
    "tiny": lambda: normal() * 1e-25,
    "huge": lambda: normal() * 1e25,
    "unequal units": lambda: normal() * torch.logspace(-5, 5, 6),
    "far from the origin": lambda: normal() + 1e4,
    "constant columns": lambda: torch.cat(
        [normal(3), torch.full((4000, 2), 0.1), torch.zeros(4000, 1)], 1
    ),
    "a column of rounding noise": lambda: torch.cat([normal(), 1 + (normal(1) > 0) * 2.0**-23], 1),
    "bits": lambda: (normal(20) > 0).float(),
    "repeated": lambda: normal(rows=1500).repeat(3, 1),
}
AWKWARD = {
    "heavy tails": lambda: normal() / normal(),
    "one wild row": lambda: torch.cat([normal(), 1e8 * normal(rows=1)]),
    "a tight cluster": lambda: torch.cat([normal(), 1 + 1e-3 * normal()]),
    "whole numbers": lambda: torch.randint(1, 4, (4000, 4)).float(),
    "fewer rows than leaves": lambda: normal(rows=10),
    "one row": lambda: normal(rows=1),
    "equal rows": lambda: torch.ones(50, 3),
}


def placed(x, **options):
    return tel.TreeEnsemble(x.shape[-1], 1, 3, DEPTH, **options).init_from_data(x)


def leaf_of(layer, x):
    return tel.leaf_probabilities(x, layer.split_weight, layer.split_bias, routing="hard").argmax(
        -1
    )


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [*SPREAD_OUT, *AWKWARD])
def test_rows_start_on_a_few_leaves_and_use_most(kind, bias):
    x = (SPREAD_OUT | AWKWARD)[kind]()
    layer = placed(x, bias=bias)
    assert all(parameter.isfinite().all() for parameter in layer.parameters())
    assert layer.sparsity_report(x).reached_leaves < 6
    if kind in SPREAD_OUT:
        assert all(len(leaves.unique()) > 0.9 * 2**DEPTH for leaves in leaf_of(layer, x).T)
        assert layer.sparsity_report(x).reached_leaves > 1.5  # or the splits would have no gradient


def test_few_rows_get_a_leaf_each_and_new_rows_go_to_those():
    x = normal(rows=10)
    layer = placed(x)
    for own, new in zip(leaf_of(layer, x).T, leaf_of(layer, normal()).T, strict=True):
        assert len(own.unique()) == 10
        assert torch.equal(new.unique(), own.unique())


def test_a_split_passes_through_the_mean_of_its_rows():
    x = 3 + normal().double()
    layer = placed(x, dtype=torch.float64)
    path = tel.decision_path(x, layer.split_weight, layer.split_bias, routing="hard")
    for node in (0, 2, 11, 100):
        rows = x[path.row[(path.tree == 1) & (path.node == node)]]
        assert_close(
            [rows.mean(0) @ layer.split_weight[1, node]], [-layer.split_bias[1, node]], 1e-9
        )


def test_the_trees_differ_and_a_seed_repeats_them_at_any_gamma():
    x, layers = normal(), []
    for gamma in (1.0, 2.0**-10):
        torch.manual_seed(1)
        layers.append(placed(x.view(40, 100, 6), gamma=gamma))
    assert torch.equal(layers[0](x), layers[1](x))
    first, *others = leaf_of(layers[0], x).T
    assert all((first == other).float().mean() < 0.1 for other in others)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_any_dtype_under_autocast(dtype):
    x = SPREAD_OUT["a column of rounding noise"]().requires_grad_()
    with torch.autocast("cpu"):
        layer = placed(x, dtype=dtype)
    report = layer.sparsity_report(x.to(dtype))
    assert report.reached_leaves < 6
    assert report.unused_leaves < 0.1 * 3 * 2**DEPTH


def test_bad_rows_are_named_and_change_nothing():
    layer, x = tel.TreeEnsemble(6, 1, dtype=torch.bfloat16), normal()
    before, x[7, 2] = layer.split_weight.clone(), torch.nan
    for rows, error, message in [
        (x, ValueError, "no NaN or infinity, got nan in row 7, column 2"),
        (x.nan_to_num(torch.inf), ValueError, "no NaN or infinity"),
        (x[:0], ValueError, "at least one row"),
        (x[:, :5], ValueError, r"shape \[\.\.\., 6\]"),
        (x.numpy(), TypeError, "torch.Tensor, got ndarray"),
        (x.long(), TypeError, "floating-point"),
        (normal() + 1000, ValueError, "too close together for splits in torch.bfloat16"),
    ]:
        with pytest.raises(error, match=message):
            layer.init_from_data(rows)
    assert torch.equal(layer.split_weight, before)
    with pytest.raises(ValueError, match="meta device"):
        tel.TreeEnsemble(6, 1, device="meta").init_from_data(normal())


def test_deep_trees_fit_a_photograph_better():
    image = torch.tensor(load_sample_image("china.jpg")[::6, ::6] / 255, dtype=torch.float32)
    x, y = (
        torch.cartesian_prod(*(torch.linspace(-1.7, 1.7, size) for size in image.shape[:2])),
        image.flatten(0, 1),
    )
    errors = []
    for is_placed in (False, True):
        layer = tel.TreeEnsemble(2, 3, 2, 11)
        optimizer = torch.optim.Adam(
            tel.param_groups(layer.init_from_data(x) if is_placed else layer, 0.02)
        )
        for rows in torch.randint(len(x), (80, 1024)):
            optimizer.zero_grad()
            (layer(x[rows]) - y[rows]).square().mean().backward()
            optimizer.step()
        errors.append((layer(x) - y).square().mean())
    assert errors[1] < errors[0] / 2
