"""Operations on lists of rows, and a small matrix product, in explicit vectors.

LLVM's own vector loop takes 32 floats at a time and leaves the rest to scalar code, which is most
of a short row. These operations go down through narrower vectors instead: a row of 45 floats is
covered by vectors of 32, 8, 4 and 1.

They check no bounds, and each row of a matrix must be contiguous. A matrix of uint16 holds the bits
of bfloat16, and is read as float32.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from ..jit import FASTMATH_FLAGS, kernel
from .emit import INT32, broadcast, plain_loop, widen_bfloat16, zeros

# The widths of vector with which each operation covers a row.
DOT_LANES = (32, 8, 4, 1)
ADD_SCALED_LANES = (32, 8, 4, 2, 1)
PRODUCT_LANES = (16, 8, 4, 2, 1)

# `dots` works on four products at once, and keeps each one's running sum in a vector of eight.
DOTS_AT_ONCE = 4
DOT_SUM_LANES = 8
# The width of `interpolate`'s table. Two of its rows, in float64, fill 8 of AVX2's 16 registers.
TABLE_WIDTH = 16
# The rows of a product that are made at once. With 16 columns, their sums fill 8 registers too.
PANEL_ROWS = 4
# The slice of a product's inner axis that is summed at once. A slice of this length stays in the
# cache, and keeps each sum's rounding small.
INNER_SLICE = 128


@intrinsic
def dots(_: Any, out: Any, a: Any, a_rows: Any, b: Any, b_rows: Any, bias: Any) -> Any:
    """out[n] = a[a_rows[n]] · b[b_rows[n]] + bias[b_rows[n]], for each n.

    Args:
        out: [count, rounded up to a multiple of four], written. It must have room for the excess.
        a: [any, width].
        a_rows: [count], unsigned.
        b: [any, width].
        b_rows: [at least count], unsigned.
        bias: [len(b)], or empty for none.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, a, a_rows, b, b_rows, bias = _arrays(context, builder, signature, arguments)
        count = a_rows.width
        integer = count.type
        with plain_loop(builder, integer(0), count, DOTS_AT_ONCE) as first:
            entries = _entries_from(builder, first, count)
            row_pairs = [(a_rows.load_index(n), b_rows.load_index(n)) for n in entries]

            sum_type = ir.VectorType(a.element, DOT_SUM_LANES)
            sums = [_Sum(builder, zeros(sum_type)) for _ in entries]
            for column, lanes in _vectors_of_row(builder, a.width, DOT_LANES):
                for (a_row, b_row), total in zip(row_pairs, sums, strict=True):
                    a_vector = a.load_vector(a_row, column, lanes)
                    b_vector = b.load_vector(b_row, column, lanes)
                    products = builder.fmul(a_vector, b_vector, flags=FASTMATH_FLAGS)
                    total.add(_to_eight_lanes(builder, products))

            results = _sum_lanes_of_four(builder, *(total.value() for total in sums))
            target = out.as_vector(out.item_pointer(first), DOTS_AT_ONCE)
            builder.store(results, target, align=1)

            with builder.if_then(builder.icmp_signed(">", bias.width, integer(0))):
                biases = zeros(results.type)
                for lane, (_, b_row) in enumerate(row_pairs):
                    value = widen_bfloat16(builder, builder.load(bias.item_pointer(b_row)))
                    biases = builder.insert_element(biases, value, INT32(lane))
                builder.store(builder.fadd(results, biases), target, align=1)

    return numba.void(out, a, a_rows, b, b_rows, bias), emit


