"""Operations on lists of rows, and a small matrix product, in explicit vectors.

LLVM's own vector loop takes 32 floats at a time and leaves the rest to scalar code, which is most of a
short row. These go down through narrower vectors instead. They check no bounds, and each row of a
matrix must be contiguous.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from .jit import FLAGS, kernel

INT32 = ir.IntType(32)
CACHE_LINE = 64
BLOCK = 16  # columns of a table to interpolate in: two of its rows, in float64, fill 8 of AVX2's 16 registers
PANEL = 4  # rows of a product at a time: with 16 columns, 8 of AVX2's 16 registers hold sums


class _Array:
    """Emits the loads and stores of a Numba vector, or of a row of a matrix."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self.context, self.builder, self.kind = context, builder, kind
        self.array, self.element = (
            context.make_array(kind)(context, builder, value),
            context.get_data_type(kind.dtype),
        )
        self.width = builder.extract_value(self.array.shape, kind.ndim - 1)

    def at(self, column: Any, lanes: int | None = None, row: Any = None) -> Any:
        indices = [column] if row is None else [row, column.type(0)]
        pointer = cgutils.get_item_pointer(
            self.context, self.builder, self.kind, self.array, indices
        )
        pointer = pointer if row is None else self.builder.gep(pointer, [column])
        return (
            self.builder.bitcast(pointer, ir.VectorType(self.element, lanes).as_pointer())
            if lanes
            else pointer
        )

    def index(self, column: Any) -> Any:
        return self.builder.zext(self.builder.load(self.at(column)), column.type)

    def load(self, column: Any, lanes: int, row: Any) -> Any:
        return _widen(self.builder, self.builder.load(self.at(column, lanes, row), align=1))

    def add(self, column: Any, vector: Any, row: Any) -> None:
        total = self.builder.fadd(self.load(column, vector.type.count, row), vector, flags=FLAGS)
        self.builder.store(total, self.at(column, vector.type.count, row), align=1)


def _widen(builder: Any, value: Any) -> Any:
    """A number or a vector of floats. Integers are the bits of bfloat16, which is the upper half of float32."""
    bits, real = INT32, ir.FloatType()
    if isinstance(kind := value.type, ir.VectorType):
        kind, bits, real = (
            kind.element,
            ir.VectorType(bits, kind.count),
            ir.VectorType(real, kind.count),
        )
    if not isinstance(kind, ir.IntType):
        return value
    return builder.bitcast(builder.shl(builder.zext(value, bits), bits(16)), real)


