"""The gamma that a forward pass had, for when activation checkpointing runs it again during backward.

Autograd numbers its nodes in the order in which it makes them. So each change of gamma is filed under the next
number, and the node that asks for a recomputation tells by its own number which gamma was in force:

    nodes 0-9: batch A | gamma 1 -> 0.5 | nodes 10-19: batch B | gamma 0.5 -> 0.2
    changes = [(10, 1), (20, 0.5)]: node 7 gets 1, node 12 gets 0.5, and node 25 the present 0.2.

A CUDA graph's replay runs no Python, so it files no change and makes no node. A call that a graph records therefore
copies gamma as part of the graph, and a recomputation that a graph records reads that snapshot.
"""

from collections import deque
from threading import get_ident
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._ops import torch_internals
from ..checks import is_capturing

MOST_CHANGES = 256  # between a forward pass and its backward
UNNUMBERED = float("inf")


class Snapshot(NamedTuple):
    """The gamma of one call."""

    node: int  # the number of the call's first node
    gamma: Tensor | None  # None stands for all the calls that have been forgotten


class History:
    def __init__(self) -> None:
        self.changes: deque[tuple[float, Tensor | None]] = (
            deque()
        )  # (next node, gamma before it, if still known)
        self.thread: int | None = (
            None  # each thread numbers its nodes apart, and the changes use this one's
        )
        self.is_used = False  # whether there has been a call since the last change
        self.is_in_flight = (
            False  # whether a call since the last recomputation may yet be recomputed
        )
        self.changed_in_flight = False
        self.is_lost = (
            False  # whether the changes that such a call needs were numbered by another thread
        )
        self.serves_compiled_code = False
        self.snapshots: deque[Snapshot] = deque()
        self.is_set_by_graph = (
            False  # whether a CUDA graph has recorded a change, which any replay may repeat
        )
        self.recomputing: tuple[torch_internals.Backward, Tensor] | None = (
            None  # the latest in the running backward, and its gamma
        )

    def record_change(self, gamma: Tensor) -> None:
        """Call this before gamma is overwritten."""
        self.is_set_by_graph |= is_capturing(gamma)
        if self.is_used:
            if self.thread != get_ident():
                self.thread = None
            self.changes.append(
                (torch_internals.next_node() if self.thread else UNNUMBERED, gamma.detach().clone())
            )
            if len(self.changes) > MOST_CHANGES + 1:
                self.changes.popleft()
                self.changes[0] = self.changes[0][0], None
            self.is_used, self.changed_in_flight = False, self.is_in_flight
        # A checkpointed function that sets gamma itself gets what it sets. A hook runs with gradients off.
        if torch.is_grad_enabled() and (backward := torch_internals.running_backward()):
            self._remember(backward, gamma)

    def in_force(self, gamma: Tensor) -> Tensor:
        if backward := torch_internals.running_backward():
            return self._recall(backward, gamma)
        if self.thread != get_ident():
            self.is_lost |= self.changed_in_flight
            self.thread = get_ident()
            self.changes.clear()
            self.snapshots.clear()
        self.is_used, self.recomputing = True, None
        self.is_in_flight |= torch_internals.may_be_recomputed()
        if self._needs_snapshots(gamma) and torch_internals.may_be_recomputed():
            self._take_snapshot(gamma)
        return gamma

    def _needs_snapshots(self, gamma: Tensor) -> bool:
        return self.is_set_by_graph or is_capturing(gamma)

    def _take_snapshot(self, gamma: Tensor) -> None:
        node = torch_internals.next_node()
        if (
            not torch.is_grad_enabled()
        ):  # the call is inside an autograd Function, whose node has already been made
            node -= 1
        self.snapshots.append(Snapshot(node, gamma.detach().clone()))
        if len(self.snapshots) > MOST_CHANGES + 1:
            self.snapshots.popleft()
            self.snapshots[0] = Snapshot(self.snapshots[0].node, None)

    def _snapshot_for(self, node: int) -> Snapshot | None:
        """A reentrant checkpoint's node comes before its calls. Any other node that asks comes after them."""
        if torch_internals.is_in_reentrant_checkpoint():
            return next((each for each in self.snapshots if each.node >= node), None)
        return next(
            (each for each in reversed(self.snapshots) if each.node <= node or each.gamma is None),
            None,
        )

    def _gamma_at(self, node: int, present: Tensor) -> Tensor | None:
        if self._needs_snapshots(present) and (snapshot := self._snapshot_for(node)):
            return snapshot.gamma
        gamma: Tensor | None = present
        for next_node, before in reversed(self.changes):
            if next_node <= node:
                break
            gamma = before
            if next_node == UNNUMBERED:
                break
        return gamma

    def _recall(self, backward: torch_internals.Backward, present: Tensor) -> Tensor:
        # Nested checkpoints start a backward of their own, over nodes that the outer recomputation has just made.
        if self.recomputing and (
            self.recomputing[0] == backward or self.recomputing[0].task != backward.task
        ):
            return self.recomputing[1]
        gamma = self._gamma_at(backward.node, present)
        if gamma is None and self._needs_snapshots(present):
            raise RuntimeError(
                f"with CUDA graphs, a checkpointed forward pass and its backward can be at most {MOST_CHANGES} calls "
                "of the layer apart. The gamma that this pass had is no longer known"
            )
        is_lost = self.is_lost
        self.is_in_flight = self.changed_in_flight = self.is_lost = False
        if gamma is None or is_lost:
            cause = (
                "while several threads used the layer"
                if is_lost
                else f"more than {MOST_CHANGES} times"
            )
            raise RuntimeError(
                f"gamma was set {cause} between a checkpointed forward pass and its backward, so the value that the "
                "pass had is not known. Set gamma after backward instead"
            )
        self._remember(backward, gamma)
        return gamma

    def _remember(self, backward: torch_internals.Backward, gamma: Tensor) -> None:
        if self.recomputing is None:
            torch_internals.after_backward(lambda: setattr(self, "recomputing", None))
        elif self.recomputing[0].task != backward.task:
            backward = self.recomputing[0]
        self.recomputing = backward, gamma


