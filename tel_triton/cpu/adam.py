"""AdamW's step for some rows of a table, as `optimizer.update_rows` specifies it."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from .arrays import DTYPE_EXAMPLES, ONE
from .codegen.memory import array_at, prefetch
from .jit import kernel

# In a deep tree each row is a cache miss, so this many are loading while one is updated.
PREFETCH_ROWS = 8


def update_rows(
    rows: Tensor,
    gradient: Tensor,
    weight: Tensor,
    average: Tensor,
    square: Tensor,
    steps: Tensor,
    rates: tuple[float, ...],
) -> None:
    """Update some rows of a parameter and of its state, in place. Every tensor is contiguous.

    Args:
        rows: [count] in int64, rising, and not empty.
        gradient: [count, width], in the weight's dtype.
        weight: [all rows, width], in float32 or float64.
        average: Like `weight`, the moving average of the gradient.
        square: Like `weight`, the moving average of the gradient's square.
        steps: [all rows, 1] in float32, the number of updates that each row has had.
        rates: (lr, beta1, beta2, eps, weight_decay, log(beta1), log(beta2)).

    Raises:
        IndexError: If a row is outside the table. Nothing is changed then.
    """
    addresses = (
        rows.data_ptr(),
        gradient.data_ptr(),
        weight.data_ptr(),
        average.data_ptr(),
        square.data_ptr(),
        steps.data_ptr(),
    )
    like = DTYPE_EXAMPLES[weight.itemsize]
    if not _update(addresses, len(rows), tuple(weight.shape), like, rates):
        raise IndexError("a sparse gradient has an index outside its shape")


@kernel
def _update(
    addresses: tuple[int, ...],
    count: int,
    shape: tuple[int, int],
    like: Any,
    rates: tuple[float, ...],
) -> bool:
    """Update all the rows, on one thread.

    Args:
        addresses: Of the six tensors of `update_rows`, in its order.
        count: The number of rows to update.
        shape: The weight's.
        like: A number of the weight's dtype.
        rates: As for `update_rows`.

    Returns:
        Whether the rows are all within the table. If not, nothing is changed.
    """
    rows_at, gradient_at, weight_at, average_at, square_at, steps_at = addresses
    all_rows, width = shape
    rows = array_at(rows_at, (count,), np.int64(0))
    gradients = array_at(gradient_at, (count, width), like)
    weights = array_at(weight_at, shape, like)
    averages = array_at(average_at, shape, like)
    squares = array_at(square_at, shape, like)
    steps = array_at(steps_at, (all_rows, 1), ONE)
    if rows[0] < 0 or rows[-1] >= len(weights):
        return False

    # Python's own numbers would widen float32 arithmetic to float64.
    real = type(like)
    lr, beta1, beta2, eps, weight_decay, log_beta1, log_beta2 = rates
    average_rate = real(1 - beta1)
    square_rate = real(1 - beta2)
    decay = real(1 - lr * weight_decay)
    epsilon = real(eps)

    for i in range(count):
        upcoming = rows[min(i + PREFETCH_ROWS, count - 1)]
        for table in (weights, averages, squares):
            prefetch(table[upcoming])
        prefetch(steps[upcoming])

        # Each row has its own count of steps, and so its own bias corrections.
        row = rows[i]
        steps[row, 0] += ONE
        step_size = real(lr / (1 - math.exp(steps[row, 0] * log_beta1)))
        square_correction = real(1 / (1 - math.exp(steps[row, 0] * log_beta2)))

        gradient = gradients[i]
        weight = weights[row]
        average = averages[row]
        square = squares[row]
        for j in range(len(weight)):
            new_average = average[j] + average_rate * (gradient[j] - average[j])
            new_square = square[j] + square_rate * (gradient[j] * gradient[j] - square[j])
            denominator = np.sqrt(new_square * square_correction) + epsilon
            weight[j] = decay * weight[j] - step_size * new_average / denominator
            average[j] = new_average
            square[j] = new_square
    return True
