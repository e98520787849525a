"""Grouping a list's entries by the row that each adds to, where that pays.

Adding one row to another takes two loads and a store for each vector, and that is what limits the
sparse algorithm. If the entries with the same target come together, the target stays in registers,
and one load is left. But grouping takes a pass over the list, and each group's end is mispredicted.
"""

import numpy as np
from numpy import ndarray

from .arrays import ZERO
from .codegen.memory import CACHE_LINE_BYTES, array_at
from .codegen.simd import add_grouped, add_scaled
from .jit import kernel

# Grouping pays from rows of this many cache lines, and from groups of this mean size.
MIN_LINES = 3
MIN_MEAN_SIZE = 3
# It pays on shorter rows if it also spares another pass, for the products or the totals.
MIN_LINES_WITH_EXTRAS = 2


@kernel
def add_entries(
    target: ndarray,
    span: tuple[int, int],
    target_rows: ndarray,
    addends: tuple[ndarray, ndarray, ndarray],
    room: ndarray,
    products: tuple[ndarray, ndarray] | None,
    totals: ndarray | None,
) -> bool:
    """target[target_rows[n]] += scales[n] * source[source_rows[n]], for each n.

    Each row of the target gets its addends in the list's order, so grouping leaves the target's
    bits as they would be. `products` and `totals` may round differently from a pass of their own.

    Args:
        target: [any, width], added to.
        span: (first, count) of the target's rows that the list can name.
        target_rows: [entries], unsigned. There are fewer than 2**16 entries.
        addends: (scales, source, source_rows), as for `add_scaled`.
        room: Contiguous scratch of any shape, with at least four bytes for each entry.
        products: As for `add_grouped`. If the entries are grouped, `out` is zeroed first.
        totals: As for `add_grouped`.

    Returns:
        Whether the entries were grouped. If not, they are still added, one by one, but `products`
        and `totals` are left as they were.
    """
    first, count = span
    entries = len(target_rows)
    lines, spare_bytes = divmod(target.shape[1] * target.itemsize, CACHE_LINE_BYTES)
    min_lines = MIN_LINES if products is None and totals is None else MIN_LINES_WITH_EXTRAS
    if lines >= min_lines and spare_bytes == 0 and entries >= MIN_MEAN_SIZE * count:
        address = np.intp(room.ctypes.data)
        ends = array_at(address, (count,), np.uint32(0))
        groups = array_at(address + ends.nbytes, ((room.nbytes - ends.nbytes) // 2,), np.uint16(0))
        if _group(ends, groups, target_rows, first):
            if products is not None:
                out, _ = products
                for n in range(entries):
                    out[n] = ZERO
            add_grouped(target[first:], ends, groups, addends, products, totals)
            return True
    scales, source, source_rows = addends
    add_scaled(target, target_rows, scales, source, source_rows)
    return False


@kernel
def _group(ends: ndarray, groups: ndarray, rows: ndarray, first_row: int) -> bool:
    """Fill `ends` and `groups` as `add_grouped` reads them. Return whether every group fits."""
    for i in range(len(ends)):
        ends[i] = i
    for n in range(len(rows)):
        # An unsigned index skips Numba's test for a negative one.
        group = np.uintp(rows[n] - first_row)
        place = ends[group]
        if place >= len(groups):
            return False
        ends[group] = place + len(ends)
        groups[place] = n
    return True
