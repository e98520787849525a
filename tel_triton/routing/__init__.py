"""Every routing: how a split's logit becomes the factors on its two branches.

A routing is a few formulas, which each backend runs on its own primitives, and a few flags that
tell a backend which algorithms suit it. No backend or kernel names a routing, so a new one needs no
change to them. Particular routings are named only above the backends: as defaults, in checkpoints'
keys (`_layer`), and by tools that convert, compare or time hard and soft trees.

    formula.py     Traces Python arithmetic into a `Formula`.
    derivative.py  Differentiates a formula.
    curve.py       Traces and checks a user's curve.
    bounds.py      Finds where float32 cannot evaluate it.

These words are used throughout:

    band      The logits from -gamma / 2 to gamma / 2. Outside it, a row goes only one way.
    position  logit / gamma + 1/2, which is from 0 to 1 inside the band.
    factor    What a split multiplies its own probability by, to give a child's.
    mass      Of a subtree: the sum over its leaves of P(leaf) · (grad_y · leaf_weight).
    value     Of a subtree: its mass over the probability of its root.

The classes are defined in this file because pickles name `tel_triton.routing.Routing`. The order of
the arithmetic in their methods is the order of the kernels' instructions.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from .curve import (
    MIN_FACTOR,
    check_curve,
    curve_from_text,
    find_cutoff,
    is_exact_polynomial,
    sample_curve,
    trace_curve,
)
from .derivative import value_and_slope
from .formula import Formula, Value, apply, where

# Two results of a formula that is being traced. Each is a `Value` or a plain number.
Pair = tuple[Any, Any]

# A routing that is not built in is named by one of these, and then a formula or another name.
# Names are stored format: pickles and exported programs hold them.
_CURVE_PREFIX = "curve: "
_COUNTING_PREFIX = "counting of "
_SQUARED_PREFIX = "squared of "


class Routing:
    """A routing, from the curve S that gives the probability of going left.

    The curve is traced once, here, so later changes to anything that it refers to have no effect.

    Args:
        curve: A function of u = clamp(logit / gamma + 1/2, 0, 1), written with `+`, `-`, `*`, `/`,
            `abs`, and `**` with a whole or half exponent. It must rise from 0 to 1, with
            S(1 - u) = 1 - S(u).

    Raises:
        TypeError: If the curve cannot be traced, or is too long.
        ValueError: If it does not rise from 0 to 1, is not symmetric, or cannot be computed in
            float32.

    Attributes:
        name: A complete description, from which `Routing.named` rebuilds it in any process.
        has_gradient: Whether the splits have a gradient.
        reaches_everything: Whether every row takes both branches of every split.
        is_probability: Whether a split's two factors add up to 1.
        bare_curve: The curve, if it is exact at both ends and precise near 0 as it stands, so that
            it needs none of the guards in `branches`. Otherwise None.

    Example:
        >>> quintic = Routing(lambda u: u**3 * (10 - u * (15 - 6 * u)))
        >>> layer = TreeEnsemble(8, 2, routing=quintic)
    """

    has_gradient = True
    reaches_everything = False
    is_probability = True
    bare_curve: Formula | None = None

    # Set if the curve overflows near an end of the band. It is then evaluated only from this
    # position up to 1/2, and is taken as flat below.
    _cutoff: float | None = None

    def __init__(self, curve: Callable[[Any], Any]) -> None:
        self._curve = trace_curve(curve)
        self.name = f"{_CURVE_PREFIX}{self._curve}"
        check_curve(self._curve)
        self._cutoff = self._find_cutoff()
        # Trace every formula, so that a curve which is too long fails here and not in a kernel.
        for formula in ("branches", "gradient", "split", "exact_split", "merge"):
            getattr(self, formula)
        self._prepare_for_compile()

    @staticmethod
    def named(routing: "str | Routing") -> "Routing":
        """Find a routing by its name. Pickles call this, so it must keep its name and module.

        Args:
            routing: A key of `ROUTINGS`, any routing's `name`, or a `Routing`, which is returned.

        Raises:
            ValueError: If it is none of those.
        """
        if isinstance(routing, str) and routing in ROUTINGS:
            return ROUTINGS[routing]
        if isinstance(routing, Routing):
            return routing
        prefixes = (_CURVE_PREFIX, _COUNTING_PREFIX, _SQUARED_PREFIX)
        if isinstance(routing, str) and routing.startswith(prefixes):
            return _rebuild(routing)
        raise ValueError(f"routing must be one of {list(ROUTINGS)} or a Routing, got {routing!r}")

    # Routings derived from this one, with which the layer's own kernels measure sparsity.

    @cached_property
    def counting(self) -> "Routing":
        """A factor of 1 on each branch taken. If all leaves hold 1, the output counts leaves."""
        return _Counting(self)

    @cached_property
    def squared(self) -> "Routing":
        """Each factor squared. If all leaves hold 1, the output is the sum of P(leaf)²."""
        return _Squared(self)

    # Formulas for kernels that follow paths.

    @cached_property
    def branches(self) -> Formula:
        """(logit, gamma) -> (left factor, right factor).

        Each factor is precise however small it is. A NaN logit gives NaN on both.
        """
        return Formula.trace(self._branches, 2)

    @cached_property
    def gradient(self) -> Formula:
        """(logit, gamma, left mass, right mass) -> (the logit's gradient,).

        A NaN mass gives NaN even outside the band.
        """
        return Formula.trace(lambda *inputs: (self._gradient(*inputs),), 4)

    @cached_property
    def taken(self) -> Formula:
        """(left factor, right factor) -> for each branch, 1 if it is taken and else 0.

        NaN counts as going left.
        """
        return Formula.trace(self._taken, 2)

    # Formulas for kernels that visit every node, where each instruction counts. They treat a NaN
    # position as some finite one.

    @cached_property
    def split(self) -> Formula:
        """(position, the split's probability) -> (left child's probability, right child's).

        The error in each is a rounding of the split's probability, so a tiny one may become 0.
        """
        return Formula.trace(self._split, 2)

    @cached_property
    def exact_split(self) -> Formula:
        """As `split`, but a child's probability is 0 only if the child is not reached."""
        return Formula.trace(self._exact_split, 2)

    @cached_property
    def merge(self) -> Formula:
        """The backward step at one split.

        (position, the split's probability, left value, right value) -> (value, grad_position).
        """
        return Formula.trace(self._merge, 4)

    # A routing is identified by its name.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Routing) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Routing.named, (self.name,)

    def __repr__(self) -> str:
        return f"Routing.named({self.name!r})"

    def _find_cutoff(self) -> float | None:
        return find_cutoff(self._curve)

    def _prepare_for_compile(self) -> Self:
        """Trace what the reference reads: torch.compile can read a cached property, not fill it."""
        _ = self.branches, self.taken, self.counting.branches, self.squared.branches
        return self

    # The functions that the formulas are traced from. A subclass overrides those that it needs to.

    def _curve_with_slope(self, u: Value) -> Pair:
        """S(u) and S'(u)."""
        if self._cutoff is None:
            return value_and_slope(self._curve, u)
        # The guard is on the argument. One on the result would leave autograd with 0 × inf.
        is_flat = u < self._cutoff
        factor, slope = value_and_slope(self._curve, where(is_flat, self._cutoff, u))
        return factor, where(is_flat, 0, slope)

    def _smaller_factor(self, logit: Value, gamma: Any) -> Pair:
        """The smaller of the two factors, and the gain S' / (S (1 - S)) at that position.

        The curve is evaluated at the distance from the nearer edge of the band, so that the factor
        keeps its precision as it nears 0. Outside the band both results are 0.
        """
        margin = 0.5 * gamma - abs(logit)
        factor, slope = self._curve_with_slope(margin * (1 / gamma))
        factor = where(factor < MIN_FACTOR, MIN_FACTOR, factor)
        is_outside = margin <= 0
        smaller = where(is_outside, 0, factor)
        gain = where(is_outside, 0, slope / (factor * (1 - factor)))
        return smaller, gain

    def _branches(self, logit: Value, gamma: Any) -> Pair:
        smaller, _ = self._smaller_factor(logit, gamma)
        leans_left = logit >= 0
        larger = 1 - smaller
        return where(leans_left, larger, smaller), where(leans_left, smaller, larger)

    def _taken(self, left: Value, right: Value) -> Pair:
        if self.reaches_everything:
            # A branch is taken even where its factor underflows to 0. Only NaN fails this test.
            return 1.0, where(right >= 0, 1, 0)
        return where(left <= 0, 0, 1), where(right > 0, 1, 0)

    def _gradient(self, logit: Value, gamma: Value, left_mass: Value, right_mass: Value) -> Any:
        # Each mass includes its branch's factor, so the gradient is
        # (left_mass / left - right_mass / right) · S' / gamma. The gain holds both divisions.
        left, right = self._branches(logit, gamma)
        _, gain = self._smaller_factor(logit, gamma)
        return (right * left_mass - left * right_mass) * gain * (1 / gamma)

    def _left_factor(self, position: Value) -> Pair:
        """The left factor, and its slope with respect to the position."""
        u = apply("saturate", position)
        if self._cutoff is not None:
            return self._mirrored_left_factor(u)
        factor, slope = self._curve_with_slope(u)
        is_inside = u - u * u > 0

        # Outside the band u is 0 or 1, where the factor must equal u and the slope must be 0. Most
        # polynomials give exactly that, and so save the `where`.
        ends = np.array([0.0, 1.0])
        end_factors, end_slopes = sample_curve(self._curve, self._curve_with_slope, ends)
        is_exact = is_exact_polynomial(self._curve)
        if not (is_exact and end_factors.tolist() == [0, 1]):
            factor = where(is_inside, factor, u)
        if not (is_exact and end_slopes.tolist() == [0, 0]):
            slope = where(is_inside, slope, 0)
        return factor, slope

    def _mirrored_left_factor(self, u: Value) -> Pair:
        """As `_left_factor`, from the lower half of the curve alone. u is from 0 to 1."""
        leans_right = u < 0.5
        distance_to_edge = where(leans_right, u, 1 - u)
        smaller, slope = self._curve_with_slope(distance_to_edge)
        smaller = where(distance_to_edge > 0, smaller, 0)
        return where(leans_right, smaller, 1 - smaller), slope

    def _unit_logit(self, position: Value) -> Any:
        """A logit that, at gamma 1, routes as this position does. It is never NaN."""
        return apply("saturate", position) - 0.5

    def _split(self, position: Value, probability: Value) -> Pair:
        factor, _ = self._left_factor(position)
        left = probability * factor
        return left, probability - left

    def _exact_split(self, position: Value, probability: Value) -> Pair:
        left, right = self._branches(self._unit_logit(position), 1.0)
        return probability * left, probability * right

    def _merge(self, position: Value, probability: Value, left: Value, right: Value) -> Pair:
        factor, slope = self._left_factor(position)
        difference = left - right
        return right + factor * difference, probability * slope * difference


class _Stored(Routing):
    """A curve that is rebuilt from its name. A model that holds one must always open."""

    def _find_cutoff(self) -> float | None:
        try:
            return find_cutoff(self._curve)
        except ValueError:
            # No cutoff helps. The model may be in float64, or never meet the unsafe positions.
            return None


class _SmoothStep(Routing):
    """The paper's routing: S(u) = 3u² - 2u³."""

    def __init__(self) -> None:
        self.name = "smooth_step"
        self._curve = trace_curve(lambda u: u * u * (3 - 2 * u))
        self.bare_curve = self._curve

    def _curve_with_slope(self, u: Value) -> Pair:
        # Sharing u (1 - u) between the two saves the kernels two instructions for each node.
        bump = u - u * u
        return u * (u + 2 * bump), 6 * bump


class _Logistic(Routing):
    """sigmoid(6 · logit / gamma), which has smooth-step's slope at 0. It has no band."""

    reaches_everything = True
    _STEEPNESS = 6.0

    def __init__(self) -> None:
        self.name = "logistic"

    def _smaller_factor(self, logit: Value, gamma: Any) -> Pair:
        odds = apply("decay", abs(logit) * (self._STEEPNESS / gamma))
        return odds / (1 + odds), self._STEEPNESS

    def _unit_logit(self, position: Value) -> Any:
        is_not_nan = abs(position) >= 0
        return where(is_not_nan, position - 0.5, 0)

    def _left_factor(self, position: Value) -> Pair:
        logit = self._unit_logit(position)
        smaller, gain = self._smaller_factor(logit, 1.0)
        left, _ = self._branches(logit, 1.0)
        return left, gain * (smaller - smaller * smaller)

    def _split(self, position: Value, probability: Value) -> Pair:
        # Here the exact split costs only one instruction more.
        return self._exact_split(position, probability)


class _Hard(Routing):
    """An ordinary decision tree: a row goes left if its logit is at least 0, and else right."""

    has_gradient = False

    def __init__(self) -> None:
        self.name = "hard"

    def _branches(self, logit: Value, gamma: Any) -> Pair:
        # A NaN logit fails both comparisons, and so becomes the factor.
        left = where(logit >= 0, 1, where(logit < 0, 0, logit))
        return left, 1 - left

    def _gradient(self, logit: Value, gamma: Value, left_mass: Value, right_mass: Value) -> Any:
        return 0.0


class _Counting(_Hard):
    """See `Routing.counting`. Like hard routing, it has no gradient."""

    is_probability = False

    def __init__(self, original: Routing) -> None:
        self.name = f"{_COUNTING_PREFIX}{original.name}"
        self.reaches_everything = original.reaches_everything
        self._original = original

    def _branches(self, logit: Value, gamma: Any) -> Pair:
        left, right = self._original._branches(logit, gamma)
        return self._original._taken(left, right)


class _Squared(Routing):
    """See `Routing.squared`."""

    is_probability = False

    def __init__(self, original: Routing) -> None:
        self.name = f"{_SQUARED_PREFIX}{original.name}"
        self.has_gradient = original.has_gradient
        self.reaches_everything = original.reaches_everything
        self._original = original

    def _branches(self, logit: Value, gamma: Any) -> Pair:
        left, right = self._original._branches(logit, gamma)
        return left * left, right * right

    def _gradient(self, logit: Value, gamma: Value, left_mass: Value, right_mass: Value) -> Any:
        # Squaring a factor doubles the slope of its logarithm.
        return 2 * self._original._gradient(logit, gamma, left_mass, right_mass)

    def _unit_logit(self, position: Value) -> Any:
        return self._original._unit_logit(position)

    def _split(self, position: Value, probability: Value) -> Pair:
        factor, _ = self._original._left_factor(position)
        return probability * factor**2, probability * (1 - factor) ** 2

    def _merge(self, position: Value, probability: Value, left: Value, right: Value) -> Pair:
        factor, slope = self._original._left_factor(position)
        scaled_left = factor * left
        scaled_right = (1 - factor) * right
        value = factor * scaled_left + (1 - factor) * scaled_right
        return value, 2 * probability * slope * (scaled_left - scaled_right)


SMOOTH_STEP: Routing = _SmoothStep()._prepare_for_compile()
LOGISTIC: Routing = _Logistic()._prepare_for_compile()
HARD: Routing = _Hard()._prepare_for_compile()

# The routings that a user can ask for by name.
ROUTINGS: dict[str, Routing] = {routing.name: routing for routing in (SMOOTH_STEP, LOGISTIC, HARD)}

# Programs that version 0.1 exported give a routing by its index here, so the order must not change.
ROUTINGS_BY_CODE = (SMOOTH_STEP, LOGISTIC, HARD, SMOOTH_STEP.counting, SMOOTH_STEP.squared)


@cache
def _rebuild(name: str) -> Routing:
    """The routing whose name starts with one of the three prefixes."""
    if name.startswith(_COUNTING_PREFIX):
        return Routing.named(name.removeprefix(_COUNTING_PREFIX)).counting
    if name.startswith(_SQUARED_PREFIX):
        return Routing.named(name.removeprefix(_SQUARED_PREFIX)).squared
    return _Stored(curve_from_text(name.removeprefix(_CURVE_PREFIX)))
