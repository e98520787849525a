"""Adam for a whole model, whose sparse gradients cost only the rows that they hold."""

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


class Rates(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float

    @property
    def logs(self) -> tuple[float, float]:
        """Of the betas. Adam divides by 1 - beta**step, which in float32 is precise only as -expm1(step · log)."""
        return log(self.beta1 or float_info.min), log(self.beta2 or float_info.min)


class LazyAdam(Optimizer):
    """AdamW, except that a sparse gradient updates only its own rows: their values, moments and weight decay.

    Each row counts its own steps, so one that is first reached late takes a first step of the usual size. The state
    is AdamW's, but for "step", which has a count for each row once a parameter has had a sparse gradient.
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
        # `torch.load` refuses a state with NumPy's numbers.
        defaults = {
            "betas": tuple(map(float, betas)),
            "eps": float(eps),
            "weight_decay": float(weight_decay),
        }
        super().__init__(params, {"lr": lr if isinstance(lr, Tensor) else float(lr)} | defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if all(parameter.grad is None for parameter in group["params"]):
                continue
            is_captured = is_capturing(group["params"][0])
            if is_captured:
                self._check_capturable(group)
                lr = (
                    group["lr"].float()
                )  # a replay reads the tensor again, and the fused kernel reads it as float32
            else:
                lr = float(group["lr"])
            rates = Rates(lr, *map(float, (*group["betas"], group["eps"], group["weight_decay"])))
            dense: dict[bool, list[tuple[Tensor, ...]]] = {}
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                state = self._state_of(parameter)
                moments, steps = (state["exp_avg"], state["exp_avg_sq"]), state["step"]
                if gradient.is_sparse or steps.dim():
                    _step_rows(parameter, gradient, *moments, steps, rates)
                else:
                    can_fuse = (
                        parameter.is_floating_point()
                        and parameter.is_contiguous()
                        and gradient.is_contiguous()
                    )
                    dense.setdefault(can_fuse, []).append((parameter, gradient, *moments, steps))
            for fused, members in dense.items():
                parameters, gradients, averages, squares, counts = map(
                    list, zip(*members, strict=True)
                )
                options: dict[str, Any] = {
                    "fused": fused,
                    "capturable": is_captured,
                    "amsgrad": False,
                    "maximize": False,
                }
                # The capturable step for single tensors gives NaN at a rate of 0, where a warm-up may start.
                options["foreach"] = is_captured and not fused
                adamw(
                    parameters,
                    gradients,
                    averages,
                    squares,
                    [],
                    counts,
                    **options,
                    **rates._asdict(),
                )
        return loss

    def _check_capturable(self, group: dict[str, Any]) -> None:
        """A replay runs no Python, so whatever changes between steps must already be a tensor on the GPU."""
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        lr = group["lr"]
        for parameter in parameters:
            state = self.state[parameter]
            if parameter.grad.is_sparse or (state and state["step"].dim() > 0):
                fault = "sparse gradients, whose size changes from step to step"
            elif not state:
                fault = "its first step, which every replay would repeat: take one step before the capture"
            elif not _is_in_place(state, parameter):
                fault = "a state that every replay would convert again: take one step after loading, moving or casting"
            elif not isinstance(lr, Tensor) or lr.device != parameter.device:
                fault = f"a rate that no scheduler could change: pass lr=torch.tensor(lr, device='{parameter.device}')"
            elif "max_momentum" in group:
                fault = "betas that a scheduler changes: give the scheduler cycle_momentum=False"
            else:
                continue
            raise RuntimeError(f"a CUDA graph cannot capture LazyAdam with {fault}")

    def _state_of(self, parameter: Any) -> dict[str, Tensor]:
        state, gradient = self.state[parameter], parameter.grad
        if not state:
            # Loading rounds any other key to the parameter's dtype. Past 2**24 a count stops, and no longer matters.
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = (
                torch.zeros_like(parameter),
                torch.zeros_like(parameter),
            )
        # A model may have been cast or moved since, and loading leaves "step" where it was.
        steps = state["step"] = state["step"].to(parameter.device, torch.float32)
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = state[name].to(parameter)
        if gradient.is_sparse and steps.dim() < gradient.sparse_dim():
            shape = parameter.shape[: gradient.sparse_dim()]
            state["step"] = (
                steps.view(*steps.shape, *[1] * (len(shape) - steps.dim()))
                .expand(shape)
                .contiguous()
            )
        return state


def _is_in_place(state: dict[str, Tensor], parameter: Tensor) -> bool:
    """Whether `LazyAdam._state_of` would leave the state's tensors as they are."""
    dtypes = {"step": torch.float32, "exp_avg": parameter.dtype, "exp_avg_sq": parameter.dtype}
    return all(
        state[name].dtype == dtype and state[name].device == parameter.device
        for name, dtype in dtypes.items()
    )


def _step_rows(
    parameter: Tensor,
    gradient: Tensor,
    average: Tensor,
    square: Tensor,
    steps: Tensor,
    rates: Rates,
) -> None:
    """A row is whatever has one count in `steps`."""
    if parameter.is_complex():
        raise TypeError("LazyAdam takes sparse gradients only for real parameters")
    if (
        not parameter.shape == average.shape == square.shape
        or parameter.shape[: steps.dim()] != steps.shape
    ):
        raise ValueError(
            f"the optimiser's state has shape {list(average.shape)}, and its parameter {list(parameter.shape)}"
        )
    if gradient.is_sparse and gradient.sparse_dim() == steps.dim():
        rows, values = _rows_of(gradient)
    else:
        rows, values = torch.arange(steps.numel(), device=steps.device), gradient.to_dense()
    if len(rows) == 0:
        return
    tables = [each.contiguous() for each in (parameter, average, square, steps)]
    weights, averages, squares, counts = (each.view(steps.numel(), -1) for each in tables)
    values = values.reshape(len(rows), -1).to(parameter.dtype).contiguous()
    row_update_for(parameter)(
        rows, values, weights, averages, squares, counts, (*rates, *rates.logs)
    )
    torch.autograd.graph.increment_version(
        parameter
    )  # so that autograd refuses a backward over the old values
    for original, table in zip((parameter, average, square, steps), tables, strict=True):
        if table is not original:
            original.copy_(table)


def _rows_of(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' numbers, each once, and their values."""
    rows, *others = gradient._indices()
    for index, size in zip(others, gradient.shape[1:], strict=False):
        rows = index.add(rows, alpha=size)
    # Autograd forgets that a gradient was coalesced, and coalescing it again would cost more than the update.
    if gradient.is_coalesced() or (rows[1:] > rows[:-1]).all():
        return rows.contiguous(), gradient._values()
    return _rows_of(gradient.coalesce())


def row_update_for(parameter: Tensor) -> Callable[..., None]:
    """Kernels are imported on first use, as in `dispatch`."""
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
    average: Tensor,
    square: Tensor,
    steps: Tensor,
    rates: tuple[float, ...],
) -> None:
    """The kernels' specification. The rows are distinct, and the tables contiguous, with one column in `steps`.

    `rates` is the fields of `Rates`, and then its `logs`.
    """
    lr, beta1, beta2, eps, weight_decay, *logs = rates
    dtype = torch.promote_types(weight.dtype, torch.float32)
    gradient, count = gradient.to(dtype), steps[rows] + 1
    new_average = average[rows].to(dtype).lerp(gradient, 1 - beta1)
    new_square = square[rows].to(dtype).lerp(gradient.square(), 1 - beta2)
    first, second = (-(count.to(dtype) * each).expm1() for each in logs)
    change = new_average / first / ((new_square / second).sqrt() + eps)
    new_weight = weight[rows].to(dtype) * (1 - lr * weight_decay) - lr * change
    for table, new in (
        (weight, new_weight),
        (average, new_average),
        (square, new_square),
        (steps, count),
    ):
        table[rows] = new.to(table.dtype)
