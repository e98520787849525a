"""Every use of PyTorch's private API, behind plain names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..checks import PLAIN


def is_wrapper(tensor: Tensor) -> bool:
    """Only an operator gets at the data of a subclass, or of a tensor that has outlived its torch.func transform."""
    return type(tensor) not in PLAIN or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


class Backward(NamedTuple):
    task: int  # one for each call of backward
    node: int  # the number of the node that it is running


def running_backward() -> Backward | None:
    if (node := torch._C._current_autograd_node()) is None:  # type: ignore[attr-defined]
        return None
    return Backward(torch._C._current_graph_task_id(), node._sequence_nr())


def is_in_reentrant_checkpoint() -> bool:
    """Whether the running node is such a checkpoint's. PyTorch, DeepSpeed and Megatron give it the same name."""
    return "CheckpointFunction" in torch._C._current_autograd_node().name()  # type: ignore[attr-defined]


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node() -> int:
    """The number that autograd will give to the next node that this thread makes."""
    return torch.autograd._get_sequence_nr()


def may_be_recomputed() -> bool:
    """Reentrant checkpointing turns gradients off as `no_grad` does, but forward-mode ones too."""
    return torch.is_grad_enabled() or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def is_eager(*values: Any) -> bool:
    """Whether a kernel may read these tensors' memory, unseen by any tracer, transform or mode."""
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or is_transformed()
        or is_in_torch_dispatch_mode()
    ):
        return False
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    tensors = (each for each in values if isinstance(each, Tensor))
    return not any(
        is_wrapper(each) or is_batched(each) or each._is_zerotensor() for each in tensors
    )


def is_exporting() -> bool:
    """In PyTorch 2.11, `torch.compiler.is_exporting` is true under torch.compile as well."""
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def forward_pre_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())
