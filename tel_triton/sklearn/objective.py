"""What training minimises: the encoded rows, their targets, and the loss.

The trees form *members*, and tree t belongs to member t % num_members. Each member is a model of
its own with its own validation rows, and the fitted model is their mean. So every row helps both
to fit and to stop the training, while all members train together in one layer.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.nn.functional import softplus

from .. import tree_ensemble

MAX_MEMBERS = 5
MIN_TREES_PER_MEMBER = 8
# The frequency assumed for a class that no fitted row has, so that its logit is finite.
MIN_CLASS_FREQUENCY = 1e-9


def count_members(num_trees: int) -> int:
    """Returns the number of members that this many trees form."""
    return int(min(max(num_trees // MIN_TREES_PER_MEMBER, 1), MAX_MEMBERS))


@dataclass(frozen=True)
class Objective:
    """The data of one fit, on the CPU, and its loss.

    Attributes:
        inputs: [rows, features].
        targets: [rows, targets], one-hot classes or standardised values.
        weight: [rows].
        is_held_out: [rows, members], true where a member validates on a row and does not fit it.
        has_classes: whether the loss is cross-entropy, or else squared error.
        feature_column: [features], the table's column behind each.
        step_scale: [features], a factor on the optimiser's steps for each one's weights.
    """

    inputs: Tensor
    targets: Tensor
    weight: Tensor
    is_held_out: Tensor
    has_classes: bool
    feature_column: Tensor
    step_scale: Tensor

    @property
    def num_members(self) -> int:
        """The number of members."""
        return self.is_held_out.shape[1]

    @property
    def is_binary(self) -> bool:
        """Whether there are two classes. The layer's one output is then the second's log-odds."""
        return self.has_classes and self.targets.shape[1] == 2

    @cached_property
    def fitted_weight(self) -> Tensor:
        """[rows]: weights that add up to 1, and are 0 for the rows that no member fits."""
        weight = self.weight.masked_fill(self.is_held_out.all(1), 0)
        return weight / weight.sum()

    @cached_property
    def best_constant(self) -> Tensor:
        """[outputs]: the best output that ignores the inputs."""
        mean = self.fitted_weight.float() @ self.targets
        if not self.has_classes:
            return mean
        logits = mean.clamp(min=MIN_CLASS_FREQUENCY).log()
        return logits.diff() if self.is_binary else logits - logits.mean()

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        """Returns the loss [...] of outputs [..., outputs], for targets that broadcast to them."""
        if self.is_binary:
            return softplus(output[..., 0]) - output[..., 0] * targets[..., 1]
        if self.has_classes:
            return output.logsumexp(-1) - (output * targets).sum(-1)
        return (output - targets).square().mean(-1)

    def leaf_disagreement(
        self,
        x: Tensor,
        split_weight: Tensor,
        leaf_weight: Tensor,
        split_bias: Tensor,
        output: Tensor,
    ) -> Tensor:
        """Computes the mean loss of a row's leaves, less the loss of their mean, for a single tree.

        This is the penalty behind `hardness`. Without it the splits grow so soft, and the leaves
        so extreme, that no leaf describes its rows.

        Args:
            x: [rows, features].
            split_weight, leaf_weight, split_bias: the tree's.
            output: [rows, outputs], its output for x.

        Returns:
            [rows].
        """
        # The target enters the two losses in the same linear way and cancels, so any will do.
        target = output.new_zeros(self.targets.shape[1])
        leaf_loss = self.loss(leaf_weight, target)[..., None]
        mean_leaf_loss = tree_ensemble(x, split_weight, leaf_loss, split_bias)
        return mean_leaf_loss[:, 0] - self.loss(output, target)
