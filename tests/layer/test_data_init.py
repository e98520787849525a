"""`TreeEnsemble.init_from_data`, which places the splits where the rows are."""

import pytest
import torch
from cases import assert_close
from sklearn.datasets import load_sample_image
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import tel_triton as tel

NUM_TREES = 3
DEPTH = 8
NUM_ROWS = 4000


def normal(features=6, rows=NUM_ROWS):
    return torch.randn(rows, features)


def with_constant_columns():
    return torch.cat([normal(3), torch.full((NUM_ROWS, 2), 0.1), torch.zeros(NUM_ROWS, 1)], dim=1)


def with_a_column_of_rounding_noise():
    """The last column is 1, or the next float32 after it."""
    ordinary_columns = normal()
    noise = torch.where(normal(1) > 0, 2.0**-23, 0.0)
    return torch.cat([ordinary_columns, 1 + noise], dim=1)


# Rows that should fill most of the leaves.
SPREAD_OUT = {
    "normal": normal,
    "two features": lambda: normal(2),
    "wide": lambda: normal(100),
    "tiny": lambda: normal() * 1e-25,
    "huge": lambda: normal() * 1e25,
    "unequal units": lambda: normal() * torch.logspace(-5, 5, 6),
    "far from the origin": lambda: normal() + 1e4,
    "constant columns": with_constant_columns,
    "a column of rounding noise": with_a_column_of_rounding_noise,
    "bits": lambda: (normal(20) > 0).float(),
    "repeated": lambda: normal(rows=1500).repeat(3, 1),
}

# Rows that need not.
AWKWARD = {
    "heavy tails": lambda: normal() / normal(),
    "one wild row": lambda: torch.cat([normal(), 1e8 * normal(rows=1)]),
    "a tight cluster": lambda: torch.cat([normal(), 1 + 1e-3 * normal()]),
    "whole numbers": lambda: torch.randint(1, 4, (NUM_ROWS, 4)).float(),
    "fewer rows than leaves": lambda: normal(rows=10),
    "one row": lambda: normal(rows=1),
    "equal rows": lambda: torch.ones(50, 3),
}

ALL_ROWS = SPREAD_OUT | AWKWARD


def layer_placed_on(x, **options):
    return tel.TreeEnsemble(x.shape[-1], 1, NUM_TREES, DEPTH, **options).init_from_data(x)


def hard_leaves(layer, x):
    """The leaf that each row reaches under hard routing, [trees, rows]."""
    probability = tel.leaf_probabilities(x, layer.split_weight, layer.split_bias, routing="hard")
    return probability.argmax(-1).T


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ALL_ROWS)
def test_each_row_reaches_few_leaves_and_all_rows_use_most(kind, bias):
    x = ALL_ROWS[kind]()
    layer = layer_placed_on(x, bias=bias)
    assert all(parameter.isfinite().all() for parameter in layer.parameters())
    reached_leaves = layer.sparsity_report(x).reached_leaves
    assert reached_leaves < 6

    if kind in SPREAD_OUT:
        # With one leaf for each row, the splits would have no gradient.
        assert reached_leaves > 1.5
        for leaves in hard_leaves(layer, x):
            assert len(leaves.unique()) > 0.9 * 2**DEPTH


@pytest.mark.parametrize("num_rows", [200, 2000])
def test_with_many_features_old_and_new_rows_reach_few_leaves(num_rows):
    x = normal(768, num_rows)
    layer = layer_placed_on(x)
    for rows in (x[:200], normal(768, 200)):
        assert 2 < layer.sparsity_report(rows).reached_leaves < 6


def test_few_rows_get_a_leaf_each_and_new_rows_go_to_those_leaves():
    x = normal(rows=10)
    layer = layer_placed_on(x)
    for own, new in zip(hard_leaves(layer, x), hard_leaves(layer, normal()), strict=True):
        assert len(own.unique()) == 10
        assert torch.equal(new.unique(), own.unique())


def test_a_split_passes_through_the_mean_of_its_rows():
    x = 3 + normal().double()
    layer = layer_placed_on(x, dtype=torch.float64)
    path = tel.decision_path(x, layer.split_weight, layer.split_bias, routing="hard")
    tree = 1
    for node in (0, 2, 11, 100):
        rows = path.row[(path.tree == tree) & (path.node == node)]
        projected_mean = x[rows].mean(0) @ layer.split_weight[tree, node]
        assert_close([projected_mean], [-layer.split_bias[tree, node]], 1e-9)


