"""Finding where float32 cannot evaluate a curve, by interval arithmetic.

A curve that is finite on paper may overflow on the way, or divide by a number that rounds to 0.
Samples would miss a single bad point, so the band is cut into cells, and the curve's formula is run
on bounds that hold throughout each cell.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .formula import Formula

# float32 ends at 2**128. The room that is left is for a gradient that a loss scaler has enlarged.
LIMIT = 2.0**110

# The relative error of one operation in float32. A GPU's division may be off by two last places.
ROUNDING = 2.0**-22

# A difference that is not 0 is at least a last place of its operands. So in a cell where a value
# reaches 0, it is taken to be either 0 or at least this share of its largest size there.
LEAST_SHARE = 2.0**-50


class Bounds(NamedTuple):
    """What is known of one value of a formula. Each field has an entry for every cell.

    Attributes:
        low: The least that the value can be.
        high: The most.
        slope: The largest size of its derivative with respect to any value so far, itself included.
            That bounds what the kernels compute in forward mode, and autograd in reverse mode.
            It is NaN if this value, or one that it depends on, may not be finite.
    """

    low: Any
    high: Any
    slope: Any

    @property
    def size(self) -> Any:
        """The largest absolute value."""
        return np.maximum(abs(self.low), abs(self.high))

    @property
    def least_size(self) -> Any:
        """The smallest absolute value."""
        return np.maximum(np.maximum(self.low, -self.high), 0)


def may_overflow(curve: Formula, edges: np.ndarray) -> np.ndarray:
    """For each cell between two of these rising edges, whether the curve may not be finite in it.

    That covers its value and its slope, in float32 and therefore in float64.
    """
    u = Bounds(edges[:-1], edges[1:], np.ones(len(edges) - 1))
    with np.errstate(all="ignore"):
        (result,) = curve.run(_PRIMITIVES, u)
    return np.isnan(result.slope)


def _rounded(extremes: list[Any], slope: Any) -> Bounds:
    """The bounds of a result that, before it is rounded, lies between some of these extremes."""
    low = np.min(extremes, axis=0)
    high = np.max(extremes, axis=0)
    is_safe = (-low < LIMIT) & (high < LIMIT) & (slope < LIMIT)
    slope = np.where(is_safe, np.maximum(slope, 1), np.nan)
    return Bounds(low - ROUNDING * abs(low), high + ROUNDING * abs(high), slope)


def _constant(number: float) -> Bounds:
    in_float32 = float(np.float32(number))
    slope = 1.0 if abs(number) < LIMIT else np.nan
    return Bounds(min(number, in_float32), max(number, in_float32), slope)


def _add(a: Bounds, b: Bounds) -> Bounds:
    return _rounded([a.low + b.low, a.high + b.high], a.slope + b.slope)


def _subtract(a: Bounds, b: Bounds) -> Bounds:
    return _rounded([a.low - b.high, a.high - b.low], a.slope + b.slope)


def _multiply(a: Bounds, b: Bounds) -> Bounds:
    if a is b:
        products = [a.least_size**2, a.size**2]
    else:
        products = [a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high]
    return _rounded(products, a.slope * b.size + a.size * b.slope)


def _divide(a: Bounds, b: Bounds) -> Bounds:
    quotients = [np.divide(top, bottom) for top in (a.low, a.high) for bottom in (b.low, b.high)]
    # The quotient rule's numerator must be finite too. A divisor that may be 0 makes both infinite.
    numerator = a.slope + np.divide(a.size, b.least_size) * b.slope
    slope = np.where(numerator < LIMIT, numerator / b.least_size, np.inf)
    return _rounded(quotients, slope)


def _sqrt(a: Bounds) -> Bounds:
    # Every backend gives the root of 0 or less a value of 0 and a slope of 0.
    low = np.maximum(a.low, 0)
    high = np.maximum(a.high, 0)
    least_positive = np.where(low > 0, low, LEAST_SHARE * high)
    root_slope = np.where(high > 0, 0.5 / np.sqrt(least_positive), 0)
    return _rounded([np.sqrt(low), np.sqrt(high)], a.slope * root_slope)


def _abs(a: Bounds) -> Bounds:
    return Bounds(a.least_size, a.size, a.slope)


_PRIMITIVES: dict[str, Callable[..., Bounds]] = {
    "constant": _constant,
    "add": _add,
    "subtract": _subtract,
    "multiply": _multiply,
    "divide": _divide,
    "sqrt": _sqrt,
    "abs": _abs,
}
