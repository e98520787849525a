"""Tracing a curve, and each routing's formulas against one another and against differences."""

import math
import pickle

import numpy as np
import pytest
import torch
from cases import CURVES

from tel_triton.routing import ROUTINGS, Routing
from tel_triton.routing.formula import NUMPY, parse

CURVES = CURVES | {
    "linear": lambda u: u,
    "quadratic": lambda u: 0.5 + (u - 0.5) * (2 - 2 * ((u - 0.5) ** 2) ** 0.5),
    "with abs": lambda u: 0.5 + (u - 0.5) * (np.float64(2) - 2 * abs(u - 0.5)),
    "steep at the ends": lambda u: u**0.5 / (u**0.5 + (1 - u) ** 0.5),
    "rational": lambda u: u**3 * (u**3 + (1 - u) ** 3) ** -1,
}
SOFT = [ROUTINGS["smooth_step"], ROUTINGS["logistic"], *map(Routing, CURVES.values())]
LOGITS = np.array([-9, -1.001, -0.97, -0.3, 0.01, 0.6, 0.99, 1.5])  # at gamma 2


def run(formula, *inputs):
    with np.errstate(all="ignore"):
        return np.array(
            [np.broadcast_to(part, np.shape(inputs[0])) for part in formula.run(NUMPY, *inputs)]
        )


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_branches_follow_the_curve(curve):
    left = curve(np.clip(LOGITS / 2 + 0.5, 0, 1))
    assert run(Routing(curve).branches, LOGITS, 2.0) == pytest.approx(
        np.array([left, 1 - left]), abs=1e-12
    )


@pytest.mark.parametrize(
    "routing", [*SOFT, *(each.squared for each in SOFT)], ids=lambda each: each.name[:30]
)
def test_all_formulas_agree(routing):
    def value(logits):
        return np.array([5, -2]) @ run(routing.branches, logits, 2.0)

    factors, position = run(routing.branches, LOGITS, 2.0), LOGITS / 2 + 0.5
    slope = (value(LOGITS + 1e-7) - value(LOGITS - 1e-7)) / 2e-7
    assert run(routing.gradient, LOGITS, 2.0, 5 * factors[0], -2 * factors[1])[0] == pytest.approx(
        slope, abs=1e-6
    )
    assert run(routing.split, position, 0.3) == pytest.approx(0.3 * factors)
    assert run(routing.exact_split, position, 0.3) == pytest.approx(0.3 * factors)
    merged = run(routing.merge, position, 0.3, 5.0, -2.0)
    assert merged == pytest.approx(np.array([value(LOGITS), 0.3 * 2 * slope]), abs=1e-6)
    assert np.isnan(run(routing.branches, math.nan, 2.0)).all()
    assert run(routing.split, math.nan, 1.0).sum() > 0


@pytest.mark.parametrize("routing", SOFT, ids=lambda each: each.name[:30])
def test_a_name_rebuilds_its_routing(routing):
    for each in (routing, routing.counting, routing.squared):
        assert pickle.loads(pickle.dumps(each)) == each
        assert parse(str(each.branches)) == Routing.named(each.name).branches
    assert SOFT.count(routing) == 1


@pytest.mark.parametrize(
    ("curve", "error", "reason"),
    [
        (lambda u: u * u, ValueError, r"S\(1 - u\) = 1 - S\(u\)"),
        (lambda u: 1 - u, ValueError, "0 at u = 0"),
        (lambda u: 0.5, ValueError, "0 at u = 0"),
        (lambda u: u + 9 * u * (1 - u) * (1 - 2 * u), ValueError, "never fall"),
        (lambda u: (u - 0.5) ** 0.5, ValueError, "finite"),
        (lambda u: u if u < 0.5 else u, TypeError, "branches"),  # noqa: RUF034
        (lambda u: u * (u > 0), TypeError, "less"),
        (math.sin, TypeError, "needs a number"),
        (torch.sigmoid, TypeError, "could not be traced"),
        (lambda u: u * torch.ones(()), TypeError, "plain number"),
        (lambda u: u**0.3, TypeError, "exponent"),
        (lambda u: sum(u / n for n in range(1, 999)), TypeError, "more than 500"),
        ("smooth_step", TypeError, "must be a function"),
    ],
)
def test_what_is_not_a_routing_is_refused(curve, error, reason):
    with pytest.raises(error, match=reason):
        Routing(curve)
