"""The routings and their derivatives in Numba, on whole vectors of logits so that the loops vectorise."""

import math

import numpy as np
from numpy import ndarray

from ..problem import HARD, LOGISTIC, REACHED, SQUARED
from .simd import kernel

# Python numbers would widen float32 arithmetic to float64.
ZERO, HALF, ONE, TWO, THREE, SIX = np.array([0, 0.5, 1, 2, 3, 6], np.float32)
LN_2, LOG2_E, UNDERFLOW = np.array([math.log(2), 1 / math.log(2), 87], np.float32)
TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))  # 5e-9 within ±ln(2) / 2


@kernel
def _sides(logit: float, minor: float) -> tuple[float, float]:
    """S and 1 - S from the smaller of the two, which keeps its precision as it nears 0."""
    return ONE - minor if logit >= ZERO else minor, minor if logit >= ZERO else ONE - minor


@kernel
def _smooth_step(logit: float, gamma: float) -> tuple[float, float, float]:
    """S, 1 - S, and S' / (S (1 - S)), which is 0 outside the band."""
    margin = HALF * gamma - abs(logit)
    u = ZERO if margin < ZERO else margin * (ONE / gamma)
    rise = u * (THREE - TWO * u)
    left, right = _sides(logit, u * rise)
    return left, right, ZERO if u == ZERO else SIX / gamma / (rise * (rise + (ONE - TWO * u)))


@kernel
def _logistic(logit: float, gamma: float) -> tuple[float, float]:
    odds = _decay(abs(logit) * (SIX / gamma))
    return _sides(logit, odds / (ONE + odds))


@kernel
def _decay(z: float) -> float:
    """exp(-z) for z >= 0. A call to the C library's exp would keep the loop from vectorising."""
    if isinstance(z, np.float64):
        return np.exp(-z)
    halvings = np.int32((z if z < UNDERFLOW else UNDERFLOW) * LOG2_E + HALF)
    rest, series = np.float32(halvings) * LN_2 - z, ZERO
    for coefficient in TAYLOR:
        series = series * rest + coefficient
    return ZERO if z >= UNDERFLOW else series * np.int32((127 - halvings) << 23).view(np.float32)


@kernel
def branches(logit: ndarray, gamma: float, routing: int, left: ndarray, right: ndarray) -> None:
    """Fill in the factors on each split's branches. A NaN logit gives NaN on both."""
    if routing == HARD:
        for i in range(len(logit)):
            left[i] = ONE if logit[i] >= ZERO else ZERO if logit[i] < ZERO else logit[i]
            right[i] = ONE - left[i]
    elif routing == LOGISTIC:
        for i in range(len(logit)):
            left[i], right[i] = _logistic(logit[i], gamma)
    else:
        for i in range(len(logit)):
            left[i], right[i], _ = _smooth_step(logit[i], gamma)
    if routing == REACHED:
        for i in range(len(logit)):
            left[i], right[i] = left[i] != ZERO, right[i] > ZERO
    elif routing == SQUARED:
        for i in range(len(logit)):
            left[i], right[i] = left[i] * left[i], right[i] * right[i]


@kernel
def logit_gradients(logit: ndarray, gamma: float, routing: int, left: ndarray, right: ndarray, out: ndarray) -> None:
    """Fill in each logit's gradient from the masses of its left and right subtree.

    A subtree's mass is the sum over its leaves of P(leaf) · (grad_y · leaf_weight[leaf]).
    """
    if routing == LOGISTIC:
        for i in range(len(logit)):
            to_left, to_right = _logistic(logit[i], gamma)
            out[i] = SIX / gamma * (to_right * left[i] - to_left * right[i])
    else:
        power = TWO if routing == SQUARED else ONE
        for i in range(len(logit)):
            to_left, to_right, gain = _smooth_step(logit[i], gamma)
            out[i] = power * gain * (to_right * left[i] - to_left * right[i])
