"""The measurements behind docs/training.md: a small network with a tree head, one setting changed at a time."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import tel_triton as tel
from tel_triton.bench.training import random_batches, train

from . import data
from .run import Results, Row, Run
from .training import accuracy, outputs, probabilities

STEPS, BATCH_SIZE, WIDTH = 600, 128, 32
NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm, "none": nn.Identity}


class Setting(NamedTuple):
    lr: float = 0.01
    gamma: float = 1.0
    uses_param_groups: bool = True
    norm: str = "batch"
    final_gamma: float | None = None
    rate_follows_gamma: bool = False
    penalty: float = 0.0


SETTINGS = {
    "as above": Setting(),
    **{f"learning rate {lr}": Setting(lr=lr) for lr in (0.001, 0.1)},
    "gamma 0.01": Setting(gamma=0.01),
    "gamma 0.01, without `param_groups`": Setting(gamma=0.01, uses_param_groups=False),
    "`LayerNorm`": Setting(norm="layer"),
    "no normalisation": Setting(norm="none"),
    "gamma annealed to 0.1": Setting(final_gamma=0.1),
    "the same, with the splits' rate following gamma": Setting(
        final_gamma=0.1, rate_follows_gamma=True
    ),
    "0.1 × `routing_entropy` in the loss": Setting(penalty=0.1),
}


def trial(device: torch.device, setting: str, dataset: str, seed: int, steps: int) -> Row:
    chosen = SETTINGS[setting]
    training, test = data.standardised(dataset, seed)
    x, y = training.to(device)
    body = nn.Sequential(nn.Linear(x.shape[1], WIDTH), nn.ReLU(), NORMS[chosen.norm](WIDTH))
    head = tel.TreeEnsemble(WIDTH, training.classes, num_trees=10, depth=6, gamma=chosen.gamma)
    model = nn.Sequential(body, head).to(device)
    groups = (
        head.param_groups(chosen.lr)
        if chosen.uses_param_groups
        else [{"params": head.parameters()}]
    )
    optimizer = torch.optim.Adam([{"params": body.parameters()}, *groups], chosen.lr, fused=True)
    follower = optimizer if chosen.rate_follows_gamma else None
    scheduler = tel.GammaScheduler(head, chosen.final_gamma or chosen.gamma, steps, follower)

    def loss(_: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        features = body(x)
        error = nn.functional.cross_entropy(head(features), y)
        return error + chosen.penalty * head.routing_entropy(features) if chosen.penalty else error

    train(
        model,
        x,
        y,
        optimizer,
        random_batches(x, steps, BATCH_SIZE),
        loss=loss,
        after_step=scheduler.step,
    )
    correct, report = (
        accuracy(test.y, probabilities(model, test.x)),
        head.sparsity_report(outputs(body, test.x)),
    )
    return {"accuracy": correct, "leaves": report.reached_leaves, "hard_gap": report.hard_gap}


def measure(run: Run) -> Results:
    datasets, seeds = run.budget.advice_datasets, range(run.budget.seeds)
    return run.sweep(
        trial,
        setting=list(SETTINGS),
        dataset=datasets,
        seed=seeds,
        steps=run.budget.max_steps or STEPS,
    )
