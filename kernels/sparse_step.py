"""A whole training step against depth: `sparse_grad` with LazyAdam, beside dense gradients with fused Adam."""

import argparse
from functools import partial
from itertools import cycle
from statistics import NormalDist

import pandas as pd
import torch

import tel_triton as tel
from tel_triton.bench import environment, results, timing
from tel_triton.bench.training import train

FEATURES, OUTPUTS, TREES, LEAVES = 32, 4, 10, 1.5
BATCHES = 256  # taken in turn: one batch, repeated, would keep a deep tree's paths in the cache


def measure(rows: int, depth: int, device: torch.device, seconds_each: float) -> results.Row:
    torch.manual_seed(0)
    x, y = (
        torch.randn(BATCHES * rows, FEATURES, device=device),
        torch.randint(OUTPUTS, (BATCHES * rows,), device=device),
    )
    batches = cycle(torch.arange(len(x), device=device).view(BATCHES, 1, rows))
    # A logit of this spread lies in the band with probability f, and a row reaches (1 + f)^depth leaves.
    spread = 0.5 / NormalDist().inv_cdf(LEAVES ** (1 / depth) / 2)
    calls: dict[str, timing.Call] = {}
    for name, kind in (("sparse", tel.LazyAdam), ("dense", partial(torch.optim.Adam, fused=True))):
        layer = tel.TreeEnsemble(
            FEATURES, OUTPUTS, TREES, depth, sparse_grad=name == "sparse", device=device
        )
        torch.nn.init.normal_(layer.split_weight, std=spread / FEATURES**0.5)
        step = partial(
            train, layer, x, y, kind(layer.parameters(), lr=0)
        )  # the same work, and the routing stays
        calls[name] = lambda step=step: step(next(batches))  # type: ignore[misc]
    sparse, dense = (
        1e3 * median for _, median, _ in timing.quartiles(calls, device, seconds_each).values()
    )
    leaves = (
        tel.reached_leaves(x[:rows], layer.split_weight, layer.split_bias).double().mean().item()
    )
    return {
        "Depth": depth,
        "Leaves reached": leaves,
        "Sparse, ms": sparse,
        "Dense, ms": dense,
        "Speed-up": dense / sparse,
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "depths", nargs="*", type=int, default=[6, 10, 14, 18, 20], help="20 needs 12 GB"
    )
    parser.add_argument("--rows", type=int, default=256)
    args, device = parser.parse_args(argv), environment.timing_device()
    print(
        f"{environment.device_name(device)}: {args.rows} rows, {FEATURES} features, {OUTPUTS} outputs, {TREES} trees"
    )
    print(
        results.markdown(
            pd.DataFrame(measure(args.rows, depth, device, 1.0) for depth in args.depths)
        )
    )


if __name__ == "__main__":
    main()
