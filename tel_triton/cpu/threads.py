"""Running a kernel's parts side by side.

Parts run on PyTorch's own OpenMP threads. After each PyTorch operator those spin for a while, and on two
cores a second pool, competing with them, was no faster than one thread. A Python pool serves in builds of
PyTorch without OpenMP's GNU entry points.

A team ends only when every thread has been scheduled, which on busy cores takes longer than a small kernel itself.
So once teams have lost well more than they won, the caller runs the parts alone for a while. They are the same parts,
with the same sums. One loss proves nothing: on idle cores too, a thread may be slow to wake or wait for a page.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from time import perf_counter
from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from . import OPENMP, jit
from .simd import INT32, call_external

MIN_NANOSECONDS_PER_PART = (
    20_000  # so that starting and joining threads stays a small share; not tuned
)
MIN_SECONDS_LOST = 5e-4  # less is within the error of the estimate, and is not counted
MOST_SECONDS_OWED = 0.03  # several of a scheduler's time slices
REST_PER_SECOND_LOST = 20  # so that trying the team again costs a twentieth of the time
MOST_SECONDS_OF_REST = 1
SYMBOLS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "omp_get_wtime")
HAS_OPENMP = all(hasattr(OPENMP, name) for name in SYMBOLS)
for name in SYMBOLS if HAS_OPENMP else ():
    binding.add_symbol(f"tel_{name}", ctypes.cast(getattr(OPENMP, name), ctypes.c_void_p).value)
DOUBLE = ir.DoubleType()
_alone_until = _owed = 0.0


def count(nanoseconds: float, most: int) -> int:
    """How many parts this much work is worth."""
    return max(1, min(torch.get_num_threads(), most, int(nanoseconds // MIN_NANOSECONDS_PER_PART)))


def is_alone() -> bool:
    return perf_counter() < _alone_until


def run(kernel: Callable[..., None], parts: int, *arguments: Any) -> None:
    """Call kernel(part, parts, *arguments) for each part."""
    if parts == 1 or is_alone():
        for part in range(parts):
            kernel(part, parts, *arguments)
    elif HAS_OPENMP:
        # The whole team, even for fewer parts: OpenMP would end the threads that a smaller one left out.
        _account(_team(kernel)(torch.get_num_threads(), (parts, *arguments)))
    else:
        futures = [
            _pool(os.getpid()).submit(kernel, part, parts, *arguments) for part in range(parts)
        ]
        for future in wait(futures).done:
            future.result()


def _account(lost: float) -> None:
    """A team's gain, which is a negative loss, pays off earlier losses."""
    global _alone_until, _owed
    if not 0 < lost < MIN_SECONDS_LOST:
        _owed = max(0.0, _owed + lost)
    if _owed > MOST_SECONDS_OWED:
        _alone_until, _owed = (
            perf_counter() + min(REST_PER_SECOND_LOST * _owed, MOST_SECONDS_OF_REST),
            0.0,
        )


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count())


@cache
def _team(kernel: Any) -> Callable[[int, tuple], float]:
    """A kernel (threads, (parts, *arguments)) that shares this kernel's parts among an OpenMP team.

    It returns the seconds lost: the team's time, less what all the parts would have taken at the first thread's pace.
    """

    @intrinsic
    def fork(_: Any, threads: Any, arguments: Any) -> Any:
        kernel.compile((numba.intp, *arguments))
        compiled = kernel.overloads[numba.intp, *arguments]

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def clock(builder: Any) -> Any:
                return call_external(builder, "tel_omp_get_wtime", DOUBLE)

            time_alone = cgutils.alloca_once(builder, DOUBLE)
            shared = cgutils.alloca_once_value(
                builder, cgutils.make_anonymous_struct(builder, [values[1], time_alone])
            )
            member = ir.Function(
                builder.module, ir.FunctionType(ir.VoidType(), [shared.type]), "member"
            )
            member.linkage = "internal"
            inner = ir.IRBuilder(member.append_basic_block())
            given, estimate = cgutils.unpack_tuple(inner, inner.load(member.args[0]))
            (parts, *rest), start = cgutils.unpack_tuple(inner, given), clock(inner)
            rank = inner.sext(call_external(inner, "tel_omp_get_thread_num", INT32), parts.type)
            size = inner.sext(call_external(inner, "tel_omp_get_num_threads", INT32), parts.type)
            with cgutils.for_range_slice(inner, rank, parts, size) as (part, _):
                context.call_internal_no_propagate(
                    inner, compiled.fndesc, compiled.signature, [part, parts, *rest]
                )
            with inner.if_then(cgutils.is_null(inner, rank)):
                workers = inner.select(inner.icmp_signed("<", parts, size), parts, size)
                inner.store(
                    inner.fmul(inner.fsub(clock(inner), start), inner.sitofp(workers, DOUBLE)),
                    estimate,
                )
            inner.ret_void()
            context.add_linking_libs([compiled.library])
            start, team_size = clock(builder), builder.trunc(values[0], INT32)
            call_external(
                builder, "tel_GOMP_parallel", ir.VoidType(), member, shared, team_size, INT32(0)
            )
            return builder.fsub(builder.fsub(clock(builder), start), builder.load(time_alone))

        return numba.float64(threads, arguments), emit

    def team(threads: int, arguments: tuple) -> float:
        return fork(threads, arguments)

    team.__qualname__ = (
        f"team_of_{kernel.__module__}.{kernel.__name__}"  # it names the file in the cache
    )
    return jit.kernel(team)
