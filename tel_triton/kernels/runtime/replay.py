"""Launches kernels, and replays a pass without its Python, which takes longer than the GPU does.

A pass that only allocates and launches does the same for any tensors of one job. So `run` lets its
first call go by, since recording takes time and some jobs come only once. It records the second
call's launches as a `Script`, and from the third call on it runs only the script.

Every kernel is launched through `launch`, which is how a pass can be recorded.
"""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import Tensor

from .compiler import NO_CHOICES, Call, Choices, choose, gpu_options
from .script import Launch, Results, Script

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
        given: The work's tensors and numbers, any of which may be None. The first is a tensor, on
            the device of the results. The last is the tape, and the work may take views of no
            other.
        work: A pass that only allocates tensors and calls `launch`.
    """
    # Triton compiles a kernel for each pointer's dtype and alignment, and for which are None.
    signature = [
        (value.dtype, value.data_ptr() % 16) if isinstance(value, Tensor) else value is None
        for value in given
    ]
    history = _history(key, *signature)
    if history.script is not None:
        return history.script(given)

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


def _has_duplicates(given: Sequence[Any]) -> bool:
    """Return whether an object is given twice. A script could not tell its two roles apart."""
    identities = [id(value) for value in given if value is not None]
    return len(set(identities)) < len(identities)
