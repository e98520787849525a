"""The smooth-step and the logistic, with their derivatives, as the library computes them."""

from collections.abc import Iterator
from functools import partial

import torch

import tel_triton as tel

from .run import Row, Run

GAMMA = 1.0


def trace(routing: str, device: torch.device) -> Row:
    # A stump whose logit is its input, and whose leaves are 1 and 0, outputs the probability of going left.
    logit = torch.linspace(-GAMMA, GAMMA, 201, dtype=torch.float64, device=device, requires_grad=True)
    split, leaves = logit.new_ones(1, 1, 1), logit.new_tensor([[[1], [0]]])
    left = tel.tree_ensemble(logit[:, None], split, leaves, gamma=GAMMA, routing=routing)[:, 0]
    (slope,) = torch.autograd.grad(left.sum(), logit)
    return {"logit": logit.tolist(), "left": left.tolist(), "slope": slope.tolist()}


def measure(run: Run) -> Iterator[Row]:
    for (routing,) in run.grid(("smooth_step", "logistic")):
        yield run.once(partial(trace, routing, run.device), routing=routing, gamma=GAMMA)
