"""The slope of a curve, by forward-mode differentiation of its formula.

The formula is run on dual numbers, which are pairs of a value and its slope. The parts of a pair
are `Value`s or plain numbers, so the slope is itself traced, and becomes steps of a formula.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .formula import Formula, Value, apply, where


class Dual(NamedTuple):
    """A value, and its derivative with respect to the curve's input."""

    value: Any
    slope: Any


def value_and_slope(curve: Formula, u: Value) -> Dual:
    """Trace a formula of one input and one output at u, together with its derivative."""
    (result,) = curve.run(DUAL_PRIMITIVES, Dual(u, 1.0))
    return result


def _constant(number: float) -> Dual:
    return Dual(number, 0.0)


def _add(a: Dual, b: Dual) -> Dual:
    return Dual(a.value + b.value, a.slope + b.slope)


def _subtract(a: Dual, b: Dual) -> Dual:
    return Dual(a.value - b.value, a.slope - b.slope)


def _multiply(a: Dual, b: Dual) -> Dual:
    product = a.value * b.value
    if a is b:
        # A square's slope takes fewer steps than the product rule does.
        return Dual(product, 2 * a.value * a.slope)
    return Dual(product, a.slope * b.value + a.value * b.slope)


def _divide(a: Dual, b: Dual) -> Dual:
    quotient = a.value / b.value
    return Dual(quotient, (a.slope - quotient * b.slope) / b.value)


def _sqrt(a: Dual) -> Dual:
    # Rounding may push the argument just below 0. At 0 the slope is taken as 0, not as infinite.
    root = apply("sqrt", where(a.value < 0, 0, a.value))
    return Dual(root, where(root > 0, 0.5 * a.slope / root, 0))


def _abs(a: Dual) -> Dual:
    return Dual(abs(a.value), where(a.value < 0, -a.slope, a.slope))


# A user's curve may use these primitives and no others.
DUAL_PRIMITIVES: dict[str, Callable[..., Dual]] = {
    "constant": _constant,
    "add": _add,
    "subtract": _subtract,
    "multiply": _multiply,
    "divide": _divide,
    "sqrt": _sqrt,
    "abs": _abs,
}