def test_the_trees_differ_and_a_seed_repeats_them_at_any_gamma():
    x = normal()
    batched_x = x.view(40, 100, 6)
    torch.manual_seed(1)
    layer = layer_placed_on(batched_x, gamma=1.0)
    torch.manual_seed(1)
    narrow_layer = layer_placed_on(batched_x, gamma=2.0**-10)
    assert torch.equal(layer(x), narrow_layer(x))

    leaves = hard_leaves(layer, x)
    for tree in range(1, NUM_TREES):
        assert (leaves[tree] == leaves[0]).float().mean() < 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_it_works_in_any_dtype_under_autocast(dtype):
    x = with_a_column_of_rounding_noise().requires_grad_()
    with torch.autocast("cpu"):
        layer = layer_placed_on(x, dtype=dtype)
    report = layer.sparsity_report(x.to(dtype))
    assert report.reached_leaves < 6
    assert report.unused_leaves < 0.1 * NUM_TREES * 2**DEPTH


def test_bad_rows_are_named_and_change_nothing():
    layer = tel.TreeEnsemble(6, 1, dtype=torch.bfloat16)
    weight_before = layer.split_weight.clone()
    x = normal()
    x[7, 2] = torch.nan
    refusals = [
        (x, ValueError, "no NaN or infinity, got nan in row 7, column 2"),
        (x.nan_to_num(torch.inf), ValueError, "no NaN or infinity"),
        (x[:0], ValueError, "at least one row"),
        (x[:, :5], ValueError, r"shape \[\.\.\., 6\]"),
        (x.numpy(), TypeError, "torch.Tensor, got ndarray"),
        (x.long(), TypeError, "floating-point"),
        (normal() + 1000, ValueError, "too close together for splits in torch.bfloat16"),
    ]
    for rows, error, message in refusals:
        with pytest.raises(error, match=message):
            layer.init_from_data(rows)
    assert torch.equal(layer.split_weight, weight_before)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("weight_norm", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm_takes_splits_and_columns_that_get_no_weight(weight_norm, dim):
    x = with_constant_columns()[:10]
    plain = tel.TreeEnsemble(6, 1)
    wrapped = tel.TreeEnsemble(6, 1)
    weight_norm(wrapped, "split_weight", dim)
    for layer in (plain, wrapped):
        torch.manual_seed(0)
        layer.init_from_data(x)
    torch.testing.assert_close(wrapped.split_weight, plain.split_weight)
    wrapped(x).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in wrapped.parameters())


class Positive(nn.Module):
    def forward(self, weight):
        return weight.exp()

    def right_inverse(self, weight):
        return weight.log()


def test_a_parametrization_that_cannot_hold_the_splits_is_refused_and_nothing_changes():
    layer = tel.TreeEnsemble(6, 1)
    nn.init.ones_(layer.split_bias)
    parametrize.register_parametrization(layer, "split_bias", Positive())
    x = normal(rows=100)
    before = layer(x)
    with pytest.raises(ValueError, match="parametrization of split_bias"):
        layer.init_from_data(x)
    assert torch.equal(layer(x), before)


def test_a_layer_on_the_meta_device_is_refused():
    with pytest.raises(ValueError, match="meta device"):
        tel.TreeEnsemble(6, 1, device="meta").init_from_data(normal())


def test_placed_splits_fit_a_photograph_better_than_random_ones():
    image = torch.tensor(load_sample_image("china.jpg")[::6, ::6] / 255, dtype=torch.float32)
    height, width, _ = image.shape
    position = torch.cartesian_prod(
        torch.linspace(-1.7, 1.7, height), torch.linspace(-1.7, 1.7, width)
    )
    colour = image.flatten(0, 1)

    def error_after_training(layer):
        optimizer = torch.optim.Adam(tel.param_groups(layer, 0.02))
        for batch in torch.randint(len(position), (80, 1024)):
            optimizer.zero_grad()
            (layer(position[batch]) - colour[batch]).square().mean().backward()
            optimizer.step()
        return (layer(position) - colour).square().mean()

    random_layer = tel.TreeEnsemble(2, 3, num_trees=2, depth=11)
    random_error = error_after_training(random_layer)
    placed_layer = tel.TreeEnsemble(2, 3, num_trees=2, depth=11).init_from_data(position)
    assert error_after_training(placed_layer) < random_error / 2
