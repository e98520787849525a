"""Giving a recomputed forward pass the gamma that it first had.

The problem
-----------
Activation checkpointing throws away a forward pass's activations, and runs the pass again during
backward. Gamma changes in place, and a schedule may change it between the two runs:

    loss_a = checkpoint(layer, a)    # gamma is 1
    layer.gamma = 0.5
    loss_b = checkpoint(layer, b)    # gamma is 0.5
    layer.gamma = 0.2
    (loss_a + loss_b).backward()     # calls layer(b) and layer(a) again

If the repeated calls read the present 0.2, the gradients would be wrong, with no error. They need
0.5 and 1. But checkpointing does not tell the layer which of its calls is being repeated.

The mechanism
-------------
Autograd numbers its nodes in the order in which it makes them, so those numbers serve as a clock.
(In this file a "node" is always autograd's, and never a tree's.)

1. Before gamma is overwritten, `change_gamma` logs the old value, with the number that the next
   node will get. If the passes above make ten nodes each:

       time ->   nodes 0-9 (a)  |  gamma 1 -> 0.5  |  nodes 10-19 (b)  |  gamma 0.5 -> 0.2
       log                         Change(10, 1)                          Change(20, 0.5)

2. Every call of the layer gets its gamma from `gamma_in_force`. Outside backward, that is the
   present value.

3. A call during backward is a recomputation. Autograd is then running a node that the original pass
   made, and that node's number dates the pass. Undoing every change that was logged after the node
   gives the pass's gamma: 1 for node 7, 0.5 for node 12, and the present 0.2 for node 25.

Two cases raise an error, since the answer is not known. The log keeps only the last MAX_CHANGES
values. And each thread numbers its nodes separately, so the log starts again when another thread
makes a call that may be recomputed.

Steering
--------
With `target_leaves`, each call moves gamma. So gamma changes in the middle of a pass, whose calls
all have different values, and no one node can date them. Such a layer instead finds the checkpoints
that a call is inside, and lists the call's gamma under each. A recomputation makes the same calls
in the same order, and reads its checkpoint's list from the start. The list goes with the
checkpoint, so it needs no limit, and threads do not matter.

CUDA graphs
-----------
A graph's replay runs no Python, so it logs no change and makes no node, and the log cannot date it.
Instead, a call that is being captured takes a *snapshot*: a copy of gamma, made by a kernel in the
graph, which every replay therefore refreshes. The recomputation, when it is captured in its turn,
finds that snapshot by the node's number and reads it in place of gamma.

A graph may also contain a change of gamma, which any replay then repeats without logging it. Once
such a change has been captured, eager calls take snapshots too.

torch.compile
-------------
Compiled code runs none of the layer's Python either. It reaches the history through the two
operators at the end of this file.
"""

import threading
from collections import deque
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, finalize

import torch
from torch import Tensor

from .._ops import torch_internals
from ..checks import check_gamma, is_capturing

# How many changes, or snapshots, may lie between a forward pass and its recomputation.
MAX_CHANGES = 256

# The number of a change that was made in another thread than the calls. Such a change is always the
# last in the log, and comes after every pass that the log covers.
UNNUMBERED = float("inf")


class _ThisThread(threading.local):
    """`token` is a different object in each thread.

    `threading.get_ident` would not do. A new thread may get the identifier of one that has ended,
    but numbers its nodes from 0 again.
    """

    def __init__(self) -> None:
        self.token = object()


_this_thread = _ThisThread()


class Change(NamedTuple):
    """One change of gamma.

    Attributes:
        next_node: the number of the first node that was made after the change, or UNNUMBERED.
        old_gamma: the value before it. In the oldest entry of a full log, None means forgotten.
    """

    next_node: float
    old_gamma: Tensor | None


class Snapshot(NamedTuple):
    """The gamma of one call, for use with CUDA graphs.

    Attributes:
        first_node: the number of the call's first node.
        gamma: a copy. In the oldest entry of a full log, None stands for all the forgotten calls.
    """

    first_node: int
    gamma: Tensor | None


class Recomputation(NamedTuple):
    """A pass that is being repeated.

    Attributes:
        backward: the running backward, and the node in it that asked for the pass.
        gamma: what every call of the layer in this pass gets.
    """

    backward: torch_internals.Backward
    gamma: Tensor


class CheckpointedCalls:
    """The gamma of each call that one checkpoint made of a layer with a target, in order."""

    def __init__(self) -> None:
        self.gammas: list[Tensor] = []
        # The latest recomputation, and how many of the calls it has repeated.
        self.run: object = None
        self.num_repeated = 0

    def repeat(self, run: object) -> Tensor:
        """The gamma of the next call in this recomputation."""
        if run != self.run:
            self.run = run
            self.num_repeated = 0
        if self.num_repeated == len(self.gammas):
            raise RuntimeError(
                "a checkpointed function called a layer with target_leaves more often when it was "
                "recomputed than at first. Make it take the same path both times"
            )
        self.num_repeated += 1
        return self.gammas[self.num_repeated - 1]


