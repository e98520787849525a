"""Every routing, defined once: how a split's logit becomes the factors on its two branches.

A routing is a few formulas, which each backend runs on its own primitives, and a few facts that tell a backend
which algorithms suit it. No other file knows one routing from another.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from .formula import DUAL, NUMPY, Formula, Value, apply, parse, where

Pair = tuple[Any, Any]
CURVE = "curve: "  # a user's routing is named by this and its formula
NAME_STARTS = (CURVE, "counting of ", "squared of ")
FLOOR = (
    2.0**-60
)  # the least factor inside the band: a curve that rounds to 0 there would lose a branch's gradient
TOLERANCE = (
    1e-6  # of a curve's ends and symmetry, which leaves room for constants typed to seven digits
)


class Routing:
    """A routing from its curve, which takes u = clamp(t / gamma + 1/2, 0, 1) to the probability of going left.

    The curve is a function in ordinary arithmetic, `abs` and `** 0.5`. It must rise from 0 to 1, with
    S(1 - u) = 1 - S(u). It is traced once, here, so later changes to what it refers to have no effect.

    Attributes:
        name: says all that there is to the routing. `Routing.named` rebuilds it in any process.
        has_gradient: whether the splits have one.
        reaches_everything: whether no branch is ever left out.
        is_probability: whether the two factors add up to 1.
        bare_curve: its curve, if that is exact at both ends and precise near 0 with none of the guards below.
    """

    has_gradient, reaches_everything, is_probability = True, False, True
    bare_curve: Formula | None = None

    def __init__(self, curve: Callable[[Any], Any]) -> None:
        try:
            self._curve = Formula.trace(lambda u: (curve(u),), 1)
            if others := {name for name, *_ in self._curve.steps} - set(DUAL):
                raise TypeError(f"it uses {', '.join(sorted(others))}")
        except Exception as error:
            raise TypeError(
                f"curve must be a function of u in +, -, *, /, ** and abs, and could not be traced: {error}"
            ) from error
        self.name = f"{CURVE}{self._curve}"
        self._check_curve()
        _ = (
            self.branches,
            self.gradient,
            self.split,
            self.exact_split,
            self.merge,
        )  # too long a one fails now
        self._trace_ahead()

    @staticmethod
    def named(routing: "str | Routing") -> "Routing":
        if isinstance(routing, str) and routing in ROUTINGS:
            return ROUTINGS[routing]
        if isinstance(routing, Routing):
            return routing
        if not isinstance(routing, str) or not routing.startswith(NAME_STARTS):
            raise ValueError(
                f"routing must be one of {list(ROUTINGS)} or a Routing, got {routing!r}"
            )
        return _rebuild(routing)

    @cached_property
    def counting(self) -> "Routing":
        """1 on each branch that this routing takes. Over leaves that all hold 1, the output counts leaves."""
        return _Counting(self)

    @cached_property
    def squared(self) -> "Routing":
        """This routing's factors squared. Over leaves that all hold 1, the output is the sum of P(leaf)²."""
        return _Squared(self)

    # For kernels that follow paths. A subtree's mass is the sum over its leaves of P(leaf) · (grad_y · leaf_weight).

    @cached_property
    def branches(self) -> Formula:
        """(logit, gamma) -> (left, right), each precise however small. A NaN logit gives NaN on both."""
        return Formula.trace(self._branches, 2)

    @cached_property
    def gradient(self) -> Formula:
        """(logit, gamma, left mass, right mass) -> (the logit's gradient,). A NaN mass passes even outside the band."""
        return Formula.trace(lambda *inputs: (self._gradient(*inputs),), 4)

    @cached_property
    def taken(self) -> Formula:
        """(left factor, right factor) -> 1 for each branch that is taken, and else 0. NaN counts as going left."""
        return Formula.trace(self._taken, 2)

    # For kernels that visit every node, where each instruction counts. They take the position t / gamma + 1/2, and
    # treat NaN as some finite one. A subtree's value is its mass over the probability of its root.

    @cached_property
    def split(self) -> Formula:
        """(position, parent's probability) -> the children's, each within rounding of the parent's."""
        return Formula.trace(self._split, 2)

    @cached_property
    def exact_split(self) -> Formula:
        """As `split`, but a child's probability is 0 only if it is not reached."""
        return Formula.trace(self._exact_split, 2)

    @cached_property
    def merge(self) -> Formula:
        """(position, parent's probability, left value, right value) -> (value, the position's gradient)."""
        return Formula.trace(self._merge, 4)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Routing) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Routing.named, (self.name,)

    def __repr__(self) -> str:
        return f"Routing.named({self.name!r})"

    def _trace_ahead(self) -> "Routing":
        """torch.compile can read a cached property but not fill one in, and the reference reads these."""
        _ = self.branches, self.taken, self.counting.branches, self.squared.branches
        return self

    def _with_slope(self, u: Value) -> Pair:
        return self._curve.run(DUAL, (u, 1.0))[0]

    def _minor(self, logit: Value, gamma: Any) -> Pair:
        """The smaller factor, which keeps its precision as it nears 0, and gamma · S' / (S (1 - S))."""
        margin = 0.5 * gamma - abs(logit)
        factor, slope = self._with_slope(margin * (1 / gamma))
        factor = where(factor < FLOOR, FLOOR, factor)
        return where(margin <= 0, 0, factor), where(margin <= 0, 0, slope / (factor * (1 - factor)))

    def _branches(self, logit: Value, gamma: Any) -> Pair:
        minor, _ = self._minor(logit, gamma)
        return where(logit >= 0, 1 - minor, minor), where(logit >= 0, minor, 1 - minor)

    def _taken(self, left: Value, right: Value) -> Pair:
        if self.reaches_everything:  # even where a factor underflows
            return 1.0, where(right >= 0, 1, 0)
        return where(left <= 0, 0, 1), where(right > 0, 1, 0)

    def _gradient(self, logit: Value, gamma: Value, left_mass: Value, right_mass: Value) -> Any:
        left, right = self._branches(logit, gamma)
        return (right * left_mass - left * right_mass) * self._minor(logit, gamma)[1] * (1 / gamma)

    def _left(self, position: Value) -> Pair:
        """The left factor and its slope. Outside the band, most polynomials are exact with no help."""
        u = apply("saturate", position)
        factor, slope = self._with_slope(u)
        is_inside = u - u * u > 0
        ends = [part.tolist() for part in self._sample(np.array([0.0, 1.0]))]
        is_exact = all(
            name in ("add", "subtract", "multiply")
            or (name == "constant" and operands[0] % 0.125 == 0)
            for name, *operands in self._curve.steps
        )
        return (
            factor if is_exact and ends[0] == [0, 1] else where(is_inside, factor, u),
            slope if is_exact and ends[1] == [0, 0] else where(is_inside, slope, 0),
        )

    def _logit(self, position: Value) -> Any:
        """A logit at gamma 1 that routes alike."""
        return apply("saturate", position) - 0.5

    def _split(self, position: Value, parent: Value) -> Pair:
        left = parent * self._left(position)[0]
        return left, parent - left

    def _exact_split(self, position: Value, parent: Value) -> Pair:
        left, right = self._branches(self._logit(position), 1.0)
        return parent * left, parent * right

    def _merge(self, position: Value, parent: Value, left: Value, right: Value) -> Pair:
        factor, slope = self._left(position)
        return right + factor * (left - right), parent * slope * (left - right)

    def _sample(self, u: np.ndarray) -> list[np.ndarray]:
        """The curve as it was written, and its slope."""
        with np.errstate(all="ignore"):
            results = (
                self._curve.run(NUMPY, u)[0],
                Formula.trace(self._with_slope, 1).run(NUMPY, u)[1],
            )
        return [np.broadcast_to(result, u.shape) for result in results]

    def _check_curve(self) -> None:
        u = np.linspace(0, 1, 4097)
        s, slope = self._sample(u)
        faults = {
            "be finite, with a finite slope inside the band": ~np.isfinite(
                s + np.where(u % 1, slope, 0)
            ),
            "be 0 at u = 0 and 1 at u = 1": (u % 1 == 0) & (abs(s - u) > TOLERANCE),
            "never fall": np.maximum.accumulate(s) - s > TOLERANCE,
            "have S(1 - u) = 1 - S(u)": abs(s + s[::-1] - 1) > TOLERANCE,
        }
        for rule, is_broken in faults.items():
            if is_broken.any():
                at = np.flatnonzero(is_broken)[is_broken.sum() // 2]
                raise ValueError(
                    f"curve must {rule}, but S({u[at]:g}) = {s[at]:g} and S({1 - u[at]:g}) = {s[~at]:g}"
                )


class _SmoothStep(Routing):
    def __init__(self) -> None:
        self.name, self._curve = "smooth_step", Formula.trace(lambda u: (u * u * (3 - 2 * u),), 1)
        self.bare_curve = self._curve

    def _with_slope(self, u: Value) -> Pair:
        """By hand, since sharing u (1 - u) saves the kernels two instructions for each node."""
        bump = u - u * u
        return u * (u + 2 * bump), 6 * bump


class _Logistic(Routing):
    """sigmoid(6t / gamma), which has smooth-step's slope at 0."""

    reaches_everything = True

    def __init__(self) -> None:
        self.name = "logistic"

    def _minor(self, logit: Value, gamma: Any) -> Pair:
        odds = apply("decay", abs(logit) * (6 / gamma))
        return odds / (1 + odds), 6.0

    def _logit(self, position: Value) -> Any:
        return where(abs(position) >= 0, position - 0.5, 0)

    def _left(self, position: Value) -> Pair:
        minor, gain = self._minor(self._logit(position), 1.0)
        return self._branches(self._logit(position), 1.0)[0], gain * (minor - minor * minor)

    def _split(self, position: Value, parent: Value) -> Pair:
        return self._exact_split(position, parent)  # it costs one instruction more


class _Hard(Routing):
    has_gradient = False

    def __init__(self) -> None:
        self.name = "hard"

    def _branches(self, logit: Value, gamma: Any) -> Pair:
        left = where(logit >= 0, 1, where(logit < 0, 0, logit))
        return left, 1 - left

    def _gradient(self, *_: Value) -> Any:
        return 0.0


class _Counting(_Hard):
    is_probability = False

    def __init__(self, base: Routing) -> None:
        self.name, self._base, self.reaches_everything = (
            f"counting of {base.name}",
            base,
            base.reaches_everything,
        )

    def _branches(self, logit: Value, gamma: Any) -> Pair:
        return self._base._taken(*self._base._branches(logit, gamma))


class _Squared(Routing):
    is_probability = False

    def __init__(self, base: Routing) -> None:
        self.name, self._base = f"squared of {base.name}", base
        self.has_gradient, self.reaches_everything = base.has_gradient, base.reaches_everything

    def _branches(self, logit: Value, gamma: Any) -> Pair:
        left, right = self._base._branches(logit, gamma)
        return left * left, right * right

    def _gradient(self, *inputs: Value) -> Any:
        return 2 * self._base._gradient(*inputs)

    def _logit(self, position: Value) -> Any:
        return self._base._logit(position)

    def _split(self, position: Value, parent: Value) -> Pair:
        factor, _ = self._base._left(position)
        return parent * factor**2, parent * (1 - factor) ** 2

    def _merge(self, position: Value, parent: Value, left: Value, right: Value) -> Pair:
        factor, slope = self._base._left(position)
        left, right = factor * left, (1 - factor) * right
        return factor * left + (1 - factor) * right, 2 * parent * slope * (left - right)


SMOOTH_STEP, LOGISTIC, HARD = (kind()._trace_ahead() for kind in (_SmoothStep, _Logistic, _Hard))
ROUTINGS: dict[str, Routing] = {routing.name: routing for routing in (SMOOTH_STEP, LOGISTIC, HARD)}
STORED = (
    SMOOTH_STEP,
    LOGISTIC,
    HARD,
    SMOOTH_STEP.counting,
    SMOOTH_STEP.squared,
)  # exported programs hold these places


@cache
def _rebuild(name: str) -> Routing:
    measure, _, base = name.partition(" of ")
    if measure in ("counting", "squared"):
        return getattr(Routing.named(base), measure)
    primitives: dict[str, Any] = {primitive: partial(apply, primitive) for primitive in DUAL}
    return Routing(
        lambda u: parse(name.removeprefix(CURVE)).run(primitives | {"constant": u.lift}, u)[0]
    )
