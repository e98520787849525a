"""Tracing and checking a routing's curve S, which takes u in [0, 1] to a probability."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .derivative import DUAL_PRIMITIVES
from .formula import NUMPY, Formula, Value, apply, parse

# How far a curve may miss each rule. It leaves room for constants that are typed to seven digits.
TOLERANCE = 1e-6

# The evenly spaced points at which a curve is checked. They include 0, 1/2 and 1.
CHECKED_POINTS = 4097


def trace_curve(curve: Callable[[Any], Any]) -> Formula:
    """Trace a user's function of u into a formula.

    Raises:
        TypeError: If it is not a function in the arithmetic that can be differentiated.
    """
    try:
        formula = Formula.trace(lambda u: (curve(u),), 1)
        unsupported = {step[0] for step in formula.steps} - set(DUAL_PRIMITIVES)
        if unsupported:
            raise TypeError(f"it uses {', '.join(sorted(unsupported))}")
    except Exception as error:
        raise TypeError(
            "curve must be a function of u in +, -, *, /, ** and abs, "
            f"and could not be traced: {error}"
        ) from error
    return formula


def curve_from_text(text: str) -> Callable[[Value], Any]:
    """A function of u that `trace_curve` turns into the formula with this `str`."""

    def curve(u: Value) -> Any:
        primitives: dict[str, Any] = {name: partial(apply, name) for name in DUAL_PRIMITIVES}
        primitives["constant"] = u.lift
        return parse(text).run(primitives, u)[0]

    return curve


def sample_curve(
    curve: Formula, with_slope: Callable[[Value], tuple[Any, Any]], u: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Evaluate a curve in float64.

    Args:
        curve: The curve as it was written.
        with_slope: A function that traces the curve's value and slope.
        u: The points.

    Returns:
        The values and the slopes, each of u's shape.
    """
    with np.errstate(all="ignore"):
        (value,) = curve.run(NUMPY, u)
        _, slope = Formula.trace(with_slope, 1).run(NUMPY, u)
    return np.broadcast_to(value, u.shape), np.broadcast_to(slope, u.shape)


def check_curve(curve: Formula, with_slope: Callable[[Value], tuple[Any, Any]]) -> None:
    """Check that a curve is finite, rises from 0 to 1 and is symmetric.

    The arguments are those of `sample_curve`.

    Raises:
        ValueError: With the first rule that is broken, and a point where it is.
    """
    u = np.linspace(0, 1, CHECKED_POINTS)
    value, slope = sample_curve(curve, with_slope, u)
    mirrored = value[::-1]
    is_end = (u == 0) | (u == 1)
    inner_slope = np.where(is_end, 0, slope)
    violations = {
        "be finite, with a finite slope inside the band": ~np.isfinite(value + inner_slope),
        "be 0 at u = 0 and 1 at u = 1": is_end & (abs(value - u) > TOLERANCE),
        "never fall": np.maximum.accumulate(value) - value > TOLERANCE,
        "have S(1 - u) = 1 - S(u)": abs(value + mirrored - 1) > TOLERANCE,
    }
    for rule, is_broken in violations.items():
        broken_points = np.flatnonzero(is_broken)
        if len(broken_points) > 0:
            point = broken_points[len(broken_points) // 2]
            raise ValueError(
                f"curve must {rule}, but S({u[point]:g}) = {value[point]:g} "
                f"and S({1 - u[point]:g}) = {mirrored[point]:g}"
            )


def is_exact_polynomial(curve: Formula) -> bool:
    """Whether the curve is a polynomial whose constants are all multiples of 1/8.

    At u = 0 and u = 1 such a curve is computed without rounding, in float32 as in float64.
    """
    for name, *operands in curve.steps:
        if name == "constant":
            if operands[0] % 0.125 != 0:
                return False
        elif name not in ("add", "subtract", "multiply"):
            return False
    return True
