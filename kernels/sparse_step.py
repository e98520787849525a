"""Time a whole training step against depth, with row-sparse gradients and with dense ones.

The row-sparse step has `sparse_grad=True` and LazyAdam, and the dense step has fused Adam.
"""

import argparse
from itertools import cycle
from statistics import NormalDist

import pandas as pd
import torch

import tel_triton as tel
from tel_triton.bench import environment, results, timing
from tel_triton.bench.cli.errors import reporting
from tel_triton.bench.cli.options import check_memory, read_count, read_depth
from tel_triton.bench.training import train

FEATURES = 32
OUTPUTS = 4
TREES = 10
# The weights are scaled so that a row reaches this many leaves of a tree, at any depth.
LEAVES_REACHED = 1.5
# Each step takes the next batch. One batch, repeated, would keep a deep tree's paths in the cache.
BATCHES = 256
SECONDS_EACH = 1.0
# Each of the two layers has its weights, a gradient and Adam's two moments.
WEIGHT_COPIES = 8


def measure_depth(rows: int, depth: int, device: torch.device) -> results.Row:
    """Time both steps on batches of `rows` rows, and return a line of the table."""
    torch.manual_seed(0)
    x = torch.randn(BATCHES * rows, FEATURES, device=device)
    y = torch.randint(OUTPUTS, (BATCHES * rows,), device=device)
    # Each item is [1, rows]: a list of one batch, as `train` takes it.
    batches = cycle(torch.arange(len(x), device=device).view(BATCHES, 1, rows))

    # Adam does the same work at any learning rate, and at 0 the routing stays as it is.
    sparse_layer = _new_layer(depth, device, sparse_grad=True)
    lazy_adam = tel.LazyAdam(sparse_layer.parameters(), lr=0)
    dense_layer = _new_layer(depth, device, sparse_grad=False)
    fused_adam = torch.optim.Adam(dense_layer.parameters(), lr=0, fused=True)

    calls = {
        "sparse": lambda: train(sparse_layer, x, y, lazy_adam, next(batches)),
        "dense": lambda: train(dense_layer, x, y, fused_adam, next(batches)),
    }
    seconds = timing.medians(calls, device, SECONDS_EACH)
    leaves = tel.reached_leaves(x[:rows], dense_layer.split_weight, dense_layer.split_bias)
    return {
        "Depth": depth,
        "Leaves reached": leaves.double().mean().item(),
        "Sparse, ms": 1e3 * seconds["sparse"],
        "Dense, ms": 1e3 * seconds["dense"],
        "Speed-up": seconds["dense"] / seconds["sparse"],
    }


def _needed_bytes(rows: int, depth: int) -> int:
    # Each row also has a label and an index.
    row_bytes = FEATURES * torch.float32.itemsize + 2 * torch.int64.itemsize
    weight_bytes = TREES * 2**depth * (FEATURES + OUTPUTS) * torch.float32.itemsize
    return BATCHES * rows * row_bytes + WEIGHT_COPIES * weight_bytes


def _new_layer(depth: int, device: torch.device, sparse_grad: bool) -> tel.TreeEnsemble:
    """A layer in which a standard normal row reaches about `LEAVES_REACHED` leaves of each tree."""
    # If a logit lies in the band (-1/2, 1/2) with probability f, a row reaches (1 + f)^depth
    # leaves. For a normal logit, 1 + f = 2 cdf(0.5 / std).
    children_reached = LEAVES_REACHED ** (1 / depth)
    logit_std = 0.5 / NormalDist().inv_cdf(children_reached / 2)
    layer = tel.TreeEnsemble(
        FEATURES, OUTPUTS, TREES, depth, sparse_grad=sparse_grad, device=device
    )
    torch.nn.init.normal_(layer.split_weight, std=logit_std / FEATURES**0.5)
    return layer


@reporting("sparse_step.py")
def main(argv: list[str] | None = None) -> None:
    """Run the command, which prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "depths", nargs="*", type=read_depth, default=[6, 10, 14, 18, 20], help="20 needs 12 GB"
    )
    parser.add_argument("--rows", type=read_count, default=256)
    options = parser.parse_args(argv)

    device = environment.timing_device()
    deepest = max(options.depths)
    needed_bytes = _needed_bytes(options.rows, deepest)
    check_memory(needed_bytes, device, f"depth {deepest} with --rows {options.rows}")

    sizes = f"{options.rows} rows, {FEATURES} features, {OUTPUTS} outputs, {TREES} trees"
    print(f"{environment.device_name(device)}: {sizes}")
    lines = [measure_depth(options.rows, depth, device) for depth in options.depths]
    print(results.markdown(pd.DataFrame(lines)))


if __name__ == "__main__":
    main()