class GammaHistory:
    """The earlier values of one layer's gamma."""

    def __init__(self) -> None:
        # The log, oldest first, and the token of the thread whose node numbers it uses.
        self.changes: deque[Change] = deque()
        self.thread: object | None = None
        # A value that no call has used is never needed again, so it is not logged.
        self.called_since_change = False
        # The latest recomputation in the running backward.
        self.recomputation: Recomputation | None = None

        # A recomputation must fail after this sequence: a call, a change of gamma, and then a call
        # from another thread, which clears the log. One flag records each step, and a recomputation
        # resets them all.

        # There has been a call that may yet be recomputed.
        self.has_pending_call = False
        # Gamma has changed since that call.
        self.has_pending_change = False
        # Another thread has called the layer since that change, which cleared the log.
        self.has_lost_change = False

        # The snapshots, oldest first, and whether a CUDA graph has captured a change of gamma.
        self.snapshots: deque[Snapshot] = deque()
        self.is_changed_by_graph = False

        # The calls that each live checkpoint made while the layer had a target.
        self.checkpointed: WeakKeyDictionary[object, CheckpointedCalls] = WeakKeyDictionary()

        # Whether compiled code has asked for gamma. See `change_gamma`.
        self.serves_compiled_code = False

    def record_change(self, gamma: Tensor, copy: Tensor | None = None) -> None:
        """Note that the buffer `gamma` is about to be overwritten. The caller may have a `copy`."""
        self.is_changed_by_graph |= is_capturing(gamma)

        if self.called_since_change:
            next_node: float
            if self.thread is _this_thread.token:
                next_node = torch_internals.next_node()
            else:
                # This thread's numbers say nothing about the caller's nodes. With no thread, the
                # log starts again at the next call.
                next_node = UNNUMBERED
                self.thread = None
            old_gamma = _copy_for_backward(gamma) if copy is None else copy
            self.changes.append(Change(next_node, old_gamma))
            # One entry beyond the limit stays, to mark where the forgotten values end.
            if len(self.changes) > MAX_CHANGES + 1:
                self.changes.popleft()
                self.changes[0] = Change(self.changes[0].next_node, None)
            self.called_since_change = False
            self.has_pending_change = self.has_pending_call

        # A checkpointed function may set gamma itself. When it is repeated, its later calls must
        # get what it sets, so they read the buffer. A backward hook that sets gamma is not such a
        # function, and is told apart by running with gradients off.
        if torch.is_grad_enabled():
            backward = torch_internals.running_backward()
            if backward is not None:
                self._start_recomputation(backward, gamma)

    def gamma_for_call(self, gamma: Tensor) -> Tensor:
        """Note a call of the layer, and return its gamma: the buffer `gamma`, or an old value."""
        backward = torch_internals.running_backward()
        if backward is not None:
            # The layer may have had a target during the pass, and lost it since.
            if self.checkpointed:
                return self.gamma_for_steered_call(gamma, torch_internals.enclosing_checkpoints())
            return self._gamma_for_recomputation(backward, gamma)

        may_be_recomputed = torch_internals.may_be_recomputed()
        # An evaluation in another thread leaves the log to the thread that trains.
        if self.thread is not _this_thread.token and (may_be_recomputed or self.thread is None):
            self._restart_in_this_thread()
        self.called_since_change = True
        self.recomputation = None
        self.has_pending_call |= may_be_recomputed
        if may_be_recomputed and self._needs_snapshots(gamma):
            self._take_snapshot(gamma)
        return gamma

    def gamma_for_steered_call(
        self, gamma: Tensor, checkpoints: torch_internals.Checkpoints
    ) -> Tensor:
        """As `gamma_for_call`, but the result is a copy, so the call may go on to move gamma."""
        backward = torch_internals.running_backward()
        if checkpoints.recomputed is not None and checkpoints.recomputed in self.checkpointed:
            own_gamma = self.checkpointed[checkpoints.recomputed].repeat(checkpoints.run)
            self._clear_pending()
        elif backward is None:
            own_gamma = _copy_for_backward(self.gamma_for_call(gamma))
        elif checkpoints.recomputed is None and checkpoints.has_other_hooks:
            raise RuntimeError(
                "a layer with target_leaves is being recomputed by a kind of checkpointing that it "
                "does not know. Use torch.utils.checkpoint, or a reentrant checkpoint"
            )
        else:
            # The pass was made before the layer had a target.
            own_gamma = _copy_for_backward(self._gamma_for_recomputation(backward, gamma))

        for checkpoint in checkpoints.started:
            self.checkpointed.setdefault(checkpoint, CheckpointedCalls()).gammas.append(own_gamma)
        return own_gamma

    def _clear_pending(self) -> None:
        self.has_pending_call = False
        self.has_pending_change = False
        self.has_lost_change = False

    def _restart_in_this_thread(self) -> None:
        """Forget what was numbered by another thread."""
        self.has_lost_change |= self.has_pending_change
        self.thread = _this_thread.token
        self.changes.clear()
        self.snapshots.clear()

    # Recomputation.

    def _gamma_for_recomputation(
        self, backward: torch_internals.Backward, present: Tensor
    ) -> Tensor:
        if self.recomputation is not None:
            is_same_pass = self.recomputation.backward == backward
            # A nested checkpoint starts a backward of its own, over nodes that the outer
            # recomputation has just made. Their numbers are too late to date the original pass.
            is_nested = self.recomputation.backward.task != backward.task
            if is_same_pass or is_nested:
                return self.recomputation.gamma

        gamma = self._gamma_at(backward.node, present)
        if gamma is None and self._needs_snapshots(present):
            raise RuntimeError(
                "with CUDA graphs, a checkpointed forward pass and its backward can be at most "
                f"{MAX_CHANGES} calls of the layer apart. The gamma that this pass had is no "
                "longer known"
            )

        has_lost_change = self.has_lost_change
        self._clear_pending()
        if has_lost_change:
            raise _unknown_gamma_error("while several threads used the layer")
        if gamma is None:
            raise _unknown_gamma_error(f"more than {MAX_CHANGES} times")

        self._start_recomputation(backward, gamma)
        return gamma

    def _gamma_at(self, node: int, present: Tensor) -> Tensor | None:
        """The gamma of the pass that made this node, or None if it has been forgotten."""
        if self._needs_snapshots(present):
            snapshot = self._snapshot_for(node)
            if snapshot is not None:
                return snapshot.gamma

        # Undo, newest first, the changes that came after the node.
        gamma: Tensor | None = present
        for change in reversed(self.changes):
            if change.next_node <= node:
                break
            gamma = change.old_gamma
        return gamma

    def _start_recomputation(self, backward: torch_internals.Backward, gamma: Tensor) -> None:
        """Give this gamma to the remaining calls of the pass that is being repeated."""
        if self.recomputation is None:
            self._end_recomputation_with(backward.task)
        elif self.recomputation.backward.task != backward.task:
            # A nested backward is a part of the outer recomputation.
            backward = self.recomputation.backward
        self.recomputation = Recomputation(backward, gamma)

    def _end_recomputation_with(self, task: int) -> None:
        """Once this backward is over, the next one must not be taken for a nested one."""
        callback = partial(self._end_recomputation, task)
        torch_internals.after_backward(callback)
        # If backward raises, autograd drops its callbacks without calling them.
        finalize(callback, self._end_recomputation, task)

    def _end_recomputation(self, task: int) -> None:
        if self.recomputation is not None and self.recomputation.backward.task == task:
            self.recomputation = None

    # CUDA graphs.

    def _needs_snapshots(self, gamma: Tensor) -> bool:
        return self.is_changed_by_graph or is_capturing(gamma)

    def _take_snapshot(self, gamma: Tensor) -> None:
        first_node = torch_internals.next_node()
        # With gradients off, the call is inside an autograd Function, such as a reentrant
        # checkpoint, whose node has already been made.
        if not torch.is_grad_enabled():
            first_node -= 1
        self.snapshots.append(Snapshot(first_node, gamma.detach().clone()))
        if len(self.snapshots) > MAX_CHANGES + 1:
            self.snapshots.popleft()
            self.snapshots[0] = Snapshot(self.snapshots[0].first_node, None)

    def _snapshot_for(self, node: int) -> Snapshot | None:
        """The snapshot of the pass that made this node, or None if that pass took none."""
        # A reentrant checkpoint's node is made before the calls inside it.
        if torch_internals.is_in_reentrant_checkpoint():
            for snapshot in self.snapshots:
                if snapshot.first_node >= node:
                    return snapshot
            return None

        # Any other node that asks for a recomputation is made after them.
        for snapshot in reversed(self.snapshots):
            if snapshot.first_node <= node or snapshot.gamma is None:
                return snapshot
        return None


