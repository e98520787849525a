"""AdamW for a whole model, in which a row-sparse gradient costs only the rows that it holds.

A parameter with dense gradients takes PyTorch's own AdamW step. One that has had a sparse gradient
is viewed as a table, [rows, columns], whose rows are indexed by the gradient's sparse dimensions.
For a tree's weights, a row is one (tree, node). A kernel then updates only the gradient's rows.
"""

from collections.abc import Callable
from math import log
from sys import float_info
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import Optimizer, ParamsT

from .checks import check_not_negative, is_capturing
from .dispatch import triton_runs_on

# One parameter's "step", "exp_avg" and "exp_avg_sq".
State = dict[str, Tensor]


class Hyperparameters(NamedTuple):
    """A group's options for one step. While a CUDA graph is captured, `lr` is a tensor."""

    lr: Any
    beta1: float
    beta2: float
    eps: float
    weight_decay: float

    def for_kernels(self) -> tuple[float, ...]:
        """The fields, and then the logarithms of the two betas.

        Adam divides by 1 - beta**step, which in float32 is precise only as -expm1(step · log beta).
        """
        # A beta of 0 has no logarithm, and the smallest float gives the same step.
        log_beta1 = log(self.beta1 or float_info.min)
        log_beta2 = log(self.beta2 or float_info.min)
        return (*self, log_beta1, log_beta2)


