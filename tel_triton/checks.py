"""Argument checks, made once at the public functions. None reads a tensor's values."""

from collections.abc import Collection
from numbers import Integral, Real

import torch
from torch import Tensor

MAX_DEPTH = 24
MIN_GAMMA, MAX_GAMMA = 1e-12, 1e12
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
PLAIN = (Tensor, torch.nn.Parameter)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")


def check_count(name: str, value: int, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1 or (most is not None and value > most):
        raise ValueError(
            f"{name} must be {'at least 1' if most is None else f'from 1 to {most}'}, got {value}"
        )


def check_not_negative(**values: float | Tensor) -> None:
    for name, value in values.items():
        if not value >= 0:
            raise ValueError(f"{name} must be at least 0, got {value}")


def check_gamma(gamma: float | Tensor, device: torch.device) -> None:
    if isinstance(gamma, Tensor):
        _refuse_dtensor("gamma", gamma)
        if gamma.dim() != 0:
            raise ValueError(
                f"gamma must be a float or a 0-d tensor, got shape {list(gamma.shape)}"
            )
        if gamma.dtype not in FLOATS:
            raise TypeError(f"gamma must have a floating-point dtype, got {gamma.dtype}")
        if not gamma.is_cpu and gamma.device != device:
            raise ValueError(f"gamma must be on {device} or the CPU, got {gamma.device}")
    elif isinstance(gamma, bool) or not isinstance(gamma, (float, int, Real)):
        raise TypeError(f"gamma must be a float or a 0-d tensor, got {type(gamma).__name__}")
    elif not MIN_GAMMA <= gamma <= MAX_GAMMA:
        raise ValueError(f"gamma must be from {MIN_GAMMA:g} to {MAX_GAMMA:g}, got {gamma}")


def check_splits(
    x: Tensor, split_weight: Tensor, split_bias: Tensor | None, gamma: float | Tensor
) -> None:
    _check_tensor("x", x, x)
    _check_tensor("split_weight", split_weight, x)
    if split_bias is not None:
        _check_tensor("split_bias", split_bias, x)
    check_gamma(gamma, x.device)
    if (
        not torch.jit.is_tracing()
    ):  # it turns sizes into tensors; the operator checks them whenever it runs
        check_split_shapes(x, split_weight, split_bias)


def check_leaves(x: Tensor, split_weight: Tensor, leaf_weight: Tensor) -> None:
    _check_tensor("leaf_weight", leaf_weight, x)
    if not torch.jit.is_tracing():
        check_leaf_shape(split_weight, leaf_weight)


def check_split_shapes(x: Tensor, split_weight: Tensor, split_bias: Tensor | None) -> None:
    shape = split_weight.shape
    if len(shape) != 3 or shape[0] < 1 or shape[2] < 1:
        raise ValueError(
            f"split_weight must have shape [trees >= 1, 2**depth - 1, features >= 1], got {list(shape)}"
        )
    trees, splits, features = shape
    if not 1 <= splits < 2**MAX_DEPTH or splits & (splits + 1):
        raise ValueError(
            f"split_weight must hold 2**depth - 1 splits a tree, for a depth from 1 to {MAX_DEPTH}, "
            f"got {splits} in shape {list(shape)}"
        )
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(
            f"x must have shape [..., {features}] to match split_weight, got {list(x.shape)}"
        )
    if split_bias is not None and split_bias.shape != (trees, splits):
        raise ValueError(
            f"split_bias must have shape [{trees}, {splits}] to match split_weight, got {list(split_bias.shape)}"
        )


def check_leaf_shape(split_weight: Tensor, leaf_weight: Tensor) -> None:
    trees, splits, _ = split_weight.shape
    shape = leaf_weight.shape
    if len(shape) != 3 or shape[0] != trees or shape[1] != splits + 1 or shape[2] < 1:
        raise ValueError(
            f"leaf_weight must have shape [{trees}, {splits + 1}, outputs >= 1] to match split_weight, "
            f"got {list(shape)}"
        )


def check_devices(x: Tensor, gamma: float | Tensor, **others: Tensor | None) -> None:
    check_gamma(gamma, x.device)
    for name, tensor in others.items():
        if tensor is not None:
            _check_device(name, tensor, x)


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on this tensor is being recorded into a CUDA graph, whose replays will run no Python."""
    if torch.compiler.is_compiling():  # the question would break the compiled graph
        return False
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def cause_of(error: Exception) -> str:
    """One line for a warning, since a compiler's message may quote a whole kernel."""
    lines = str(error).strip().splitlines() or [""]
    reasons = [line for line in lines if "error" in line.lower()]
    return f"{type(error).__name__}: {(reasons or lines)[-1].strip()}"


def is_autocast(x: Tensor) -> bool:
    """Whether autocast applies to x. As in PyTorch's own operators, it leaves float64 alone."""
    kind = "cpu" if x.is_cpu else x.device.type  # reading the name takes several microseconds
    return kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64


def _check_tensor(name: str, tensor: Tensor, x: Tensor) -> None:
    if type(tensor) not in PLAIN:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        _refuse_dtensor(name, tensor)
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
    _check_device(name, tensor, x)
    if tensor.dtype != x.dtype and not (is_autocast(x) and is_autocast(tensor)):
        raise TypeError(f"{name} must have the dtype of x, {x.dtype}, got {tensor.dtype}")


def _check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if not (tensor.is_cpu and x.is_cpu) and tensor.device != x.device:
        raise ValueError(f"{name} must be on the device of x, {x.device}, got {tensor.device}")


def is_sharded(tensor: Tensor | None) -> bool:
    """Whether it is a DTensor, by its attribute, since importing the class takes half a second."""
    return type(tensor) not in PLAIN and hasattr(tensor, "device_mesh")


def _refuse_dtensor(name: str, tensor: Tensor) -> None:
    if is_sharded(tensor):
        raise TypeError(f"{name} must not be a DTensor: pass its full_tensor()")
