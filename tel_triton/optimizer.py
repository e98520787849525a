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
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from .checks import check_not_negative, is_capturing
from .dispatch import triton_runs_on

# One parameter's "step", "exp_avg" and "exp_avg_sq".
State = dict[str, Tensor]
Group = dict[str, Any]

MOMENTS = ("exp_avg", "exp_avg_sq")
# The moments have their parameter's dtype, except for these. In float16 the mean square of a
# gradient below 0.005 would round to 0, and the step would be divided by eps alone.
WIDER_MOMENTS = {torch.float16: torch.float32, torch.complex32: torch.complex64}
# The real dtypes whose moments are no wider, which PyTorch's fused kernel can update in place.
FUSED_DTYPES = frozenset([torch.bfloat16, torch.float32, torch.float64])


class Hyperparameters(NamedTuple):
    """A group's options for one step. While a CUDA graph is captured, `lr` is a tensor."""

    lr: Any
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool

    def for_kernels(self) -> tuple[float, ...]:
        """The numbers, and then the logarithms of the two betas.

        Adam divides by 1 - beta**step, which in float32 is precise only as -expm1(step · log beta).
        """
        # A beta of 0 has no logarithm, and the smallest float gives the same step.
        log_beta1 = log(self.beta1 or float_info.min)
        log_beta2 = log(self.beta2 or float_info.min)
        return (self.lr, self.beta1, self.beta2, self.eps, self.weight_decay, log_beta1, log_beta2)