@intrinsic
def widened(_: Any, weight: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _widen(builder, values[0])

    return (numba.float32 if weight == numba.uint16 else weight)(weight), emit


def _arrays(context: Any, builder: Any, signature: Any, values: Any) -> list[_Array]:
    pairs = zip(signature.args, values, strict=True)
    return [
        _Array(context, builder, kind, value)
        for kind, value in pairs
        if isinstance(kind, numba.types.Array)
    ]


def plain_loop(builder: Any, start: Any, stop: Any, stride: int) -> Iterator[Any]:
    """Yield the index of a loop that LLVM leaves alone: unrolled, a short one spends its time on set-up."""
    with cgutils.for_range_slice(builder, start, stop, stop.type(stride)) as (index, _):
        yield index
        last = builder.block
    module = builder.module
    hints = map(
        module.add_metadata, [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", INT32(1)]]
    )
    loop = module.add_metadata([f"{builder.function.name}.{last.name}"])
    loop.operands = (loop, *hints)
    last.terminator.set_metadata("llvm.loop", loop)


def _spans(builder: Any, width: Any, sizes: tuple[int, ...]) -> Iterator[tuple[Any, Any, int]]:
    """Yield (start, stop, lanes) for each size of vector that is needed to cover the width."""
    start = width.type(0)
    with ExitStack() as conditions:
        for lanes in sizes:
            stop = builder.and_(width, width.type(-lanes))
            with builder.if_then(builder.icmp_signed("<", start, stop)):
                yield start, stop, lanes
            conditions.enter_context(builder.if_then(builder.icmp_signed("<", stop, width)))
            start = stop


def _columns(builder: Any, width: Any, sizes: tuple[int, ...]) -> Iterator[tuple[Any, int]]:
    for start, stop, lanes in _spans(builder, width, sizes):
        yield from ((column, lanes) for column in plain_loop(builder, start, stop, lanes))


def call_external(builder: Any, name: str, returns: Any, *operands: Any) -> Any:
    """Call one of LLVM's own functions, or a symbol of the process."""
    kind = ir.FunctionType(returns, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(
        ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT32(0)
    )
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, lanes)(None))


def _times(builder: Any, scale: Any, vector: Any) -> Any:
    return builder.fmul(broadcast(builder, scale, vector.type.count), vector, flags=FLAGS)


def _pick(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(INT32, len(lanes))(list(lanes)))


def _fold(builder: Any, terms: Any) -> Any:
    """A vector of 8 with the same sum."""
    count, zeros = terms.type.count, terms.type(None)
    eights = [
        [min(lane, count) for lane in range(start, start + 8)] for start in range(0, count, 8)
    ]
    return reduce(
        partial(builder.fadd, flags=FLAGS),
        (_pick(builder, terms, zeros, lanes) for lanes in eights),
    )


def _four_sums(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Each vector of 8 is summed in the same order, so a row's result does not depend on its place."""

    def add_neighbours(a: Any, b: Any) -> Any:
        even = [0, 2, 8, 10, 4, 6, 12, 14]
        return builder.fadd(
            _pick(builder, a, b, even), _pick(builder, a, b, [lane + 1 for lane in even])
        )

    halves = add_neighbours(add_neighbours(a, b), add_neighbours(c, d))
    return builder.fadd(
        _pick(builder, halves, halves, range(4)), _pick(builder, halves, halves, range(4, 8))
    )


@intrinsic
def dots(_: Any, out: Any, a: Any, i: Any, b: Any, j: Any, bias: Any) -> Any:
    """out[n] = a[i[n]] · b[j[n]] + bias[j[n]] for each n in i. It writes in fours, and bias may be empty."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        sums, left, left_rows, right, right_rows, biases = _arrays(
            context, builder, signature, values
        )
        count, vector = left_rows.width, ir.VectorType(left.element, 8)
        for first in plain_loop(builder, count.type(0), count, 4):
            places = [builder.add(first, count.type(n)) for n in range(4)]
            places = [builder.select(builder.icmp_signed("<", n, count), n, first) for n in places]
            pairs = [(left_rows.index(n), right_rows.index(n)) for n in places]
            totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in pairs]
            for column, lanes in _columns(builder, left.width, (32, 8, 4, 1)):
                for (one, other), total in zip(pairs, totals, strict=True):
                    terms = builder.fmul(
                        left.load(column, lanes, one), right.load(column, lanes, other), flags=FLAGS
                    )
                    builder.store(
                        builder.fadd(builder.load(total), _fold(builder, terms), flags=FLAGS), total
                    )
            four = _four_sums(builder, *map(builder.load, totals))
            builder.store(four, sums.at(first, 4), align=1)
            with builder.if_then(builder.icmp_signed(">", biases.width, count.type(0))):
                gathered = four.type(None)
                for lane, (_, other) in enumerate(pairs):
                    own = _widen(builder, builder.load(biases.at(other)))
                    gathered = builder.insert_element(gathered, own, INT32(lane))
                builder.store(builder.fadd(four, gathered), sums.at(first, 4), align=1)

    return numba.void(out, a, i, b, j, bias), emit


@intrinsic
def add_scaled(_: Any, a: Any, i: Any, scale: Any, b: Any, j: Any) -> Any:
    """a[i[n]] += scale[n] * b[j[n]] for each n in i, in order."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, target_rows, scales, source, source_rows = _arrays(
            context, builder, signature, values
        )
        for start, stop, lanes in _spans(builder, target.width, (32, 8, 4, 2, 1)):
            for n in plain_loop(builder, stop.type(0), target_rows.width, 1):
                to, factor, of = (
                    target_rows.index(n),
                    builder.load(scales.at(n)),
                    source_rows.index(n),
                )
                for column in plain_loop(builder, start, stop, lanes):
                    target.add(column, _times(builder, factor, source.load(column, lanes, of)), to)

    return numba.void(a, i, scale, b, j), emit


@intrinsic
def interpolate(_: Any, out: Any, table: Any, i: Any, shares: Any) -> Any:
    """out = table[-1] + the sum over n of shares[2n] * table[i[n]] + shares[2n + 1] * table[i[n] + 1].

    The table is contiguous and BLOCK wide.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, source, rows, scales = _arrays(context, builder, signature, values)
        number, vectors = rows.width.type, source.at(rows.width.type(0), BLOCK, rows.width.type(0))
        last = builder.sub(builder.extract_value(source.array.shape, 0), number(1))
        base = builder.load(builder.gep(vectors, [last]), align=1)
        sums = [cgutils.alloca_once_value(builder, start) for start in (base, base.type(None))]
        for n in plain_loop(builder, number(0), rows.width, 1):
            pair, scale = builder.gep(vectors, [rows.index(n)]), scales.at(builder.add(n, n))
            for side, total in enumerate(sums):
                factor, vector = (
                    builder.load(builder.gep(first, [number(side)]), align=1)
                    for first in (scale, pair)
                )
                builder.store(
                    builder.fadd(builder.load(total), _times(builder, factor, vector), flags=FLAGS),
                    total,
                )
        builder.store(builder.fadd(*map(builder.load, sums)), target.at(number(0), BLOCK), align=1)

    return numba.void(out, table, i, shares), emit


@intrinsic
def prefetch(_: Any, a: Any) -> Any:
    """Start loading all of a contiguous array into the second-level cache."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        array = context.make_array(a)(context, builder, values[0])
        start, size = (
            builder.bitcast(array.data, cgutils.voidptr_t),
            builder.mul(array.nitems, array.itemsize),
        )
        for offset in plain_loop(builder, size.type(0), size, CACHE_LINE):
            line = builder.gep(start, [offset])
            call_external(
                builder, "llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(2), INT32(1)
            )

    return numba.void(a), emit


@intrinsic
def _add_panel(_: Any, c: Any, i: Any, a: Any, b: Any) -> Any:
    """c[i : i + PANEL] += a[i : i + PANEL] @ b. A short last panel repeats its last row, and drops the copies."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, left, right = _arrays(context, builder, signature, values)
        rows, exists = [values[1]], [cgutils.true_bit]
        for _ in range(PANEL - 1):
            row = builder.add(rows[-1], rows[-1].type(1))
            exists.append(
                builder.icmp_signed("<", row, builder.extract_value(target.array.shape, 0))
            )
            rows.append(builder.select(exists[-1], row, rows[-1]))
        for column, lanes in _columns(builder, target.width, (16, 8, 4, 2, 1)):
            sums = [
                cgutils.alloca_once_value(builder, ir.VectorType(target.element, lanes)(None))
                for _ in rows
            ]
            for inner in plain_loop(builder, left.width.type(0), left.width, 1):
                vector = right.load(column, lanes, inner)
                for row, total in zip(rows, sums, strict=True):
                    scale = builder.load(
                        cgutils.get_item_pointer(context, builder, a, left.array, [row, inner])
                    )
                    term = _times(builder, scale, vector)
                    builder.store(builder.fadd(builder.load(total), term, flags=FLAGS), total)
            for row, is_row, total in zip(rows, exists, sums, strict=True):
                with builder.if_then(is_row, likely=True):
                    target.add(column, builder.load(total), row)

    return numba.void(c, numba.intp, a, b), emit


@kernel
def add_product(c: ndarray, a: ndarray, b: ndarray) -> None:
    """c += a @ b, where a may have any strides."""
    for start in range(
        0, a.shape[1], 128
    ):  # keeps b's slice in the cache, and each sum's rounding small
        for row in range(0, len(c), PANEL):
            _add_panel(c, row, a[:, start : start + 128], b[start : start + 128])
