"""Adam's step for some rows of a table, as `optimizer.update_rows` specifies it.

A program owns a tile of the gradient's rows, and so the same rows of each table, since no row is listed twice.
"""

import triton.language as tl
from torch import Tensor

from .runtime.device import on_device_of
from .runtime.jit import cdiv, jit_kernel, power_of_2, rounded
from .runtime.replay import launch

TILE = 1024  # numbers that a program holds from each table at a time; not tuned


def update_rows(
    rows: Tensor, gradient: Tensor, weight: Tensor, average: Tensor, square: Tensor, steps: Tensor,
    rates: tuple[float, ...],
) -> None:  # fmt: skip
    count, width = gradient.shape
    columns = min(TILE, power_of_2(width))
    with on_device_of(weight, "triton"):
        launch(
            lazy_adam, cdiv(count, TILE // columns),
            rows, gradient, weight, average, square, steps, count, len(weight), *rates,
            WIDTH=width, ROWS=TILE // columns, COLUMNS=columns,
        )  # fmt: skip


@jit_kernel
def lazy_adam(
    row_ptr: tl.tensor, gradient_ptr: tl.tensor, weight_ptr: tl.tensor, average_ptr: tl.tensor, square_ptr: tl.tensor,
    step_ptr: tl.tensor, count: tl.tensor, height: tl.tensor,
    lr: tl.float64, beta1: tl.float64, beta2: tl.float64, eps: tl.float64, weight_decay: tl.float64,
    log1: tl.float64, log2: tl.float64, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    STORED: tl.constexpr = weight_ptr.dtype.element_ty
    SUM: tl.constexpr = tl.float64 if tl.float64 == STORED else tl.float32
    entry = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row = tl.load(row_ptr + entry, entry < count, -1)
    is_row = (row >= 0) & (row < height)
    step = tl.load(step_ptr + row, is_row, 0) + 1
    rate = (lr / (1 - tl.exp(step.to(tl.float64) * log1))).to(SUM)
    correction = (1 / (1 - tl.exp(step.to(tl.float64) * log2))).to(SUM)
    share1, share2 = tl.full([], 1 - beta1, SUM), tl.full([], 1 - beta2, SUM)
    kept, floor = tl.full([], 1 - lr * weight_decay, SUM), tl.full([], eps, SUM)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        place, mask = row * WIDTH + column, is_row & (column < WIDTH)
        gradient = tl.load(gradient_ptr + entry * WIDTH + column, mask, 0).to(SUM)
        weight = tl.load(weight_ptr + place, mask, 0).to(SUM)
        average = tl.load(average_ptr + place, mask, 0).to(SUM)
        square = tl.load(square_ptr + place, mask, 0).to(SUM)
        average += share1 * (gradient - average)
        square += share2 * (gradient * gradient - square)
        weight = kept * weight - rate * average / (tl.sqrt(square * correction) + floor)
        tl.store(weight_ptr + place, rounded(weight, STORED), mask)
        tl.store(average_ptr + place, rounded(average, STORED), mask)
        tl.store(square_ptr + place, rounded(square, STORED), mask)
    tl.debug_barrier()  # the warps that share a row must all read its count before one writes it
    tl.store(step_ptr + row, step, is_row)
