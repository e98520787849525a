"""Gradient descent on the trees, with weight averaging and early stopping.

`objective.py` defines the members of the ensemble, each of which has its own validation rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot
from tqdm.auto import trange

from .. import TreeEnsemble, tree_ensemble
from ..interpret.penalty import shrink_splits, split_penalty
from ..interpret.structure import detached_weights
from .objective import Objective

# The constants from here to SHRINKAGE were compared on splits that no published figure uses. Those
# after it were not tuned.

# The learning rate of a member's output over that of the splits, for classes and for real targets.
CLASS_LEAF_RATE = 6.0
REGRESSION_LEAF_RATE = 2.0
# A further factor on it where there are several trees.
ENSEMBLE_LEAF_RATE = 1.5
# An ensemble trains on noisy rows. These are the chance that a row loses a column in a step, and
# the standard deviation of the noise added to its inputs.
COLUMN_DROPOUT = 0.07
INPUT_NOISE_STD = 0.1
# Below this fraction of the best constant's loss, that chance and that noise's variance fall in
# proportion to the loss.
NOISE_FADES_BELOW = 1 / 3
# Split weights shrink by this fraction of a full step, so that one stays at zero unless its
# gradient keeps its sign.
SHRINKAGE = 0.15

# The standard deviation of a normal prior on a single tree's logits. With it, a pure leaf of 100
# rows predicts 0.997.
LOGIT_PRIOR_STD = 4.0
# The noise of batches lifts useless weights about this far from zero, in widths of the band.
NEGLIGIBLE_WEIGHT = 0.03
# The weights that are kept are a moving average over about this many steps.
AVERAGED_STEPS = 32
ADAM_BETAS = (0.9, 0.99)
ADAM_EPSILON = 1e-8
STEPS_PER_VALIDATION = 20
# The validation loss must fall by both of these together to renew the patience.
RELATIVE_PROGRESS = 1e-3
ABSOLUTE_PROGRESS = 2e-5
# A fit that ends sooner needs no progress bar.
QUIET_SECONDS = 2


@dataclass(frozen=True)
class TrainingSettings:
    """The estimator's parameters that training uses, with the batch size and steps resolved.

    Attributes:
        steps_before_sparsity: how many steps pass before `sparsity` acts.
    """

    learning_rate: float
    batch_size: int
    max_steps: int
    patience: int
    sparsity: float
    steps_before_sparsity: int
    hardness: float
    target_leaves: float | None
    verbose: bool | str


class History(NamedTuple):
    """What happened in training.

    Attributes:
        steps: the steps taken.
        best_step: the step whose weights were kept.
        validation_loss: by step. It is empty without validation rows.
    """

    steps: int
    best_step: int
    validation_loss: dict[int, float]


class _Weights(NamedTuple):
    split_weight: Tensor
    leaf_weight: Tensor
    split_bias: Tensor

    def clone(self) -> "_Weights":
        return _Weights(*(tensor.clone() for tensor in self))


class _Fold(NamedTuple):
    """One member's validation rows."""

    member: int
    rows: Tensor
    weight: Tensor  # of those rows; the weights of all folds together add up to 1


def train(
    layer: TreeEnsemble,
    objective: Objective,
    settings: TrainingSettings,
    device: torch.device,
    rng: np.random.Generator,
) -> History:
    """Trains a layer in place, and leaves it on the CPU as the mean of its members.

    Args:
        layer: from `initialization`.
        objective: the data and the loss.
        settings: how to train.
        device: where to train.
        rng: draws the batches, and seeds the noise.

    Returns:
        The steps taken, and the validation losses.

    Raises:
        ValueError: if the weights do not stay finite.
    """
    trainer = _Trainer(layer.to(device), objective, settings, rng)
    batches = _batches(objective.fitted_weight.numpy(), settings.batch_size, device, rng)
    has_validation = bool(trainer.folds)
    best = trainer.average.clone()
    best_step = 0
    last_progress_step = 0
    losses = {0: trainer.validation_loss(best)} if has_validation else {}

    for step in _progress_bar(settings):
        trainer.step(next(batches), step)
        is_validation_step = has_validation and step % STEPS_PER_VALIDATION == 0
        if not is_validation_step and step < settings.max_steps:
            continue

        candidate = trainer.snapshot()
        if not all(tensor.isfinite().all() for tensor in candidate):
            raise ValueError(
                f"training diverged; lower learning_rate, which is {settings.learning_rate}"
            )
        if has_validation:
            losses[step] = trainer.validation_loss(candidate)
            goal = losses[last_progress_step] * (1 - RELATIVE_PROGRESS) - ABSOLUTE_PROGRESS
            if losses[step] < goal:
                last_progress_step = step
        if not has_validation or losses[step] < losses[best_step]:
            best = candidate
            best_step = step
        if step - last_progress_step >= settings.patience:
            break

    trainer.finish(best)
    return History(step, best_step, losses)


