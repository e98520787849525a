"""A routing's two formulas as vector loops, which the kernels call by address.

A new curve therefore compiles only two small loops, in memory. The kernels themselves are the same
for every routing. Both loops have the form

    void loop(int64 count, real gamma, real *input, ..., real *output, ...)
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy import ndarray

from ...routing import Routing
from ...routing.formula import Formula
from ..jit import FASTMATH_FLAGS, kernel
from .emit import (
    INT32,
    INT64,
    broadcast,
    call_external,
    first_lanes,
    math_function,
    plain_loop,
    type_suffix,
    zeros,
)

LANES = 16
ANY_ALIGNMENT = INT32(1)

FLOAT32_EXPONENT_BIAS = 127
FLOAT32_MANTISSA_BITS = 23
# For a larger z, float32 has no normal number for exp(-z).
MAX_DECAY = 87
# The Taylor series of exp, highest power first. It is good to 5e-9 within ±ln(2) / 2.
EXP_SERIES = [1 / math.factorial(power) for power in range(7, -1, -1)]

# These own the loops' machine code, so they are kept for the life of the process.
_LIBRARIES: list[Any] = []


class Curve(NamedTuple):
    """What a kernel needs to apply a routing. `arrays.Operands` has these fields, and serves too.

    Attributes:
        gamma: A NumPy scalar of the arrays' dtype.
        branches_loop: The first address from `loop_addresses`.
        gradient_loop: The second.
    """

    gamma: Any
    branches_loop: int
    gradient_loop: int


@kernel
def branches(curve: Curve, logit: ndarray, left: ndarray, right: ndarray) -> None:
    """Compute the factors on each split's two branches. A NaN logit gives NaN on both.

    Args:
        curve: The routing.
        logit: [count], contiguous like the other arrays.
        left: [at least count], written.
        right: [at least count], written.
    """
    pointers = (logit.ctypes, left.ctypes, right.ctypes)
    _call_loop(curve.branches_loop, len(logit), curve.gamma, pointers)


@kernel
def logit_gradients(
    curve: Curve, logit: ndarray, left_mass: ndarray, right_mass: ndarray, out: ndarray
) -> None:
    """Compute each logit's gradient from the masses of its split's two subtrees.

    Args:
        curve: The routing.
        logit: [count], contiguous like the other arrays.
        left_mass: [at least count].
        right_mass: [at least count].
        out: [at least count], written.
    """
    pointers = (logit.ctypes, left_mass.ctypes, right_mass.ctypes, out.ctypes)
    _call_loop(curve.gradient_loop, len(logit), curve.gamma, pointers)


@cache
def loop_addresses(routing_name: str, item_size: int) -> tuple[int, int]:
    """Compile a routing's two loops.

    Args:
        routing_name: A name for `Routing.named`.
        item_size: 4 for float32, or 8 for float64.

    Returns:
        The address of the loop for `branches`, and of the loop for `logit_gradients`.
    """
    routing = Routing.named(routing_name)
    real = ir.FloatType() if item_size == 4 else ir.DoubleType()
    with global_compiler_lock:
        # All libraries share one space of names.
        branches_name = f"tel_branches_{len(_LIBRARIES)}"
        gradient_name = f"tel_gradient_{len(_LIBRARIES)}"

        library = cpu_target.target_context.codegen().create_library(routing.name)
        module = library.create_ir_module("routing")
        _emit_loop(module, branches_name, routing.branches, real)
        _emit_loop(module, gradient_name, routing.gradient, real)
        library.add_ir_module(module)
        _LIBRARIES.append(library)

        branches_loop = library.get_pointer_to_function(branches_name)
        gradient_loop = library.get_pointer_to_function(gradient_name)
    return branches_loop, gradient_loop


@intrinsic
def _call_loop(_: Any, address: Any, count: Any, gamma: Any, arrays: Any) -> Any:
    """Call the loop at `address`, on a tuple of each array's `ctypes`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, count, gamma, array_tuple = arguments
        members = cgutils.unpack_tuple(builder, array_tuple)
        pointers = [
            context.make_helper(builder, member_type, member).data
            for member_type, member in zip(arrays, members, strict=True)
        ]
        loop_type = _loop_type(gamma.type, len(pointers))
        loop = builder.inttoptr(address, loop_type.as_pointer())
        builder.call(loop, [count, gamma, *pointers])

    return numba.void(address, count, gamma, arrays), emit


def _loop_type(real: Any, arrays: int) -> Any:
    pointer_types = [real.as_pointer()] * arrays
    return ir.FunctionType(ir.VoidType(), [INT64, real, *pointer_types])


