"""The routings and their derivatives in Triton, elementwise on tiles of any shape."""

import triton
import triton.language as tl

from .. import routing

HARD = tl.constexpr(routing.HARD.code)
LOGISTIC = tl.constexpr(routing.LOGISTIC.code)
REACHED = tl.constexpr(routing.SMOOTH_STEP.counting.code)
SQUARED = tl.constexpr(routing.SMOOTH_STEP.squared.code)


@triton.jit
def load_band(gamma_ptr: tl.tensor) -> tl.tuple:
    """gamma / 2 and 1 / gamma, or NaN if gamma is not positive: the host never sees a gamma tensor's value."""
    gamma = tl.load(gamma_ptr)
    gamma = tl.where(gamma > 0, gamma, float("nan"))
    return gamma * 0.5, 1 / gamma


@triton.jit
def _soft(logit: tl.tensor, band: tl.tuple, ROUTING: tl.constexpr) -> tl.tuple:
    """S, 1 - S, and gamma · S' / (S (1 - S)), which is 0 outside the band.

    S(-t) is 1 - S(t), so only the smaller of the two is computed: it keeps its precision as it nears 0.
    """
    if ROUTING == LOGISTIC:
        odds = tl.exp(-tl.abs(logit) * (6 * band[1]))
        minor, gain = odds / (1 + odds), 6
    else:
        u = tl.maximum(band[0] - tl.abs(logit), 0, propagate_nan=tl.PropagateNan.ALL) * band[1]
        rise = u * (3 - 2 * u)
        minor, gain = u * rise, 6 / tl.where(u == 0, float("inf"), rise * (rise + (1 - 2 * u)))
    return tl.where(logit >= 0, 1 - minor, minor), tl.where(logit >= 0, minor, 1 - minor), gain


@triton.jit
def branches(logit: tl.tensor, band: tl.tuple, ROUTING: tl.constexpr) -> tl.tuple:
    """The factors on the left and right branch. A NaN logit gives NaN on both."""
    if ROUTING == HARD:
        left = tl.where(logit >= 0, 1, tl.where(logit < 0, 0, logit))
        right = 1 - left
    else:
        left, right, _ = _soft(logit, band, ROUTING)
        if ROUTING == REACHED:
            left, right = is_nonzero(left).to(logit.dtype), (right > 0).to(logit.dtype)
        elif ROUTING == SQUARED:
            left, right = left * left, right * right
    return left, right


@triton.jit
def logit_gradient(
    logit: tl.tensor, left_mass: tl.tensor, right_mass: tl.tensor, band: tl.tuple, ROUTING: tl.constexpr
) -> tl.tensor:
    """A logit's gradient from the masses of its two subtrees. A NaN mass passes even outside the band.

    A subtree's mass is the sum over its leaves of P(leaf) · (grad_y · leaf_weight[leaf]).
    """
    left, right, gain = _soft(logit, band, ROUTING)
    return (right * left_mass - left * right_mass) * gain * (band[1] * (2 if ROUTING == SQUARED else 1))


@triton.jit
def is_nonzero(value: tl.tensor) -> tl.tensor:
    """True for NaN too, whether or not the compiler's != is ordered."""
    return ~(value == 0)
