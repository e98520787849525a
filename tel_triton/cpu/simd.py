"""Row operations in explicit vectors.

LLVM's own vector loop takes 32 floats a step and leaves the rest to scalar code, which is most of a
short row. These take blocks of 32, 8, 4 and 1. They check no bounds, and need C-contiguous matrices.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

INT32 = ir.IntType(32)
BLOCKS = (32, 8, 4, 1)
FLAGS = ("reassoc", "contract")  # not all of fastmath, which assumes that there is no NaN

# Kernels allocate nothing, so they do without Numba's runtime, whose atomic reference counts would make
# threads fight over each array that they share. The "numpy" error model spares a check on each division.
kernel = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract"}, _nrt=False)


def _for_each_block(context: Any, builder: Any, rows: list[Any], visit: Callable[..., None]) -> None:
    """Emit visit(lanes, *vector pointers) along the rows, given as (matrix type, matrix, row number)."""
    matrices = [context.make_array(kind)(context, builder, matrix) for kind, matrix, _ in rows]
    width = builder.extract_value(matrices[0].shape, 1)
    starts = [
        builder.gep(m.data, [builder.mul(row[2], width)]) for m, row in zip(matrices, rows, strict=True)
    ]
    element, done = context.get_data_type(rows[0][0].dtype), width.type(0)
    for lanes in BLOCKS:
        stop = builder.and_(width, width.type(-lanes))
        with cgutils.for_range_slice(builder, done, stop, width.type(lanes)) as (column, _):
            vector = ir.VectorType(element, lanes).as_pointer()
            visit(lanes, *(builder.bitcast(builder.gep(start, [column]), vector) for start in starts))
            body = builder.block
        # Unrolled or vectorised again, these short loops would spend their time on set-up.
        module = builder.module
        hints = map(module.add_metadata, [["llvm.loop.unroll.disable"], ["llvm.loop.isvectorized", INT32(1)]])
        loop = module.add_metadata([f"{builder.function.name}.{body.name}"])
        loop.operands = (loop, *hints)
        body.terminator.set_metadata("llvm.loop", loop)
        done = stop


@intrinsic
def dot(_: Any, a: Any, i: Any, b: Any, j: Any) -> Any:
    """a[i] · b[j]"""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = context.get_data_type(a.dtype)
        total = cgutils.alloca_once_value(builder, element(0))

        def visit(lanes: int, left: Any, right: Any) -> None:
            product = builder.fmul(builder.load(left, align=1), builder.load(right, align=1), flags=FLAGS)
            kind = ir.FunctionType(element, [element, product.type])
            name = f"llvm.vector.reduce.fadd.v{lanes}f{a.dtype.bitwidth}"
            reduce = cgutils.get_or_insert_function(builder.module, kind, name)
            builder.store(builder.call(reduce, [builder.load(total), product], fastmath=FLAGS), total)

        _for_each_block(context, builder, [(a, *values[:2]), (b, *values[2:])], visit)
        return builder.load(total)

    return a.dtype(a, numba.intp, b, numba.intp), emit


@intrinsic
def add_scaled(_: Any, a: Any, i: Any, scale: Any, b: Any, j: Any) -> Any:
    """a[i] += scale * b[j]"""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def visit(lanes: int, target: Any, source: Any) -> None:
            addend = builder.load(source, align=1)
            first = builder.insert_element(addend.type(ir.Undefined), values[2], INT32(0))
            factor = builder.shuffle_vector(first, first, ir.VectorType(INT32, lanes)(None))
            addend = builder.fmul(factor, addend, flags=FLAGS)
            builder.store(builder.fadd(builder.load(target, align=1), addend, flags=FLAGS), target, align=1)

        _for_each_block(context, builder, [(a, *values[:2]), (b, *values[3:])], visit)

    return numba.void(a, numba.intp, a.dtype, b, numba.intp), emit
