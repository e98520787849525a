"""One run: train a transformer for a number of steps or of seconds, and score it.

Every block gets the same batches, optimiser, schedule and precision. On a GPU, that is autocast to
bfloat16, with TF32 for what stays in float32, and the whole step is replayed from a CUDA graph.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import tel_triton as tel
from examples.transformer import next_byte_loss, transformer
from experiments.text import Text
from tel_triton.bench import timing
from tel_triton.bench.methods import precision
from tel_triton.bench.results import Row
from tel_triton.groups import layers_of

from .blocks import Block
from .sizes import Model

BETAS = (0.9, 0.99)
WEIGHT_DECAY = 0.1
MAX_GRADIENT_NORM = 1.0
# The splits' learning rate, over that of everything else.
SPLIT_RATE_FACTOR = 0.3
# The learning rate rises from zero for this share of a run, and then falls to zero.
RISING_SHARE = 0.2


class Length(NamedTuple):
    """How long a run is: `amount` of the `unit`, which is "steps" or "seconds"."""

    amount: float
    unit: str


def trial(
    device: torch.device,
    text: Text,
    sizes: Model,
    block: Block,
    learning_rate: float,
    length: Length,
    seed: int,
) -> Row:
    """Train and score a model, and return the measurements that `transformer.py` lists."""
    windows = text.windows(sizes.context)
    model = transformer(block.build, sizes.width, sizes.heads, sizes.layers).to(device)

    with precision("tf32" if device.type == "cuda" else "float32"):
        batches = _random_batches(windows.training, sizes.batch_size, seed)
        steps, seconds = _train(model, batches, learning_rate, length, device)
        model.eval()
        validation = _spaced_batches(windows.validation, sizes).to(device)
        test = _spaced_batches(windows.test, sizes).to(device)
        sections, starts, _ = windows.training.shape
        return {
            "block_parameters": sum(map(torch.numel, block.build(sizes.width).parameters())),
            "steps": steps,
            "seconds": seconds,
            "epochs": steps * sizes.batch_size * sizes.context / (sections * starts),
            "validation_loss": _mean_loss(model, validation),
            "test_loss": _mean_loss(model, test),
            "reached_leaves": _reached_leaves(model, test[0]),
        }


def _rate_factor(progress: float) -> float:
    """The schedule: the share of the peak learning rate, when this share of the run is over."""
    return min(progress / RISING_SHARE, (1 - progress) / (1 - RISING_SHARE))


def _train(
    model: nn.Module,
    batches: Iterator[Tensor],
    learning_rate: float,
    length: Length,
    device: torch.device,
) -> tuple[int, float]:
    """Train on a schedule that ends with the run, and return the steps and seconds taken."""
    split_rate = SPLIT_RATE_FACTOR * learning_rate
    groups = tel.param_groups(model, learning_rate, split_lr=split_rate, weight_decay=WEIGHT_DECAY)
    peak_rates = [group["lr"] for group in groups]
    # A CUDA graph reads the rates and the batch from tensors that stay in place.
    for group in groups:
        group["lr"] = torch.zeros((), device=device)
    batch = next(batches).to(device)
    # With dense gradients, this is PyTorch's fused AdamW.
    optimizer = tel.LazyAdam(groups, betas=BETAS)

    def step() -> None:
        optimizer.zero_grad()
        _loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()

    # The rates are still zero, so no weight changes.
    warm_step = _warmed_up(step, device)

    steps = 0
    start = _clock(device)
    while True:
        seconds = _clock(device) - start
        progress = (steps if length.unit == "steps" else seconds) / length.amount
        if progress >= 1:
            return steps, seconds
        for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
            group["lr"].fill_(peak_rate * _rate_factor(progress))
        batch.copy_(next(batches))
        warm_step()
        steps += 1


def _warmed_up(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Take a few steps, which compile the kernels. On a GPU, return a replay in `step`'s place."""
    if device.type == "cuda":
        return timing.as_cuda_graph(step)
    for _ in range(timing.CALLS_BEFORE_CAPTURE):
        step()
    return step


def _clock(device: torch.device) -> float:
    """Seconds: wall time on a GPU, and on a CPU this process's own time."""
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def _random_batches(windows: np.ndarray, batch_size: int, seed: int) -> Iterator[Tensor]:
    """The batches have a generator of their own, so that a seed gives every block the same ones."""
    generator = np.random.default_rng(seed)
    sections, starts, _ = windows.shape
    while True:
        yield _gather(windows, generator.integers(sections * starts, size=batch_size))


def _spaced_batches(windows: np.ndarray, sizes: Model) -> Tensor:
    """Evenly spaced windows, [batches, batch size, context + 1]."""
    sections, starts, _ = windows.shape
    count = sizes.scored_batches * sizes.batch_size
    indices = np.linspace(0, sections * starts - 1, count, dtype=np.int64)
    return _gather(windows, indices.reshape(sizes.scored_batches, sizes.batch_size))


def _gather(windows: np.ndarray, indices: np.ndarray) -> Tensor:
    """The windows at these indices, which count through all the sections."""
    return torch.from_numpy(windows[np.unravel_index(indices, windows.shape[:2])]).long()


def _loss(model: nn.Module, batch: Tensor) -> Tensor:
    # A CUDA graph cannot capture autocast's cache of rounded weights.
    with torch.autocast(batch.device.type, torch.bfloat16, batch.is_cuda, cache_enabled=False):
        return next_byte_loss(model, batch)


@torch.no_grad()
def _mean_loss(model: nn.Module, batches: Tensor) -> float:
    return torch.stack([_loss(model, batch) for batch in batches]).mean().item()


@torch.no_grad()
def _reached_leaves(model: nn.Module, batch: Tensor) -> float | None:
    """The mean for a token in a tree, or None if the model has no trees."""
    layers = layers_of(model)
    if not layers:
        return None
    inputs = []
    hooks = [
        layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
        for layer in layers
    ]
    _loss(model, batch)
    for hook in hooks:
        hook.remove()
    reports = [layer.sparsity_report(x) for layer, x in zip(layers, inputs, strict=True)]
    return float(np.mean([report.reached_leaves for report in reports]))
