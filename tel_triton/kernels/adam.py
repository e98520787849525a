"""`LazyAdam`'s step for some rows of a table, as `optimizer.update_rows` specifies it."""

import triton.language as tl
from torch import Tensor

from .runtime.device import on_device_of
from .runtime.jit import cdiv, jit_kernel, power_of_2, rounded
from .runtime.replay import launch

# The elements that a program holds from each table at a time. It has not been tuned.
TILE_ELEMENTS = 1024


def update_rows(
    rows: Tensor,
    gradient: Tensor,
    weight: Tensor,
    average: Tensor,
    square: Tensor,
    steps: Tensor,
    rates: tuple[float, ...],
) -> None:
    """Take one step of Adam in the listed rows, in place. All tensors are contiguous.

    Args:
        rows: [count], the rows to update, each at most once.
        gradient: [count, width], their gradient.
        weight: [height, width], the parameter.
        average: [height, width], the running mean of the gradient.
        square: [height, width], the running mean of its square.
        steps: [height, 1], how many steps each row has taken.
        rates: lr, beta1, beta2, eps, weight_decay, log(beta1) and log(beta2).
    """
    count, width = gradient.shape
    tile_columns = min(TILE_ELEMENTS, power_of_2(width))
    tile_rows = TILE_ELEMENTS // tile_columns
    with on_device_of(weight, "triton"):
        launch(
            lazy_adam,
            cdiv(count, tile_rows),
            rows,
            gradient,
            weight,
            average,
            square,
            steps,
            count,
            weight.shape[0],
            *rates,
            WIDTH=width,
            ROWS=tile_rows,
            COLUMNS=tile_columns,
        )


@jit_kernel
def lazy_adam(
    # The rows to update, [count], and their gradient, [count, WIDTH].
    row_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    # The tables: three of [height, WIDTH], and the counts of steps, [height].
    weight_ptr: tl.tensor,
    average_ptr: tl.tensor,
    square_ptr: tl.tensor,
    step_ptr: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    # The optimiser's settings.
    lr: tl.float64,
    beta1: tl.float64,
    beta2: tl.float64,
    eps: tl.float64,
    weight_decay: tl.float64,
    log_beta1: tl.float64,
    log_beta2: tl.float64,
    # The width of a table, and the shape of a tile.
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Take one step of Adam, with decoupled weight decay, in the listed rows.

    A program owns ROWS rows of the gradient. No row is listed twice, so it also owns those rows of
    each table.
    """
    STORED: tl.constexpr = weight_ptr.dtype.element_ty
    MOMENT: tl.constexpr = average_ptr.dtype.element_ty
    SUM: tl.constexpr = tl.float64 if tl.float64 == STORED else tl.float32
    entry = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row = tl.load(row_ptr + entry, entry < count, -1)
    is_row = (row >= 0) & (row < height)

    # Each row has its own count of steps, and so its own bias corrections, 1 / (1 - beta^step).
    step = tl.load(step_ptr + row, is_row, 0) + 1
    step_size = (lr / (1 - tl.exp(step.to(tl.float64) * log_beta1))).to(SUM)
    square_correction = (1 / (1 - tl.exp(step.to(tl.float64) * log_beta2))).to(SUM)
    average_rate = tl.full([], 1 - beta1, SUM)
    square_rate = tl.full([], 1 - beta2, SUM)
    decay_factor = tl.full([], 1 - lr * weight_decay, SUM)
    epsilon = tl.full([], eps, SUM)

    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        offset = row * WIDTH + column
        mask = is_row & (column < WIDTH)
        gradient = tl.load(gradient_ptr + entry * WIDTH + column, mask, 0).to(SUM)
        weight = tl.load(weight_ptr + offset, mask, 0).to(SUM)
        average = tl.load(average_ptr + offset, mask, 0).to(SUM)
        square = tl.load(square_ptr + offset, mask, 0).to(SUM)

        average += average_rate * (gradient - average)
        square += square_rate * (gradient * gradient - square)
        weight *= decay_factor
        weight -= step_size * average / (tl.sqrt(square * square_correction) + epsilon)

        tl.store(weight_ptr + offset, rounded(weight, STORED), mask)
        tl.store(average_ptr + offset, rounded(average, MOMENT), mask)
        tl.store(square_ptr + offset, rounded(square, MOMENT), mask)

    # The warps that share a row must all read its count before one writes it.
    tl.debug_barrier()
    tl.store(step_ptr + row, step, is_row)