def _emit_loop(module: Any, name: str, formula: Formula, real: Any) -> None:
    """Add a function to the module that applies `formula(logit, gamma, *masses)` elementwise."""
    # Every input of the formula is an array, except for gamma.
    input_arrays = formula.inputs - 1
    function = ir.Function(module, _loop_type(real, input_arrays + len(formula.outputs)), name)
    builder = ir.IRBuilder(function.append_basic_block())
    vector = ir.VectorType(real, LANES)
    primitives = _primitives(builder, vector)
    count = function.args[0]
    gamma = function.args[1]
    arrays = function.args[2:]

    def emit_vector(first: Any, mask: Any) -> None:
        pointers = [
            builder.bitcast(builder.gep(array, [first]), vector.as_pointer()) for array in arrays
        ]
        inputs = [_load(builder, vector, pointer, mask) for pointer in pointers[:input_arrays]]
        logit = inputs[0]
        masses = inputs[1:]
        results = formula.run(primitives, logit, broadcast(builder, gamma, LANES), *masses)
        for result, pointer in zip(results, pointers[input_arrays:], strict=True):
            _store(builder, result, pointer, mask)

    whole_vectors_end = builder.and_(count, INT64(-LANES))
    with plain_loop(builder, INT64(0), whole_vectors_end, LANES) as first:
        emit_vector(first, mask=None)

    # The last vector is masked. Scalar code for it would mispredict, and might round differently.
    with builder.if_then(builder.icmp_signed("<", whole_vectors_end, count)):
        mask = first_lanes(builder, builder.sub(count, whole_vectors_end), LANES)
        emit_vector(whole_vectors_end, mask)
    builder.ret_void()


def _load(builder: Any, vector: Any, pointer: Any, mask: Any) -> Any:
    if mask is None:
        return builder.load(pointer, align=1)
    name = f"llvm.masked.load.{type_suffix(vector)}.p0"
    return call_external(builder, name, vector, pointer, ANY_ALIGNMENT, mask, zeros(vector))


def _store(builder: Any, value: Any, pointer: Any, mask: Any) -> None:
    if mask is None:
        builder.store(value, pointer, align=1)
    else:
        name = f"llvm.masked.store.{type_suffix(value.type)}.p0"
        call_external(builder, name, ir.VoidType(), value, pointer, ANY_ALIGNMENT, mask)


def _primitives(builder: Any, vector: Any) -> dict[str, Callable[..., Any]]:
    """The operations that a `Formula` is made of. `formula.NUMPY` defines what each means."""
    return {
        "constant": vector,
        "add": partial(builder.fadd, flags=FASTMATH_FLAGS),
        "subtract": partial(builder.fsub, flags=FASTMATH_FLAGS),
        "multiply": partial(builder.fmul, flags=FASTMATH_FLAGS),
        "divide": builder.fdiv,
        "sqrt": partial(math_function, builder, "sqrt"),
        "abs": partial(math_function, builder, "fabs"),
        "decay": partial(_decay, builder),
        "saturate": partial(_saturate, builder),
        "less": partial(builder.fcmp_ordered, "<"),
        "less_equal": partial(builder.fcmp_ordered, "<="),
        "where": builder.select,
    }


def _saturate(builder: Any, value: Any) -> Any:
    """Clamp to [0, 1]. NaN becomes 0."""
    at_least_zero = math_function(builder, "maxnum", value, value.type(0))
    return math_function(builder, "minnum", at_least_zero, value.type(1))


def _decay(builder: Any, z: Any) -> Any:
    """exp(-z), for z that is not negative.

    The C library's exp takes one lane at a time. So in float32 this computes 2^-n · exp(remainder),
    where n is the integer nearest to z / ln(2), and the remainder is small enough for a series.
    """
    vector = z.type
    if vector.element == ir.DoubleType():
        return math_function(builder, "exp", builder.fneg(z))

    add = partial(builder.fadd, flags=FASTMATH_FLAGS)
    subtract = partial(builder.fsub, flags=FASTMATH_FLAGS)
    multiply = partial(builder.fmul, flags=FASTMATH_FLAGS)
    less = partial(builder.fcmp_ordered, "<")
    integers = ir.VectorType(INT32, LANES)
    limit = vector(MAX_DECAY)

    bounded = builder.select(less(z, limit), z, limit)
    halvings = multiply(bounded, vector(1 / math.log(2)))
    n = builder.fptosi(add(halvings, vector(0.5)), integers)
    remainder = subtract(multiply(builder.sitofp(n, vector), vector(math.log(2))), z)

    series = vector(0)
    for coefficient in EXP_SERIES:
        series = add(multiply(series, remainder), vector(coefficient))

    # 2^-n is written straight into a float's exponent.
    exponent = builder.sub(integers(FLOAT32_EXPONENT_BIAS), n)
    power = builder.bitcast(builder.shl(exponent, integers(FLOAT32_MANTISSA_BITS)), vector)
    underflows = less(limit, z)
    return builder.select(underflows, vector(0), multiply(series, power))