def _copy_for_backward(gamma: Tensor) -> Tensor:
    """A copy that autograd can save, even if gamma is being set in inference mode."""
    # Entering the context takes longer than the copy.
    if not (gamma.requires_grad or torch.is_inference_mode_enabled()):
        return gamma.clone()
    with torch.inference_mode(False):
        return gamma.detach().clone()


def _unknown_gamma_error(how: str) -> RuntimeError:
    return RuntimeError(
        f"gamma was set {how} between a checkpointed forward pass and its backward, so the value "
        "that the pass had is not known. Set gamma after backward instead"
    )


# A history is found by the storage of gamma's buffer, since an operator in compiled code sees the
# layer's tensors and not the layer. A copied or unpickled layer therefore starts with none.
_histories: WeakKeyDictionary[torch.UntypedStorage, GammaHistory] = WeakKeyDictionary()


def history_of(gamma: Tensor) -> GammaHistory:
    """The history of the layer whose buffer this is."""
    try:
        storage = gamma.untyped_storage()
    except NotImplementedError:
        # Under torch.func, gamma may be a wrapper that has no storage and lasts for one call.
        return GammaHistory()
    history = _histories.get(storage)
    if history is None:
        history = _histories.setdefault(storage, GammaHistory())
    return history


# What the layer calls.


