"""Helpers for writing LLVM IR. They run at compile time, and their values are llvmlite's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
BFLOAT16_SHIFT = 16


@contextmanager
def plain_loop(builder: Any, start: Any, stop: Any, step: Any) -> Iterator[Any]:
    """Emit the `with` block as the body of a loop that LLVM neither unrolls nor vectorises.

    These loops are short, and an unrolled one would spend its time on set-up.

    Args:
        builder: The IR builder.
        start: The first index, an IR integer.
        stop: The end of the range, of the same type.
        step: The step, a Python integer or an IR one.

    Yields:
        The loop's index.
    """
    if isinstance(step, int):
        step = stop.type(step)
    with cgutils.for_range_slice(builder, start, stop, step) as (index, _):
        yield index
        last_block = builder.block

    module = builder.module
    no_unrolling = module.add_metadata(["llvm.loop.unroll.disable"])
    no_vectorising = module.add_metadata(["llvm.loop.isvectorized", INT32(1)])
    # LLVM wants a node that starts with itself. llvmlite merges equal nodes, so this one is made
    # with a unique name, and is then filled in.
    hints = module.add_metadata([f"{builder.function.name}.{last_block.name}"])
    hints.operands = (hints, no_unrolling, no_vectorising)
    last_block.terminator.set_metadata("llvm.loop", hints)


def call_external(builder: Any, name: str, return_type: Any, *operands: Any) -> Any:
    """Emit a call to one of LLVM's own functions, or to a symbol of the process."""
    function_type = ir.FunctionType(return_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, operands)


def type_suffix(vector: Any) -> str:
    """How LLVM spells a vector type in the names of its functions, such as "v8f32"."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def math_function(builder: Any, name: str, *operands: Any) -> Any:
    """Call one of LLVM's elementwise functions on vectors."""
    vector = operands[0].type
    return call_external(builder, f"llvm.{name}.{type_suffix(vector)}", vector, *operands)


def zeros(vector_type: Any) -> Any:
    """A constant vector of zeros."""
    return vector_type(None)


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    """A vector with `scalar` in each of its lanes."""
    undefined = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    in_first_lane = builder.insert_element(undefined, scalar, INT32(0))
    all_from_first_lane = zeros(ir.VectorType(INT32, lanes))
    return builder.shuffle_vector(in_first_lane, in_first_lane, all_from_first_lane)


def first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    """A mask that is true in the first `count` lanes."""
    numbers = ir.VectorType(INT32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, broadcast(builder, builder.trunc(count, INT32), lanes))


def widen_bfloat16(builder: Any, value: Any) -> Any:
    """A scalar or vector as floats. Floats stay as they are, and integers are bfloat16's bits."""
    if isinstance(value.type, ir.VectorType):
        element_type = value.type.element
        bits_type = ir.VectorType(INT32, value.type.count)
        float_type = ir.VectorType(ir.FloatType(), value.type.count)
    else:
        element_type = value.type
        bits_type = INT32
        float_type = ir.FloatType()
    if not isinstance(element_type, ir.IntType):
        return value

    # A bfloat16 is the upper half of a float32.
    bits = builder.shl(builder.zext(value, bits_type), bits_type(BFLOAT16_SHIFT))
    return builder.bitcast(bits, float_type)
