"""Steering gamma, so that a row reaches `target_leaves` leaves in a tree on average.

A call that trains keeps a copy of gamma to compute with. It then counts the leaves that a sample of
its rows reach, and moves the buffer for the next call. Nothing waits for a GPU, and nothing but
gamma is kept from one call to the next.

    this file              which calls move gamma, in eager and in compiled code
    engines.py             the sample, and the choice of what counts it and moves gamma
    rule.py                the move
    cpu_kernel.py          the count on a CPU
    kernels/steering.py    the count and the move on a GPU, in one launch each

Checkpointing and torch.compile
-------------------------------
A recomputed call does not move gamma, and gets the copy that it first had from `gamma_history.py`.
Only at run time can a call tell that it is one. So compiled code runs the same Python as eager code
does, inside the operators at the end of this file.
"""

from numbers import Real

import torch
from torch import Tensor

from ..._ops import torch_internals
from ...routing import Routing
from .. import gamma_history
from .engines import Call, move_gamma


def checked_target(target: float | None, depth: int) -> float | None:
    """Check a value of `target_leaves`, and return it as a Python float or None."""
    if target is None:
        return None
    if isinstance(target, bool) or not isinstance(target, Real):
        raise TypeError(f"target_leaves must be a number or None, got {target!r}")
    if not 1 < target < 2**depth:
        raise ValueError(
            f"target_leaves must be above 1 and below {2**depth}, the leaves in a tree of depth "
            f"{depth}, got {target}"
        )
    return float(target)


def has_band(routing: Routing) -> bool:
    """Whether the leaves that a row reaches depend on gamma."""
    return routing.has_gradient and not routing.reaches_everything


def gamma_for_call(gamma: Tensor, call: Call | None) -> Tensor:
    """The gamma that a layer with a target must compute with. If the call trains, move the buffer.

    Args:
        gamma: the layer's 0-d buffer.
        call: None if the layer already knows that this call must leave gamma still.
    """
    if gamma_history.is_eager(gamma):
        return _steer(gamma, call)
    if torch.compiler.is_compiling() and gamma_history.can_use_operators(gamma):
        return torch.ops.tel_triton.steer_once(gamma, *(call or ()))
    return gamma_history.gamma_in_force(gamma)


def _steer(gamma: Tensor, call: Call | None) -> Tensor:
    checkpoints = torch_internals.enclosing_checkpoints()
    is_repeat = checkpoints.recomputed is not None or torch_internals.running_backward() is not None
    history = gamma_history.history_of(gamma)
    with torch_internals.outside_selective_checkpointing():
        own_gamma = history.gamma_for_steered_call(gamma, checkpoints)
        if call is None or is_repeat or call.x.is_meta:
            return own_gamma
        if call.is_grad_enabled or checkpoints.hides_gradients:
            history.record_change(gamma, copy=own_gamma)
            move_gamma(gamma, call)
    return own_gamma


# torch.compile.


def _steer_operator(gamma: Tensor, *arguments: object) -> Tensor:
    # The dispatcher leaves out trailing arguments that have their defaults.
    call = Call(*arguments) if arguments else None  # type: ignore[arg-type]
    # An operator's result must be its own, and the history keeps this one.
    return _steer(gamma, call).clone()


def _steer_once_operator(*arguments: object) -> Tensor:
    """A compiler traces through this operator, which is the moment at which to mark the other."""
    with torch_internals.never_recomputed():
        return torch.ops.tel_triton.steer(*arguments)


# The schema hides the write to gamma. If it declared it, a compiler would pass a copy of the
# buffer, by which the history could not be found.
_SCHEMA = (
    "(Tensor gamma, Tensor? x=None, Tensor? split_weight=None, Tensor? split_bias=None, "
    "str? routing=None, str? backend=None, float? target=None, str? groups=None, "
    "bool? is_grad_enabled=None) -> Tensor"
)
_library = torch.library.Library("tel_triton", "FRAGMENT")

# A replay would skip the operator's Python, so mode="reduce-overhead" must leave it out.
_library.define(f"steer{_SCHEMA}", tags=(torch.Tag.cudagraph_unsafe,))
_library.impl("steer", _steer_operator, "CompositeExplicitAutograd")
torch.library.register_fake("tel_triton::steer", lambda gamma, *_: torch.empty_like(gamma))
torch_internals.keep_every_call(_library, "tel_triton::steer")

_library.define(f"steer_once{_SCHEMA}")
_library.impl("steer_once", _steer_once_operator, "CompositeImplicitAutograd")
