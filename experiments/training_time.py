"""Wall time of a whole training run against depth: smooth-step trees, beside two dense baselines.

The logistic trees use the backend "auto", so they get the library's fastest dense code.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import tel_triton as tel
from tel_triton.bench import baseline
from tel_triton.bench.timing import seconds
from tel_triton.datasets import Examples

from . import data
from .original import OriginalModel
from .run import Results, Row, Run
from .training import ADAM, auc, probabilities, train_epochs

METHODS = ("smooth_step", "logistic", "dense_compiled", "sparse_grad")
SETTINGS: Row = {"trees": 10, "gamma": 1.0, "batch_size": 256}
# The first makes routing hard at once. Of 0.003, 0.01 and 0.03, the second is the only one at which depth 10 did
# about as well as depth 2 on validation rows of all three sets.
HARDENING_RATE, LEARNING_RATE = 0.1, 0.003


class CompiledDense(nn.Module):
    """The same smooth-step trees, from the same weights, in compiled PyTorch."""

    def __init__(self, model: OriginalModel) -> None:
        super().__init__()
        self.normalise = model.normalise
        splits, leaves = model.layer.split_weight.detach(), model.layer.leaf_weight.detach()
        _, splits, leaves, zeros = baseline.arrange(
            splits, splits, leaves, splits.new_zeros(splits.shape[:2])
        )
        self.split_weight, self.leaf_weight = nn.Parameter(splits), nn.Parameter(leaves)
        self.split_bias, self.gamma = nn.Buffer(zeros), nn.Buffer(torch.tensor(model.layer.gamma))
        self.compiled = torch.compile(baseline.dense, dynamic=False, fullgraph=True)

    def forward(self, x: Tensor) -> Tensor:
        dense = self.compiled if self.training else baseline.dense  # scoring is not timed
        return dense(
            self.normalise(x), self.split_weight, self.leaf_weight, self.split_bias, self.gamma
        )


def build(method: str, training: Examples, seed: int, **shape: Any) -> nn.Module:
    torch.manual_seed(
        seed
    )  # so that every method starts from the same weights and takes the same batches
    model = OriginalModel(
        training, routing="logistic" if method == "logistic" else "smooth_step", **shape
    )
    model.layer.sparse_grad = method == "sparse_grad"
    return CompiledDense(model) if method == "dense_compiled" else model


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
    training, test = data.standardised(dataset, seed)
    new_model = partial(build, method, training, seed, trees=trees, depth=depth, gamma=gamma)
    recipe |= {"anneal": False, "adam": tel.LazyAdam if method == "sparse_grad" else ADAM}
    is_dense = method in ("logistic", "dense_compiled")
    torch.compiler.reset()  # PyTorch compiles a function for only eight shapes
    # Untimed, to compile. Smooth-step changes kernels as it grows sparse, so it rehearses a run from dense to hard.
    rehearsal: Row = {"epochs": 1} if is_dense else {"learning_rate": HARDENING_RATE}
    train_epochs(new_model().to(device), training, **recipe | rehearsal)
    model: Any = new_model().to(device)
    return {
        "routing": "logistic" if method == "logistic" else "smooth_step",
        "seconds": seconds(lambda: train_epochs(model, training, **recipe), device),
        "test_auc": auc(test.y, probabilities(model, test.x)),
        "reached_leaves": 2**depth if is_dense else model.reached_leaves(training).mean().item(),
    }


def measure(run: Run) -> Results:
    budget = run.budget
    sweep = partial(
        run.sweep,
        trial,
        seed=range(budget.timing_seeds),
        dataset=budget.timing_datasets,
        **SETTINGS,
    )
    sweep = partial(sweep, epochs=budget.timing_epochs)
    yield from sweep(
        depth=budget.timing_depths, learning_rate=(HARDENING_RATE, LEARNING_RATE), method=METHODS
    )
    yield from sweep(
        depth=budget.timing_extra_depths, learning_rate=HARDENING_RATE, method=METHODS[:2]
    )