class _Trainer:
    """The optimiser and the moving average of one fit.

    Until `finish`, the layer's split weights are divided by the features' step scales, and its
    inputs are multiplied by them. The logits are the same, and Adam's steps are scaled.

    With a target for the leaves, the layer's gamma moves. The average and the fitted layer have
    their splits divided by it, so theirs is always 1.
    """

    def __init__(
        self,
        layer: TreeEnsemble,
        objective: Objective,
        settings: TrainingSettings,
        rng: np.random.Generator,
    ) -> None:
        device = layer.split_weight.device
        self.layer = layer
        self.objective = objective
        self.settings = settings

        self.inputs = objective.inputs.to(device)
        self.targets = objective.targets.to(device)
        self.best_constant = objective.best_constant.to(device)
        self.num_fitted_rows = objective.fitted_weight.count_nonzero().item()
        self.folds = _folds(objective, device)
        # [rows, members]: 1 where the member fits the row.
        self.fit_mask = (~objective.is_held_out).float().to(device)
        # [members, trees]: 1 where the tree belongs to the member.
        member_of_tree = torch.arange(layer.num_trees, device=device) % objective.num_members
        self.member_trees = one_hot(member_of_tree).T.float()

        self.noise = None
        if layer.num_trees > 1:
            seed = int(rng.integers(2**63))
            # Noise would spread a sparse model's weights over columns that say the same.
            if not settings.sparsity:
                self.noise = _InputNoise(objective, device, seed)

        self.step_scale = objective.step_scale.to(device)
        layer.split_weight.detach().div_(self.step_scale)
        self.optimizer = _optimizer(layer, objective, settings.learning_rate)
        self.average = _Weights(*detached_weights(layer)).clone()
        layer.target_leaves = settings.target_leaves
        layer.sum_trees = False

    def step(self, rows: Tensor, step: int) -> None:
        """Takes one step on a batch. Steps count from 1."""
        x = self.inputs[rows]
        if self.noise is not None:
            self.noise.apply_(x)
        loss = self._member_losses(x * self.step_scale, self.targets[rows, None])
        if self.noise is not None:
            self.noise.fade(loss.detach().mean())

        self.optimizer.zero_grad()
        total = (loss * self.fit_mask[rows]).mean() + self._leaf_prior()
        # Waking autograd's thread for a GPU can take most of a small step.
        with torch.autograd.set_multithreading_enabled(False):
            total.backward()
        self.optimizer.step()
        shrink_splits(self.layer.split_weight, self.settings.learning_rate * self._shrinkage(step))

        # The average starts with a short memory, so that it soon forgets the initial weights.
        rate = max(1 / AVERAGED_STEPS, 4 / (step + 3))
        with torch.no_grad():
            for average, current in zip(self.average, self._weights_at_gamma_one(), strict=True):
                average.lerp_(current, rate)

    def snapshot(self) -> _Weights:
        """Returns a copy of the averaged weights, with the zeros of the current ones.

        An average alone would never quite return to zero.
        """
        split_weight, leaf_weight, split_bias = self.average
        is_kept = self.layer.split_weight != 0
        if self.settings.sparsity:
            # A split keeps its largest weight, even if that is negligible.
            cutoff = split_weight.abs().amax(2, keepdim=True).clamp(max=NEGLIGIBLE_WEIGHT)
            is_kept &= split_weight.abs() >= cutoff
        return _Weights(split_weight * is_kept, leaf_weight.clone(), split_bias.clone())

    def validation_loss(self, weights: _Weights) -> float:
        """Returns the loss of each member on its held-out rows, averaged.

        It includes the penalties. Otherwise training could stop before they had any effect.
        """
        total = self.settings.sparsity * split_penalty(weights.split_weight).mean()
        for fold in self.folds:
            trees = slice(fold.member, None, self.objective.num_members)
            split_weight = weights.split_weight[trees] * self.step_scale
            leaf_weight = weights.leaf_weight[trees]
            split_bias = weights.split_bias[trees]
            x = self.inputs[fold.rows]
            output = tree_ensemble(x, split_weight, leaf_weight, split_bias)
            loss = self.objective.loss(output, self.targets[fold.rows])
            if self.settings.hardness:
                disagreement = self.objective.leaf_disagreement(
                    x, split_weight, leaf_weight, split_bias, output
                )
                loss += self.settings.hardness * disagreement
            total += fold.weight @ loss
        return total.item()

    def finish(self, weights: _Weights) -> None:
        """Moves the layer to the CPU, and sets it to the mean of these weights' members."""
        split_weight, leaf_weight, split_bias = detached_weights(self.layer.cpu())
        split_weight.copy_(weights.split_weight * self.step_scale)
        leaf_weight.copy_(weights.leaf_weight / self.objective.num_members)
        split_bias.copy_(weights.split_bias)
        self.layer.target_leaves = None
        self.layer.gamma = 1.0
        self.layer.sum_trees = True

    def _weights_at_gamma_one(self) -> _Weights:
        """The weights that give the layer's present outputs with a gamma of 1."""
        layer = self.layer
        assert layer.split_bias is not None
        if layer.target_leaves is None:
            return _Weights(layer.split_weight, layer.leaf_weight, layer.split_bias)
        # Backward needs a copy, since the layer's next call moves the buffer.
        gamma = layer.gamma_value.clone()
        return _Weights(layer.split_weight / gamma, layer.leaf_weight, layer.split_bias / gamma)

    def _member_losses(self, x: Tensor, targets: Tensor) -> Tensor:
        """[rows, members], for inputs that are already multiplied by the step scales."""
        # These come first, since the call moves gamma.
        weights = self._weights_at_gamma_one()
        tree_outputs = self.layer(x)
        member_outputs = torch.einsum("gt,btk->bgk", self.member_trees, tree_outputs)
        loss = self.objective.loss(member_outputs, targets)
        if self.settings.hardness:
            disagreement = self.objective.leaf_disagreement(x, *weights, member_outputs[:, 0])
            loss = loss + self.settings.hardness * disagreement[:, None]
        return loss

    def _leaf_prior(self) -> float | Tensor:
        """A single tree's leaves are read as probabilities, so a few rows must not seem certain."""
        if self.layer.num_trees > 1 or not self.objective.has_classes:
            return 0.0
        distance = (self.layer.leaf_weight - self.best_constant) / LOGIT_PRIOR_STD
        return distance.square().sum() / (2 * self.num_fitted_rows)

    def _shrinkage(self, step: int) -> float | Tensor:
        """How far the split weights move towards zero, in units of the learning rate."""
        if not self.settings.sparsity or step <= self.settings.steps_before_sparsity:
            return SHRINKAGE
        weight = self.layer.split_weight
        num_splits = weight.shape[0] * weight.shape[1]
        # Adam divides the loss's gradient by its running size, so the penalty's is divided too.
        second_moment = self.optimizer.state[weight]["exp_avg_sq"] / (1 - ADAM_BETAS[1] ** step)
        gradient_size = second_moment.sqrt_() + ADAM_EPSILON
        # The penalty is on the weights at a gamma of 1.
        sparsity = self.settings.sparsity
        return SHRINKAGE + sparsity / num_splits / gradient_size / self.layer.gamma_value


