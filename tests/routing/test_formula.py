"""A routing's formulas, against its curve, against one another and against finite differences."""

import math
import pickle

import numpy as np
import pytest
from cases import CURVES

from tel_triton.routing import ROUTINGS, Routing
from tel_triton.routing.formula import NUMPY, parse

ALL_CURVES = CURVES | {
    "linear": lambda u: u,
    "quadratic": lambda u: 0.5 + (u - 0.5) * (2 - 2 * ((u - 0.5) ** 2) ** 0.5),
    "with abs": lambda u: 0.5 + (u - 0.5) * (np.float64(2) - 2 * abs(u - 0.5)),
    "steep at the ends": lambda u: u**0.5 / (u**0.5 + (1 - u) ** 0.5),
    "rational": lambda u: u**3 * (u**3 + (1 - u) ** 3) ** -1,
}
SOFT_ROUTINGS = {
    "smooth_step": ROUTINGS["smooth_step"],
    "logistic": ROUTINGS["logistic"],
    **{name: Routing(curve) for name, curve in ALL_CURVES.items()},
}

# Logits on both sides of the band, near its edges and inside it.
GAMMA = 2.0
LOGITS = np.array([-9, -1.001, -0.97, -0.3, 0.01, 0.6, 0.99, 1.5])
POSITIONS = LOGITS / GAMMA + 0.5


def evaluate(formula, *inputs):
    """The formula's outputs, stacked, each of the first input's shape."""
    with np.errstate(all="ignore"):
        outputs = formula.run(NUMPY, *inputs)
    return np.array([np.broadcast_to(output, np.shape(inputs[0])) for output in outputs])


@pytest.mark.parametrize("curve", ALL_CURVES.values(), ids=ALL_CURVES)
def test_branches_follow_the_curve(curve):
    left = curve(np.clip(POSITIONS, 0, 1))
    factors = evaluate(Routing(curve).branches, LOGITS, GAMMA)
    assert factors == pytest.approx(np.array([left, 1 - left]), abs=1e-12)


@pytest.mark.parametrize("is_squared", [False, True], ids=["plain", "squared"])
@pytest.mark.parametrize("routing", SOFT_ROUTINGS.values(), ids=SOFT_ROUTINGS)
def test_all_formulas_agree_with_branches(routing, is_squared):
    if is_squared:
        routing = routing.squared
    parent = 0.3
    left_value = 5.0
    right_value = -2.0

    def value(logits):
        left, right = evaluate(routing.branches, logits, GAMMA)
        return left * left_value + right * right_value

    step = 1e-7
    slope = (value(LOGITS + step) - value(LOGITS - step)) / (2 * step)
    factors = evaluate(routing.branches, LOGITS, GAMMA)
    masses = (factors[0] * left_value, factors[1] * right_value)

    (gradient,) = evaluate(routing.gradient, LOGITS, GAMMA, *masses)
    assert gradient == pytest.approx(slope, abs=1e-6)

    assert evaluate(routing.split, POSITIONS, parent) == pytest.approx(parent * factors)
    assert evaluate(routing.exact_split, POSITIONS, parent) == pytest.approx(parent * factors)

    merged, grad_position = evaluate(routing.merge, POSITIONS, parent, left_value, right_value)
    assert merged == pytest.approx(value(LOGITS), abs=1e-6)
    assert grad_position == pytest.approx(parent * GAMMA * slope, abs=1e-6)

    # `branches` passes NaN on, and `split` treats it as a finite position.
    assert np.isnan(evaluate(routing.branches, math.nan, GAMMA)).all()
    assert evaluate(routing.split, math.nan, 1.0).sum() > 0


@pytest.mark.parametrize("routing", SOFT_ROUTINGS.values(), ids=SOFT_ROUTINGS)
def test_a_name_rebuilds_its_routing(routing):
    for variant in (routing, routing.counting, routing.squared):
        assert pickle.loads(pickle.dumps(variant)) == variant
        assert parse(str(variant.branches)) == Routing.named(variant.name).branches
    # It equals no other routing.
    assert list(SOFT_ROUTINGS.values()).count(routing) == 1


def test_a_pickle_holds_only_a_public_function_and_the_name():
    """These bytes are stored format. They name no subclass, so those are free to change."""
    stored = (
        b"\x80\x04\x953\x00\x00\x00\x00\x00\x00\x00\x8c\x12tel_triton.routing\x94"
        b"\x8c\rRouting.named\x94\x93\x94\x8c\x04hard\x94\x85\x94R\x94."
    )
    assert pickle.dumps(ROUTINGS["hard"], protocol=4) == stored
    assert pickle.loads(stored) is ROUTINGS["hard"]
