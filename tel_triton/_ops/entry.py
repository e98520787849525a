"""The choice of how a call reaches its backend.

There are three ways in, which share the derivative formulas in `autograd.py`:

  * Eager code takes a plain autograd Function, which costs the least Python time. If no gradient is
    wanted, it calls the backend directly.
  * Tracers (torch.compile, torch.export, torch.jit.trace, dispatch modes) and tensor subclasses see
    the registered operators.
  * torch.func needs autograd Functions with vmap rules, which wrap the operators' bodies.

Some calls can use no kernel, and take plain PyTorch: export to ONNX, forward-mode derivatives, and
torch.func inside torch.compile.
"""

import torch
from torch import Tensor
from torch.nn import Parameter

from .. import dispatch, reference
from ..problem import Problem
from . import onnx_export, operators
from .autograd import EagerTreeEnsemble, SparseGradInMode, TransformableForward
from .sparse_grad import check_weights, with_sparsifying_weights
from .torch_internals import (
    assume_constant_result,
    break_graph,
    fast_apply,
    is_exporting,
    is_in_dispatch_mode,
    is_in_forward_mode,
    is_in_func_transform,
    is_transformed,
    is_wrapper,
)

# `dispatch.resolve` calls this, and torch.compile cannot trace the loading of a kernel.
assume_constant_result(dispatch.triton_runs_on)

_apply_eager_forward = fast_apply(EagerTreeEnsemble)


def tree_ensemble(problem: Problem, backend: str, sparse_grad: bool = False) -> Tensor:
    """Compute the layer's output in the way that suits whatever PyTorch is doing around the call.

    Args:
        problem: The checked arguments, with x of shape [rows, features] and a gamma that needs no
            gradient. The tensors may be strided, and gamma may be on the CPU.
        backend: The backend that the user asked for.
        sparse_grad: Whether the weights get row-sparse gradients.

    Returns:
        The output, of `problem.output_shape` and in `problem.output_dtype`.
    """
    resolved = dispatch.resolve(backend, problem.x)
    if sparse_grad and _can_give_sparse_gradients(problem):
        if not torch.compiler.is_compiling():
            return _with_sparse_gradients(problem, resolved)
        break_graph(
            "compiled graphs hold no sparse gradient: drop fullgraph=True or sparse_grad=True"
        )
        return torch.compiler.disable(_with_sparse_gradients)(problem, resolved)

    # The calls that take plain PyTorch.
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if is_traced and torch.onnx.is_in_onnx_export():
        return onnx_export.tree_ensemble(problem)
    # The kernels have no forward-mode derivative, and a registered operator has no rules for a
    # torch.func transform that is being compiled.
    if is_in_forward_mode() or (is_traced and is_in_func_transform()):
        if backend not in ("auto", "reference"):
            raise NotImplementedError(
                f"backend {backend!r} supports neither forward-mode derivatives nor torch.func "
                "inside torch.compile; use backend='auto' or 'reference'"
            )
        return reference.tree_ensemble(problem)
    if resolved == "reference":
        return reference.tree_ensemble(problem)

    # The three ways in to a backend.
    if is_in_func_transform():
        arguments = operators.problem_arguments(problem)
        y, _gamma, _tape = TransformableForward.apply(*arguments, resolved, operators.NO_TAPE)
        return y

    requires_grad = problem.x.requires_grad or _trains_a_weight(problem)
    has_backward = requires_grad and torch.is_grad_enabled()
    if is_traced or is_in_dispatch_mode() or _has_a_wrapper(problem):
        return _through_operator(problem, resolved, has_backward)
    if has_backward:
        return _apply_eager_forward(*problem.inputs, problem, resolved, False)
    y, _saved = dispatch.forward(problem, resolved, False)
    return y


def _trains_a_weight(problem: Problem) -> bool:
    return (
        problem.split_weight.requires_grad
        or problem.leaf_weight.requires_grad
        or (problem.split_bias is not None and problem.split_bias.requires_grad)
    )


def _has_a_wrapper(problem: Problem) -> bool:
    """Whether only an operator can get at the data of one of the inputs."""
    for weight in (problem.split_weight, problem.leaf_weight, problem.split_bias):
        # A Parameter is never a wrapper, so testing its type saves a call.
        if type(weight) is not Parameter and weight is not None and is_wrapper(weight):
            return True
    return is_wrapper(problem.x)


def _through_operator(problem: Problem, backend: str, has_backward: bool) -> Tensor:
    # A stored program may be run by a later release, so it must not depend on a tape's layout.
    is_stored = is_exporting() or torch.jit.is_tracing()
    keep = operators.kernels_stamp() if has_backward and not is_stored else operators.NO_TAPE
    y, _gamma, _tape = operators.forward_op(*operators.problem_arguments(problem), backend, keep)
    return y


def _can_give_sparse_gradients(problem: Problem) -> bool:
    """Whether a weight will get its gradient from plain autograd.

    Stored programs and transforms always give dense gradients.
    """
    if not torch.is_grad_enabled() or is_exporting() or torch.jit.is_tracing() or is_transformed():
        return False
    return _trains_a_weight(problem) and not problem.x.is_meta


def _with_sparse_gradients(problem: Problem, backend: str) -> Tensor:
    check_weights(problem)
    if backend == "reference":
        return reference.tree_ensemble(with_sparsifying_weights(problem))
    function = SparseGradInMode if is_in_dispatch_mode() else EagerTreeEnsemble
    return function.apply(*problem.inputs, problem, backend, True)
