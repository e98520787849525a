"""A recorded pass, which can be run again on other tensors.

A script keeps no tensor. Its *bases* are the tensors that it is given, the results, and the
*arena*, one allocation that holds all of the pass's scratch. Each tensor that a kernel takes is a
*view*: the whole of a base, or a stretch of the tape, of a result or of the arena.

Each time that a script runs, it builds one list of *values*, and each launch picks its arguments
from that list by index:

    a pointer for each view | what is given | the stream | constants and tuples, in any order

A *tuple* is an argument that is made of other values.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import add, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.compiler import CompiledKernel

from .device import has_launch_hooks, stream_getter, takes_addresses
from .jit import round_up

# Each scratch buffer starts at a multiple of this many bytes in the arena.
ARENA_ALIGNMENT = 256

Results = Sequence[Tensor | None]
# It picks a tuple of items from a sequence.
Picker = Callable[[Sequence[Any]], tuple[Any, ...]]

# What stands for the current stream among a launch's arguments.
_STREAM = object()


def picker(indices: Sequence[int]) -> Picker:
    """Return a function that picks these items. Unlike `itemgetter`, it always gives a tuple."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return lambda items: tuple(items[index] for index in indices)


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

    def for_launcher(self) -> list[Any]:
        """Return what `kernel[grid]` would pass to the compiled kernel's launcher, `kernel.run`.

        Calling the launcher directly is what Inductor does too. It still allocates any scratch that
        the compiler asked for. The three Nones are the hooks' argument, and the two hooks.
        """
        kernel, grid, arguments = self
        no_hooks = (None, None, None)
        return [*grid, _STREAM, kernel.function, kernel.packed_metadata, *no_hooks, *arguments]


class View(NamedTuple):
    """A stretch of one of the bases.

    Attributes:
        base: The base's index.
        start_bytes: Where the view starts in it.
        dtype: The view's dtype.
        size: The elements from its first to its last.
    """

    base: int
    start_bytes: int
    dtype: torch.dtype
    size: int

    def of(self, base: Tensor) -> Tensor:
        """Return the view of its base as a flat tensor, which is all that a kernel needs."""
        whole = base.view(self.dtype)
        start = whole.storage_offset() + self.start_bytes // self.dtype.itemsize
        return whole.as_strided((self.size,), (1,), start)


class Script:
    """The launches of one pass, with each tensor replaced by its place among the values.

    It calls each compiled kernel's launcher directly, unless a profiler has set Triton's hooks.

    Args:
        launches: What the pass launched, on the current device.
        given: What it was given, as in `replay.run`.
        results: What it returned.
    """

    def __init__(self, launches: list[Launch], given: Sequence[Any], results: Results) -> None:
        bases = _Bases(given, results)
        table = _ValueTable(launches, given, bases)

        # This list also keeps the kernels loaded.
        self.launches = [
            (kernel, grid, table.picker_for(arguments)) for kernel, grid, arguments in launches
        ]
        self.direct_launches = None
        if all(isinstance(launch.kernel, CompiledKernel) for launch in launches):
            self.direct_launches = [
                (launch.kernel.run, table.picker_for(launch.for_launcher())) for launch in launches
            ]
        self.constants = table.constants
        self.tuples = table.tuples

        self.views = table.views
        self.pick_bases = picker([view.base for view in self.views])
        self.starts = [view.start_bytes for view in self.views]

        self.allocations = bases.allocations()
        self.pick_results = picker(bases.result_places)
        self.current_stream = stream_getter()

    def __call__(
        self, given: Sequence[Any], tensors: Sequence[Tensor], addresses: Sequence[int]
    ) -> Results:
        """Allocate new results, and launch the kernels on what is given this time.

        Args:
            given: As in `replay.run`.
            tensors: Those of the given values that are tensors.
            addresses: Their `data_ptr`, which the caller has at hand.
        """
        x = given[0]
        allocated = [x.new_empty(shape, dtype=dtype) for shape, dtype in self.allocations]

        pointers: Iterable[Any]
        if takes_addresses(x):
            # Making tensors of the views would take longer than the launches.
            base_addresses = [*addresses, *map(Tensor.data_ptr, allocated)]
            pointers = map(add, self.pick_bases(base_addresses), self.starts)
        else:
            pointers = map(View.of, self.views, self.pick_bases([*tensors, *allocated]))
        values = [*pointers, *given, self.current_stream(), *self.constants]
        for index, pick in self.tuples:
            values[index] = pick(values)

        if self.direct_launches is None or has_launch_hooks():
            for kernel, grid, pick in self.launches:
                kernel[grid](*pick(values))
        else:
            for launcher, pick in self.direct_launches:
                launcher(*pick(values))
        return self.pick_results([*allocated, None])