@intrinsic
def add_scaled(
    _: Any, target: Any, target_rows: Any, scales: Any, source: Any, source_rows: Any
) -> Any:
    """target[target_rows[n]] += scales[n] * source[source_rows[n]], for each n in order.

    Args:
        target: [any, width], added to.
        target_rows: [count], unsigned. A row may come more than once.
        scales: [at least count].
        source: [any, width].
        source_rows: [at least count], unsigned.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, target_rows, scales, source, source_rows = _arrays(
            context, builder, signature, arguments
        )
        count = target_rows.width
        for start, stop, lanes in _spans_of_row(builder, target.width, ADD_SCALED_LANES):
            with plain_loop(builder, count.type(0), count, 1) as n:
                target_row = target_rows.load_index(n)
                scale = builder.load(scales.item_pointer(n))
                source_row = source_rows.load_index(n)
                with plain_loop(builder, start, stop, lanes) as column:
                    vector = source.load_vector(source_row, column, lanes)
                    target.add_vector(target_row, column, _scale(builder, scale, vector))

    return numba.void(target, target_rows, scales, source, source_rows), emit


@intrinsic
def interpolate(_: Any, out: Any, table: Any, rows: Any, shares: Any) -> Any:
    """Add up interpolations between neighbouring rows of a table, on top of its last row.

        out = table[-1] + Σₙ (shares[2n] * table[rows[n]] + shares[2n + 1] * table[rows[n] + 1])

    Args:
        out: [TABLE_WIDTH], written.
        table: [any, TABLE_WIDTH], contiguous.
        rows: [count], unsigned.
        shares: [2 * count], contiguous.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, table, rows, shares = _arrays(context, builder, signature, arguments)
        integer = rows.width.type
        # Each row of the table is one vector.
        vectors = table.vector_pointer(integer(0), integer(0), TABLE_WIDTH)
        last_row = builder.sub(table.length(), integer(1))
        base = builder.load(builder.gep(vectors, [last_row]), align=1)

        lower_sum = _Sum(builder, base)
        upper_sum = _Sum(builder, zeros(base.type))
        with plain_loop(builder, integer(0), rows.width, 1) as n:
            two_vectors = builder.gep(vectors, [rows.load_index(n)])
            two_shares = shares.item_pointer(builder.add(n, n))
            for side, total in enumerate((lower_sum, upper_sum)):
                share = builder.load(builder.gep(two_shares, [integer(side)]), align=1)
                vector = builder.load(builder.gep(two_vectors, [integer(side)]), align=1)
                total.add(_scale(builder, share, vector))

        result = builder.fadd(lower_sum.value(), upper_sum.value())
        builder.store(result, out.as_vector(out.item_pointer(integer(0)), TABLE_WIDTH), align=1)

    return numba.void(out, table, rows, shares), emit


@kernel
def add_product(c: ndarray, a: ndarray, b: ndarray) -> None:
    """c += a @ b.

    Args:
        c: [m, n], added to.
        a: [m, k], with any strides.
        b: [k, n].
    """
    for start in range(0, a.shape[1], INNER_SLICE):
        stop = start + INNER_SLICE
        for first_row in range(0, len(c), PANEL_ROWS):
            _add_panel(c, first_row, a[:, start:stop], b[start:stop])


@intrinsic
def _add_panel(_: Any, c: Any, first_row: Any, a: Any, b: Any) -> Any:
    """c += a @ b, for up to PANEL_ROWS rows from `first_row`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        c, a, b = _arrays(context, builder, signature, arguments)
        first_row = arguments[1]
        integer = first_row.type

        # A short last panel repeats its last row, and does not store the copies.
        rows = [first_row]
        row_exists = [cgutils.true_bit]
        for _ in range(PANEL_ROWS - 1):
            next_row = builder.add(rows[-1], integer(1))
            exists = builder.icmp_signed("<", next_row, c.length())
            row_exists.append(exists)
            rows.append(builder.select(exists, next_row, rows[-1]))

        for column, lanes in _vectors_of_row(builder, c.width, PRODUCT_LANES):
            sums = [_Sum(builder, zeros(ir.VectorType(c.element, lanes))) for _ in rows]
            with plain_loop(builder, integer(0), a.width, 1) as inner:
                vector = b.load_vector(inner, column, lanes)
                for row, total in zip(rows, sums, strict=True):
                    scale = builder.load(a.item_pointer(row, inner))
                    total.add(_scale(builder, scale, vector))
            for row, exists, total in zip(rows, row_exists, sums, strict=True):
                with builder.if_then(exists, likely=True):
                    c.add_vector(row, column, total.value())

    return numba.void(c, numba.intp, a, b), emit


class _Array:
    """Emits the loads and stores of a Numba array with one or two axes.

    Attributes:
        element: The IR type of its items.
        width: The size of its last axis.
    """

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self._context = context
        self._builder = builder
        self._type = array_type
        self._fields = context.make_array(array_type)(context, builder, value)
        self.element = context.get_data_type(array_type.dtype)
        self.width = builder.extract_value(self._fields.shape, array_type.ndim - 1)

    def length(self) -> Any:
        """The size of the first axis."""
        return self._builder.extract_value(self._fields.shape, 0)

    def item_pointer(self, *indices: Any) -> Any:
        """The address of one item, whatever the strides."""
        return cgutils.get_item_pointer(
            self._context, self._builder, self._type, self._fields, indices
        )

    def as_vector(self, pointer: Any, lanes: int) -> Any:
        """An item's address, as that of a vector that starts there."""
        return self._builder.bitcast(pointer, ir.VectorType(self.element, lanes).as_pointer())

    def vector_pointer(self, row: Any, column: Any, lanes: int) -> Any:
        """The address of matrix[row, column : column + lanes]. The row must be contiguous."""
        row_start = self.item_pointer(row, column.type(0))
        return self.as_vector(self._builder.gep(row_start, [column]), lanes)

    def load_index(self, n: Any) -> Any:
        """Entry n of a list of unsigned indices."""
        return self._builder.zext(self._builder.load(self.item_pointer(n)), n.type)

    def load_vector(self, row: Any, column: Any, lanes: int) -> Any:
        """matrix[row, column : column + lanes], as floats."""
        stored = self._builder.load(self.vector_pointer(row, column, lanes), align=1)
        return widen_bfloat16(self._builder, stored)

    def add_vector(self, row: Any, column: Any, vector: Any) -> None:
        """matrix[row, column : column + lanes] += vector."""
        lanes = vector.type.count
        old = self.load_vector(row, column, lanes)
        new = self._builder.fadd(old, vector, flags=FASTMATH_FLAGS)
        self._builder.store(new, self.vector_pointer(row, column, lanes), align=1)


