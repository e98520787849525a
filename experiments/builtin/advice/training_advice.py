"""Which settings matter when the layer is the head of a small network?

Protocol: for each setting, table and seed, train one linear layer, a normalisation and a tree head
for a fixed number of steps. Each setting names its changes to the recipe of docs/training.md.

Columns, with a line for each setting, table and seed, all measured on the test rows:
    setting: A key of `SETTINGS`.
    accuracy, log_loss: Of the trained network.
    leaves: The mean number that a row reaches in a tree.
    hard_gap: The relative change in the head's output under hard routing.
"""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import torch
from sklearn.metrics import log_loss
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
        target_leaves: The head's, at the start.
        final_target: Where it is lowered to, by equal factors over the third quarter of the steps.
        is_hierarchical: Whether the leaves are.
        gamma: At the start.
        uses_param_groups: Whether the head's rates come from `TreeEnsemble.param_groups`.
        norm: A key of `NORMS`.
        final_gamma: Where gamma is annealed to. It needs a head with no target.
        rate_follows_gamma: Whether the splits' learning rate is annealed with it.
        penalty: The weight of the routing's entropy in the loss.
    """

    lr: float = 0.01
    target_leaves: float | None = 8
    final_target: float | None = None
    is_hierarchical: bool = True
    gamma: float = 1.0
    uses_param_groups: bool = True
    norm: str = "batch"
    final_gamma: float | None = None
    rate_follows_gamma: bool = False
    penalty: float = 0.0


NO_TARGET = Setting(target_leaves=None)

# The keys are the row labels of the table in docs/training.md.
SETTINGS = {
    "as above": Setting(),
    "learning rate 0.001": Setting(lr=0.001),
    "learning rate 0.1": Setting(lr=0.1),
    "target 2": Setting(target_leaves=2),
    "target 4": Setting(target_leaves=4),
    "target 32": Setting(target_leaves=32),
    "target lowered to 2": Setting(final_target=2),
    "target lowered to 1.1": Setting(final_target=1.1),
    "plain leaves": Setting(is_hierarchical=False),
    "`LayerNorm`": Setting(norm="layer"),
    "no normalisation": Setting(norm="none"),
    "no target": NO_TARGET,
    "no target, learning rate 0.001": NO_TARGET._replace(lr=0.001),
    "no target, learning rate 0.1": NO_TARGET._replace(lr=0.1),
    "no target, plain leaves": NO_TARGET._replace(is_hierarchical=False),
    "no target, gamma 0.01": NO_TARGET._replace(gamma=0.01),
    "the same, without `param_groups`": NO_TARGET._replace(gamma=0.01, uses_param_groups=False),
    "no target, gamma annealed to 0.1": NO_TARGET._replace(final_gamma=0.1),
    "the same, with the splits' rate following gamma": NO_TARGET._replace(
        final_gamma=0.1, rate_follows_gamma=True
    ),
    "no target, 0.1 × `routing_entropy` in the loss": NO_TARGET._replace(penalty=0.1),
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
    head = tel.TreeEnsemble(
        WIDTH,
        training.classes,
        num_trees=10,
        depth=6,
        gamma=chosen.gamma,
        target_leaves=chosen.target_leaves,
    )
    if chosen.is_hierarchical:
        tel.hierarchical_leaves(head)
    model = nn.Sequential(body, head).to(device)
    optimizer = _make_optimizer(body, head, chosen)
    after_step = _make_schedule(head, optimizer, chosen, steps)

    def loss(_model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        features = body(x)
        error = nn.functional.cross_entropy(head(features), y)
        if chosen.penalty:
            return error + chosen.penalty * head.routing_entropy(features)
        return error

    batches = random_batches(x, steps, BATCH_SIZE)
    train(model, x, y, optimizer, batches, loss=loss, after_step=after_step)

    probability = probabilities(model, test.x)
    report = head.sparsity_report(outputs(body, test.x))
    return {
        "accuracy": accuracy(test.y, probability),
        "log_loss": log_loss(test.y, probability),
        "leaves": report.reached_leaves,
        "hard_gap": report.hard_gap,
    }


def _make_schedule(
    head: tel.TreeEnsemble, optimizer: torch.optim.Adam, setting: Setting, steps: int
) -> Callable[[], object]:
    """What to call after each step, to anneal gamma or to lower the target."""
    if setting.final_gamma:
        annealed_optimizer = optimizer if setting.rate_follows_gamma else None
        return tel.GammaScheduler(head, setting.final_gamma, steps, annealed_optimizer).step

    steps_taken = count(1)

    def lower_target() -> None:
        if setting.target_leaves and setting.final_target:
            quarters = 4 * next(steps_taken) / steps
            progress = min(max(quarters - 2, 0), 1)
            ratio = setting.final_target / setting.target_leaves
            head.target_leaves = setting.target_leaves * ratio**progress

    return lower_target


def _make_optimizer(body: nn.Module, head: tel.TreeEnsemble, setting: Setting) -> torch.optim.Adam:
    groups: list[Row] = [{"params": body.parameters()}]
    if setting.uses_param_groups:
        groups.extend(head.param_groups(setting.lr))
    else:
        groups.append({"params": head.parameters()})
    return torch.optim.Adam(groups, setting.lr, fused=True)
