"""Matrix rows of any width, a chunk of columns at a time.

A set of rows is a vector of pointers to their starts and a mask `live`. A kernel may keep the first chunks of
its own rows in registers, as a tuple `held` of [rows, CHUNK] tiles. It uses the other columns from memory in
a run-time loop, so the cost is linear in the width and needs no workspace.
"""

import triton
import triton.language as tl


@triton.jit
def repeat(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values = values + (value,)
    return values


@triton.jit
def _address(rows: tl.tensor, live: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    column = tl.arange(0, CHUNK)[None, :] + start
    return rows[:, None] + column, live[:, None] & (column < WIDTH)


@triton.jit
def load(rows: tl.tensor, live: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """A chunk in the dtype of sums, with zeros where there is no row or column."""
    pointers, mask = _address(rows, live, start, WIDTH, CHUNK)
    values = tl.load(pointers, mask, 0)
    return values if values.dtype == tl.float64 else values.to(tl.float32)


@triton.jit
def hold(rows: tl.tensor, live: tl.tensor, HELD: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    held = ()
    for i in tl.static_range(HELD):
        held = held + (load(rows, live, i * CHUNK, WIDTH, CHUNK),)
    return held


@triton.jit
def add_at(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, ATOMIC: tl.constexpr) -> None:
    """Without ATOMIC, no other program or lane may touch these addresses."""
    if ATOMIC:
        tl.atomic_add(pointers, values, mask, sem="relaxed")
    else:
        total = tl.load(pointers, mask) + values
        tl.debug_barrier()  # threads that hold copies of an element must all read it before one writes it
        tl.store(pointers, total, mask)
        tl.debug_barrier()


@triton.jit
def add(
    rows: tl.tensor, live: tl.tensor, start: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr, ATOMIC: tl.constexpr
) -> None:
    pointers, mask = _address(rows, live, start, WIDTH, values.shape[1])
    add_at(pointers, values, mask, ATOMIC)


@triton.jit
def flush(held: tl.tuple, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, ATOMIC: tl.constexpr) -> None:
    """Put held sums in memory: added if other programs share the rows, else stored."""
    for i in tl.static_range(len(held)):
        pointers, mask = _address(rows, live, i * held[i].shape[1], WIDTH, held[i].shape[1])
        if ATOMIC:
            tl.atomic_add(pointers, held[i], mask, sem="relaxed")
        else:
            tl.store(pointers, held[i], mask)