class LazyAdam(Optimizer):
    """AdamW, except that a sparse gradient updates only its own rows.

    The other rows keep their values and moments, and do not decay. Each row counts its own steps,
    so one that is first reached late takes a first step of the usual size.

    The state is AdamW's, except that "step" has a count for each row once a parameter has had a
    sparse gradient, and that the moments of float16 weights are in float32.

    Args:
        params: the parameters, or groups of them, such as those from `param_groups`. A group may
            set any option below, and `maximize`. AdamW's `amsgrad` and `differentiable` are
            refused.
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
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        # "maximize" is no default, since `torch.distributed.checkpoint` refuses a checkpoint that
        # lacks any key of the groups.
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, _checked_numbers(defaults))

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, whose options are checked as the constructor's are."""
        # PyTorch names the fault of anything else.
        if isinstance(param_group, dict):
            options = self.defaults | param_group
            _check_supported(options)
            param_group.update(_checked_numbers(options))
        super().add_param_group(param_group)

    def state_dict(self) -> StateDict:
        """The state and the groups, as from any optimiser."""
        # As the first hook, this sees the dictionary before a user's hook can rearrange it.
        with self.register_state_dict_post_hook(_mark_row_counts, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load the state of a `LazyAdam` or of an `AdamW`."""
        saved: StateDict = {}

        def before(_optimizer: Optimizer, state_dict: StateDict) -> None:
            for group in state_dict["param_groups"]:
                _check_loadable(group)
            saved.update(state_dict)

        def after(optimizer: Optimizer) -> None:
            _finish_loading(optimizer, saved)

        # These run next to the loading itself, inside any hooks of the user's.
        with (
            self.register_load_state_dict_pre_hook(before),
            self.register_load_state_dict_post_hook(after, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # AdamW too decays in its own way after it loads Adam's state.
        for group in self.param_groups:
            if "decoupled_weight_decay" in group:
                group["decoupled_weight_decay"] = True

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

    def _step_group(self, group: Group, parameters: list[Any]) -> None:
        """Update these parameters of the group, which all have gradients."""
        _check_supported(group)
        is_captured = is_capturing(group["params"][0])
        if is_captured:
            self._check_capturable(group, parameters)
            # The rate stays a tensor, which each replay reads. The fused kernel takes float32.
            lr = group["lr"].float()
        else:
            lr = float(group["lr"])
        beta1, beta2 = group["betas"]
        options = Hyperparameters(
            lr=lr,
            beta1=float(beta1),
            beta2=float(beta2),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
            maximize=bool(group.get("maximize")),
        )

        in_place = []
        for parameter in parameters:
            gradient = parameter.grad
            state = self._prepare_state(parameter)
            # Once rows have counts of their own, a dense gradient must update them by rows too.
            if gradient.is_sparse or state["step"].dim() > 0:
                _step_rows(parameter, gradient, state, options)
            elif _is_fusable(parameter, gradient):
                in_place.append((parameter, gradient, state))
            else:
                _step_dense_in_a_copy(parameter, gradient, state, options)
        if in_place:
            _step_dense(in_place, options)

        # Autograd does not see a kernel's writes, and must refuse a backward over the old values.
        torch.autograd.graph.increment_version(parameters)

    def _prepare_state(self, parameter: Tensor) -> State:
        """The parameter's state, created or converted as this step needs it."""
        state = self.state[parameter]
        if not state:
            if parameter.layout != torch.strided:
                raise TypeError(f"LazyAdam needs dense parameters, got layout {parameter.layout}")
            # The counts are kept under "step", since loading rounds any other key to the
            # parameter's dtype. In float32 a count stops at 2**24, by when it has no effect.
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            for name in MOMENTS:
                state[name] = torch.zeros_like(parameter, dtype=_moment_dtype(parameter))

        # The model may have been cast or moved, and a loaded state may have any layout.
        if not _is_ready(state, parameter):
            _check_shapes(state, parameter)
            state["step"] = state["step"].to(parameter.device, torch.float32).contiguous()
            for name in MOMENTS:
                moment = state[name].to(parameter.device, _moment_dtype(parameter))
                state[name] = moment.contiguous()
        return state

    def _check_capturable(self, group: Group, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            obstacle = _obstacle_to_capture(parameter, self.state[parameter], group)
            if obstacle is not None:
                raise RuntimeError(f"a CUDA graph cannot capture LazyAdam with {obstacle}")


# A group's options.


def _checked_numbers(options: Group) -> Group:
    """The four numeric options, checked, as floats or as the tensors that they were."""
    numbers = {name: _as_number(name, options[name]) for name in ("lr", "eps", "weight_decay")}
    check_not_negative(**numbers)
    betas = tuple(_as_number("betas", beta) for beta in options["betas"])
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers, each at least 0 and below 1, got {betas}")
    return {**numbers, "betas": betas}


def _as_number(name: str, value: Any) -> float | Tensor:
    if not isinstance(value, Tensor):
        # `torch.load` refuses a state that holds NumPy's numbers.
        return float(value)
    if value.numel() != 1:
        raise ValueError(f"{name} must have one number in a tensor, got shape {list(value.shape)}")
    # It stays a tensor, since its owner may change it in place.
    return value


def _check_supported(group: Group) -> None:
    """Refuse AdamW's other options that change the result. `foreach` and its like do not."""
    for name in ("amsgrad", "differentiable"):
        if group.get(name):
            raise ValueError(
                f"LazyAdam does not take {name}=True: set it to False in the group, or give the "
                "group to torch.optim.AdamW"
            )
    if not group.get("decoupled_weight_decay", True) and group["weight_decay"]:
        raise ValueError(
            "LazyAdam does not take decoupled_weight_decay=False: set it to True in the group, or "
            "give the group to torch.optim.Adam"
        )


# A parameter's state.


def _moment_dtype(parameter: Tensor) -> torch.dtype:
    return WIDER_MOMENTS.get(parameter.dtype, parameter.dtype)


def _is_ready(state: State, parameter: Tensor) -> bool:
    """Whether all of the state's tensors are as the kernels take them."""
    device = parameter.device
    shape = parameter.shape
    dtype = _moment_dtype(parameter)
    steps = state["step"]
    return (
        _matches(state["exp_avg"], shape, dtype, device)
        and _matches(state["exp_avg_sq"], shape, dtype, device)
        and _matches(steps, shape[: steps.dim()], torch.float32, device)
    )


def _matches(tensor: Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> bool:
    return (
        tensor.shape == shape
        and tensor.dtype is dtype
        and tensor.device == device
        and tensor.is_contiguous()
    )


def _check_shapes(state: State, parameter: Tensor) -> None:
    """The kernels index the state by the parameter's shape, and it may be another model's."""
    shape = parameter.shape
    for name in (*MOMENTS, "step"):
        found = state[name].shape
        expected = shape[: len(found)] if name == "step" else shape
        if found != expected:
            raise ValueError(
                f'the optimiser\'s state has shape {list(found)} in "{name}", and its parameter '
                f"{list(shape)}: load the state of an optimiser of the same model"
            )


# Saving and loading.


class _RowCounts(Tensor):
    """A "step" with a count for each row, as a `state_dict` holds it.

    `torch.distributed.checkpoint` loads a tensor into that of a new optimiser, which must have the
    same shape. A new optimiser has one count, since it cannot know that the gradients will be
    sparse. So this tensor asks to be stored as an object, which replaces whatever is in its place.
    """

    def __create_write_items__(self, name: str, _value: Any) -> list[Any]:
        # The package is slow to import, and only it calls this method.
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

        return [WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A file holds a plain tensor, which `torch.load` opens without this package.
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return self.clone()


def _mark_row_counts(_optimizer: Optimizer, state_dict: StateDict) -> None:
    states = state_dict["state"]
    for key, state in states.items():
        if "step" in state and state["step"].dim() > 0:
            # The optimiser's own dictionary keeps the plain tensor.
            states[key] = state | {"step": state["step"].as_subclass(_RowCounts)}


def _check_loadable(group: Group) -> None:
    missing = [name for name in ("lr", "betas", "eps", "weight_decay") if name not in group]
    if missing:
        raise ValueError(
            f"LazyAdam loads its own state or AdamW's, but a group of this one lacks {missing}"
        )
    # Loading decouples the decay.
    _check_supported(group | {"decoupled_weight_decay": True})


def _finish_loading(optimizer: Optimizer, saved: StateDict) -> None:
    """Make each count a plain tensor, and undo PyTorch's rounding of moments to float16."""
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, key in zip(group["params"], saved_group["params"], strict=True):
            state = optimizer.state.get(parameter)
            if not state:
                continue
            # AdamW also accepts a count that is a Python number.
            state["step"] = torch.as_tensor(state["step"]).as_subclass(Tensor)
            if parameter.dtype in WIDER_MOMENTS:
                for name in MOMENTS:
                    moment = saved["state"][key][name]
                    state[name] = moment.to(parameter.device, _moment_dtype(parameter))


# CUDA graphs.


def _obstacle_to_capture(parameter: Any, state: State, group: Group) -> str | None:
    """What a replay of this parameter's step would get wrong, if anything.

    A replay runs no Python, so whatever changes between steps must already be a tensor on the GPU.
    """
    if parameter.grad.is_sparse or (state and state["step"].dim() > 0):
        return "sparse gradients, whose size changes from step to step"
    if not state:
        return "its first step, which every replay would repeat: take one step before the capture"
    if not _is_ready(state, parameter):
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
    constants = (*group["betas"], group["eps"], group["weight_decay"])
    if any(isinstance(constant, Tensor) for constant in constants):
        return "a tensor for betas, eps or weight_decay, which no replay would read: give floats"
    return None


# Dense gradients.


def _is_fusable(parameter: Tensor, gradient: Tensor) -> bool:
    """Whether the fused kernel can take a weight and its gradient as they are.

    It pairs numbers by their place in memory, and on a CPU does not check that the layouts agree.
    """
    dtype = parameter.dtype
    return (
        dtype in FUSED_DTYPES
        and gradient.dtype is dtype
        and parameter.is_contiguous()
        and gradient.is_contiguous()
    )


def _step_dense_in_a_copy(
    parameter: Tensor, gradient: Tensor, state: State, options: Hyperparameters
) -> None:
    """Update a parameter that is strided, float16 or complex, or whose gradient is."""
    dtype = state["exp_avg"].dtype
    weight = parameter.to(dtype).contiguous()
    gradient = gradient.to(dtype).contiguous()
    real_state = state | {name: _as_real(state[name]) for name in MOMENTS}
    _step_dense([(_as_real(weight), _as_real(gradient.resolve_conj()), real_state)], options)
    if weight is not parameter:
        parameter.copy_(weight)


def _as_real(tensor: Tensor) -> Tensor:
    """A view in which a complex number is two real ones, as AdamW treats it."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _step_dense(updates: list[tuple[Tensor, Tensor, State]], options: Hyperparameters) -> None:
    """Take PyTorch's fused AdamW step for each (weight, gradient, state), in one call."""
    weights, gradients, states = zip(*updates, strict=True)
    adamw(
        params=list(weights),
        grads=list(gradients),
        exp_avgs=[state["exp_avg"] for state in states],
        exp_avg_sqs=[state["exp_avg_sq"] for state in states],
        max_exp_avg_sqs=[],
        state_steps=[state["step"] for state in states],
        fused=True,
        amsgrad=False,
        maximize=options.maximize,
        lr=options.lr,
        beta1=options.beta1,
        beta2=options.beta2,
        eps=options.eps,
        weight_decay=options.weight_decay,
    )


# Row-sparse gradients.


def _step_rows(parameter: Tensor, gradient: Tensor, state: State, options: Hyperparameters) -> None:
    """Update the rows that the gradient holds. A row is whatever has one count in "step"."""
    steps = state["step"]
    sparse_dim = gradient.sparse_dim() if gradient.is_sparse else 0
    if steps.dim() < sparse_dim:
        # The gradient has finer rows than the counts, and each new row inherits the count so far.
        new_dims = (1,) * (sparse_dim - steps.dim())
        steps = steps.view(steps.shape + new_dims).expand(parameter.shape[:sparse_dim]).contiguous()
        state["step"] = steps

    rows, values = _rows_to_update(gradient, sparse_dim, steps.shape)
    if values.numel() == 0:
        return
    exp_avg = state["exp_avg"]
    # The kernels read memory directly, and would miss a negation that PyTorch has put off.
    if values.dtype is not exp_avg.dtype or values.is_conj() or values.is_neg():
        values = values.to(exp_avg.dtype).resolve_conj().resolve_neg()
    if options.maximize:
        values = -values

    # The kernels take contiguous tables, so a strided parameter is updated in a copy.
    weight = parameter.contiguous()
    height = steps.numel()
    weight_table = _as_table(weight, height)
    row_update_for(weight_table)(
        rows,
        _as_table(values.contiguous(), rows.shape[0]),
        weight_table,
        _as_table(exp_avg, height),
        _as_table(state["exp_avg_sq"], height),
        steps.view(height, 1),
        options.for_kernels(),
    )
    if weight is not parameter:
        parameter.copy_(weight)


def _as_table(tensor: Tensor, height: int) -> Tensor:
    return _as_real(tensor).view(height, -1)


def _rows_to_update(
    gradient: Tensor, sparse_dim: int, rows_shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """The flat indices in `rows_shape` of the rows that a gradient holds, and their values."""
    if sparse_dim == 0:
        return torch.arange(rows_shape.numel(), device=gradient.device), gradient.to_dense()

    rows, values = _distinct_rows(gradient)
    if sparse_dim < len(rows_shape):
        # An earlier gradient had finer rows, so each of this one's is a run of those.
        run_length = rows_shape[sparse_dim:].numel()
        offsets = torch.arange(run_length, device=gradient.device)
        rows = (rows[:, None] * run_length + offsets).flatten()
    return rows, values


def _distinct_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse gradient's flat row indices, in increasing order and each once, and their values."""
    # The public `indices()` and `values()` refuse a tensor that is not marked as coalesced.
    indices = gradient._indices().unbind()
    rows = indices[0]
    for dim in range(1, len(indices)):
        # rows · size + index, in one operator.
        rows = indices[dim].add(rows, alpha=gradient.shape[dim])

    # The layer's own gradients are marked. Autograd drops the mark of any other, and coalescing it
    # again would cost more than the update. Checking the order is cheaper.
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
        exp_avg: the running mean of the gradient, shaped like `weight`, in the gradient's dtype.
        exp_avg_sq: the running mean of its square, like `exp_avg`.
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
