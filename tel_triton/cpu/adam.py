"""Adam's step for some rows of a table, as `optimizer.update_rows` specifies it."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from .arrays import ONE, ZEROS, array_at
from .jit import kernel
from .simd import prefetch

AHEAD = 8  # rows that are loading while one is updated: in a deep tree each is a cache miss


def update_rows(
    rows: Tensor,
    gradient: Tensor,
    weight: Tensor,
    average: Tensor,
    square: Tensor,
    steps: Tensor,
    rates: tuple[float, ...],
) -> None:
    addresses = tuple(each.data_ptr() for each in (rows, gradient, weight, average, square, steps))
    if not update(addresses, len(rows), tuple(weight.shape), ZEROS[weight.itemsize], rates):
        raise IndexError("a sparse gradient has an index outside its shape")


@kernel
def update(
    addresses: tuple[int, ...],
    count: int,
    shape: tuple[int, int],
    like: Any,
    rates: tuple[float, ...],
) -> bool:
    """The rows must be in order. It returns whether they are within the table, and if not, changes nothing."""
    rows_at, gradient_at, weight_at, average_at, square_at, steps_at = addresses
    rows, gradients = (
        array_at(rows_at, (count,), count),
        array_at(gradient_at, (count, shape[1]), like),
    )
    weights, averages = array_at(weight_at, shape, like), array_at(average_at, shape, like)
    squares, steps = array_at(square_at, shape, like), array_at(steps_at, (shape[0], 1), ONE)
    if rows[0] < 0 or rows[-1] >= len(weights):
        return False
    lr, beta1, beta2, eps, weight_decay, log1, log2 = rates
    real = type(like)  # Python's numbers would widen float32 arithmetic
    share1, share2, kept, floor = (
        real(1 - beta1),
        real(1 - beta2),
        real(1 - lr * weight_decay),
        real(eps),
    )
    for i in range(count):
        later = rows[min(i + AHEAD, count - 1)]
        for table in (weights, averages, squares):
            prefetch(table[later])
        prefetch(steps[later])
        row = rows[i]
        steps[row, 0] += ONE
        rate = real(lr / (1 - math.exp(steps[row, 0] * log1)))
        correction = real(1 / (1 - math.exp(steps[row, 0] * log2)))
        gradient, weight, average, square = gradients[i], weights[row], averages[row], squares[row]
        for j in range(len(weight)):
            new_average = average[j] + share1 * (gradient[j] - average[j])
            new_square = square[j] + share2 * (gradient[j] * gradient[j] - square[j])
            weight[j] = kept * weight[j] - rate * new_average / (
                np.sqrt(new_square * correction) + floor
            )
            average[j], square[j] = new_average, new_square
    return True
