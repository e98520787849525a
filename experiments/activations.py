"""The smooth-step and the logistic, with their derivatives, as the library computes them."""

import torch

import tel_triton as tel

from .run import Results, Row, Run


def trial(device: torch.device, routing: str, gamma: float) -> Row:
    # A stump whose logit is its input, and whose leaves are 1 and 0, outputs the probability of going left.
    logit = torch.linspace(
        -gamma, gamma, 201, dtype=torch.float64, device=device, requires_grad=True
    )
    split, leaves = logit.new_ones(1, 1, 1), logit.new_tensor([[[1], [0]]])
    left = tel.tree_ensemble(logit[:, None], split, leaves, gamma=gamma, routing=routing)[:, 0]
    (slope,) = torch.autograd.grad(left.sum(), logit)
    return {"logit": logit, "left": left, "slope": slope}


def measure(run: Run) -> Results:
    return run.sweep(trial, routing=("smooth_step", "logistic"), gamma=1.0)
