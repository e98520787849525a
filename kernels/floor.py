"""The least time that a case could take on this device, from the work that it needs and measured ceilings."""

from functools import cache
from typing import NamedTuple

import torch

import tel_triton as tel
from tel_triton.bench import timing
from tel_triton.bench.measure import Case

SAMPLE_ROWS = 32


class Reach(NamedTuple):
    """Means for a row in a tree."""

    splits: float
    leaves: float


def reach(case: Case) -> Reach:
    x, split_weight, _, split_bias = case.tensors
    node = tel.decision_path(x[:SAMPLE_ROWS], split_weight, split_bias, gamma=case.gamma).node
    pairs, leaves = (node == 0).sum().item(), (node >= split_weight.shape[1]).sum().item()
    return Reach((len(node) - leaves) / pairs, leaves / pairs)


@cache
def ceilings(
    device: torch.device, dtype: torch.dtype, matmul_precision: str
) -> tuple[float, float]:
    """Bytes a second of a large copy, counting both ways, and flops a second of a large matrix product.

    `matmul_precision` is PyTorch's present setting. It keeps TF32's rate and float32's apart in the cache.
    """
    size, side = (2**28, 8192) if device.type == "cuda" else (2**24, 1024)
    source, matrix = (
        torch.randn(size, device=device),
        torch.randn(side, side, device=device, dtype=dtype),
    )
    target = torch.empty_like(source)
    times = timing.quartiles(
        {"copy": lambda: target.copy_(source), "product": lambda: matrix @ matrix}, device, 0.1
    )
    return 2 * source.nbytes / times["copy"][1], 2 * side**3 / times["product"][1]


def floor(case: Case, reached: Reach, step: str) -> dict[str, float]:
    """Only reached nodes count, each weight is read at most once, and the dense gradients are written once."""
    x, split_weight, leaf_weight, _ = case.tensors
    (rows, features), (trees, _, outputs) = x.shape, leaf_weight.shape
    split_terms, leaf_terms = (
        rows * trees * reached.splits * features,
        rows * trees * reached.leaves * outputs,
    )
    numbers = min(split_terms, split_weight.numel()) + min(leaf_terms, leaf_weight.numel())
    numbers += rows * (features + outputs)
    flops = 2 * (split_terms + leaf_terms)
    weights = sum(tensor.numel() for tensor in case.tensors[1:])
    if step != "forward":
        numbers += rows * (features + outputs) + weights
        flops += 4 * (rows * trees * (reached.leaves - 1) * features + leaf_terms)
    if step == "training_step":  # Adam reads four numbers for each weight, and writes three
        numbers += 7 * weights
    bandwidth, rate = ceilings(x.device, x.dtype, torch.get_float32_matmul_precision())
    work = {
        "bytes": numbers * x.itemsize,
        "flops": flops,
        "bytes_per_s": bandwidth,
        "flops_per_s": rate,
    }
    return work | {"floor_ms": 1e3 * max(work["bytes"] / bandwidth, flops / rate)}
