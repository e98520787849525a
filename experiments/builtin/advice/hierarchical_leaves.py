"""Do hierarchical leaves make deep trees as good a model as shallow ones?

Protocol: for each table, seed and model, train ten trees with Adam for a fixed number of steps, on
80% of the training rows. Early stopping picks the step with the least loss on the other 20%, so one
training gives both scores. Nothing is tuned. Targets for regression are standardised.

Columns, with a line for each table, seed and model:
    model: A key of `MODELS`.
    final_loss: On the test rows, after the last step. It is the log loss, or for regression the
        root of the mean squared error.
    stopped_loss: The same, at the step that early stopping picks.
    stopped_step: That step.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import tel_triton as tel
from experiments import data
from experiments.run import Results, Row, Run
from experiments.training import ADAM, outputs
from tel_triton.bench.training import random_batches, train
from tel_triton.bench.user_data.table import ANY_TARGET
from tel_triton.datasets import Examples

TARGETS = ANY_TARGET

TREES = 10
STEPS = 500
STEPS_BETWEEN_CHECKS = 20
BATCH_SIZE = 256
LEARNING_RATE = 0.01
VALIDATION_SHARE = 0.2


class Model(NamedTuple):
    """The trees' depth, and whether their leaves are hierarchical, at the default decay."""

    depth: int
    is_hierarchical: bool


MODELS = {
    "depth 4": Model(depth=4, is_hierarchical=False),
    "depth 10": Model(depth=10, is_hierarchical=False),
    "depth 10, hierarchical": Model(depth=10, is_hierarchical=True),
}


def measure(run: Run) -> Results:
    """Run a trial for each table, seed and model."""
    budget = run.budget
    return run.sweep(
        trial,
        dataset=budget.datasets + budget.regression_datasets,
        seed=range(budget.seeds),
        model=list(MODELS),
        max_rows=budget.max_rows,
        steps=budget.max_steps or STEPS,
    )


def trial(
    device: torch.device, dataset: str, seed: int, model: str, max_rows: int | None, steps: int
) -> Row:
    """Train one model, and score it with and without early stopping."""
    fitting, validation, test = _load(dataset, seed, max_rows)
    x, y = fitting.to(device)
    # The batches are drawn first, so that every model gets the same ones.
    batches = random_batches(x, steps, BATCH_SIZE)

    chosen = MODELS[model]
    width = fitting.classes if fitting.has_classes else 1
    layer = tel.TreeEnsemble(x.shape[1], width, TREES, chosen.depth).to(device)
    if chosen.is_hierarchical:
        tel.hierarchical_leaves(layer)
    optimizer = ADAM(layer.param_groups(LEARNING_RATE))

    checks = []
    step = 0
    for stretch in batches.split(STEPS_BETWEEN_CHECKS):
        train(layer, x, y, optimizer, stretch, loss=_training_loss)
        step += len(stretch)
        checks.append((_score(layer, validation), step, _score(layer, test)))

    _, stopped_step, stopped_loss = min(checks)
    _, _, final_loss = checks[-1]
    return {"final_loss": final_loss, "stopped_loss": stopped_loss, "stopped_step": stopped_step}


def _load(dataset: str, seed: int, max_rows: int | None) -> list[Examples]:
    """The rows to fit, to validate on and to test on, all scaled as the training rows are."""
    training, test = data.as_inputs(*data.table(dataset, seed, max_rows))
    parts = [*training.divide(seed, VALIDATION_SHARE), test]
    if training.has_classes:
        return parts
    mean = training.y.mean()
    std = training.y.std()
    # A user's targets are float64.
    return [Examples(x, ((y - mean) / std).astype(x.dtype)) for x, y in parts]


def _loss(output: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return nn.functional.mse_loss(output[:, 0], y)
    return nn.functional.cross_entropy(output, y)


def _training_loss(layer: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return _loss(layer(x), y)


def _score(layer: nn.Module, examples: Examples) -> float:
    """The log loss, or the root of the mean squared error."""
    loss = _loss(outputs(layer, examples.x).cpu(), torch.as_tensor(examples.y)).item()
    return loss if examples.has_classes else loss**0.5