class _InputNoise:
    """Dropped columns and added noise, which keep an ensemble from memorising its rows.

    They would also blur a target that the columns decide exactly, so they fade with the loss.
    """

    def __init__(self, objective: Objective, device: torch.device, seed: int) -> None:
        self.generator = torch.Generator(device).manual_seed(seed)
        self.feature_column = objective.feature_column.to(device)
        self.num_columns = int(objective.feature_column.max()) + 1
        # From 1 down to 0. It is a tensor, so that no step waits for the device.
        self.strength = torch.ones((), dtype=objective.inputs.dtype, device=device)
        constant_losses = objective.loss(objective.best_constant, objective.targets)
        constant_loss = (objective.fitted_weight.float() @ constant_losses).item()
        self.full_strength_loss = NOISE_FADES_BELOW * max(constant_loss, 1e-9)

    def apply_(self, x: Tensor) -> None:
        """Disturbs a batch, [rows, features], in place. A column's features drop out together."""
        dropout = COLUMN_DROPOUT * self.strength
        is_kept = self._uniform(x, self.num_columns) >= dropout
        factor = is_kept / (1 - dropout)
        x.mul_(factor[:, self.feature_column])
        # Uniform noise of width 1 has the variance 1/12.
        noise = self._uniform(x, x.shape[1]).sub_(0.5)
        x.addcmul_(noise, INPUT_NOISE_STD * (12 * self.strength).sqrt())

    def fade(self, loss: Tensor) -> None:
        """Sets the strength for the next batch from this batch's loss."""
        self.strength = (loss / self.full_strength_loss).clamp(max=1)

    def _uniform(self, x: Tensor, width: int) -> Tensor:
        return torch.rand(len(x), width, generator=self.generator, dtype=x.dtype, device=x.device)


