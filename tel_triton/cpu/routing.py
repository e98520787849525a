"""The routings and their derivatives in Numba, on whole vectors of logits so that the loops vectorise."""

import numpy as np
from numpy import ndarray

from ..problem import HARD, LOGISTIC, REACHED, SQUARED, Problem
from .simd import kernel

# Python numbers would widen float32 arithmetic to float64.
ZERO, HALF, ONE, TWO, THREE, SIX = np.array([0, 0.5, 1, 2, 3, 6], np.float32)


@kernel
def _smooth_step(logit: float, gamma: float) -> tuple[float, float, float]:
    """S, 1 - S, and S' / (S (1 - S)), which is 0 outside the band."""
    u, v = (HALF * gamma + logit) * (ONE / gamma), (HALF * gamma - logit) * (ONE / gamma)
    rise, fall = u * (THREE - TWO * u), v * (THREE - TWO * v)
    left = ZERO if u <= ZERO else ONE if v <= ZERO else u * rise
    right = ZERO if v <= ZERO else ONE if u <= ZERO else v * fall
    return left, right, ZERO if (u <= ZERO) | (v <= ZERO) else SIX / gamma / (rise * fall)


@kernel
def _logistic(logit: float, gamma: float) -> tuple[float, float]:
    odds = np.exp(-abs(logit) * (SIX / gamma))
    likely = ONE / (ONE + odds)
    return (likely, odds * likely) if logit >= ZERO else (odds * likely, likely)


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
def logit_gradients(
    logit: ndarray, gamma: float, routing: int, left: ndarray, right: ndarray, out: ndarray
) -> None:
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


def scalar_gamma(problem: Problem) -> np.floating:
    gamma = problem.gamma.numpy()[()]
    return gamma if gamma > 0 else type(gamma)(np.nan)
