"""Gradient descent on the trees, with weight averaging and early stopping.

The trees form members. Each member is a model of its own, with its own validation rows, and the result is their
mean. So every row helps both to fit and to stop, and the members still train in one layer, in one pass.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus
from tqdm.auto import trange

from .. import TreeEnsemble, tree_ensemble
from ..interpret.penalty import shrink_splits, split_penalty
from ..interpret.structure import weights

# The first six were compared on splits that no published figure uses; the others were not tuned.
LEAF_RATE = {
    True: 6.0,
    False: 2.0,
}  # a member's rate over the splits', for classes and for real targets
ENSEMBLE_LEAF_RATE = 1.5  # a further factor where there are several trees
DROPOUT = 0.07  # the chance that a row loses a column in a step, where there are several trees
JITTER = 0.1  # the standard deviation of the noise on its inputs
FADING = 1 / 3  # of the best constant's loss: below it, both fall in proportion to the loss
SHRINKAGE = 0.15  # of a full step: a weight stays at zero unless its gradient keeps its sign
LOGIT_SPREAD = 4.0  # of a normal prior: a pure leaf of 100 rows says 0.997
NEGLIGIBLE = (
    0.03  # of the band: the noise of batches lifts useless weights about this far from zero
)
AVERAGED_STEPS = 32
BETAS = 0.9, 0.99
QUIET_SECONDS = 2  # a fit that ends sooner needs no progress bar
CHECK_EVERY = 20  # steps
PROGRESS = 1e-3, 2e-5  # the relative and absolute fall in loss that renews the patience


@dataclass(frozen=True)
class Objective:
    inputs: Tensor  # [rows, features]
    targets: Tensor  # [rows, targets]: class indicators, or standardised values
    weight: Tensor  # [rows]
    held: Tensor  # [rows, members]: see `hold_out`
    has_classes: bool
    column: Tensor  # [features]: the table's column behind each
    emphasis: Tensor  # [features]: a factor on the steps of its weights

    @property
    def members(self) -> int:
        return self.held.shape[1]

    @property
    def is_binary(self) -> bool:
        return self.has_classes and self.targets.shape[1] == 2

    @cached_property
    def fitted_weight(self) -> Tensor:
        """The weights, adding up to 1, without the rows that only validate."""
        weight = self.weight * ~self.held.all(1)
        return weight / weight.sum()

    @cached_property
    def constant(self) -> Tensor:
        """The best output that ignores the inputs."""
        mean = self.fitted_weight.float() @ self.targets
        if not self.has_classes:
            return mean
        logits = mean.clamp(min=1e-9).log()
        return logits.diff() if self.is_binary else logits - logits.mean()

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        if self.is_binary:
            return softplus(output[..., 0]) - output[..., 0] * targets[..., 1]
        if self.has_classes:
            return output.logsumexp(-1) - (output * targets).sum(-1)
        return (output - targets).square().mean(-1)

    def disagreement(
        self, x: Tensor, weight: Tensor, leaves: Tensor, bias: Tensor, output: Tensor
    ) -> Tensor:
        """For a single tree, the mean loss of a row's leaves less the loss of their mean, `output`.

        Without it the splits grow so soft, and the leaves so extreme, that no leaf describes its rows.
        The target enters each loss linearly and cancels, so any will do.
        """
        target = output.new_zeros(self.targets.shape[1])
        leaf_loss = tree_ensemble(x, weight, self.loss(leaves, target)[..., None], bias)
        return leaf_loss[:, 0] - self.loss(output, target)


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    batch_size: int
    max_steps: int
    patience: int
    sparsity: float
    free_steps: int  # before `sparsity` acts
    hardness: float
    verbose: bool | str


def train(
    layer: TreeEnsemble,
    objective: Objective,
    recipe: Recipe,
    device: torch.device,
    rng: np.random.Generator,
) -> tuple[int, int, dict[int, float]]:
    """Train the layer in place, and leave it on the CPU as the mean of its members.

    It returns the steps taken, the step whose weights were kept, and the validation loss by step.
    """
    trainer = _Trainer(layer.to(device), objective, recipe, rng)
    best, best_step, last_progress = [tensor.clone() for tensor in trainer.average], 0, 0
    losses = {0: trainer.validate(best)} if trainer.folds else {}
    batches = _batches(objective.fitted_weight.numpy(), recipe.batch_size, device, rng)
    # With None, tqdm draws only on a terminal.
    disable, delay = (None, QUIET_SECONDS) if recipe.verbose == "auto" else (not recipe.verbose, 0)
    for step in trange(
        1, recipe.max_steps + 1, disable=disable, delay=delay, unit="step", leave=False
    ):
        trainer.step(next(batches), step)
        if step == recipe.max_steps or (losses and step % CHECK_EVERY == 0):
            candidate = trainer.snapshot()
            if not all(tensor.isfinite().all() for tensor in candidate):
                raise ValueError(
                    f"training diverged; lower learning_rate, which is {recipe.learning_rate}"
                )
            if losses:
                losses[step] = trainer.validate(candidate)
                if losses[step] < losses[last_progress] * (1 - PROGRESS[0]) - PROGRESS[1]:
                    last_progress = step
            if not losses or losses[step] < losses[best_step]:
                best, best_step = candidate, step
            if step - last_progress >= recipe.patience:
                break
    best[0] *= trainer.emphasis
    best[1] /= objective.members
    for parameter, value in zip(weights(layer.cpu()), best, strict=True):
        parameter.copy_(value)
    return step, best_step, losses


class _Trainer:
    def __init__(
        self, layer: TreeEnsemble, objective: Objective, recipe: Recipe, rng: np.random.Generator
    ) -> None:
        self.layer, self.objective, self.recipe = layer, objective, recipe
        device = layer.split_weight.device
        self.inputs, self.targets = objective.inputs.to(device), objective.targets.to(device)
        # Until training ends, the layer's split weights are in units of the emphasis.
        self.emphasis = objective.emphasis.to(device)
        weights(layer)[0].div_(self.emphasis)
        self.column, self.columns = objective.column.to(device), int(objective.column.max()) + 1
        self.generator = torch.Generator(device)
        if layer.num_trees > 1:
            self.generator.manual_seed(int(rng.integers(2**63)))
        self.disturbance = self.emphasis.new_ones(())
        first_loss = objective.fitted_weight.float() @ objective.loss(
            objective.constant, objective.targets
        )
        self.fading_loss = FADING * max(first_loss.item(), 1e-9)
        self.constant = objective.constant.to(device)
        self.fitted = (~objective.held).float().to(device)
        self.observations = objective.fitted_weight.count_nonzero().item()
        self.membership = one_hot(
            torch.arange(layer.num_trees, device=device) % objective.members
        ).T.float()
        held = objective.weight[:, None] * objective.held
        self.folds = [
            (
                member,
                held[:, member].nonzero()[:, 0].to(device),
                (share[share > 0] / held.sum()).float().to(device),
            )
            for member, share in enumerate(held.T)
            if share.any()
        ]
        splits, leaves = layer.param_groups(recipe.learning_rate)
        leaves["lr"] *= LEAF_RATE[objective.has_classes] * objective.members / layer.num_trees
        leaves["lr"] *= ENSEMBLE_LEAF_RATE if layer.num_trees > 1 else 1
        self.optimizer = torch.optim.Adam([splits, leaves], betas=BETAS, fused=True)
        self.average = [tensor.clone() for tensor in weights(layer)]

    def step(self, rows: Tensor, step: int) -> None:
        layer, recipe, x = (
            self.layer,
            self.recipe,
            self._disturbed(self.inputs[rows]) * self.emphasis,
        )
        assert layer.split_bias is not None
        parameters = layer.split_weight, layer.leaf_weight, layer.split_bias
        output = torch.einsum(
            "gt,btk->bgk", self.membership, tree_ensemble(x, *parameters, sum_trees=False)
        )
        loss = self.objective.loss(output, self.targets[rows, None])
        if recipe.hardness:
            loss = (
                loss
                + recipe.hardness
                * self.objective.disagreement(x, *parameters, output[:, 0])[:, None]
            )
        self.disturbance = (loss.detach().mean() / self.fading_loss).clamp(max=1)
        self.optimizer.zero_grad()
        with torch.autograd.set_multithreading_enabled(
            False
        ):  # waking a GPU's thread can take most of a small step
            ((loss * self.fitted[rows]).mean() + self._prior()).backward()
        self.optimizer.step()
        shrink_splits(layer.split_weight, recipe.learning_rate * self._shrinkage(step))
        for average, current in zip(self.average, weights(layer), strict=True):
            average.lerp_(current, max(1 / AVERAGED_STEPS, 4 / (step + 3)))

    def _disturbed(self, x: Tensor) -> Tensor:
        """Noise and lost columns keep an ensemble from learning its rows by heart.

        They would also blur a target that the columns decide exactly, so they fade with the loss.
        """
        if (
            self.layer.num_trees == 1 or self.recipe.sparsity
        ):  # a model to be read should not hedge among columns
            return x
        draw, chance = (
            partial(torch.rand, generator=self.generator, device=x.device),
            DROPOUT * self.disturbance,
        )
        factor = (draw(len(x), self.columns, dtype=x.dtype) >= chance) / (1 - chance)
        noise = draw(x.shape, dtype=x.dtype).sub_(0.5)
        return x.mul_(factor[:, self.column]).addcmul_(
            noise, JITTER * (12 * self.disturbance).sqrt()
        )

    def _prior(self) -> float | Tensor:
        """A single tree's leaves are read as probabilities, and a few pure rows must not claim certainty."""
        if self.layer.num_trees > 1 or not self.objective.has_classes:
            return 0.0
        distance = (self.layer.leaf_weight - self.constant) / LOGIT_SPREAD
        return distance.square().sum() / (2 * self.observations)

    def _shrinkage(self, step: int) -> float | Tensor:
        if not self.recipe.sparsity or step <= self.recipe.free_steps:
            return SHRINKAGE
        # Adam divides the loss's gradient by its running size, so the penalty's must be divided too.
        weight = self.layer.split_weight
        size = (self.optimizer.state[weight]["exp_avg_sq"] / (1 - BETAS[1] ** step)).sqrt_() + 1e-8
        return SHRINKAGE + self.recipe.sparsity / (weight.shape[0] * weight.shape[1]) / size

    def snapshot(self) -> list[Tensor]:
        """The averaged weights. An average never quite returns to zero, so it takes today's zeros."""
        weight, leaves, bias = self.average
        is_kept = self.layer.split_weight != 0
        if self.recipe.sparsity:
            is_kept &= weight.abs() >= weight.abs().amax(2, keepdim=True).clamp(max=NEGLIGIBLE)
        return [weight * is_kept, leaves.clone(), bias.clone()]

    def validate(self, parameters: Sequence[Tensor]) -> float:
        """The objective on held-out rows, penalties included: a stop before they bite would ignore them."""
        total = self.recipe.sparsity * split_penalty(parameters[0]).mean()
        for member, rows, share in self.folds:
            weight, leaves, bias = (
                tensor[member :: self.objective.members] for tensor in parameters
            )
            x, weight = self.inputs[rows], weight * self.emphasis
            output = tree_ensemble(x, weight, leaves, bias)
            loss = self.objective.loss(output, self.targets[rows])
            if self.recipe.hardness:
                loss += self.recipe.hardness * self.objective.disagreement(
                    x, weight, leaves, bias, output
                )
            total += share @ loss
        return total.item()


def _batches(
    weight: np.ndarray, size: int, device: torch.device, rng: np.random.Generator
) -> Iterator[Tensor]:
    """Rows drawn in proportion to their weights, so that no heavy row jolts a step.

    The draws of a pass are evenly spaced: with equal weights, a pass is a shuffle.
    """
    weight = np.trim_zeros(weight, "b")  # the user's validation rows come last
    edges, draws = weight.cumsum()[:-1], len(weight) * -(-size // len(weight))
    while True:
        rows = rng.permutation(edges.searchsorted((np.arange(draws) + rng.random()) / draws))
        yield from torch.from_numpy(rows).to(device).tensor_split(round(draws / size))
