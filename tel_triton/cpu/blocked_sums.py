"""Blocked summation of the sparse algorithm's weight gradients, for trees of any size.

Added one by one in float32, four million rows leave a weight's gradient wrong by 1e-3. So the rows
are summed in chunks. The first time that a node is met in a chunk, its sum so far is *set aside* in
a *slot*, and its gradient starts again from zero. When the chunk ends, or the slots run out, what
was set aside is added back.

The cost follows the nodes that are reached. A second copy of the gradients would instead cost the
size of the whole tree for each chunk.

The three weights' gradients are handled alike, each as a *table* of [trees, nodes, width]. A *key*
numbers a table's nodes over all of its trees.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from ..problem import Shape
from .arrays import NUMPY_DTYPES, ZERO, GradientArrays, Packed
from .jit import kernel

# A chunk can run over this by one list's rows. 8,192 equal addends, added one by one, can already
# be wrong by 1e-4.
CHUNK_ROWS = 2**11
# A batch of up to this many rows is summed without any of this.
MAX_PLAIN_ROWS = 2 * CHUNK_ROWS
# For each part and table.
MAX_SLOTS = 2**14

TABLES = 3
# The place of the leaves' gradient in `_tables`.
LEAF_TABLE = 1


class Slots(NamedTuple):
    """The sums that are set aside. The number of slots is a power of two.

    Attributes:
        rows: [parts], the rows that the current chunk has had.
        used: [parts, TABLES], the number of slots in use.
        keys: [parts, TABLES, slots], whose sum each slot holds.
        sums: [parts, TABLES, slots, width].
        seen: [parts, TABLES, slots], a hash table of the keys that are set aside. A key's low bits
            give its bucket, which holds key + 1, or 0 if empty. A collision forgets the older key,
            which does no harm: if it is met again, it takes a second slot.
    """

    rows: ndarray
    used: ndarray
    keys: ndarray
    sums: ndarray
    seen: ndarray


def allocate(shape: Shape, parts: int, dtype: torch.dtype, max_bytes: int) -> Packed:
    """Allocate empty `Slots`, as a plain tuple.

    Args:
        shape: The problem's shape.
        parts: The number of backward's parts.
        dtype: The dtype of sums.
        max_bytes: The limit on the size of the sums. There is always at least one slot.
    """
    width = max(shape.features, shape.outputs)
    affordable = max(1, max_bytes // (parts * TABLES * width * dtype.itemsize))
    power_of_two = 1 << (affordable.bit_length() - 1)
    slots = min(MAX_SLOTS, power_of_two)

    rows = np.zeros(parts, np.intp)
    used = np.zeros((parts, TABLES), np.intp)
    keys = np.zeros((parts, TABLES, slots), np.intp)
    sums = np.empty((parts, TABLES, slots, width), NUMPY_DTYPES[dtype])
    seen = np.zeros((parts, TABLES, slots), np.intp)
    return rows, used, keys, sums, seen


@kernel
def set_aside(
    packed: Packed | None,
    part: int,
    gradients: GradientArrays,
    tree: int,
    rows: int,
    splits: ndarray,
    leaves: ndarray,
) -> None:
    """Set aside the sums of the nodes that one list is about to add to.

    Args:
        packed: From `allocate`. If it is None, Numba compiles this function to nothing.
        part: The part, which owns the tree.
        gradients: The gradients that are being summed.
        tree: The list's tree.
        rows: The number of rows in the list.
        splits: The list's fractional nodes, which may repeat.
        leaves: The list's leaves, which may repeat.
    """
    if packed is None:
        return
    slots = Slots(*packed)
    if slots.rows[part] >= CHUNK_ROWS:
        add_back(packed, part, gradients)
    slots.rows[part] += rows

    for table, gradient in enumerate(_tables(gradients)):
        if len(gradient) == 0:
            continue
        nodes = leaves if table == LEAF_TABLE else splits
        seen = slots.seen[part, table]
        capacity = len(seen)
        # If the list is longer than the tree, it is quicker to take every node than to read it.
        # But if the slots ran out, the first nodes would be added back before they were used.
        tree_nodes = gradient.shape[1]
        takes_all = len(nodes) > tree_nodes and tree_nodes <= capacity - slots.used[part, table]
        for i in range(tree_nodes if takes_all else len(nodes)):
            node = i if takes_all else np.intp(nodes[i])
            key = tree * tree_nodes + node
            bucket = key & (capacity - 1)
            if seen[bucket] == key + 1:
                continue
            if slots.used[part, table] == capacity:
                _add_back_table(slots, part, table, gradient)

            slot = slots.used[part, table]
            total = gradient[tree, node]
            for column in range(len(total)):
                slots.sums[part, table, slot, column] = total[column]
                total[column] = ZERO
            slots.keys[part, table, slot] = key
            seen[bucket] = key + 1
            slots.used[part, table] = slot + 1


@kernel
def add_back(packed: Packed | None, part: int, gradients: GradientArrays) -> None:
    """End a part's chunk, and add all that it set aside back to the gradients.

    The arguments are as for `set_aside`.
    """
    if packed is not None:
        slots = Slots(*packed)
        slots.rows[part] = 0
        for table, gradient in enumerate(_tables(gradients)):
            _add_back_table(slots, part, table, gradient)


@kernel
def _add_back_table(slots: Slots, part: int, table: int, gradient: ndarray) -> None:
    capacity = slots.seen.shape[2]
    # A key with several slots has its largest sum in the first, so that one is added last.
    for slot in range(slots.used[part, table] - 1, -1, -1):
        key = slots.keys[part, table, slot]
        tree, node = divmod(key, gradient.shape[1])
        total = gradient[tree, node]
        for column in range(len(total)):
            total[column] += slots.sums[part, table, slot, column]
        slots.seen[part, table, key & (capacity - 1)] = 0
    slots.used[part, table] = 0


@kernel
def _tables(gradients: GradientArrays) -> tuple[ndarray, ndarray, ndarray]:
    trees, splits = gradients.split_bias.shape
    bias_table = gradients.split_bias.reshape(trees, splits, 1)
    return gradients.split_weight, gradients.leaf_weight, bias_table
