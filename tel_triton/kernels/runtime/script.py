"""A recorded pass, which can be run again on other tensors.

A script keeps no tensor. Each time that it runs, it builds one list of *values*, and each launch
picks its arguments from that list by index:

    what is given | the results | the arena | constants, views and tuples, in any order
    ---------------- the bases -------------

The *arena* is one allocation that holds all of the pass's scratch. A *view* is a stretch of the
tape, of a result or of the arena. A *tuple* is an argument that is made of other values.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .device import current_stream, takes_addresses
from .jit import round_up

# Each scratch buffer starts at a multiple of this many bytes in the arena.
ARENA_ALIGNMENT = 256

Results = Sequence[Tensor | None]
# It picks a tuple of arguments from the values.
Picker = Callable[[Sequence[Any]], Any]


class Launch(NamedTuple):
    """One launch, as it was made.

    Attributes:
        kernel: The compiled kernel, or in Triton's interpreter the function.
        grid: Its programs.
        arguments: All of its arguments, in order.
    """

    kernel: Any
    grid: tuple[int, int, int]
    arguments: list[Any]


class View(NamedTuple):
    """A stretch of one of the bases.

    Attributes:
        base: The base's index among the values.
        start_bytes: Where the view starts in it.
        dtype: The view's dtype.
        size: The elements from its first to its last.
    """

    base: int
    start_bytes: int
    dtype: torch.dtype
    size: int

    def of(self, bases: Sequence[Any]) -> Tensor:
        """Return the view as a flat tensor, which is all that a kernel needs."""
        whole = bases[self.base].view(self.dtype)
        start = whole.storage_offset() + self.start_bytes // self.dtype.itemsize
        return whole.as_strided((self.size,), (1,), start)


class Script:
    """The launches of one pass, with each tensor replaced by its place among the values.

    Args:
        launches: What the pass launched.
        given: What it was given, as in `replay.run`.
        results: What it returned.
    """

    def __init__(self, launches: list[Launch], given: Sequence[Any], results: Results) -> None:
        table = _ValueTable(given, results)
        self.launches = [
            (kernel, grid, table.picker_for(arguments)) for kernel, grid, arguments in launches
        ]
        self.result_types = [
            None if result is None else (result.shape, result.dtype) for result in results
        ]
        self.arena_bytes = table.arena_bytes
        self.constants = table.constants
        self.views = table.views
        self.tuples = table.tuples

    def __call__(self, given: Sequence[Any]) -> Results:
        """Allocate new results, and launch the kernels on what is given this time."""
        allocate = given[0].new_empty
        results = [
            None if shape_dtype is None else allocate(shape_dtype[0], dtype=shape_dtype[1])
            for shape_dtype in self.result_types
        ]
        bases: list[Any] = [*given, *results, allocate(self.arena_bytes, dtype=torch.uint8)]

        options = {}
        if takes_addresses(given[0]):
            # A view is just an address here. Making tensors would take longer than the launches.
            values: list[Any] = [
                base.data_ptr() if isinstance(base, Tensor) else base for base in bases
            ]
            values += self.constants
            for (base_index, start_bytes, _, _), index in self.views.items():
                values[index] = values[base_index] + start_bytes
            options["stream"] = current_stream()
        else:
            values = bases + self.constants
            for view, index in self.views.items():
                values[index] = view.of(bases)
        for index, pick in self.tuples.items():
            values[index] = pick(values)

        for kernel, grid, pick in self.launches:
            kernel[grid](*pick(values), **options)
        return results


class _ValueTable:
    """Gives each argument of the recorded launches its index among a script's values.

    Attributes:
        arena_bytes: The size of the arena.
        constants: The values after the bases, with None in the place of each view and tuple.
        views: The index of each view.
        tuples: For the index of each tuple, what picks its items.
    """

    def __init__(self, given: Sequence[Any], results: Results) -> None:
        self.arena_bytes = 0
        self.constants: list[Any] = []
        self.views: dict[View, int] = {}
        self.tuples: dict[int, Picker] = {}

        bases = [*given, *results]
        self._arena_index = len(bases)
        self._index_by_id = {
            id(base): index for index, base in enumerate(bases) if base is not None
        }

        # For each storage that may be viewed: its base's index, and the address of that base.
        self._base_by_storage: dict[int, tuple[int, int]] = {}
        input_storages = set()
        tape_index = len(given) - 1
        for index, base in enumerate(bases):
            if not isinstance(base, Tensor):
                continue
            storage = base.untyped_storage().data_ptr()
            if index < tape_index:
                input_storages.add(storage)
            else:
                self._base_by_storage[storage] = (index, base.data_ptr())
        self._unviewable_storages = input_storages - self._base_by_storage.keys()

    def picker_for(self, arguments: Sequence[Any]) -> Picker:
        """Return a function that picks these arguments from the values."""
        return itemgetter(*[self._index_of(argument) for argument in arguments])

    def _index_of(self, value: Any) -> int:
        if id(value) in self._index_by_id:
            return self._index_by_id[id(value)]

        if isinstance(value, Tensor):
            view = self._view_of(value)
            if view not in self.views:
                self.views[view] = self._append(None)
            return self.views[view]

        if isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
            index = self._append(None)
            self.tuples[index] = self.picker_for(value)
            return index

        return self._append(value)

    def _append(self, constant: Any) -> int:
        self.constants.append(constant)
        return self._arena_index + len(self.constants)

    def _view_of(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        assert address not in self._unviewable_storages, (
            "a pass must launch on what it is given, and not on a view"
        )
        if address not in self._base_by_storage:
            # This is scratch. It goes at the end of the arena, as if the arena had started earlier.
            self._base_by_storage[address] = (self._arena_index, address - self.arena_bytes)
            self.arena_bytes += round_up(storage.nbytes(), ARENA_ALIGNMENT)

        base, base_address = self._base_by_storage[address]
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        last_element = sum((size - 1) * stride for size, stride in axes)
        return View(base, tensor.data_ptr() - base_address, tensor.dtype, last_element + 1)
