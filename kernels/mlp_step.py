"""Time a training step of the layer against that of an MLP, as a transformer's feed-forward block.

A step is forward, backward with the input's gradient, and the optimiser, which is the same for
both. The layer steers its gamma, and is timed with its first weights and with trained ones. In
those, paths branch nearer the root, so a row meets more splits on the way to as many leaves.
OMP_NUM_THREADS sets the number of threads.
"""

import argparse
from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
from torch import Tensor, nn

import tel_triton as tel
from tel_triton.bench import environment, results, timing
from tel_triton.bench.cli.errors import reporting

ROWS = 1024
WIDTH = 64
TREES = 8
DEPTH = 8
LEAVES_REACHED = 12
HIDDEN_UNITS = 256

TRAINING_STEPS = 300
TRAINING_RATE = 0.01
SECONDS_EACH = 1.0
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "AdamW": torch.optim.AdamW,
    "AdamW, fused": partial(torch.optim.AdamW, fused=True),
    "LazyAdam": tel.LazyAdam,
}
CPU = torch.device("cpu")


def new_mlp() -> nn.Module:
    """The block that the layer would replace."""
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN_UNITS), nn.GELU(), nn.Linear(HIDDEN_UNITS, WIDTH))


def new_layer(training_steps: int) -> tel.TreeEnsemble:
    """A layer that has learnt to imitate a random MLP for this many steps. It goes on steering."""
    layer = tel.TreeEnsemble(WIDTH, WIDTH, TREES, DEPTH, target_leaves=LEAVES_REACHED)
    teacher = new_mlp().requires_grad_(False)
    optimizer = torch.optim.AdamW(layer.parameters(), TRAINING_RATE)
    for _ in range(training_steps):
        x = torch.randn(ROWS, WIDTH)
        optimizer.zero_grad()
        nn.functional.mse_loss(layer(x), teacher(x)).backward()
        optimizer.step()
    return layer


def step(block: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, grad_y: Tensor) -> None:
    """One training step."""
    optimizer.zero_grad()
    block(x.detach().requires_grad_()).backward(grad_y)
    optimizer.step()


def measure(name: str, blocks: dict[str, nn.Module], x: Tensor) -> results.Row:
    """Time each block's step under the optimiser of that name, and return a line of the table."""
    grad_y = torch.randn_like(x)
    # Adam does the same work at any learning rate, and at 0 the weights stay as they are.
    calls = {
        key: partial(step, block, OPTIMIZERS[name](block.parameters(), lr=0), x, grad_y)
        for key, block in blocks.items()
    }
    seconds = timing.medians(calls, CPU, SECONDS_EACH)
    mlp_seconds = seconds.pop("MLP")
    line: results.Row = {"Optimiser": name, "MLP, ms": 1e3 * mlp_seconds}
    for key, layer_seconds in seconds.items():
        line[f"{key}, ms"] = 1e3 * layer_seconds
        line[f"{key} / MLP"] = layer_seconds / mlp_seconds
    return line


@reporting("mlp_step.py")
def main(argv: list[str] | None = None) -> None:
    """Run the command, which prints a Markdown table."""
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    torch.manual_seed(0)
    x = torch.randn(ROWS, WIDTH)
    layers = {"New layer": new_layer(0), "Trained layer": new_layer(TRAINING_STEPS)}
    blocks = {"MLP": new_mlp(), **layers}
    lines = [measure(name, blocks, x) for name in OPTIMIZERS]

    print(environment.device_name(CPU))
    for key, layer in layers.items():
        leaves = tel.reached_leaves(x, layer.split_weight, layer.split_bias, gamma=layer.gamma)
        print(f"{key}: a row reaches {leaves.double().mean():.1f} leaves of a tree")
    print(results.markdown(pd.DataFrame(lines)))


if __name__ == "__main__":
    main()
