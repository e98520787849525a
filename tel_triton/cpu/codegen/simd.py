"""Operations on lists of rows, and a small matrix product, in explicit vectors.

LLVM's own vector loop takes 32 floats at a time and leaves the rest to scalar code, which is most
of a short row. Those that write a row go down through narrower vectors instead: 45 floats are
covered by vectors of 32, 8, 4 and 1. `dots` lets its last vector overlap the one before.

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
from .emit import (
    INT32,
    INT64,
    broadcast,
    first_lanes,
    math_function,
    plain_loop,
    widen_bfloat16,
    zeros,
)
from .memory import CACHE_LINE_BYTES

# The widths of vector with which each operation covers a row.
ADD_SCALED_LANES = (32, 16, 8, 4, 2, 1)
PRODUCT_LANES = (16, 8, 4, 2, 1)

DOTS_AT_ONCE = 4
# The most cache lines of a row that are taken with no loop. They fill 8 of AVX2's 16 registers.
LINES_AT_ONCE = 4
# `list_nonzero` takes this many flags at once, and looks their bits up in a table.
FLAG_LANES = 8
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
        a_rows: [count] in uint32, contiguous.
        b: [any, width].
        b_rows: [at least count], likewise.
        bias: [len(b)], or empty for none.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, a, a_rows, b, b_rows, bias = _arrays(context, builder, signature, arguments)
        count = a_rows.width
        integer = count.type
        has_bias = builder.icmp_signed(">", bias.width, integer(0))
        done = cgutils.alloca_once_value(builder, integer(0))

        def load_biases(rows: list[Any]) -> _Sum:
            results = _Sum(builder, zeros(ir.VectorType(a.element, DOTS_AT_ONCE)))
            with builder.if_then(has_bias):
                results.set(bias.gather(rows))
            return results

        def store(first: Any, results: _Sum, sums: list[_Sum]) -> None:
            results.add(_sum_lanes_of_four(builder, *(total.value() for total in sums)))
            target = out.as_vector(out.item_pointer(first), DOTS_AT_ONCE)
            builder.store(results.value(), target, align=1)

        # Loads are what limits this. With a constant width, no register is spilled and read again.
        whole_steps_end = builder.and_(count, integer(-DOTS_AT_ONCE))
        lanes = a.line_lanes
        for width in range(lanes, (LINES_AT_ONCE + 1) * lanes, lanes):
            has_width = [builder.icmp_signed("==", each.width, integer(width)) for each in (a, b)]
            with builder.if_then(builder.and_(*has_width)):
                with plain_loop(builder, integer(0), whole_steps_end, DOTS_AT_ONCE) as first:
                    b_indices = b_rows.load_four_indices(first)
                    results = load_biases(b_indices)
                    a_indices = a_rows.load_four_indices(first)
                    sums = []
                    for a_row, b_row in zip(a_indices, b_indices, strict=True):
                        last = _factors(a, a_row, b, b_row, integer(width - lanes), lanes)
                        total = _Sum(builder, builder.fmul(*last))
                        for column in range(0, width - lanes, lanes):
                            total.add_product(*_factors(a, a_row, b, b_row, integer(column), lanes))
                        sums.append(total)
                    store(first, results, sums)
                builder.store(whole_steps_end, done)

        # The same sums for any width, and for the end of the list.
        for lanes in _widest_vector(builder, a.width, a.line_lanes):
            # The last vector ends with the row. Lanes that the one before it covers do not count.
            last_column = builder.sub(a.width, integer(lanes))
            overlap = builder.and_(builder.neg(a.width), integer(lanes - 1))
            is_covered = first_lanes(builder, overlap, lanes)

            with plain_loop(builder, builder.load(done), count, DOTS_AT_ONCE) as first:
                entries = _entries_from(builder, first, count)
                b_indices = [b_rows.load_index(n) for n in entries]
                results = load_biases(b_indices)
                row_pairs = list(zip(map(a_rows.load_index, entries), b_indices, strict=True))
                sums = []
                for a_row, b_row in row_pairs:
                    last = builder.fmul(*_factors(a, a_row, b, b_row, last_column, lanes))
                    sums.append(_Sum(builder, builder.select(is_covered, zeros(last.type), last)))
                with plain_loop(builder, integer(0), last_column, lanes) as column:
                    for (a_row, b_row), total in zip(row_pairs, sums, strict=True):
                        total.add_product(*_factors(a, a_row, b, b_row, column, lanes))
                store(first, results, sums)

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
def add_grouped(
    _: Any, target: Any, ends: Any, groups: Any, addends: Any, products: Any, totals: Any
) -> Any:
    """As `add_scaled`, with the same sums, for entries that are grouped by their row of the target.

    That row stays in registers for the whole of its group.

    Args:
        target: [rows, width], added to. A row must be a whole number of cache lines.
        ends: [rows], unsigned. Row r has the entries `groups[r : ends[r] : rows]`.
        groups: [any], unsigned. The groups are interleaved, so that small ones lie close together.
        addends: (scales, source, source_rows), as for `add_scaled`.
        products: None, or (out, table). `out[n]` is then added to, with the dot product of the
            entry's row of the source and its group's row of the table, [rows, width].
        totals: None, or [rows], added to, with each group's scales. It may be empty.
    """
    has_products = products != numba.types.none
    has_totals = totals != numba.types.none

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, ends, groups, scales, source, source_rows, *optional = _arrays(
            context, builder, signature, arguments
        )
        integer = target.width.type
        lanes = target.line_lanes

        def add_group(row: Any, end: Any, columns: list[Any]) -> None:
            sums = [_Sum(builder, target.load_vector(row, column, lanes)) for column in columns]
            scales_sum = _Sum(builder, target.element(0))
            if has_products:
                out, table = optional[:2]
                table_row = [table.load_vector(row, column, lanes) for column in columns]

            with plain_loop(builder, row, end, ends.width) as place:
                n = groups.load_index(place)
                scale = builder.load(scales.item_pointer(n))
                source_row = source_rows.load_index(n)
                vectors = [source.load_vector(source_row, column, lanes) for column in columns]
                for vector, total in zip(vectors, sums, strict=True):
                    total.add(_scale(builder, scale, vector))
                scales_sum.add(scale)
                if has_products:
                    out.add_item(n, _dot(builder, vectors, table_row))

            for column, total in zip(columns, sums, strict=True):
                builder.store(total.value(), target.vector_pointer(row, column, lanes), align=1)
            if has_totals:
                totals = optional[-1]
                is_first_pass = cgutils.is_null(builder, columns[0])
                is_wanted = cgutils.is_not_null(builder, totals.width)
                with builder.if_then(builder.and_(is_first_pass, is_wanted)):
                    totals.add_item(row, scales_sum.value())

        for start, stop, lines in _spans_of_lines(builder, target.width, lanes):
            with plain_loop(builder, integer(0), ends.width, 1) as row:
                end = ends.load_index(row)
                with (
                    builder.if_then(builder.icmp_signed(">", end, row)),
                    plain_loop(builder, start, stop, lines * lanes) as first,
                ):
                    columns = [builder.add(first, integer(line * lanes)) for line in range(lines)]
                    add_group(row, end, columns)

    return numba.void(target, ends, groups, addends, products, totals), emit


@intrinsic
def list_nonzero(_: Any, out: Any, flags: Any) -> Any:
    """Write the places of the flags that are not zero, in order, and return their number.

    Args:
        out: [count, rounded up to a multiple of eight] in uint32, written.
        flags: [count] in uint32, contiguous. It is read up to the next multiple of eight.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        out, flags = _arrays(context, builder, signature, arguments)
        integer = flags.width.type
        table = _table_of_set_bits(context, builder)
        found = cgutils.alloca_once_value(builder, integer(0))
        with plain_loop(builder, integer(0), flags.width, FLAG_LANES) as first:
            vector = builder.load(flags.as_vector(flags.item_pointer(first), FLAG_LANES), align=1)
            exists = first_lanes(builder, builder.sub(flags.width, first), FLAG_LANES)
            is_set = builder.and_(builder.icmp_unsigned("!=", vector, zeros(vector.type)), exists)
            bits = builder.zext(builder.bitcast(is_set, ir.IntType(FLAG_LANES)), integer)

            # A whole vector is written, and the next one overwrites the lanes that do not count.
            lanes = builder.zext(builder.load(builder.gep(table, [bits]), align=1), vector.type)
            places = builder.add(lanes, broadcast(builder, builder.trunc(first, INT32), FLAG_LANES))
            count = builder.load(found)
            builder.store(places, out.as_vector(out.item_pointer(count), FLAG_LANES), align=1)
            builder.store(builder.add(count, builder.ctpop(bits)), found)
        return builder.load(found)

    return numba.intp(out, flags), emit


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
        line_lanes: The number of items in a cache line.
    """

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self._context = context
        self._builder = builder
        self._type = array_type
        self._fields = context.make_array(array_type)(context, builder, value)
        self.element = context.get_data_type(array_type.dtype)
        self.width = builder.extract_value(self._fields.shape, array_type.ndim - 1)
        self.line_lanes = CACHE_LINE_BYTES * 8 // array_type.dtype.bitwidth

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

    def load_four_indices(self, first: Any) -> list[Any]:
        """Four consecutive items of a contiguous list of little-endian uint32, in two loads."""
        builder = self._builder
        pairs = builder.bitcast(self.item_pointer(first), INT64.as_pointer())
        indices = []
        for offset in range(2):
            pair = builder.load(builder.gep(pairs, [INT64(offset)]), align=1)
            indices += [builder.and_(pair, INT64(2**32 - 1)), builder.lshr(pair, INT64(32))]
        return indices

    def gather(self, indices: Sequence[Any]) -> Any:
        """The vector of these items, as floats."""
        pointers = [self.item_pointer(index) for index in indices]
        items = [widen_bfloat16(self._builder, self._builder.load(each)) for each in pointers]
        vector = zeros(ir.VectorType(items[0].type, len(items)))
        for lane, item in enumerate(items):
            vector = self._builder.insert_element(vector, item, INT32(lane))
        return vector

    def add_item(self, n: Any, value: Any) -> None:
        """vector[n] += value."""
        pointer = self.item_pointer(n)
        self._builder.store(self._builder.fadd(self._builder.load(pointer), value), pointer)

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

    def set(self, vector: Any) -> None:
        self._builder.store(vector, self._pointer)

    def add_product(self, a: Any, b: Any) -> None:
        """Unlike `add` of a product, this leaves LLVM no choice of which product to fuse."""
        self.set(math_function(self._builder, "fmuladd", a, b, self.value()))

    def add(self, vector: Any) -> None:
        total = self._builder.fadd(self.value(), vector, flags=FASTMATH_FLAGS)
        self._builder.store(total, self._pointer)


def _arrays(context: Any, builder: Any, signature: Any, arguments: Any) -> list[_Array]:
    """The arrays among an intrinsic's arguments, and within those that are tuples, in order."""

    def arrays_in(types: Any, values: Any) -> Iterator[_Array]:
        for value_type, value in zip(types, values, strict=True):
            if isinstance(value_type, numba.types.Array):
                yield _Array(context, builder, value_type, value)
            elif isinstance(value_type, numba.types.BaseTuple):
                yield from arrays_in(value_type, cgutils.unpack_tuple(builder, value))

    return list(arrays_in(signature.args, arguments))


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


