"""Running a kernel's parts side by side.

Parts run on PyTorch's own OpenMP threads. After each PyTorch operator those spin for a while, and on two
cores a second pool, competing with them, was no faster than one thread. A Python pool serves in builds of
PyTorch without OpenMP's GNU entry points.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from . import OPENMP
from .simd import INT32

MIN_NANOSECONDS_PER_PART = 20_000  # so that starting and joining threads stays a small share; not tuned
SYMBOLS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
HAS_OPENMP = all(hasattr(OPENMP, name) for name in SYMBOLS)
for name in SYMBOLS if HAS_OPENMP else ():
    binding.add_symbol(f"tel_{name}", ctypes.cast(getattr(OPENMP, name), ctypes.c_void_p).value)


def count(nanoseconds: float, most: int) -> int:
    """How many parts this much work is worth."""
    return max(1, min(torch.get_num_threads(), most, int(nanoseconds // MIN_NANOSECONDS_PER_PART)))


def run(kernel: Callable[..., None], team: Callable[..., None], parts: int, *arguments: Any) -> None:
    """Call kernel(part, parts, *arguments) for each part. `team` is a kernel that calls its `fork_join`."""
    if parts == 1:
        kernel(0, 1, *arguments)
    elif HAS_OPENMP:
        # The whole team, even for fewer parts: OpenMP would end the threads that a smaller one left out.
        team(torch.get_num_threads(), (parts, *arguments))
    else:
        futures = [_pool(os.getpid()).submit(kernel, part, parts, *arguments) for part in range(parts)]
        for future in wait(futures).done:
            future.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count())


def fork_join(kernel: Any) -> Any:
    """An intrinsic (threads, (parts, *arguments)) that shares the kernel's parts among an OpenMP team."""

    @intrinsic
    def fork(_: Any, threads: Any, arguments: Any) -> Any:
        kernel.compile((numba.intp, *arguments))
        compiled = kernel.overloads[numba.intp, *arguments]

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            def call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
                kind = ir.FunctionType(result, [operand.type for operand in operands])
                return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"tel_{name}"), operands)

            shared = cgutils.alloca_once_value(builder, values[1])
            member = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [shared.type]), "member")
            member.linkage = "internal"
            inner = ir.IRBuilder(member.append_basic_block())
            parts, *rest = cgutils.unpack_tuple(inner, inner.load(member.args[0]))
            rank, size = (inner.sext(call(inner, name, INT32), parts.type) for name in SYMBOLS[1:])
            with cgutils.for_range_slice(inner, rank, parts, size) as (part, _):
                context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, [part, parts, *rest])
            inner.ret_void()
            context.add_linking_libs([compiled.library])
            call(builder, SYMBOLS[0], ir.VoidType(), member, shared, builder.trunc(values[0], INT32), INT32(0))

        return numba.void(threads, arguments), emit

    return fork
