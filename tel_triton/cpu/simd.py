"""Row operations and a small matrix product, in explicit vectors.

LLVM's own vector loop takes 32 floats a step and leaves the rest to scalar code, which is most of a
short row. These step down through narrower vectors instead. They check no bounds, and each row of a
matrix must be contiguous.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

INT32 = ir.IntType(32)
FLAGS = ("reassoc", "contract")  # not all of fastmath, which assumes that there is no NaN
CACHE_LINE = 64
PANEL = 4  # rows of a product at a time: with 16 columns, 8 of AVX2's 16 registers hold sums

# Kernels allocate nothing, so they do without Numba's runtime, whose atomic reference counts would make
# threads fight over each array that they share. The "numpy" error model spares a check on each division.
OPTIONS = {"nogil": True, "cache": True, "error_model": "numpy", "_nrt": False}
kernel = numba.njit(**OPTIONS, fastmath={"contract"})
summing_kernel = numba.njit(**OPTIONS, fastmath=set(FLAGS))  # may reorder a sum, so that it vectorises


class _Matrix:
    """Emits the loads and stores of a Numba array."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self.context, self.builder, self.kind = context, builder, kind
        self.array, self.element = (
            context.make_array(kind)(context, builder, value),
            context.get_data_type(kind.dtype),
        )
        self.width = builder.extract_value(self.array.shape, 1)

    def at(self, row: Any, column: Any, lanes: int | None = None) -> Any:
        pointer = cgutils.get_item_pointer(self.context, self.builder, self.kind, self.array, [row, column])
        return self.builder.bitcast(pointer, ir.VectorType(self.element, lanes).as_pointer()) if lanes else pointer

    def load(self, row: Any, column: Any, lanes: int) -> Any:
        return self.builder.load(self.at(row, column, lanes), align=1)

    def add(self, row: Any, column: Any, vector: Any) -> None:
        total = self.builder.fadd(self.load(row, column, vector.type.count), vector, flags=FLAGS)
        self.builder.store(total, self.at(row, column, vector.type.count), align=1)


def _loop(builder: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
    """Yield the index of a loop that LLVM leaves alone: unrolled, a short one spends its time on set-up."""
    with cgutils.for_range_slice(builder, start, stop, stop.type(step)) as (index, _):
        yield index
        last = builder.block
    module = builder.module
    hints = map(module.add_metadata, [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", INT32(1)]])
    loop = module.add_metadata([f"{builder.function.name}.{last.name}"])
    loop.operands = (loop, *hints)
    last.terminator.set_metadata("llvm.loop", loop)


def _columns(builder: Any, width: Any, sizes: tuple[int, ...]) -> Iterator[tuple[Any, int]]:
    """Yield (column, lanes) in one loop for each size of vector, which together cover the width."""
    done = width.type(0)
    with ExitStack() as conditions:
        for lanes in sizes:
            stop = builder.and_(width, width.type(-lanes))
            yield from ((column, lanes) for column in _loop(builder, done, stop, lanes))
            conditions.enter_context(builder.if_then(builder.icmp_signed("<", stop, width)))
            done = stop


def _times(builder: Any, scale: Any, vector: Any) -> Any:
    first = builder.insert_element(vector.type(ir.Undefined), scale, INT32(0))
    return builder.fmul(
        builder.shuffle_vector(first, first, ir.VectorType(INT32, vector.type.count)(None)), vector, flags=FLAGS
    )


@intrinsic
def dot(_: Any, a: Any, i: Any, b: Any, j: Any) -> Any:
    """a[i] · b[j]"""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right = _Matrix(context, builder, a, values[0]), _Matrix(context, builder, b, values[2])
        total = cgutils.alloca_once_value(builder, left.element(0))
        for column, lanes in _columns(builder, left.width, (32, 8, 4, 1)):
            terms = builder.fmul(left.load(values[1], column, lanes), right.load(values[3], column, lanes), flags=FLAGS)
            kind = ir.FunctionType(left.element, [left.element, terms.type])
            reduce = cgutils.get_or_insert_function(
                builder.module, kind, f"llvm.vector.reduce.fadd.v{lanes}f{a.dtype.bitwidth}"
            )
            builder.store(builder.call(reduce, [builder.load(total), terms], fastmath=FLAGS), total)
        return builder.load(total)

    return a.dtype(a, numba.intp, b, numba.intp), emit


@intrinsic
def add_scaled(_: Any, a: Any, i: Any, scale: Any, b: Any, j: Any) -> Any:
    """a[i] += scale * b[j]"""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, source = _Matrix(context, builder, a, values[0]), _Matrix(context, builder, b, values[3])
        for column, lanes in _columns(builder, target.width, (32, 8, 4, 1)):
            target.add(values[1], column, _times(builder, values[2], source.load(values[4], column, lanes)))

    return numba.void(a, numba.intp, a.dtype, b, numba.intp), emit


@intrinsic
def prefetch(_: Any, a: Any) -> Any:
    """Start loading all of a contiguous array into the second-level cache."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        array = context.make_array(a)(context, builder, values[0])
        start, size = builder.bitcast(array.data, cgutils.voidptr_t), builder.mul(array.nitems, array.itemsize)
        kind = ir.FunctionType(ir.VoidType(), [start.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in _loop(builder, size.type(0), size, CACHE_LINE):
            builder.call(function, [builder.gep(start, [offset]), INT32(0), INT32(2), INT32(1)])

    return numba.void(a), emit


@intrinsic
def _add_panel(_: Any, c: Any, i: Any, a: Any, b: Any) -> Any:
    """c[i : i + PANEL] += a[i : i + PANEL] @ b. A short last panel repeats its last row, and drops the copies."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, left, right = (_Matrix(context, builder, kind, values[n]) for kind, n in ((c, 0), (a, 2), (b, 3)))
        rows, exists = [values[1]], [cgutils.true_bit]
        for _ in range(PANEL - 1):
            row = builder.add(rows[-1], rows[-1].type(1))
            exists.append(builder.icmp_signed("<", row, builder.extract_value(target.array.shape, 0)))
            rows.append(builder.select(exists[-1], row, rows[-1]))
        for column, lanes in _columns(builder, target.width, (16, 8, 4, 2, 1)):
            sums = [cgutils.alloca_once_value(builder, ir.VectorType(target.element, lanes)(None)) for _ in rows]
            for inner in _loop(builder, left.width.type(0), left.width, 1):
                vector = right.load(inner, column, lanes)
                for row, total in zip(rows, sums, strict=True):
                    term = _times(builder, builder.load(left.at(row, inner)), vector)
                    builder.store(builder.fadd(builder.load(total), term, flags=("contract",)), total)
            for row, is_row, total in zip(rows, exists, sums, strict=True):
                with builder.if_then(is_row, likely=True):
                    target.add(row, column, builder.load(total))

    return numba.void(c, numba.intp, a, b), emit


@kernel
def add_product(c: ndarray, a: ndarray, b: ndarray) -> None:
    """c += a @ b, where a may have any strides."""
    for start in range(0, a.shape[1], 128):  # keeps b's slice in the cache, and each sum's rounding small
        for row in range(0, len(c), PANEL):
            _add_panel(c, row, a[:, start : start + 128], b[start : start + 128])