def _spans_of_lines(builder: Any, width: Any, lanes: int) -> Iterator[tuple[Any, Any, int]]:
    """Yield (start, stop, lines), for a row of whole cache lines with `lanes` items in each.

    The first span is covered LINES_AT_ONCE lines at a time, and the rest in a single step.
    """
    integer = width.type
    rest_start = builder.and_(width, integer(-LINES_AT_ONCE * lanes))
    with builder.if_then(builder.icmp_signed(">", rest_start, integer(0))):
        yield integer(0), rest_start, LINES_AT_ONCE
    rest = builder.sub(width, rest_start)
    for lines in range(1, LINES_AT_ONCE):
        with builder.if_then(builder.icmp_signed("==", rest, integer(lines * lanes))):
            yield rest_start, width, lines


def _widest_vector(builder: Any, width: Any, max_lanes: int) -> Iterator[int]:
    """Yield each power of two up to `max_lanes`. The body runs for the largest that fits a row."""
    limit = width.type(max_lanes)
    capped = builder.select(builder.icmp_signed("<", width, limit), width, limit)
    for power in range(max_lanes.bit_length()):
        fits_once = builder.icmp_signed(
            "==", builder.lshr(capped, width.type(power)), width.type(1)
        )
        with builder.if_then(fits_once):
            yield 1 << power


