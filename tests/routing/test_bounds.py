"""Curves that overflow in float32: each is made finite or refused, and others are left alone."""

import pickle
from hashlib import sha256

import pytest
import torch
from cases import BACKENDS, CPU, CURVES, assert_close, run

import tel_triton as tel
from tel_triton.routing import ROUTINGS
from tel_triton.routing.curve import trace_curve


def odds(power):
    """The curve sigmoid(power · logit(u)), in a form that overflows near u = 0."""
    return lambda u: 1 / (1 + ((1 - u) / u) ** power)


def mirrored_odds(power):
    """The same curve, in a form that overflows near u = 1."""
    return lambda u: 1 - 1 / (1 + (u / (1 - u)) ** power)


def powers(power):
    """The same curve, in a form that underflows in the middle."""
    return lambda u: u**power / (u**power + (1 - u) ** power)


def logits_across_the_band(dtype):
    """They include both edges, and every power of 2 as a distance from an edge."""
    near_edge = 0.5 - 2.0 ** -torch.arange(1, 56, dtype=torch.float64)
    others = torch.tensor([1e-4, 1e-3, 0.01, 0.1, 0.2, 0.3, 0.5, 0.7, 1e4])
    positive = torch.cat([near_edge, others])
    return torch.cat([positive, -positive]).to(dtype)


def assert_follows_the_curve(form, power, backend, dtype, tolerance):
    logit = logits_across_the_band(dtype)
    # With these weights x is the logit, and the output is the probability of going left.
    weights = [torch.ones(1, 1, 1, dtype=dtype), torch.tensor([[[1], [0]]], dtype=dtype)]
    results = run(
        [logit[:, None], *weights],
        backend,
        routing=tel.Routing(form(power)),
        grad_y=torch.ones(len(logit), 1),
    )
    assert all(result.isfinite().all() for result in results)

    u = (logit.double() + 0.5).clamp(0, 1)
    left = torch.sigmoid(power * u.logit())
    slope = (power * left * (1 - left) / (u * (1 - u))).nan_to_num(0)
    assert_close(results[:2], [left[:, None], slope[:, None]], tolerance)


@pytest.mark.parametrize(("form", "power"), [(odds, 6), (mirrored_odds, 30)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_curve_that_overflows_near_an_end_follows_its_formula(backend, form, power):
    assert_follows_the_curve(form, power, backend, torch.float32, 1e-5)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 1e-2), (torch.float64, 1e-12)]
)
@pytest.mark.parametrize("backend", [*CPU, "reference"])
def test_it_does_in_every_dtype(backend, dtype, tolerance):
    assert_follows_the_curve(odds, 30, backend, dtype, tolerance)


@pytest.mark.parametrize("power", [0.5, 1, 2, 3, 6, 30])
def test_second_derivatives_the_penalty_and_gammas_gradient_are_finite(power):
    x = logits_across_the_band(torch.float32)[:, None].requires_grad_()
    gamma = torch.ones((), requires_grad=True)
    options = {"gamma": gamma, "routing": tel.Routing(odds(power))}
    left = tel.leaf_probabilities(x, torch.ones(1, 1, 1), **options)[..., 0]
    entropy = tel.routing_entropy(x, torch.ones(1, 1, 1), **options, backend="reference")
    first = torch.autograd.grad((left + entropy).sum(), [x, gamma], create_graph=True)
    second = torch.autograd.grad(first[0].sum(), [x, gamma])
    assert all(gradient.isfinite().all() for gradient in (*first, *second))


@pytest.mark.parametrize("backend", [*CPU, "reference"])
def test_a_nan_logit_still_gives_nan(backend):
    tensors = [torch.tensor([[torch.nan], [0.1]]), torch.ones(1, 1, 1), torch.ones(1, 2, 1)]
    y, *_ = run(tensors, backend, routing=tel.Routing(odds(6)))
    assert y.isnan().flatten().tolist() == [True, False]


@pytest.mark.parametrize(
    "curve",
    [
        powers(200),
        lambda u: u * (u - 0.3) / (u - 0.3),
        lambda u: u * (u - 0.3) ** 2 / (u - 0.3) ** 2,
        lambda u: u * 1e60 / 1e60,
        lambda u: u + 1e8 - 1e8,
    ],
)
def test_a_curve_that_fails_in_the_middle_is_refused_but_opens_if_it_was_stored(curve):
    with pytest.raises(ValueError, match=r"in float32, but near u = 0\.[35] .* Cancel any factor"):
        tel.Routing(curve)

    stored = tel.Routing.named(f"curve: {trace_curve(curve)}")
    routing = pickle.loads(pickle.dumps(stored))
    x = torch.tensor([0.001], dtype=torch.float64)
    leaves = tel.leaf_probabilities(x, x.new_ones(1, 1, 1), routing=routing)
    assert leaves[0, 0].item() == pytest.approx(curve(0.501))


@pytest.mark.parametrize("power", [200, 2000])
def test_the_form_that_the_refusal_advises_works(power):
    with pytest.raises(ValueError, match=r"1 / \(1 \+ \(\(1 - u\) / u\) \*\* n\)"):
        tel.Routing(powers(power))
    assert_follows_the_curve(odds, power, "reference", torch.float32, 1e-4)


def test_a_stored_curve_gets_the_same_guard():
    routing = tel.Routing(odds(6))
    stored = pickle.loads(pickle.dumps(routing))
    assert stored.name == f"curve: {trace_curve(odds(6))}"
    assert (stored.gradient, stored.merge) == (routing.gradient, routing.merge)


def test_safe_curves_pay_for_no_guard():
    """The kernels are compiled from these formulas, and were tuned with them."""
    curves = [*CURVES.values(), lambda u: u, powers(0.5), powers(16), mirrored_odds(2)]
    routings = [ROUTINGS["smooth_step"], ROUTINGS["logistic"], *map(tel.Routing, curves)]
    formulas = ("branches", "gradient", "split", "exact_split", "merge")
    text = "\n".join(str(getattr(routing, name)) for routing in routings for name in formulas)
    assert sha256(text.encode()).hexdigest()[:16] == "168db6a618b8f756"
