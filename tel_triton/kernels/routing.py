"""The routings and their derivatives in Triton, elementwise on tiles of any shape.

All clamping is by tl.where, because tl.clamp, tl.minimum and tl.maximum drop NaN on a GPU.
"""

import triton
import triton.language as tl

from .. import problem

HARD = tl.constexpr(problem.HARD)
LOGISTIC = tl.constexpr(problem.LOGISTIC)
REACHED = tl.constexpr(problem.REACHED)
SQUARED = tl.constexpr(problem.SQUARED)


@triton.jit
def load_band(gamma_ptr: tl.tensor) -> tl.tuple:
    """gamma / 2 and 1 / gamma, or NaN if gamma is not positive: the host never sees a gamma tensor's value."""
    gamma = tl.load(gamma_ptr)
    gamma = tl.where(gamma > 0, gamma, float("nan"))
    return gamma * 0.5, 1 / gamma


@triton.jit
def _smooth_step(logit: tl.tensor, band: tl.tuple) -> tl.tuple:
    """S, 1 - S, and gamma · S' / (S (1 - S)), which is 0 outside the band."""
    u, v = (band[0] + logit) * band[1], (band[0] - logit) * band[1]
    rise, fall = u * (3 - 2 * u), v * (3 - 2 * v)
    left = tl.where(u <= 0, 0, tl.where(v <= 0, 1, u * rise))
    right = tl.where(v <= 0, 0, tl.where(u <= 0, 1, v * fall))
    return left, right, tl.where((u <= 0) | (v <= 0), 0, 6 / (rise * fall))


@triton.jit
def _logistic(logit: tl.tensor, band: tl.tuple) -> tl.tuple:
    odds = tl.exp(-tl.abs(logit) * (6 * band[1]))
    likely = 1 / (1 + odds)
    return tl.where(logit >= 0, likely, odds * likely), tl.where(logit >= 0, odds * likely, likely)


@triton.jit
def branches(logit: tl.tensor, band: tl.tuple, ROUTING: tl.constexpr) -> tl.tuple:
    """The factors on the left and right branch. A NaN logit gives NaN on both."""
    if ROUTING == HARD:
        left = tl.where(logit >= 0, 1, tl.where(logit < 0, 0, logit))
        right = 1 - left
    elif ROUTING == LOGISTIC:
        left, right = _logistic(logit, band)
    else:
        left, right, _ = _smooth_step(logit, band)
        if ROUTING == REACHED:
            left, right = tl.where(left == 0, 0, 1).to(logit.dtype), (right > 0).to(logit.dtype)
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
    if ROUTING == LOGISTIC:
        left, right = _logistic(logit, band)
        gain = 6
    else:
        left, right, gain = _smooth_step(logit, band)
    return (right * left_mass - left * right_mass) * gain * (band[1] * (2 if ROUTING == SQUARED else 1))


@triton.jit
def is_nonzero(value: tl.tensor) -> tl.tensor:
    """True for NaN too, whether or not the compiler's != is ordered."""
    return ~(value == 0)  # noqa: SIM201