class _Bases:
    """Finds each tensor of the recorded launches in one of the bases, and lays out the arena.

    Attributes:
        result_places: For each result, its index among the allocations, or -1 if it is None.
    """

    def __init__(self, given: Sequence[Any], results: Results) -> None:
        self._results: list[Tensor] = []
        self.result_places: list[int] = []
        for result in results:
            self.result_places.append(-1 if result is None else len(self._results))
            if result is not None:
                self._results.append(result)

        bases = [value for value in given if isinstance(value, Tensor)] + self._results
        self._index_by_id = {id(base): index for index, base in enumerate(bases)}
        self._arena_index = len(bases)
        self._arena_bytes = 0

        # For each storage that may be viewed: its base's index, and the address of that base.
        self._base_by_storage: dict[int, tuple[int, int]] = {}
        *inputs, tape = given
        for base in [tape, *self._results]:
            if isinstance(base, Tensor):
                index = self._index_by_id[id(base)]
                self._base_by_storage[_storage_of(base)] = (index, base.data_ptr())
        # Inputs may share a storage in one call and not in the next.
        input_storages = {_storage_of(value) for value in inputs if isinstance(value, Tensor)}
        self._unviewable_storages = input_storages - self._base_by_storage.keys()

    def allocations(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Return the shape and dtype of each result, and then of the arena if a view is in it."""
        # PyTorch parses a tuple in less than half the time that it takes over a `torch.Size`.
        allocations = [(tuple(result.shape), result.dtype) for result in self._results]
        if any(base == self._arena_index for base, _ in self._base_by_storage.values()):
            allocations.append(((self._arena_bytes,), torch.uint8))
        return allocations

    def view_of(self, tensor: Tensor) -> View:
        """Return where a tensor is. One that is in no other base gets a place in the arena."""
        if id(tensor) in self._index_by_id:
            return View(self._index_by_id[id(tensor)], 0, tensor.dtype, tensor.numel())

        storage = _storage_of(tensor)
        assert storage not in self._unviewable_storages, (
            "a pass must launch on what it is given, and not on a view"
        )
        if storage not in self._base_by_storage:
            # This is scratch. It goes at the end of the arena, as if the arena had started earlier.
            self._base_by_storage[storage] = (self._arena_index, storage - self._arena_bytes)
            self._arena_bytes += round_up(tensor.untyped_storage().nbytes(), ARENA_ALIGNMENT)

        base, base_address = self._base_by_storage[storage]
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        last_element = sum((size - 1) * stride for size, stride in axes)
        return View(base, tensor.data_ptr() - base_address, tensor.dtype, last_element + 1)


class _ValueTable:
    """Gives each argument of the recorded launches its index among a script's values.

    Attributes:
        views: Each view once, in the order of their pointers.
        constants: The values after the stream, with None in the place of each tuple.
        tuples: Each tuple's index, with what picks its items.
    """

    def __init__(self, launches: list[Launch], given: Sequence[Any], bases: _Bases) -> None:
        self.constants: list[Any] = []
        self.tuples: list[tuple[int, Picker]] = []
        self._index_by_id: dict[int, int] = {}

        index_by_view: dict[View, int] = {}
        for launch in launches:
            for tensor in _tensors_in(launch.arguments):
                view = bases.view_of(tensor)
                self._index_by_id[id(tensor)] = index_by_view.setdefault(view, len(index_by_view))
        self.views = list(index_by_view)

        for index, value in enumerate([*given, _STREAM], start=len(self.views)):
            if value is not None and not isinstance(value, Tensor):
                self._index_by_id[id(value)] = index
        self._first_constant = len(self.views) + len(given) + 1

    def picker_for(self, arguments: Sequence[Any]) -> Picker:
        """Return a function that picks these arguments from the values."""
        return picker([self._index_of(argument) for argument in arguments])

    def _index_of(self, value: Any) -> int:
        if id(value) in self._index_by_id:
            return self._index_by_id[id(value)]

        index = self._first_constant + len(self.constants)
        if isinstance(value, tuple) and any(True for _ in _tensors_in(value)):
            self.constants.append(None)
            self.tuples.append((index, self.picker_for(value)))
        else:
            self.constants.append(value)
        # The launches and the constants keep every value alive, so no identity is used twice.
        self._index_by_id[id(value)] = index
        return index


def _tensors_in(arguments: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among some arguments, and inside their tuples."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, tuple):
            yield from _tensors_in(argument)


def _storage_of(tensor: Tensor) -> int:
    """Return the address of a tensor's storage."""
    return tensor.untyped_storage().data_ptr()
