"""Checks of arguments, and questions about tensors that several modules ask.

The public functions make these checks once, and the backends then trust their inputs. No check
reads a tensor's values, since that would wait for the GPU. Each raises a TypeError or a ValueError
that names the argument.
"""

from collections.abc import Collection
from numbers import Integral, Real

import torch
from torch import Tensor

MAX_DEPTH = 24
MIN_GAMMA = 1e-12
MAX_GAMMA = 1e12
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# The types of tensor that hold their own data. A subclass may only wrap another tensor.
PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)


# Options.


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Check that the argument called `name` is one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")


def check_count(name: str, value: int, most: int | None = None) -> None:
    """Check that the argument called `name` is an integer from 1 to `most`, if that is given."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1 or (most is not None and value > most):
        allowed = "at least 1" if most is None else f"from 1 to {most}"
        raise ValueError(f"{name} must be {allowed}, got {value}")


def check_not_negative(**values: float | Tensor) -> None:
    """Check that each keyword argument is at least 0. NaN is refused too."""
    for name, value in values.items():
        if not value >= 0:
            raise ValueError(f"{name} must be at least 0, got {value}")


# The layer's tensors.


def check_gamma(gamma: float | Tensor, device: torch.device) -> None:
    """Check that gamma is a number in range, or a 0-d float tensor on `device` or on the CPU."""
    if isinstance(gamma, Tensor):
        if type(gamma) is not Tensor:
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
    """Check the types, dtypes, devices and shapes of the arguments that route a row."""
    _check_tensor("x", x)
    _check_weight("split_weight", split_weight, x)
    if split_bias is not None:
        _check_weight("split_bias", split_bias, x)
    check_gamma(gamma, x.device)
    # torch.jit.trace turns sizes into tensors. The operator checks them when the trace is run.
    if not torch.jit.is_tracing():
        check_split_shapes(x, split_weight, split_bias)


def check_leaves(x: Tensor, split_weight: Tensor, leaf_weight: Tensor) -> None:
    """Check `leaf_weight` against arguments that have passed `check_splits`."""
    _check_weight("leaf_weight", leaf_weight, x)
    if not torch.jit.is_tracing():
        check_leaf_shape(split_weight, leaf_weight)


def check_split_shapes(x: Tensor, split_weight: Tensor, split_bias: Tensor | None) -> None:
    """Check that `split_weight` holds complete trees, and that x and `split_bias` match it."""
    shape = split_weight.shape
    if len(shape) != 3 or shape[0] < 1 or shape[2] < 1:
        raise ValueError(
            "split_weight must have shape [trees >= 1, 2**depth - 1, features >= 1], "
            f"got {list(shape)}"
        )
    trees, splits, features = shape
    # A number has no bit in common with the next one only if it is 2**depth - 1.
    if not 1 <= splits < 2**MAX_DEPTH or splits & (splits + 1):
        raise ValueError(
            "split_weight must hold 2**depth - 1 splits a tree, "
            f"for a depth from 1 to {MAX_DEPTH}, got {splits} in shape {list(shape)}"
        )
    if x.dim() == 0 or x.shape[-1] != features:
        raise ValueError(
            f"x must have shape [..., {features}] to match split_weight, got {list(x.shape)}"
        )
    if split_bias is not None and split_bias.shape != (trees, splits):
        raise ValueError(
            f"split_bias must have shape [{trees}, {splits}] to match split_weight, "
            f"got {list(split_bias.shape)}"
        )


def check_leaf_shape(split_weight: Tensor, leaf_weight: Tensor) -> None:
    """Check that `leaf_weight` has the trees of `split_weight`, and one more leaf than splits."""
    trees, splits, _ = split_weight.shape
    shape = leaf_weight.shape
    if len(shape) != 3 or shape[0] != trees or shape[1] != splits + 1 or shape[2] < 1:
        raise ValueError(
            f"leaf_weight must have shape [{trees}, {splits + 1}, outputs >= 1] "
            f"to match split_weight, got {list(shape)}"
        )


def _check_weight(name: str, weight: Tensor, x: Tensor) -> None:
    """Check for a dense float tensor on x's device, and in x's dtype unless autocast applies."""
    # x has been checked, so a plain tensor that is like it needs no more.
    if (
        type(weight) in PLAIN_TENSOR_TYPES
        and weight.dtype == x.dtype
        and weight.layout == torch.strided
        and weight.device == x.device
    ):
        return
    _check_tensor(name, weight)
    if weight.device != x.device:
        raise wrong_device(name, weight, x)
    if weight.dtype != x.dtype and not (is_autocast(x) and weight.dtype != torch.float64):
        raise TypeError(f"{name} must have the dtype of x, {x.dtype}, got {weight.dtype}")


def _check_tensor(name: str, tensor: Tensor) -> None:
    """Check for a dense float tensor."""
    if type(tensor) not in PLAIN_TENSOR_TYPES:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        _refuse_dtensor(name, tensor)
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def _refuse_dtensor(name: str, tensor: Tensor) -> None:
    if is_sharded(tensor):
        raise TypeError(f"{name} must not be a DTensor: pass its full_tensor()")


# Questions about a tensor.


def is_autocast(x: Tensor) -> bool:
    """Whether autocast applies to x. As in PyTorch's own operators, it leaves float64 alone."""
    return not x.is_meta and torch.is_autocast_enabled(device_type(x)) and x.dtype != torch.float64


def device_type(x: Tensor) -> str:
    """`x.device.type`, which is slow to read, so the usual answers are found by other means."""
    if x.is_cpu:
        return "cpu"
    return "cuda" if x.is_cuda else x.device.type


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on this tensor is being recorded into a CUDA graph.

    A graph's replays run no Python. Under torch.compile the answer is False, because asking CUDA
    would break the compiled graph.
    """
    if torch.compiler.is_compiling():
        return False
    # A fake tensor may say that it is on a GPU where there is no driver to ask.
    if not (tensor.is_cuda and torch.cuda.is_initialized()):
        return False
    return torch.cuda.is_current_stream_capturing()


def is_sharded(tensor: Tensor | None) -> bool:
    """Whether this is a DTensor."""
    # Importing the class takes half a second, so a DTensor is recognised by an attribute.
    return type(tensor) not in PLAIN_TENSOR_TYPES and hasattr(tensor, "device_mesh")


# Messages.


def wrong_device(name: str, tensor: Tensor, x: Tensor) -> ValueError:
    """The error for a tensor called `name` that is not on the device of x."""
    return ValueError(f"{name} must be on the device of x, {x.device}, got {tensor.device}")


def cause_of(error: Exception) -> str:
    """Sum up an error in one line for a warning. A compiler's message may quote a whole kernel.

    Returns:
        The error's type, and the last line of its message that mentions an error. If none does,
        the last line is used.
    """
    lines = str(error).strip().splitlines() or [""]
    error_lines = [line for line in lines if "error" in line.lower()]
    cause = error_lines[-1] if error_lines else lines[-1]
    return f"{type(error).__name__}: {cause.strip()}"