def _table_of_set_bits(context: Any, builder: Any) -> Any:
    """The address of a constant table. Its vector m starts with the places of the bits set in m."""
    table = bytearray()
    for bits in range(2**FLAG_LANES):
        places = bytes(lane for lane in range(FLAG_LANES) if bits >> lane & 1)
        table += places.ljust(FLAG_LANES, b"\0")
    constant = context.insert_unique_const(
        builder.module, "set_bits", cgutils.make_bytearray(table)
    )
    return builder.bitcast(constant, ir.VectorType(ir.IntType(8), FLAG_LANES).as_pointer())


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


def _factors(
    a: _Array, a_row: Any, b: _Array, b_row: Any, column: Any, lanes: int
) -> tuple[Any, Any]:
    """The same columns of two rows."""
    return a.load_vector(a_row, column, lanes), b.load_vector(b_row, column, lanes)


def _dot(builder: Any, a: Sequence[Any], b: Sequence[Any]) -> Any:
    """The dot product of two rows that are held as lists of vectors."""
    first, *rest = zip(a, b, strict=True)
    total = _Sum(builder, builder.fmul(*first))
    for factors in rest:
        total.add_product(*factors)
    return builder.extract_element(_sum_lanes(builder, total.value(), 1), INT32(0))


def _sum_lanes(builder: Any, vector: Any, count: int) -> Any:
    """Add a vector's upper half to its lower half, until `count` lanes are left."""
    while vector.type.count > count:
        half = vector.type.count // 2
        lower = _shuffle(builder, vector, vector, range(half))
        upper = _shuffle(builder, vector, vector, range(half, 2 * half))
        vector = builder.fadd(lower, upper)
    return vector


def _sum_lanes_of_four(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The vector [sum(a), sum(b), sum(c), sum(d)].

    All four are summed in the same order, so a result does not depend on its place in the list.
    """
    lanes = a.type.count
    if lanes < 4:
        # Lane `lanes` is the first of the zeros.
        padded = [min(lane, lanes) for lane in range(4)]
        a, b, c, d = (_shuffle(builder, each, zeros(a.type), padded) for each in (a, b, c, d))
        lanes = 4

    def merge(first: Any, second: Any, pattern: Sequence[int]) -> Any:
        # A shuffle is fastest if it stays within each four lanes, so they all take one pattern.
        lower = [start + lane for start in range(0, lanes, 4) for lane in pattern]
        upper = [lane + 2 for lane in lower]
        return builder.fadd(*(_shuffle(builder, first, second, each) for each in (lower, upper)))

    interleaved = (0, lanes, 1, lanes + 1)
    side_by_side = (0, 1, lanes, lanes + 1)
    merged = merge(merge(a, b, interleaved), merge(c, d, interleaved), side_by_side)
    return _sum_lanes(builder, merged, 4)