def gamma_in_force(gamma: Tensor) -> Tensor:
    """The gamma that a call of the layer must compute with.

    Args:
        gamma: the layer's 0-d buffer.

    Returns:
        Its present value, unless this call repeats an earlier one that had another.
    """
    if not torch.compiler.is_compiling():
        return history_of(gamma).gamma_for_call(gamma)
    if can_use_operators(gamma):
        return torch.ops.tel_triton.gamma_in_force(gamma)
    return gamma


def change_gamma(gamma: Tensor, value: float | Tensor) -> float | Tensor:
    """Overwrite gamma in place, and log its old value.

    Args:
        gamma: the layer's 0-d float64 buffer.
        value: a float or a 0-d tensor.

    Returns:
        `value`, in a form that is safe to keep.
    """
    if torch.compiler.is_compiling():
        return _change_gamma_in_compiled_code(gamma, value)

    history = history_of(gamma)
    history.record_change(gamma)
    if history.serves_compiled_code:
        # A compiled backward may have saved the buffer, in order to ask for gamma again. Autograd
        # refuses a saved tensor that it has seen change, and it does not see a write to `data`.
        gamma.data.fill_(value)
    else:
        gamma.fill_(value)
    return value


def is_eager(gamma: Tensor) -> bool:
    """Whether the layer is being run, and not compiled, traced or transformed."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return can_use_operators(gamma) and not torch_internals.is_traced_by_a_mode()


def pass_on_history(old_buffer: Tensor, new_buffer: Tensor) -> None:
    """Keep gamma's history when a cast or a move replaces its buffer."""
    _histories[new_buffer.untyped_storage()] = history_of(old_buffer)


# torch.compile.


def _change_gamma_in_compiled_code(gamma: Tensor, value: float | Tensor) -> float | Tensor:
    new_gamma = torch.ones_like(gamma) * value
    if can_use_operators(gamma):
        new_gamma = torch.ops.tel_triton.record_change(gamma, new_gamma)
    # The write goes through a view, since PyTorch 2.13 compiles away a write to a 0-d float64
    # tensor on the CPU.
    gamma.view(1).copy_(new_gamma)

    # Under mode="reduce-overhead", `value` may lie in a CUDA graph's memory pool, which the next
    # replay overwrites. The operator's result is allocated outside the graphs, so it lasts.
    if isinstance(value, Tensor) and value.device == gamma.device:
        return new_gamma
    return value


def can_use_operators(gamma: Tensor) -> bool:
    """The operators have no derivative or batching rule, and an exported program has no history."""
    return not (
        torch_internals.is_exporting() or torch_internals.is_transformed() or gamma.requires_grad
    )


def _gamma_in_force_operator(gamma: Tensor) -> Tensor:
    history = history_of(gamma)
    history.serves_compiled_code = True
    # An operator may not return its own input.
    return history.gamma_for_call(gamma).clone()


def _record_change_operator(gamma: Tensor, value: Tensor) -> Tensor:
    if value.is_cpu:
        check_gamma(value.item(), value.device)
    history_of(gamma).record_change(gamma)
    # The new value passes through, since a compiler drops an operator whose result is not used.
    return value.clone()


# A replay would skip the operators' Python, so mode="reduce-overhead" must leave them out of its
# CUDA graphs.
_TAGS = (torch.Tag.cudagraph_unsafe,)

torch.library.define("tel_triton::gamma_in_force", "(Tensor gamma) -> Tensor", tags=_TAGS)
torch.library.impl("tel_triton::gamma_in_force", "default", _gamma_in_force_operator)
torch.library.register_fake("tel_triton::gamma_in_force", lambda gamma: torch.empty_like(gamma))

torch.library.define(
    "tel_triton::record_change", "(Tensor gamma, Tensor value) -> Tensor", tags=_TAGS
)
torch.library.impl("tel_triton::record_change", "default", _record_change_operator)
torch.library.register_fake(
    "tel_triton::record_change", lambda gamma, value: torch.empty_like(value)
)