class LazyAdam(Optimizer):
    """AdamW, except that a sparse gradient updates only its own rows.

    The other rows keep their values and moments, and do not decay. Each row counts its own steps,
    so one that is first reached late takes a first step of the usual size.

    The state is AdamW's, except that "step" has a count for each row once a parameter has had a
    sparse gradient.

    Args:
        params: the parameters, or groups of them, such as those from `param_groups`.
        lr: the learning rate. To capture a step in a CUDA graph, give a tensor on the GPU.
        betas: the decay rates of the gradient's mean and of its mean square.
        eps: added to the denominator of the step.
        weight_decay: as in AdamW, a step multiplies the weights by 1 - lr · weight_decay.

    Example:
        >>> layer = TreeEnsemble(2, 3, depth=14, sparse_grad=True)
        >>> optimizer = LazyAdam(param_groups(layer, lr=0.03))
        >>> layer(torch.randn(64, 2)).square().mean().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        check_not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers, each at least 0 and below 1, got {betas}")
        # The numbers become floats, since `torch.load` refuses a state that holds NumPy's.
        defaults = {
            "lr": lr if isinstance(lr, Tensor) else float(lr),
            "betas": tuple(float(beta) for beta in betas),
            "eps": float(eps),
            "weight_decay": float(weight_decay),
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: a function that computes the loss and its gradients, which is called first.

        Returns:
            The closure's result, or None.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters:
                self._step_group(group, parameters)
        return loss

    def _step_group(self, group: dict[str, Any], parameters: list[Any]) -> None:
        """Update these parameters of the group, which all have gradients."""
        is_captured = is_capturing(group["params"][0])
        if is_captured:
            self._check_capturable(group, parameters)
            # The rate stays a tensor, which each replay reads. The fused kernel takes float32.
            lr = group["lr"].float()
        else:
            lr = float(group["lr"])
        beta1, beta2 = group["betas"]
        options = Hyperparameters(
            lr, float(beta1), float(beta2), float(group["eps"]), float(group["weight_decay"])
        )

        fusable = []
        unfusable = []
        for parameter in parameters:
            gradient = parameter.grad
            state = self._prepare_state(parameter, gradient)
            # Once rows have counts of their own, a dense gradient must update them by rows too.
            if gradient.is_sparse or state["step"].dim() > 0:
                _step_rows(parameter, gradient, state, options)
            elif (
                parameter.is_floating_point()
                and parameter.is_contiguous()
                and gradient.is_contiguous()
            ):
                fusable.append((parameter, gradient, state))
            else:
                unfusable.append((parameter, gradient, state))

        if fusable:
            _step_dense(fusable, options, fused=True, is_captured=is_captured)
        if unfusable:
            _step_dense(unfusable, options, fused=False, is_captured=is_captured)

    def _prepare_state(self, parameter: Tensor, gradient: Tensor) -> State:
        """The parameter's state, created or converted as this step needs it."""
        state = self.state[parameter]
        if not state:
            # The counts are kept under "step", since loading rounds any other key to the
            # parameter's dtype. In float32 a count stops at 2**24, by when it has no effect.
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)

        # The model may have been cast or moved, and loading leaves "step" on its old device.
        steps = state["step"].to(parameter.device, torch.float32)
        state["step"] = steps
        state["exp_avg"] = state["exp_avg"].to(parameter)
        state["exp_avg_sq"] = state["exp_avg_sq"].to(parameter)

        # If the gradient has finer rows than the counts, each new row inherits the count so far.
        if gradient.is_sparse and steps.dim() < gradient.sparse_dim():
            rows_shape = parameter.shape[: gradient.sparse_dim()]
            new_dims = (1,) * (len(rows_shape) - steps.dim())
            state["step"] = steps.view(steps.shape + new_dims).expand(rows_shape).contiguous()
        return state

    def _check_capturable(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        for parameter in parameters:
            obstacle = _obstacle_to_capture(parameter, self.state[parameter], group)
            if obstacle is not None:
                raise RuntimeError(f"a CUDA graph cannot capture LazyAdam with {obstacle}")


# CUDA graphs.


def _obstacle_to_capture(parameter: Any, state: State, group: dict[str, Any]) -> str | None:
    """What a replay of this parameter's step would get wrong, if anything.

    A replay runs no Python, so whatever changes between steps must already be a tensor on the GPU.
    """
    if parameter.grad.is_sparse or (state and state["step"].dim() > 0):
        return "sparse gradients, whose size changes from step to step"
    if not state:
        return "its first step, which every replay would repeat: take one step before the capture"
    if _needs_conversion(state, parameter):
        return (
            "a state that every replay would convert again: take one step after loading, moving "
            "or casting"
        )
    lr = group["lr"]
    if not isinstance(lr, Tensor) or lr.device != parameter.device:
        return (
            "a rate that no scheduler could change: "
            f"pass lr=torch.tensor(lr, device='{parameter.device}')"
        )
    # OneCycleLR and CyclicLR add this key when they cycle the first beta.
    if "max_momentum" in group:
        return "betas that a scheduler changes: give the scheduler cycle_momentum=False"
    return None


def _needs_conversion(state: State, parameter: Tensor) -> bool:
    """Whether `LazyAdam._prepare_state` would cast or move any of the state's tensors."""
    dtypes = {"step": torch.float32, "exp_avg": parameter.dtype, "exp_avg_sq": parameter.dtype}
    return any(
        state[name].dtype != dtype or state[name].device != parameter.device
        for name, dtype in dtypes.items()
    )


# Dense gradients.


def _step_dense(
    updates: list[tuple[Tensor, Tensor, State]],
    options: Hyperparameters,
    fused: bool,
    is_captured: bool,
) -> None:
    """Take PyTorch's AdamW step for each (parameter, gradient, state), in one call."""
    parameters, gradients, states = zip(*updates, strict=True)
    adamw(
        params=list(parameters),
        grads=list(gradients),
        exp_avgs=[state["exp_avg"] for state in states],
        exp_avg_sqs=[state["exp_avg_sq"] for state in states],
        max_exp_avg_sqs=[],
        state_steps=[state["step"] for state in states],
        fused=fused,
        # The capturable step for single tensors gives NaN at a rate of 0, where a warm-up may
        # start. The step for lists of tensors does not.
        foreach=is_captured and not fused,
        capturable=is_captured,
        amsgrad=False,
        maximize=False,
        lr=options.lr,
        beta1=options.beta1,
        beta2=options.beta2,
        eps=options.eps,
        weight_decay=options.weight_decay,
    )


# Row-sparse gradients.


def _step_rows(parameter: Tensor, gradient: Tensor, state: State, options: Hyperparameters) -> None:
    """Update the rows that the gradient holds. A row is whatever has one count in "step"."""
    exp_avg = state["exp_avg"]
    exp_avg_sq = state["exp_avg_sq"]
    steps = state["step"]
    if parameter.is_complex():
        raise TypeError("LazyAdam takes sparse gradients only for real parameters")
    # The kernels index the state by the parameter's shape, and it may be another model's.
    shape = parameter.shape
    if exp_avg.shape != shape or exp_avg_sq.shape != shape or steps.shape != shape[: steps.dim()]:
        raise ValueError(
            f"the optimiser's state has shape {list(exp_avg.shape)}, and its parameter "
            f"{list(shape)}"
        )

    num_rows = steps.numel()
    if gradient.is_sparse and gradient.sparse_dim() == steps.dim():
        rows, values = _distinct_rows(gradient)
    else:
        # The gradient is dense, or its rows are coarser than the counts. Every row takes a step.
        rows = torch.arange(num_rows, device=steps.device)
        values = gradient.to_dense()
    if len(rows) == 0:
        return
    values = values.reshape(len(rows), -1).to(parameter.dtype).contiguous()

    # The kernels take contiguous tables, so a strided tensor is updated in a copy.
    originals = (parameter, exp_avg, exp_avg_sq, steps)
    contiguous = [tensor.contiguous() for tensor in originals]
    weight_table, exp_avg_table, exp_avg_sq_table, step_table = [
        tensor.view(num_rows, -1) for tensor in contiguous
    ]
    update = row_update_for(parameter)
    rates = options.for_kernels()
    update(rows, values, weight_table, exp_avg_table, exp_avg_sq_table, step_table, rates)

    # Autograd does not see a kernel's writes, and must refuse a backward over the old values.
    torch.autograd.graph.increment_version(parameter)
    for original, updated in zip(originals, contiguous, strict=True):
        if updated is not original:
            original.copy_(updated)


def _distinct_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse gradient's flat row indices, in increasing order and each once, and their values."""
    # The public `indices()` and `values()` refuse a tensor that is not marked as coalesced.
    indices = gradient._indices().unbind()
    rows = indices[0]
    for dim in range(1, len(indices)):
        # rows · size + index, in one operator.
        rows = indices[dim].add(rows, alpha=gradient.shape[dim])

    # Autograd forgets that a gradient was coalesced, and coalescing it again would cost more than
    # the update. Checking the order is cheap.
    if gradient.is_coalesced() or (rows[1:] > rows[:-1]).all():
        return rows.contiguous(), gradient._values()
    return _distinct_rows(gradient.coalesce())


def row_update_for(parameter: Tensor) -> Callable[..., None]:
    """The implementation of `update_rows` for this parameter's device and dtype."""
    # The kernels are imported on first use, since importing Numba or Triton is slow.
    if parameter.is_cpu and parameter.dtype in (torch.float32, torch.float64):
        from .cpu import adam as numba_adam

        return numba_adam.update_rows
    if parameter.is_cuda and triton_runs_on(parameter.device):
        from .kernels import adam as triton_adam

        return triton_adam.update_rows
    return update_rows


def update_rows(
    rows: Tensor,
    gradient: Tensor,
    weight: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    steps: Tensor,
    rates: tuple[float, ...],
) -> None:
    """Take AdamW's step for some rows of a table, in place.

    This is the specification of the Numba and Triton kernels, and runs where they cannot. Every
    tensor is contiguous.

    Args:
        rows: [n], the indices of the rows to update, in increasing order and each once.
        gradient: [n, columns], their gradients.
        weight: [table rows, columns].
        exp_avg: the running mean of the gradient, shaped like `weight`.
        exp_avg_sq: the running mean of its square, shaped like `weight`.
        steps: [table rows, 1], how many steps each row has taken.
        rates: lr, beta1, beta2, eps, weight_decay, log(beta1) and log(beta2).
    """
    lr, beta1, beta2, eps, weight_decay, log_beta1, log_beta2 = rates
    dtype = torch.promote_types(weight.dtype, torch.float32)
    gradient = gradient.to(dtype)

    new_steps = steps[rows] + 1
    new_exp_avg = exp_avg[rows].to(dtype).lerp(gradient, 1 - beta1)
    new_exp_avg_sq = exp_avg_sq[rows].to(dtype).lerp(gradient.square(), 1 - beta2)

    # Each is 1 - beta**steps.
    bias_correction1 = -(new_steps.to(dtype) * log_beta1).expm1()
    bias_correction2 = -(new_steps.to(dtype) * log_beta2).expm1()
    denominator = (new_exp_avg_sq / bias_correction2).sqrt() + eps
    direction = new_exp_avg / bias_correction1 / denominator
    new_weight = weight[rows].to(dtype) * (1 - lr * weight_decay) - lr * direction

    weight[rows] = new_weight.to(weight.dtype)
    exp_avg[rows] = new_exp_avg.to(exp_avg.dtype)
    exp_avg_sq[rows] = new_exp_avg_sq.to(exp_avg_sq.dtype)
    steps[rows] = new_steps.to(steps.dtype)
