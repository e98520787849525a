"""A routing's two formulas as vector loops, which the kernels call by address.

So a new curve compiles two small loops, in memory, and the kernels themselves know nothing of any routing.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy import ndarray

from ..routing import Routing
from ..routing.formula import Formula
from .arrays import Operands
from .jit import FLAGS, kernel
from .simd import INT32, broadcast, call_external, plain_loop

INT64 = ir.IntType(64)
LANES = 8
UNDERFLOW = 87  # float32 has no normal number for exp(-z) past this
TAYLOR = [1 / math.factorial(power) for power in range(7, -1, -1)]  # 5e-9 within ±ln(2) / 2
_LIBRARIES: list[Any] = []  # they own the machine code


@kernel
def branches(operands: Operands, logit: ndarray, left: ndarray, right: ndarray) -> None:
    """Fill in the factors on each split's branches. A NaN logit gives NaN on both."""
    _call(
        operands.branches_loop,
        len(logit),
        operands.gamma,
        (logit.ctypes, left.ctypes, right.ctypes),
    )


@kernel
def logit_gradients(
    operands: Operands, logit: ndarray, left: ndarray, right: ndarray, out: ndarray
) -> None:
    """Fill in each logit's gradient from the masses of its left and right subtree.

    A subtree's mass is the sum over its leaves of P(leaf) · (grad_y · leaf_weight[leaf]).
    """
    _call(
        operands.gradient_loop,
        len(logit),
        operands.gamma,
        (logit.ctypes, left.ctypes, right.ctypes, out.ctypes),
    )


@intrinsic
def _call(_: Any, address: Any, count: Any, gamma: Any, vectors: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, count, gamma, members = values
        members = cgutils.unpack_tuple(builder, members)
        pointers = [
            context.make_helper(builder, *pair).data for pair in zip(vectors, members, strict=True)
        ]
        loop = builder.inttoptr(address, _kind(gamma.type, len(pointers)).as_pointer())
        builder.call(loop, [count, gamma, *pointers])

    return numba.void(address, count, gamma, vectors), emit


def _kind(element: Any, vectors: int) -> Any:
    """(count, gamma, the formula's other inputs, its outputs)"""
    return ir.FunctionType(ir.VoidType(), [INT64, element, *[element.as_pointer()] * vectors])


@cache
def loops(routing_name: str, item_size: int) -> tuple[int, int]:
    """The addresses of the loops for its branches and for its gradient."""
    routing, element = (
        Routing.named(routing_name),
        ir.FloatType() if item_size == 4 else ir.DoubleType(),
    )
    with global_compiler_lock:
        library = cpu_target.target_context.codegen().create_library(routing.name)
        module, names = (
            library.create_ir_module("routing"),
            [f"tel_{n}_{len(_LIBRARIES)}" for n in ("to", "from")],
        )
        for name, formula in zip(names, (routing.branches, routing.gradient), strict=True):
            _emit_loop(module, name, formula, element)
        library.add_ir_module(module)
        _LIBRARIES.append(library)
        branches_loop, gradient_loop = map(library.get_pointer_to_function, names)
    return branches_loop, gradient_loop


def _emit_loop(module: Any, name: str, formula: Formula, element: Any) -> None:
    """The last vector is masked, since scalar code for it would mispredict, and might round differently."""
    function = ir.Function(module, _kind(element, formula.inputs - 1 + len(formula.outputs)), name)
    builder, vector = ir.IRBuilder(function.append_basic_block()), ir.VectorType(element, LANES)
    count, gamma, *pointers = function.args

    def emit(first: Any, load: Callable[[Any], Any], store: Callable[[Any, Any], Any]) -> None:
        places = [
            builder.bitcast(builder.gep(pointer, [first]), vector.as_pointer())
            for pointer in pointers
        ]
        logit, *masses = map(load, places[: formula.inputs - 1])
        results = formula.run(
            _primitives(builder, vector), logit, broadcast(builder, gamma, LANES), *masses
        )
        for result, place in zip(results, places[formula.inputs - 1 :], strict=True):
            store(result, place)

    whole = builder.and_(count, INT64(-LANES))
    for first in plain_loop(builder, INT64(0), whole, LANES):
        emit(first, partial(builder.load, align=1), partial(builder.store, align=1))
    with builder.if_then(builder.icmp_signed("<", whole, count)):
        rest = broadcast(builder, builder.trunc(builder.sub(count, whole), INT32), LANES)
        mask, call = (
            builder.icmp_signed("<", rest.type(list(range(LANES))), rest),
            partial(_llvm, builder, vector),
        )
        emit(
            whole,
            lambda place: call("masked.load.{}.p0", place, INT32(1), mask, vector(None)),
            lambda result, place: call(
                "masked.store.{}.p0", result, place, INT32(1), mask, returns=ir.VoidType()
            ),
        )
    builder.ret_void()


def _llvm(builder: Any, vector: Any, name: str, *operands: Any, returns: Any = None) -> Any:
    name = "llvm." + name.format(f"v{LANES}{vector.element.intrinsic_name}")
    return call_external(builder, name, returns or vector, *operands)


def _primitives(builder: Any, vector: Any) -> dict[str, Callable[..., Any]]:
    add, subtract, multiply = (
        partial(method, flags=FLAGS) for method in (builder.fadd, builder.fsub, builder.fmul)
    )
    call, less = partial(_llvm, builder, vector), partial(builder.fcmp_ordered, "<")

    def decay(z: Any) -> Any:
        """exp(-z) as 2^-n · exp(rest) in float32, where the C library's exp would take one lane at a time."""
        if vector.element == ir.DoubleType():
            return call("exp.{}", builder.fneg(z))
        integers = ir.VectorType(INT32, LANES)
        bounded = builder.select(less(z, vector(UNDERFLOW)), z, vector(UNDERFLOW))
        n = builder.fptosi(add(multiply(bounded, vector(1 / math.log(2))), vector(0.5)), integers)
        rest, series = (
            subtract(multiply(builder.sitofp(n, vector), vector(math.log(2))), z),
            vector(0),
        )
        for coefficient in TAYLOR:
            series = add(multiply(series, rest), vector(coefficient))
        power = builder.bitcast(builder.shl(builder.sub(integers(127), n), integers(23)), vector)
        return builder.select(less(vector(UNDERFLOW), z), vector(0), multiply(series, power))

    return {
        "constant": vector,
        "add": add,
        "subtract": subtract,
        "multiply": multiply,
        "divide": builder.fdiv,
        "sqrt": partial(call, "sqrt.{}"),
        "abs": partial(call, "fabs.{}"),
        "decay": decay,
        "saturate": lambda a: call("minnum.{}", call("maxnum.{}", a, vector(0)), vector(1)),
        "less": less,
        "less_equal": partial(builder.fcmp_ordered, "<="),
        "where": builder.select,
    }
