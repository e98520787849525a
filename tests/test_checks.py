"""The errors that the public functions give for bad arguments."""

import pytest
import torch
from cases import INPUT_NAMES, make

import tel_triton as tel


def call_with(name, value):
    """Replace one argument of a call with 5 rows, 3 features, 2 outputs and 4 trees of depth 2."""
    arguments = dict(zip(INPUT_NAMES, make(5, 3, 2, 4, 2), strict=True))
    arguments[name] = value
    tel.tree_ensemble(**arguments)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", [[1.0, 2.0, 3.0]], "x must be a torch.Tensor, got list"),
        ("x", torch.ones(5, 3, dtype=torch.long), "x must be float16.*got torch.int64"),
        (
            "x",
            torch.ones(5, 3).double(),
            "split_weight must have the dtype of x, torch.float64, got torch.float32",
        ),
        ("x", torch.ones(5, 3).to_sparse(), "x must be a dense tensor"),
        ("gamma", "1", "gamma must be a float or a 0-d tensor, got str"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(name, value, message):
    with pytest.raises(TypeError, match=message):
        call_with(name, value)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("x", (5, 4), r"x must have shape \[..., 3\].*got \[5, 4\]"),
        ("x", (), r"x must have shape \[..., 3\].*got \[\]"),
        ("split_weight", (3, 3), r"split_weight must have shape.*got \[3, 3\]"),
        ("split_weight", (0, 3, 3), r"split_weight must have shape.*got \[0, 3, 3\]"),
        ("split_weight", (4, 4, 3), r"split_weight must hold 2\*\*depth - 1.*got 4"),
        ("split_weight", (4, 2**25 - 1, 3), "depth from 1 to 24"),
        ("leaf_weight", (4, 3, 2), r"leaf_weight must have shape \[4, 4, .*got \[4, 3, 2\]"),
        ("split_bias", (4,), r"split_bias must have shape \[4, 3\].*got \[4\]"),
        ("gamma", (2,), r"gamma must be .* 0-d tensor, got shape \[2\]"),
    ],
)
def test_a_tensor_of_the_wrong_shape_is_named(name, shape, message):
    with pytest.raises(ValueError, match=message):
        call_with(name, torch.ones(()).expand(shape))


def test_a_tensor_on_another_device_is_named():
    with pytest.raises(ValueError, match="split_weight must be on the device of x, cpu, got meta"):
        call_with("split_weight", torch.ones(4, 3, 3, device="meta"))


@pytest.mark.parametrize("gamma", [0, -1, 1e-13, 1e13, float("nan")])
def test_gamma_must_be_in_range(gamma):
    with pytest.raises(ValueError, match="gamma must be from 1e-12 to 1e"):
        call_with("gamma", gamma)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("routing", "soft", "routing must be one of .*'smooth_step'.*got 'soft'"),
        ("backend", "cuda", "backend must be one of .*'triton'.*got 'cuda'"),
    ],
)
def test_an_unknown_option_lists_the_choices(name, value, message):
    with pytest.raises(ValueError, match=message):
        call_with(name, value)


@pytest.mark.parametrize(
    "function", [tel.reached_leaves, tel.routing_entropy, tel.leaf_probabilities, tel.decision_path]
)
def test_every_function_checks_its_arguments(function):
    with pytest.raises(ValueError, match="x must have shape"):
        function(torch.ones(2, 5), torch.ones(1, 3, 4))
