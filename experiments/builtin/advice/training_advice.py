"""Which settings matter when the layer is the head of a small network?

Protocol: for each setting, table and seed, train one linear layer, a normalisation and a tree head
for a fixed number of steps. Each setting makes one change to the recipe of docs/training.md.

Columns, with a line for each setting, table and seed, all measured on the test rows:
    setting: A key of `SETTINGS`.
    accuracy: Of the trained network.
    leaves: The mean number that a row reaches in a tree.
    hard_gap: The relative change in the head's output under hard routing.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import tel_triton as tel
from experiments import data
from experiments.run import Results, Row, Run
from experiments.training import accuracy, outputs, probabilities
from tel_triton.bench.training import random_batches, train
from tel_triton.bench.user_data.table import CLASSES

TARGETS = CLASSES

STEPS = 600
BATCH_SIZE = 128
WIDTH = 32
NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm, "none": nn.Identity}


class Setting(NamedTuple):
    """One way to train. The defaults are the recommended recipe.

    Attributes:
        lr: The learning rate.
        gamma: At the start.
        uses_param_groups: Whether the head's rates come from `TreeEnsemble.param_groups`.
        norm: A key of `NORMS`.
        final_gamma: Where gamma is annealed to. None keeps it fixed.
        rate_follows_gamma: Whether the splits' learning rate is annealed with it.
        penalty: The weight of the routing's entropy in the loss.
    """

    lr: float = 0.01
    gamma: float = 1.0
    uses_param_groups: bool = True
    norm: str = "batch"
    final_gamma: float | None = None
    rate_follows_gamma: bool = False
    penalty: float = 0.0


# The keys are the row labels of the table in docs/training.md.
SETTINGS = {
    "as above": Setting(),
    "learning rate 0.001": Setting(lr=0.001),
    "learning rate 0.1": Setting(lr=0.1),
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


def measure(run: Run) -> Results:
    """Run a trial for each setting, table and seed."""
    budget = run.budget
    return run.sweep(
        trial,
        setting=list(SETTINGS),
        dataset=budget.advice_datasets,
        seed=range(budget.seeds),
        steps=budget.max_steps or STEPS,
    )


def trial(device: torch.device, setting: str, dataset: str, seed: int, steps: int) -> Row:
    """Train and score the network under one setting."""
    chosen = SETTINGS[setting]
    training, test = data.standardised(dataset, seed)
    x, y = training.to(device)

    body = nn.Sequential(nn.Linear(x.shape[1], WIDTH), nn.ReLU(), NORMS[chosen.norm](WIDTH))
    head = tel.TreeEnsemble(WIDTH, training.classes, num_trees=10, depth=6, gamma=chosen.gamma)
    model = nn.Sequential(body, head).to(device)

    optimizer = _make_optimizer(body, head, chosen)
    final_gamma = chosen.final_gamma or chosen.gamma
    annealed_optimizer = optimizer if chosen.rate_follows_gamma else None
    scheduler = tel.GammaScheduler(head, final_gamma, steps, annealed_optimizer)

    def loss(_model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        features = body(x)
        error = nn.functional.cross_entropy(head(features), y)
        if chosen.penalty:
            return error + chosen.penalty * head.routing_entropy(features)
        return error

    batches = random_batches(x, steps, BATCH_SIZE)
    train(model, x, y, optimizer, batches, loss=loss, after_step=scheduler.step)

    test_accuracy = accuracy(test.y, probabilities(model, test.x))
    report = head.sparsity_report(outputs(body, test.x))
    return {"accuracy": test_accuracy, "leaves": report.reached_leaves, "hard_gap": report.hard_gap}


def _make_optimizer(body: nn.Module, head: tel.TreeEnsemble, setting: Setting) -> torch.optim.Adam:
    groups: list[Row] = [{"params": body.parameters()}]
    if setting.uses_param_groups:
        groups.extend(head.param_groups(setting.lr))
    else:
        groups.append({"params": head.parameters()})
    return torch.optim.Adam(groups, setting.lr, fused=True)
