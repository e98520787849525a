"""The *floor*: a lower bound on a case's time, from the work that it needs and the device's rates.

It is a roofline bound: the longer of the time to move the bytes and the time to do the arithmetic.
"""

from functools import cache
from typing import NamedTuple

import torch

import tel_triton as tel
from tel_triton.bench import timing
from tel_triton.bench.methods import Case

# The rows whose paths are traced to estimate how many nodes a row reaches.
SAMPLE_ROWS = 32
# Adam reads the weight, its gradient and two moments, and writes all but the gradient.
ADAM_NUMBERS_PER_WEIGHT = 7


class Reach(NamedTuple):
    """The mean number of splits, and of leaves, that one row reaches in one tree."""

    splits: float
    leaves: float


def reach(case: Case) -> Reach:
    """Count the nodes that the case's first few rows reach."""
    x, split_weight, _, split_bias = case.tensors
    nodes = tel.decision_path(x[:SAMPLE_ROWS], split_weight, split_bias, gamma=case.gamma).node
    # Each pair of a row and a tree reaches the root, node 0. The leaves are numbered last.
    pairs = (nodes == 0).sum().item()
    leaves = (nodes >= split_weight.shape[1]).sum().item()
    splits = len(nodes) - leaves
    return Reach(splits / pairs, leaves / pairs)


@cache
def peak_rates(
    device: torch.device, dtype: torch.dtype, matmul_precision: str
) -> tuple[float, float]:
    """Measure a large copy and a large matrix product.

    Args:
        device: The device to measure.
        dtype: The dtype of the product.
        matmul_precision: PyTorch's present setting. It is only part of the cache's key, where it
            keeps TF32's rate apart from float32's.

    Returns:
        The copy's bytes a second, counting both reads and writes, and the product's flops a second.
    """
    is_gpu = device.type == "cuda"
    copy_size = 2**28 if is_gpu else 2**24
    side = 8192 if is_gpu else 1024
    source = torch.randn(copy_size, device=device)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    target = torch.empty_like(source)

    calls = {"copy": lambda: target.copy_(source), "product": lambda: matrix @ matrix}
    seconds = timing.medians(calls, device, seconds_each=0.1)
    return 2 * source.nbytes / seconds["copy"], 2 * side**3 / seconds["product"]


def floor(case: Case, reached: Reach, step: str) -> dict[str, float]:
    """Work out the floor of one step.

    Only reached nodes count. Each weight is read at most once, and each dense gradient is written
    once.

    Args:
        case: The inputs and weights.
        reached: What `reach` gives for them.
        step: One of `methods.STEPS`.

    Returns:
        Columns for the results: "bytes", "flops", "bytes_per_s", "flops_per_s" and "floor_ms".
    """
    x, split_weight, leaf_weight, split_bias = case.tensors
    rows, features = x.shape
    trees, _, outputs = leaf_weight.shape
    weights = split_weight.numel() + leaf_weight.numel() + split_bias.numel()
    inputs_and_outputs = rows * (features + outputs)

    # The forward pass. Each product is one multiplication and one addition.
    split_products = rows * trees * reached.splits * features
    leaf_products = rows * trees * reached.leaves * outputs
    weights_read = min(split_products, split_weight.numel())
    weights_read += min(leaf_products, leaf_weight.numel())
    numbers = weights_read + inputs_and_outputs
    flops = 2 * (split_products + leaf_products)

    if step != "forward":
        # Only a split that reaches both its children has a gradient, and a row has one fewer of
        # those than it has leaves. Each product gives a gradient to both of its factors.
        gradient_products = rows * trees * (reached.leaves - 1) * features + leaf_products
        numbers += inputs_and_outputs + weights
        flops += 4 * gradient_products
    if step == "training_step":
        numbers += ADAM_NUMBERS_PER_WEIGHT * weights

    moved_bytes = numbers * x.itemsize
    bytes_per_s, flops_per_s = peak_rates(x.device, x.dtype, torch.get_float32_matmul_precision())
    return {
        "bytes": moved_bytes,
        "flops": flops,
        "bytes_per_s": bytes_per_s,
        "flops_per_s": flops_per_s,
        "floor_ms": 1e3 * max(moved_bytes / bytes_per_s, flops / flops_per_s),
    }