def _optimizer(layer: TreeEnsemble, objective: Objective, learning_rate: float) -> torch.optim.Adam:
    splits, leaves = layer.param_groups(learning_rate)
    leaf_rate = CLASS_LEAF_RATE if objective.has_classes else REGRESSION_LEAF_RATE
    # A member's output is the sum of its trees, so they share the rate.
    leaves["lr"] *= leaf_rate * objective.num_members / layer.num_trees
    if layer.num_trees > 1:
        leaves["lr"] *= ENSEMBLE_LEAF_RATE
    return torch.optim.Adam([splits, leaves], betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=True)


def _folds(objective: Objective, device: torch.device) -> list[_Fold]:
    """The validation rows of each member that has any."""
    held_out_weight = torch.where(objective.is_held_out, objective.weight[:, None], 0)
    total = held_out_weight.sum()
    folds = []
    for member, weight in enumerate(held_out_weight.T):
        rows = weight.nonzero()[:, 0]
        if len(rows):
            share = (weight[rows] / total).float()
            folds.append(_Fold(member, rows.to(device), share.to(device)))
    return folds


def _batches(
    weight: np.ndarray, batch_size: int, device: torch.device, rng: np.random.Generator
) -> Iterator[Tensor]:
    """Yields batches of row indices without end, drawn in proportion to the rows' weights.

    Weighting the loss instead would let one heavy row dominate a step. An epoch's draws are evenly
    spaced along the cumulative weight, so with equal weights an epoch is a shuffle.
    """
    # The user's own validation rows come last, and have no weight.
    weight = np.trim_zeros(weight, "b")
    boundaries = weight.cumsum()[:-1]
    # An epoch goes over a small table often enough to fill a batch.
    num_draws = len(weight) * ceil(batch_size / len(weight))
    num_batches = round(num_draws / batch_size)
    while True:
        draws = (np.arange(num_draws) + rng.random()) / num_draws
        rows = rng.permutation(boundaries.searchsorted(draws))
        yield from torch.from_numpy(rows).to(device).tensor_split(num_batches)


def _progress_bar(settings: TrainingSettings) -> Iterable[int]:
    """The steps from 1, with a progress bar if `verbose` asks for one."""
    is_auto = settings.verbose == "auto"
    return trange(
        1,
        settings.max_steps + 1,
        # With None, tqdm draws only on a terminal.
        disable=None if is_auto else not settings.verbose,
        delay=QUIET_SECONDS if is_auto else 0,
        unit="step",
        leave=False,
    )
