"""Tracing and checking a routing's curve S, which takes u in [0, 1] to a probability."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .bounds import may_overflow
from .derivative import DUAL_PRIMITIVES, value_and_slope
from .formula import NUMPY, Formula, Value, apply, parse

# How far a curve may miss each rule. It leaves room for constants that are typed to seven digits.
TOLERANCE = 1e-6

# The evenly spaced points at which a curve is checked. They include 0, 1/2 and 1.
CHECKED_POINTS = 4097

# The least factor inside the band. A curve that rounded to 0 there would lose a branch's gradient.
MIN_FACTOR = 2.0**-60

# A position this near the edge of the band is within a few last places of it, even in float64.
NEGLIGIBLE_POSITION = 2.0**-50

# Where rounding to float32 moves a curve by more than this, it is no longer the user's curve.
MAX_FLOAT32_ERROR = 0.01

_ADVICE = (
    "Cancel any factor that a numerator shares with its denominator, and keep constants near 1. "
    "Write a steep curve as 1 / (1 + ((1 - u) / u) ** n)"
)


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


def check_curve(curve: Formula) -> None:
    """Check that a curve is finite, rises from 0 to 1 and is symmetric.

    Raises:
        ValueError: With the first rule that is broken, and a point where it is.
    """
    u = np.linspace(0, 1, CHECKED_POINTS)
    value, _ = sample_curve(curve, partial(value_and_slope, curve), u)
    mirrored = value[::-1]
    is_end = (u == 0) | (u == 1)
    violations = {
        "be finite": ~np.isfinite(value),
        "be 0 at u = 0 and 1 at u = 1": is_end & (abs(value - u) > TOLERANCE),
        "never fall": np.maximum.accumulate(value) - value > TOLERANCE,
        "have S(1 - u) = 1 - S(u)": abs(value + mirrored - 1) > TOLERANCE,
    }
    for rule, is_broken in violations.items():
        broken_points = np.flatnonzero(is_broken)
        if len(broken_points) > 0:
            point = broken_points[len(broken_points) // 2]
            advice = "" if np.isfinite(value[point]) else f". {_ADVICE}"
            raise ValueError(
                f"curve must {rule}, but S({u[point]:g}) = {value[point]:g} "
                f"and S({1 - u[point]:g}) = {mirrored[point]:g}{advice}"
            )


def find_cutoff(curve: Formula) -> float | None:
    """Find how near to the ends float32 can evaluate a curve that has passed `check_curve`.

    Returns:
        None if the curve is safe everywhere. Otherwise a position from which it is safe up to 1/2,
        and below which it is as good as 0. By symmetry, that range gives the whole curve.

    Raises:
        ValueError: If it is unsafe at a position where it is not as good as 0 or 1.
    """
    edges = _cell_edges()
    starts = edges[:-1]
    ends = edges[1:]
    with_slope = Formula.trace(partial(value_and_slope, curve), 1)
    with np.errstate(all="ignore"):
        value, _ = with_slope.run(NUMPY, ends)
        in_float32, _ = with_slope.run(NUMPY | {"constant": np.float32}, ends.astype(np.float32))
        is_accurate = abs(in_float32 - value) <= MAX_FLOAT32_ERROR
    is_unsafe = may_overflow(curve, edges) | ~is_accurate
    if not is_unsafe.any():
        return None

    is_lower_half = starts <= 0.5
    is_negligible = (ends <= NEGLIGIBLE_POSITION) | (abs(value) <= TOLERANCE)
    # The curve never falls, so all that lies before a negligible cell is negligible too.
    last_negligible = ends[is_lower_half & is_negligible].max()
    last_unsafe = ends[is_lower_half & is_unsafe].max(initial=0)
    if last_unsafe > last_negligible:
        raise ValueError(
            f"curve must be computable in float32, but near u = {last_unsafe:.3g} it may overflow, "
            f"divide by 0 or lose its digits. {_ADVICE}"
        )
    # Cutting off all that is below the least factor loses nothing, and leaves the most room for
    # second derivatives.
    last_floored = ends[is_lower_half & (abs(value) <= MIN_FACTOR)].max(initial=ends[0])
    return float(max(last_unsafe, last_floored))


def _cell_edges() -> np.ndarray:
    """Positions from 0 to the last float32 below 1, closer together towards both ends."""
    evenly_spaced = np.linspace(0, 0.5, CHECKED_POINTS)
    # Each halving of the distance to the end is cut into 32 cells.
    near_the_end = np.ldexp(np.arange(32, 64) / 64, np.arange(-59, 0)[:, None])
    lower = np.union1d(evenly_spaced, near_the_end)
    upper = (1 - lower).astype(np.float32)
    return np.union1d(lower, upper[upper < 1])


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
