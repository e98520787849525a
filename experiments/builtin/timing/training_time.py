"""How much faster than with logistic routing can a whole training run be, at no cost in AUC?

Protocol: for each table, seed and depth, time `train_epochs` on an `OriginalModel`, after untimed
runs that compile. It fits 80% of the training rows, and the rest are there to choose among the
runs. Every run starts from the same weights, and takes the same batches. The methods are:

    smooth_step: The layer, with no target for the leaves and with each of `TARGET_LEAVES`.
    logistic: The layer under logistic routing, in which every row reaches every leaf. Its backend
        is "auto" too, so it gets the library's fastest dense code.
    dense_compiled: The smooth-step trees in compiled PyTorch.
    sparse_grad: The layer with row-sparse gradients and `LazyAdam`.

The first two try the same learning rates, with plain and with hierarchical leaves.

Columns, with a line for each timed run:
    target_leaves: Empty if there is none.
    routing: The method's routing.
    seconds: The run's wall time.
    validation_auc, test_auc: Of the trained model.
    reached_leaves: The mean for a fitted row in a tree, after training. It is all the leaves for
        the two dense methods.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tel_triton as tel
from experiments import data
from experiments.budgets import Budget
from experiments.original import OriginalModel
from experiments.run import Results, Row, Run
from experiments.training import ADAM, auc, probabilities, train_epochs
from tel_triton.bench import baseline
from tel_triton.bench.timing import seconds
from tel_triton.bench.user_data.table import CLASSES
from tel_triton.datasets import Examples

TARGETS = CLASSES

DENSE_METHODS = ("logistic", "dense_compiled")
SETTINGS: Row = {"trees": 10, "gamma": 1.0, "batch_size": 256}
VALIDATION_SHARE = 0.2
TARGET_LEAVES = (2, 4, 8)

# At this learning rate, routing becomes hard almost at once.
HARDENING_RATE = 0.1
# On validation rows, logistic trees of depth 6 did best at this rate, of four from 0.0003 to 0.01,
# and with hierarchical leaves. So did those of depth 10, of three from 0.001.
LEARNING_RATE = 0.003
HIGHER_RATE = 0.01


class Arm(NamedTuple):
    """The settings that tell apart the runs on one table, at one seed and depth."""

    method: str
    learning_rate: float
    is_hierarchical: bool = False
    target_leaves: float | None = None


def measure(run: Run) -> Results:
    """Time each of `arms` at each seed, table and depth, in this process."""
    budget = run.budget
    depths = budget.timing_depths + budget.timing_extra_depths
    for seed, dataset, depth in run.grid(
        range(budget.timing_seeds), budget.timing_datasets, depths
    ):
        point = {"seed": seed, "dataset": dataset, "depth": depth, "epochs": budget.timing_epochs}
        for arm in arms(depth, budget):
            settings = point | SETTINGS | arm._asdict()
            yield run.once(partial(trial, run.device, **settings), **settings)


def arms(depth: int, budget: Budget) -> list[Arm]:
    """The runs at this depth. Whatever a run with a target has, a logistic one has too."""
    found = [Arm("smooth_step", HARDENING_RATE)]
    recipes = [(LEARNING_RATE, True)]
    # Logistic runs are long at the extra depths, so those have only their best recipe.
    if depth not in budget.timing_extra_depths:
        recipes += [(LEARNING_RATE, False), (HIGHER_RATE, True)]
        found.extend(Arm(method, LEARNING_RATE) for method in budget.timing_other_methods)

    targets = [target for target in TARGET_LEAVES if target <= 2**depth / 2]
    for rate, is_hierarchical in recipes:
        found.append(Arm("logistic", rate, is_hierarchical))
        for target in (None, *targets):
            found.append(Arm("smooth_step", rate, is_hierarchical, target))
    return found


def trial(
    device: torch.device,
    dataset: str,
    seed: int,
    trees: int,
    depth: int,
    gamma: float,
    method: str,
    is_hierarchical: bool = False,
    target_leaves: float | None = None,
    **recipe: Any,
) -> Row:
    """Time one run of `train_epochs(**recipe)`."""
    training, test = data.standardised(dataset, seed)
    fitting, validation = training.divide(seed, VALIDATION_SHARE)
    shape: Row = {"trees": trees, "depth": depth, "gamma": gamma}
    new_model = partial(build, method, fitting, seed, is_hierarchical, target_leaves, **shape)

    # PyTorch compiles a function for only eight shapes, and the sweep has more.
    torch.compiler.reset()
    _train(method, new_model().to(device), fitting, **recipe | {"epochs": 1})
    if method not in DENSE_METHODS:
        _compile_sparse_kernels(
            device, method, dataset, recipe["epochs"], recipe["batch_size"], **shape
        )

    model: Any = new_model().to(device)
    elapsed = seconds(partial(_train, method, model, fitting, **recipe), device)
    if method in DENSE_METHODS:
        reached_leaves = 2**depth
    else:
        reached_leaves = model.reached_leaves(fitting).mean().item()
    return {
        "routing": _routing_of(method),
        "seconds": elapsed,
        "validation_auc": auc(validation.y, probabilities(model, validation.x)),
        "test_auc": auc(test.y, probabilities(model, test.x)),
        "reached_leaves": reached_leaves,
    }


def build(
    method: str,
    training: Examples,
    seed: int,
    is_hierarchical: bool = False,
    target_leaves: float | None = None,
    **shape: Any,
) -> nn.Module:
    """Make a method's untrained model.

    Args:
        method: One of the four above.
        training: Gives the numbers of features and classes.
        seed: Seeds PyTorch, so that all methods get the same weights, and then the same batches.
        is_hierarchical: Whether the leaves are.
        target_leaves: The layer's.
        **shape: The trees, depth and gamma.
    """
    torch.manual_seed(seed)
    model = OriginalModel(training, routing=_routing_of(method), **shape)
    model.layer.sparse_grad = method == "sparse_grad"
    model.layer.target_leaves = target_leaves
    if is_hierarchical:
        tel.hierarchical_leaves(model.layer)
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


def _train(method: str, model: nn.Module, examples: Examples, **recipe: Any) -> None:
    adam = tel.LazyAdam if method == "sparse_grad" else ADAM
    train_epochs(model, examples, anneal=False, adam=adam, **recipe)


@cache
def _compile_sparse_kernels(
    device: torch.device, method: str, dataset: str, epochs: int, batch_size: int, **shape: Any
) -> None:
    """The layer changes kernels as rows reach fewer leaves, so this run goes from dense to hard."""
    training, _ = data.standardised(dataset, seed=0)
    fitting, _ = training.divide(0, VALIDATION_SHARE)
    model = build(method, fitting, seed=0, **shape).to(device)
    _train(
        method, model, fitting, epochs=epochs, batch_size=batch_size, learning_rate=HARDENING_RATE
    )