class _Sum:
    """A running sum of vectors. It is emitted on the stack, and LLVM moves it into registers."""

    def __init__(self, builder: Any, start: Any) -> None:
        self._builder = builder
        self._pointer = cgutils.alloca_once_value(builder, start)

    def value(self) -> Any:
        return self._builder.load(self._pointer)

    def add(self, vector: Any) -> None:
        total = self._builder.fadd(self.value(), vector, flags=FASTMATH_FLAGS)
        self._builder.store(total, self._pointer)


def _arrays(context: Any, builder: Any, signature: Any, arguments: Any) -> list[_Array]:
    """Those of an intrinsic's arguments that are arrays."""
    return [
        _Array(context, builder, argument_type, value)
        for argument_type, value in zip(signature.args, arguments, strict=True)
        if isinstance(argument_type, numba.types.Array)
    ]


def _spans_of_row(
    builder: Any, width: Any, lane_counts: tuple[int, ...]
) -> Iterator[tuple[Any, Any, int]]:
    """Yield (start, stop, lanes): the columns that each width of vector covers, widest first.

    The caller's loop body is emitted once for each width. It runs only if its span is not empty.
    """
    start = width.type(0)
    with ExitStack() as nested_conditions:
        for lanes in lane_counts:
            # Every count is a power of two, so this rounds the width down to a multiple of it.
            stop = builder.and_(width, width.type(-lanes))
            with builder.if_then(builder.icmp_signed("<", start, stop)):
                yield start, stop, lanes
            # Once the row is covered, one branch skips all the narrower widths.
            has_columns_left = builder.icmp_signed("<", stop, width)
            nested_conditions.enter_context(builder.if_then(has_columns_left))
            start = stop


def _vectors_of_row(
    builder: Any, width: Any, lane_counts: tuple[int, ...]
) -> Iterator[tuple[Any, int]]:
    """Yield (column, lanes). The caller's loop body runs once for each vector of the row."""
    for start, stop, lanes in _spans_of_row(builder, width, lane_counts):
        with plain_loop(builder, start, stop, lanes) as column:
            yield column, lanes


def _entries_from(builder: Any, first: Any, count: Any) -> list[Any]:
    """DOTS_AT_ONCE consecutive entries of a list. Any past its end repeats the first of them."""
    entries = []
    for offset in range(DOTS_AT_ONCE):
        entry = builder.add(first, count.type(offset))
        exists = builder.icmp_signed("<", entry, count)
        entries.append(builder.select(exists, entry, first))
    return entries


def _scale(builder: Any, scalar: Any, vector: Any) -> Any:
    scales = broadcast(builder, scalar, vector.type.count)
    return builder.fmul(scales, vector, flags=FASTMATH_FLAGS)


def _shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    """A vector of the chosen lanes. Those of b are numbered after those of a."""
    return builder.shuffle_vector(a, b, ir.VectorType(INT32, len(lanes))(list(lanes)))


def _to_eight_lanes(builder: Any, vector: Any) -> Any:
    """A vector of eight with the same sum. A longer one is added up, and a shorter one padded."""
    count = vector.type.count
    total = None
    for start in range(0, count, DOT_SUM_LANES):
        # Lane `count` is the first of the zeros.
        lanes = [min(lane, count) for lane in range(start, start + DOT_SUM_LANES)]
        eight = _shuffle(builder, vector, zeros(vector.type), lanes)
        total = eight if total is None else builder.fadd(total, eight, flags=FASTMATH_FLAGS)
    return total


def _sum_lanes_of_four(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The vector [sum(a), sum(b), sum(c), sum(d)], from four vectors of eight.

    All four are summed in the same order, so a result does not depend on its place in the list.
    """
    # This is the pattern of AVX's horizontal add, which works within each half of a register.
    even_lanes = [0, 2, 8, 10, 4, 6, 12, 14]
    odd_lanes = [lane + 1 for lane in even_lanes]

    def add_neighbours(first: Any, second: Any) -> Any:
        even = _shuffle(builder, first, second, even_lanes)
        odd = _shuffle(builder, first, second, odd_lanes)
        return builder.fadd(even, odd)

    halves = add_neighbours(add_neighbours(a, b), add_neighbours(c, d))
    low_halves = _shuffle(builder, halves, halves, range(4))
    high_halves = _shuffle(builder, halves, halves, range(4, 8))
    return builder.fadd(low_halves, high_halves)
