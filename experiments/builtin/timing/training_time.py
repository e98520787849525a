"""How much faster is a whole training run with smooth-step trees than with dense ones?

Protocol: for each table, seed, depth and learning rate, time `train_epochs` on an `OriginalModel`,
after an untimed run that compiles. Every method starts from the same weights, and takes the same
batches. The methods are:

    smooth_step: The layer.
    logistic: The layer under logistic routing, in which every row reaches every leaf. Its backend
        is "auto" too, so it gets the library's fastest dense code.
    dense_compiled: The smooth-step trees in compiled PyTorch.
    sparse_grad: The layer with row-sparse gradients and `LazyAdam`.

Columns, with a line for each timed run:
    routing: The method's routing.
    seconds: The run's wall time.
    test_auc: Of the trained model.
    reached_leaves: The mean for a training row in a tree, after training. It is all the leaves for
        the two dense methods.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import tel_triton as tel
from experiments import data
from experiments.original import OriginalModel
from experiments.run import Results, Row, Run
from experiments.training import ADAM, auc, probabilities, train_epochs
from tel_triton.bench import baseline
from tel_triton.bench.timing import seconds
from tel_triton.bench.user_data.table import CLASSES
from tel_triton.datasets import Examples

TARGETS = CLASSES

METHODS = ("smooth_step", "logistic", "dense_compiled", "sparse_grad")
DENSE_METHODS = ("logistic", "dense_compiled")
EXTRA_DEPTH_METHODS = ("smooth_step", "logistic")
SETTINGS: Row = {"trees": 10, "gamma": 1.0, "batch_size": 256}

# At this learning rate, routing becomes hard almost at once.
HARDENING_RATE = 0.1
# Of 0.003, 0.01 and 0.03, only this one let depth 10 do about as well as depth 2 on validation rows
# of all three tables.
LEARNING_RATE = 0.003


def measure(run: Run) -> Results:
    """Time every method at the main depths, and the two routings at the extra depths."""
    budget = run.budget
    shared = {
        "seed": range(budget.timing_seeds),
        "dataset": budget.timing_datasets,
        **SETTINGS,
        "epochs": budget.timing_epochs,
    }
    yield from run.sweep(
        trial,
        **shared,
        depth=budget.timing_depths,
        learning_rate=(HARDENING_RATE, LEARNING_RATE),
        method=METHODS,
    )
    yield from run.sweep(
        trial,
        **shared,
        depth=budget.timing_extra_depths,
        learning_rate=HARDENING_RATE,
        method=EXTRA_DEPTH_METHODS,
    )


def trial(
    device: torch.device,
    dataset: str,
    seed: int,
    trees: int,
    depth: int,
    gamma: float,
    method: str,
    **recipe: Any,
) -> Row:
    """Time one method's run of `train_epochs(**recipe)`."""
    training, test = data.standardised(dataset, seed)
    new_model = partial(build, method, training, seed, trees=trees, depth=depth, gamma=gamma)
    recipe["anneal"] = False
    recipe["adam"] = tel.LazyAdam if method == "sparse_grad" else ADAM

    # PyTorch compiles a function for only eight shapes, and the sweep has more.
    torch.compiler.reset()
    train_epochs(new_model().to(device), training, **_warm_up_recipe(method, recipe))

    model: Any = new_model().to(device)
    elapsed = seconds(partial(train_epochs, model, training, **recipe), device)
    test_auc = auc(test.y, probabilities(model, test.x))
    if method in DENSE_METHODS:
        reached_leaves = 2**depth
    else:
        reached_leaves = model.reached_leaves(training).mean().item()
    return {
        "routing": _routing_of(method),
        "seconds": elapsed,
        "test_auc": test_auc,
        "reached_leaves": reached_leaves,
    }


def build(method: str, training: Examples, seed: int, **shape: Any) -> nn.Module:
    """Make a method's untrained model.

    Args:
        method: One of `METHODS`.
        training: Gives the numbers of features and classes.
        seed: Seeds PyTorch, so that all methods get the same weights, and then the same batches.
        **shape: The trees, depth and gamma.
    """
    torch.manual_seed(seed)
    model = OriginalModel(training, routing=_routing_of(method), **shape)
    model.layer.sparse_grad = method == "sparse_grad"
    if method == "dense_compiled":
        return CompiledDense(model)
    return model


class CompiledDense(nn.Module):
    """The smooth-step trees of `model`, with the same weights, in compiled PyTorch."""

    def __init__(self, model: OriginalModel) -> None:
        super().__init__()
        split_weight = model.layer.split_weight.detach()
        leaf_weight = model.layer.leaf_weight.detach()
        split_bias = split_weight.new_zeros(split_weight.shape[:2])
        # `arrange` takes the input first, but only reads its device.
        no_input = split_weight.new_empty(0)
        _, split_weight, leaf_weight, split_bias = baseline.arrange(
            no_input, split_weight, leaf_weight, split_bias
        )

        self.normalise = model.normalise
        self.split_weight = nn.Parameter(split_weight)
        self.leaf_weight = nn.Parameter(leaf_weight)
        self.split_bias = nn.Buffer(split_bias)
        self.gamma = nn.Buffer(torch.tensor(model.layer.gamma))
        self.compiled = torch.compile(baseline.dense, dynamic=False, fullgraph=True)

    def forward(self, x: Tensor) -> Tensor:
        """From x [rows, features] to logits [rows, classes]."""
        # Scoring is not timed, so it is not worth a compilation.
        dense = self.compiled if self.training else baseline.dense
        x = self.normalise(x)
        return dense(x, self.split_weight, self.leaf_weight, self.split_bias, self.gamma)


def _routing_of(method: str) -> str:
    return "logistic" if method == "logistic" else "smooth_step"


def _warm_up_recipe(method: str, recipe: Row) -> Row:
    """An untimed run that compiles every kernel that the timed run will use."""
    if method in DENSE_METHODS:
        return recipe | {"epochs": 1}
    # The layer changes kernels as rows reach fewer leaves, so this run goes from dense to hard.
    return recipe | {"learning_rate": HARDENING_RATE}
