"""PyTorch's private API, behind plain names. If a new PyTorch breaks the package, look here first.

Functions that every eager step calls are bound to a name, not wrapped, to save a Python call.
Dynamo recognises them by identity, so it traces them under any name.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from torch.utils import _python_dispatch

from ..checks import PLAIN_TENSOR_TYPES

_Function = TypeVar("_Function", bound=Callable[..., Any])


# Transforms and modes.

# Whether a torch.func transform, such as grad or vmap, is running.
is_in_func_transform = torch._C._are_functorch_transforms_active

# Whether a TorchDispatchMode is active, as under make_fx, fake tensors or selective checkpointing.
is_in_dispatch_mode = _python_dispatch.is_in_torch_dispatch_mode


def is_in_forward_mode() -> bool:
    """Whether forward-mode differentiation is running: `forward_ad.dual_level` or `func.jvp`."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is running."""
    return is_in_func_transform() or forward_ad._current_level >= 0


# Tensors that have no memory of their own for a kernel to read.

# Whether a tensor is a batch of gradients under `torch.autograd.grad(is_grads_batched=True)`.
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor

# Whether a tensor is one that autograd passes for a gradient that is known to be zero.
is_lazy_zero = Tensor._is_zerotensor

_is_func_wrapper = torch._C._functorch.is_functorch_wrapped_tensor


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this tensor may only wrap another, so that only an operator can get at its data.

    That is true of a subclass, and of a tensor that has outlived its torch.func transform.
    """
    return type(tensor) not in PLAIN_TENSOR_TYPES or _is_func_wrapper(tensor)


# torch.compile and torch.export.


def is_exporting() -> bool:
    """Whether torch.export is tracing."""
    # In PyTorch 2.11, the public `torch.compiler.is_exporting` is true under torch.compile as well.
    return torch.compiler._is_exporting_flag


def assume_constant_result(function: _Function) -> _Function:
    """Make torch.compile call this function while it traces, and keep the result as a constant.

    `torch.compiler.assume_constant_result` does the same but imports Dynamo, which takes a second.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def break_graph(reason: str) -> None:
    """End the graph that torch.compile is tracing. Under `fullgraph`, the error gives `reason`."""
    torch._dynamo.graph_break(msg=reason)


# torch.fx.

# The method behind a call of a module, which runs its hooks and its forward.
MODULE_CALL = "_call_impl"


def record_method_in_fx(owner: type, method: str) -> None:
    """Make `symbolic_trace` record this method's calls, as `torch.fx.wrap` does for a function.

    The method is replaced only while a trace is being made, so other calls cost no more.
    """
    _symbolic_trace._wrapped_methods_to_patch.append((owner, method))


# Autograd.


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """The C++ part of `function.apply`. The Python part that it skips serves only torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


class Backward(NamedTuple):
    """Where a backward pass has got to.

    Attributes:
        task: A number that differs for each call of backward.
        node: The sequence number of the autograd node that is running.
    """

    task: int
    node: int


def running_backward() -> Backward | None:
    """The backward pass that this thread is inside, if any."""
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    if node is None:
        return None
    return Backward(torch._C._current_graph_task_id(), node._sequence_nr())


def next_node() -> int:
    """The sequence number that autograd will give to the next node that this thread makes."""
    return torch.autograd._get_sequence_nr()


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_reentrant_checkpoint() -> bool:
    """Whether the running autograd node is a reentrant checkpoint's. Call it only in backward."""
    # PyTorch, DeepSpeed and Megatron all give their Function this name.
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return "CheckpointFunction" in node.name()


def may_be_recomputed() -> bool:
    """Whether activation checkpointing might run the present forward pass again."""
    # A reentrant checkpoint turns gradients off, as `no_grad` does. It differs from `no_grad` by
    # turning off forward-mode gradients too, which otherwise only inference mode does.
    return torch.is_grad_enabled() or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


# Modules.


def forward_pre_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """The module's forward pre-hooks, in the order in which they run."""
    return list(module._forward_pre_hooks.values())


def data_parallel_parameters() -> Iterable[Tensor]:
    """The parameters of the DistributedDataParallel whose forward is running, if there is one."""
    module = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return () if module is None else module._module_parameters
