"""Launching a kernel's parts on PyTorch's OpenMP threads, with no Python between them.

This emits what a C compiler makes of `#pragma omp parallel`: a function for each thread to run, and
a call to `GOMP_parallel` that hands it to the team. `threads.py` decides when to use it.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from .. import OPENMP
from ..jit import wrapping_kernel
from .emit import INT32, call_external

DOUBLE = ir.DoubleType()
NO_FLAGS = INT32(0)
SYMBOLS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "omp_get_wtime")
HAS_OPENMP = all(hasattr(OPENMP, symbol) for symbol in SYMBOLS)

# Machine code calls these by name, so that it can be cached although their addresses vary.
if HAS_OPENMP:
    for symbol in SYMBOLS:
        pointer = ctypes.cast(getattr(OPENMP, symbol), ctypes.c_void_p)
        binding.add_symbol(f"tel_{symbol}", pointer.value)


@cache
def team_launcher(kernel: Any) -> Callable[[int, tuple], float]:
    """Make a compiled function that divides a kernel's parts among an OpenMP team.

    Args:
        kernel: It is called as `kernel(part, parts, *arguments)`.

    Returns:
        A function `launch(threads, (parts, *arguments))`. That returns the seconds that the team
        lost: its own time, less what all the parts would have taken at the first thread's pace.
    """

    @intrinsic
    def run_team(_: Any, threads: Any, arguments: Any) -> Any:
        kernel_signature = (numba.intp, *arguments)
        kernel.compile(kernel_signature)
        compiled = kernel.overloads[kernel_signature]

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _emit_launch(context, builder, compiled, *values)

        return numba.float64(threads, arguments), emit

    def launch(threads: int, arguments: tuple) -> float:
        return run_team(threads, arguments)

    # This names the file in the cache, which must differ from kernel to kernel.
    launch.__qualname__ = f"team_of_{kernel.__module__}.{kernel.__name__}"
    return wrapping_kernel(launch, kernel)


def _emit_launch(context: Any, builder: Any, compiled: Any, threads: Any, arguments: Any) -> Any:
    """Start the team and wait for it. The result is the seconds that it lost."""
    # OpenMP gives its threads one pointer, so all that they need goes in a struct.
    time_alone_pointer = cgutils.alloca_once(builder, DOUBLE)
    shared = cgutils.make_anonymous_struct(builder, [arguments, time_alone_pointer])
    shared_pointer = cgutils.alloca_once_value(builder, shared)
    member = _emit_member(context, builder.module, compiled, shared_pointer.type)
    context.add_linking_libs([compiled.library])

    start = _clock(builder)
    team_size = builder.trunc(threads, INT32)
    call_external(
        builder, "tel_GOMP_parallel", ir.VoidType(), member, shared_pointer, team_size, NO_FLAGS
    )
    team_time = builder.fsub(_clock(builder), start)
    return builder.fsub(team_time, builder.load(time_alone_pointer))


def _emit_member(context: Any, module: Any, compiled: Any, shared_pointer_type: Any) -> Any:
    """The function that each thread runs. Thread r of n takes the parts r, r + n, and so on."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [shared_pointer_type]), "member")
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    shared = builder.load(function.args[0])
    argument_tuple, time_alone_pointer = cgutils.unpack_tuple(builder, shared)
    arguments = cgutils.unpack_tuple(builder, argument_tuple)
    parts = arguments[0]

    start = _clock(builder)
    rank = builder.sext(call_external(builder, "tel_omp_get_thread_num", INT32), parts.type)
    team_size = builder.sext(call_external(builder, "tel_omp_get_num_threads", INT32), parts.type)
    with cgutils.for_range_slice(builder, rank, parts, team_size) as (part, _):
        context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, [part, *arguments]
        )

    # The first thread estimates how long it would have taken to do every thread's work.
    with builder.if_then(cgutils.is_null(builder, rank)):
        has_idle_threads = builder.icmp_signed("<", parts, team_size)
        workers = builder.select(has_idle_threads, parts, team_size)
        own_time = builder.fsub(_clock(builder), start)
        time_alone = builder.fmul(own_time, builder.sitofp(workers, DOUBLE))
        builder.store(time_alone, time_alone_pointer)
    builder.ret_void()
    return function


def _clock(builder: Any) -> Any:
    return call_external(builder, "tel_omp_get_wtime", DOUBLE)
