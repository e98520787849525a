"""What do the two routing functions look like, as the library computes them?

Protocol: evaluate smooth-step and logistic routing at evenly spaced logits from -gamma to gamma.

Columns, with a line for each routing and logit:
    logit: The split's logit.
    left: The probability of going left.
    slope: Its derivative.
"""

import torch

import tel_triton as tel
from experiments.run import Results, Row, Run

POINTS = 201


def measure(run: Run) -> Results:
    """Run a trial for each routing."""
    return run.sweep(trial, routing=("smooth_step", "logistic"), gamma=1.0)


def trial(device: torch.device, routing: str, gamma: float) -> Row:
    """Evaluate one routing function and its derivative."""
    logit = torch.linspace(
        -gamma, gamma, POINTS, dtype=torch.float64, device=device, requires_grad=True
    )
    # A tree of one split, whose logit is its input and whose leaves are 1 and 0, outputs the
    # probability of going left.
    x = logit[:, None]
    split_weight = logit.new_ones(1, 1, 1)
    leaf_weight = logit.new_tensor([[[1], [0]]])
    y = tel.tree_ensemble(x, split_weight, leaf_weight, gamma=gamma, routing=routing)

    left = y[:, 0]
    (slope,) = torch.autograd.grad(left.sum(), logit)
    return {"logit": logit, "left": left, "slope": slope}
