"""Intrinsics for reading memory: an array at an address, prefetching, and bfloat16."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from .emit import INT32, call_external, plain_loop, widen_bfloat16

CACHE_LINE_BYTES = 64

# The arguments of llvm.prefetch.
FOR_READING = INT32(0)
INTO_SECOND_LEVEL = INT32(2)
DATA_CACHE = INT32(1)


@intrinsic
def array_at(_: Any, address: Any, shape: Any, like: Any) -> Any:
    """View memory as a contiguous array.

    Args:
        address: An integer. If it is 0, the array's first axis is empty.
        shape: A tuple of integers.
        like: Any number of the array's dtype.

    Returns:
        The array, which does not own its memory.
    """
    array_type = numba.types.Array(like, len(shape), "C")
    shape_type = numba.types.UniTuple(numba.intp, len(shape))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, shape_tuple, _ = arguments
        sizes = cgutils.unpack_tuple(builder, shape_tuple)
        integer = sizes[0].type
        sizes[0] = builder.select(cgutils.is_null(builder, address), integer(0), sizes[0])

        item_size = integer(like.bitwidth // 8)
        strides = [item_size]
        for size in reversed(sizes[1:]):
            strides.insert(0, builder.mul(strides[0], size))

        array = context.make_array(array_type)(context, builder)
        data = builder.inttoptr(address, array.data.type)
        context.populate_array(
            array, data=data, shape=sizes, strides=strides, itemsize=item_size, meminfo=None
        )
        return array._getvalue()

    return array_type(address, shape_type, like), emit


@intrinsic
def prefetch(_: Any, array: Any) -> Any:
    """Start loading all of a contiguous array into the second-level cache."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        fields = context.make_array(array)(context, builder, arguments[0])
        start = builder.bitcast(fields.data, cgutils.voidptr_t)
        size = builder.mul(fields.nitems, fields.itemsize)
        with plain_loop(builder, size.type(0), size, CACHE_LINE_BYTES) as offset:
            line = builder.gep(start, [offset])
            options = (FOR_READING, INTO_SECOND_LEVEL, DATA_CACHE)
            call_external(builder, "llvm.prefetch.p0", ir.VoidType(), line, *options)

    return numba.void(array), emit


@intrinsic
def as_float(_: Any, weight: Any) -> Any:
    """One weight as a float. A uint16 holds the bits of a bfloat16, and becomes a float32."""
    result = numba.float32 if weight == numba.uint16 else weight

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return widen_bfloat16(builder, arguments[0])

    return result(weight), emit
