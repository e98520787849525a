"""The curves that `Routing` refuses, and the reasons that it gives."""

import math

import pytest
import torch

import tel_triton as tel


@pytest.mark.parametrize(
    ("curve", "reason"),
    [
        (lambda u: u * u, r"S\(1 - u\) = 1 - S\(u\)"),
        (lambda u: 1 - u, "be 0 at u = 0"),
        (lambda u: 0.5, "be 0 at u = 0"),
        (lambda u: u + 9 * u * (1 - u) * (1 - 2 * u), "never fall"),
        (lambda u: (u - 0.5) ** 0.5, "finite"),
    ],
)
def test_a_curve_of_the_wrong_shape_is_refused(curve, reason):
    with pytest.raises(ValueError, match=reason):
        tel.Routing(curve)


@pytest.mark.parametrize(
    ("curve", "reason"),
    [
        (lambda u: u if u < 0.5 else u * u, "branches on its argument"),
        (lambda u: u * (u > 0), "less"),
        (math.sin, "needs a number"),
        (torch.sigmoid, "could not be traced"),
        (lambda u: u * torch.ones(()), "plain number"),
        (lambda u: u**0.3, "exponent"),
        (lambda u: sum(u / n for n in range(1, 999)), "more than 520"),
        ("smooth_step", "must be a function"),
    ],
)
def test_a_curve_that_cannot_be_traced_is_refused(curve, reason):
    with pytest.raises(TypeError, match=reason):
        tel.Routing(curve)


@pytest.mark.parametrize(
    "curve", [lambda u: u if u < 0.5 else u * u, torch.sigmoid, lambda u: u * u, lambda u: 1 - u]
)
def test_a_layer_refuses_a_function_that_is_not_wrapped_in_a_routing(curve):
    with pytest.raises(ValueError, match="or a Routing"):
        tel.TreeEnsemble(1, 1, routing=curve)
