"""Launches kernels, and replays a pass without its Python, which takes longer than the GPU does.

A pass that only allocates and launches does the same for any tensors of one job. So `run` lets its
first call go by, since recording takes time and some jobs come only once. It records the second
call's launches as a `Script`, and from the third call on it runs only the script.

Every kernel is launched through `launch`, which is how a pass can be recorded.
"""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import repeat
from math import gcd
from operator import attrgetter
from typing import Any

from torch import Tensor

from .compiler import NO_CHOICES, Call, Choices, choose, gpu_options
from .script import Launch, Picker, Results, Script, picker

# Triton compiles a kernel for whether each pointer is a multiple of this many bytes.
POINTER_ALIGNMENT = 16

_dtype_of = attrgetter("dtype")

# While `run` records a pass, its launches so far.
_recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)
# Inside `calls_of`, the calls that would have been launched.
_collected: ContextVar[list[Call] | None] = ContextVar("collected", default=None)


def launch(
    kernel: Any, programs: int, *arguments: Any, choices: Choices = NO_CHOICES, **named: Any
) -> None:
    """Launch a kernel on a one-dimensional grid.

    Args:
        kernel: A function decorated with `jit_kernel`.
        programs: The size of the grid.
        *arguments: The kernel's first arguments.
        choices: Alternative options, of which the first that fits the GPU is taken.
        **named: The kernel's other arguments, except OVERLAPS, and Triton's options.
    """
    named |= gpu_options(kernel)
    collected = _collected.get()
    if collected is not None:
        collected.append(Call(kernel, arguments, named, choices))
        return

    if choices is not NO_CHOICES:
        named |= choose(Call(kernel, arguments, named, choices))
    compiled = kernel[(programs,)](*arguments, **named)

    recorded = _recorded.get()
    if recorded is not None:
        # A compiled kernel takes all its arguments by position. The interpreter compiles none.
        others = [named[name] for name in kernel.arg_names[len(arguments) :]]
        recorded.append(Launch(compiled or kernel, (programs, 1, 1), [*arguments, *others]))


def calls_of(work: Callable[[], object]) -> list[Call]:
    """Return the calls that `work()` would launch. Nothing is launched."""
    calls: list[Call] = []
    token = _collected.set(calls)
    try:
        work()
    finally:
        _collected.reset(token)
    return calls


def run(key: Hashable, given: Sequence[Any], work: Callable[[], Results]) -> Results:
    """Return `work()`, by a replay if it has been recorded.

    Args:
        key: All that the work depends on, besides what is given.
        given: The work's tensors and numbers, any of which may be None. The tensors are
            contiguous, and on the current device. The first value is a tensor. The last is the
            tape, and the work may take views of no other. A number must be a float, since a script
            knows it by its identity, which a small integer shares with every equal constant.
        work: A pass that only allocates tensors and calls `launch`.
    """
    pick_tensors = _tensor_picker(*map(type, given))
    tensors = pick_tensors(given)
    addresses = list(map(Tensor.data_ptr, tensors))
    # Triton compiles a kernel for each device, for which values are tensors or None, and for each
    # tensor's dtype and alignment.
    dtypes = map(_dtype_of, tensors)
    alignments = map(gcd, addresses, repeat(POINTER_ALIGNMENT))
    history = _history(key, given[0].device, pick_tensors, *dtypes, *alignments)
    if history.script is not None:
        return history.script(given, tensors, addresses)

    if not history.has_run or _has_duplicates(given):
        history.has_run = True
        return work()

    launches: list[Launch] = []
    token = _recorded.set(launches)
    try:
        results = work()
    finally:
        _recorded.reset(token)
    history.script = Script(launches, given, results)
    return results


@dataclass
class _History:
    """What is known from the earlier calls of one pass."""

    has_run: bool = False
    script: Script | None = None


@lru_cache(maxsize=1024)
def _history(*key: Hashable) -> _History:
    return _History()


@cache
def _tensor_picker(*types: type) -> Picker:
    """Return what picks the tensors from values of these types. No other types get this object."""
    return picker([index for index, each in enumerate(types) if issubclass(each, Tensor)])


def _has_duplicates(given: Sequence[Any]) -> bool:
    """Return whether an object is given twice. A script could not tell its two roles apart."""
    identities = [id(value) for value in given if value is not None]
    return len(set(identities)) < len(identities)