# By storage, since compiled code knows no more of a layer than its tensors. Copies and pickles start afresh.
_histories: WeakKeyDictionary[torch.UntypedStorage, History] = WeakKeyDictionary()


def history_of(gamma: Tensor) -> History:
    try:
        storage = gamma.untyped_storage()
    except (
        NotImplementedError
    ):  # a transform's stand-in for gamma has no storage, and lasts for one call
        return History()
    return _histories.get(storage) or _histories.setdefault(storage, History())


def pass_on_history(gamma: Tensor, successor: Tensor) -> None:
    _histories[successor.untyped_storage()] = history_of(gamma)


def gamma_in_force(gamma: Tensor) -> Tensor:
    """`gamma` itself, unless this call repeats an earlier one that had another value."""
    if not torch.compiler.is_compiling():
        return history_of(gamma).in_force(gamma)
    return gamma if _cannot_ask(gamma) else torch.ops.tel_triton.gamma_in_force(gamma)


def change_gamma(gamma: Tensor, value: float | Tensor) -> float | Tensor:
    """Returns the value in a form that can be kept. What a compiled CUDA graph computes lasts only until its replay."""
    if not torch.compiler.is_compiling():
        (history := history_of(gamma)).record_change(gamma)
        # A compiled backward may ask for gamma again, and autograd would refuse it one that it saw change.
        (gamma.data if history.serves_compiled_code else gamma).fill_(value)
        return value
    new_gamma = torch.ones_like(gamma) * value
    if not _cannot_ask(gamma):
        new_gamma = torch.ops.tel_triton.record_change(
            gamma, new_gamma
        )  # it runs outside the graphs and their pool
    gamma.view(1).copy_(
        new_gamma
    )  # PyTorch 2.13 compiles away a write to a 0-d float64 tensor on the CPU
    if isinstance(value, Tensor) and value.device == gamma.device:
        return new_gamma
    return value


# Compiled code runs none of the layer's Python, so it reaches the history through operators.


def _cannot_ask(gamma: Tensor) -> bool:
    return torch_internals.is_exporting() or torch_internals.is_transformed() or gamma.requires_grad


def _gamma_in_force(gamma: Tensor) -> Tensor:
    (history := history_of(gamma)).serves_compiled_code = True
    return history.in_force(gamma).clone()


def _record_change(gamma: Tensor, value: Tensor) -> Tensor:
    history_of(gamma).record_change(gamma)
    return value.clone()  # a compiler drops an operator whose result is not used


# A CUDA graph's replay would skip their bookkeeping, so mode="reduce-overhead" must leave them out of its graphs.
_RUNS_PYTHON = (torch.Tag.cudagraph_unsafe,)

torch.library.define("tel_triton::gamma_in_force", "(Tensor gamma) -> Tensor", tags=_RUNS_PYTHON)
torch.library.impl("tel_triton::gamma_in_force", "default", _gamma_in_force)
torch.library.register_fake("tel_triton::gamma_in_force", lambda gamma: torch.empty_like(gamma))
torch.library.define(
    "tel_triton::record_change", "(Tensor gamma, Tensor value) -> Tensor", tags=_RUNS_PYTHON
)
torch.library.impl("tel_triton::record_change", "default", _record_change)
torch.library.register_fake(
    "tel_triton::record_change", lambda gamma, value: torch.empty_like(value)
)
