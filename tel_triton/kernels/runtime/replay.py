"""Launching a pass again without its Python, which would otherwise take longer than the GPU does.

A pass that only allocates and launches does so alike for any tensors of one job. So its launches are noted once, with
each tensor as a place in an argument, in a result, or in one arena for all the rest.
"""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .compiler import NO_CHOICES, Call, Choices, choose, gpu_options
from .device import current_stream, takes_addresses

Results = Sequence[Tensor | None]


class Launch(NamedTuple):
    kernel: Any  # compiled, unless Triton interprets
    grid: tuple[int, int, int]
    arguments: list[Any]


_noted: ContextVar[list[Launch] | None] = ContextVar("noted", default=None)
_collected: ContextVar[list[Call] | None] = ContextVar("collected", default=None)


def launch(
    kernel: Any, programs: int, *arguments: Any, choices: Choices = NO_CHOICES, **named: Any
) -> None:
    """Launch a one-dimensional grid, with the first of the choices that fits the card."""
    named |= gpu_options(kernel)
    if (collected := _collected.get()) is not None:
        collected.append(Call(kernel, arguments, named, choices))
        return
    if choices is not NO_CHOICES:
        named |= choose(Call(kernel, arguments, named, choices))
    compiled = kernel[(programs,)](*arguments, **named)
    if (noted := _noted.get()) is not None:
        rest = [named[name] for name in kernel.arg_names[len(arguments) :]]
        noted.append(Launch(compiled or kernel, (programs, 1, 1), [*arguments, *rest]))


def calls_of(work: Callable[[], object]) -> list[Call]:
    """What `work()` would launch. Nothing is launched."""
    calls: list[Call] = []
    token = _collected.set(calls)
    try:
        work()
    finally:
        _collected.reset(token)
    return calls


def run(key: Hashable, given: Sequence[Any], work: Callable[[], Results]) -> Results:
    """`work()`, which must depend on nothing but the key and what is given: a tensor first, and the tape last."""
    kinds = [
        (each.dtype, each.data_ptr() % 16) if isinstance(each, Tensor) else each is None
        for each in given
    ]
    history = _history(key, *kinds)
    if len(history) > 1:
        return history[-1](given)
    objects = [id(each) for each in given if each is not None]
    if not history or len(set(objects)) < len(
        objects
    ):  # noting takes time, and some jobs come only once
        history[:1] = [None]
        return work()
    noted: list[Launch] = []
    token = _noted.set(noted)
    try:
        results = work()
    finally:
        _noted.reset(token)
    history.append(Script(noted, given, results))
    return results


@lru_cache(maxsize=1024)
def _history(*key: Hashable) -> list[Any]:
    """Empty for a new job. It gets None on the first call, and a `Script` on the second."""
    return []


class View(NamedTuple):
    base: int  # the index of a value
    start: int  # in bytes
    dtype: torch.dtype
    size: int

    def of(self, tensors: Sequence[Any]) -> Tensor:
        whole = tensors[self.base].view(self.dtype)
        return whole.as_strided(
            (self.size,), (1,), whole.storage_offset() + self.start // self.dtype.itemsize
        )


class Script:
    """It keeps no tensor. Its values are what is given, the results, the arena, views, constants and tuples."""

    def __init__(self, launches: list[Launch], given: Sequence[Any], results: Results) -> None:
        self.results = [None if each is None else (each.shape, each.dtype) for each in results]
        self.arena_bytes = 0
        self.extras: list[Any] = []
        self.views: dict[View, int] = {}  # the index of each, as of each tuple
        self.tuples: dict[int, Callable[..., Any]] = {}
        bases = [*given, *results]
        known = {id(each): index for index, each in enumerate(bases) if each is not None}
        starts = {  # by storage: the base, and the address at which that starts
            each.untyped_storage().data_ptr(): (index, each.data_ptr())
            for index, each in enumerate(bases)
            if index >= len(given) - 1 and each is not None
        }
        foreign = {
            each.untyped_storage().data_ptr() for each in given[:-1] if isinstance(each, Tensor)
        } - set(starts)

        def add(constant: Any = None) -> int:
            self.extras.append(constant)
            return len(bases) + len(self.extras)

        def index_of(value: Any) -> int:
            if id(value) in known:
                return known[id(value)]
            if not isinstance(value, Tensor):
                return add(value)
            storage = value.untyped_storage()
            assert storage.data_ptr() not in foreign, (
                "a pass must launch on what it is given, and not on a view"
            )
            if storage.data_ptr() not in starts:
                starts[storage.data_ptr()] = len(bases), storage.data_ptr() - self.arena_bytes
                self.arena_bytes += -(-storage.nbytes() // 256) * 256
            base, start = starts[storage.data_ptr()]
            size = 1 + sum(
                (size - 1) * stride
                for size, stride in zip(value.shape, value.stride(), strict=True)
            )
            return self.views.setdefault(
                View(base, value.data_ptr() - start, value.dtype, size), add()
            )

        def argument(
            value: Any,
        ) -> int:  # not by recursion, whose cycle would keep the tensors alive
            if not (isinstance(value, tuple) and any(isinstance(each, Tensor) for each in value)):
                return index_of(value)
            self.tuples[index := add()] = itemgetter(*map(index_of, value))
            return index

        self.launches = [
            (kernel, grid, itemgetter(*map(argument, arguments)))
            for kernel, grid, arguments in launches
        ]

    def __call__(self, given: Sequence[Any]) -> Results:
        allocate = given[0].new_empty
        results = [
            None if each is None else allocate(each[0], dtype=each[1]) for each in self.results
        ]
        bases: list[Any] = [*given, *results, allocate(self.arena_bytes, dtype=torch.uint8)]
        options = {}
        if takes_addresses(given[0]):  # making the views would take longer than all the launches
            values: list[Any] = [
                each.data_ptr() if isinstance(each, Tensor) else each for each in bases
            ] + self.extras
            for (base, start, _, _), index in self.views.items():
                values[index] = values[base] + start
            options["stream"] = current_stream()
        else:
            values = bases + self.extras
            for view, index in self.views.items():
                values[index] = view.of(bases)
        for index, pick in self.tuples.items():
            values[index] = pick(values)
        for kernel, grid, pick in self.launches:
            kernel[grid](*pick(values), **options)
        return results
