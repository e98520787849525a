"""PyTorch's private API, behind plain names. If a new PyTorch breaks the package, look here first.

Functions that every eager step calls are bound to a name, not wrapped, to save a Python call.
Dynamo recognises them by identity, so it traces them under any name.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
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


def cpu_kernel_can_read(*tensors: Tensor) -> bool:
    """Whether these are ordinary CPU tensors, and no tracer, transform or mode is at work."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if is_traced or is_transformed() or is_in_dispatch_mode():
        return False
    for tensor in tensors:
        if not tensor.is_cpu or tensor.is_sparse or is_wrapper(tensor):
            return False
        # A lazy zero has no address, and nor has a parameter that FSDP has freed.
        if is_batched_gradient(tensor) or tensor.data_ptr() == 0:
            return False
    return True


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


def mark_as_coalesced(sparse: Tensor) -> None:
    """Tell PyTorch that a COO tensor's indices are sorted and distinct. That is not checked."""
    sparse._coalesced_(True)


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


def process_group(name: Any) -> Any:
    """The process group that has this `group_name`."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


# Operators that have a side effect.


def keep_every_call(library: torch.library.Library, operator: str) -> None:
    """Keep torch.compile from dropping, merging or reordering the calls of this operator."""
    library._register_effectful_op(operator, torch._library.effects.EffectType.ORDERED)


@contextmanager
def never_recomputed() -> Iterator[None]:
    """Make a compiled backward save the results of the operators that are traced in this context.

    A checkpoint inside compiled code otherwise repeats even an operator with a side effect.
    """
    mode = torch.fx.experimental.proxy_tensor.get_proxy_mode()
    nodes: Any = () if mode is None else mode.tracer.graph.nodes
    num_earlier = len(nodes)
    yield
    for node in islice(reversed(nodes), len(nodes) - num_earlier):
        node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def is_traced_by_a_mode() -> bool:
    """Whether `make_fx` is tracing, or tensors are fake."""
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


# Activation checkpointing.


class Checkpoints(NamedTuple):
    """The activation checkpoints that the running code is inside.

    A checkpoint is an object that can be weakly referenced, and lives while it may be recomputed.

    Attributes:
        recomputed: The innermost one that is being recomputed, or None.
        run: A value that differs for each recomputation of that one.
        started: Those inside it, or all if there is none, whose function runs for the first time.
        hides_gradients: Whether a reentrant one has turned off gradients that its backward needs.
        has_other_hooks: Whether there are hooks on saved tensors that are not PyTorch's
            checkpointing's, as in another library's.
    """

    recomputed: object | None
    run: object
    started: list[object]
    hides_gradients: bool
    has_other_hooks: bool


def enclosing_checkpoints() -> Checkpoints:
    """Find the checkpoints around the caller. PyTorch does not tell a function about them."""
    recomputed = None
    run: object = None
    started: list[object] = []
    has_other_hooks = False

    # A non-reentrant checkpoint is a `_CheckpointFrame`, which its hooks' closures refer to.
    for pack_hook in _pack_hooks():
        variables = _closure_of(inspect.unwrap(pack_hook))
        if "target_frame_ref" in variables:
            recomputed = variables["target_frame_ref"]()
            run = pack_hook
            break
        if hasattr(variables.get("frame"), "recompute_fn"):
            started.append(variables["frame"])
        else:
            has_other_hooks = True

    # A reentrant one is the context of an autograd Function, whose method is on Python's stack.
    hides_gradients = False
    for method, context in _reentrant_checkpoints():
        if method == "backward":
            if recomputed is None:
                recomputed = context
                run = torch._C._current_graph_task_id()
            break
        started.append(context)
        # A Function that was called under `no_grad` has no edges.
        hides_gradients |= bool(context.next_functions)
    return Checkpoints(recomputed, run, started, hides_gradients, has_other_hooks)


def _pack_hooks() -> list[Callable[..., Any]]:
    """The pack hook of each active `saved_tensors_hooks`, innermost first."""
    autograd: Any = torch._C._autograd
    # Only the top of their stack can be read.
    pairs = []
    while (pair := autograd._top_saved_tensors_default_hooks(True)) is not None:
        pairs.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(pairs):
        autograd._push_saved_tensors_default_hooks(*pair)
    return [pack_hook for pack_hook, _ in pairs]


def _closure_of(function: Any) -> dict[str, Any]:
    """The variables that a function of `torch.utils.checkpoint` closes over. Any other has none."""
    if getattr(function, "__module__", None) != "torch.utils.checkpoint":
        return {}
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    return dict(zip(function.__code__.co_freevars, values, strict=True))


def _reentrant_checkpoints() -> Iterator[tuple[str, Any]]:
    """The running method's name and the context of each reentrant checkpoint, innermost first."""
    # A Function's forward turns forward-mode gradients off. Asking is faster than the search.
    if torch._C._is_fwd_grad_enabled() and running_backward() is None:
        return
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("forward", "backward") and "Checkpoint" in code.co_qualname:
            context = frame.f_locals.get("ctx")
            if isinstance(context, torch.autograd.function.BackwardCFunction):
                yield code.co_name, context
        frame = frame.f_back


def outside_selective_checkpointing() -> AbstractContextManager[Any]:
    """A context for work that a recomputation skips.

    Selective checkpointing pairs the operators of the two runs by their order.
    """
    mode = _python_dispatch._get_current_dispatch_mode()
    if type(mode).__module__ == "torch.utils.checkpoint":
        return _python_dispatch._pop_mode_temporarily()
    return nullcontext()
