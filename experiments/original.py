"""The layer as its authors' code sets it up, for following the routing through training."""

from torch import Tensor, nn

import tel_triton as tel
from tel_triton.datasets import Examples

from .training import outputs

INITIAL_BOUND = 0.01


class OriginalModel(nn.Module):
    """Batch normalisation, and then trees without biases, whose weights start from U(±0.01).

    The library's own initialisation scales with gamma, so that a row reaches few leaves from the
    start. That would hide how training changes the routing.

    Args:
        like: Rows that give the numbers of features and classes.
        trees, depth, gamma, routing: As in `TreeEnsemble`.
    """

    def __init__(
        self, like: Examples, *, trees: int, depth: int, gamma: float, routing: str = "smooth_step"
    ) -> None:
        super().__init__()
        features = like.x.shape[1]
        self.normalise = nn.BatchNorm1d(features)
        self.layer = tel.TreeEnsemble(
            features, like.classes, trees, depth, gamma=gamma, routing=routing, bias=False
        )
        for parameter in self.layer.parameters():
            nn.init.uniform_(parameter, -INITIAL_BOUND, INITIAL_BOUND)

    def forward(self, x: Tensor) -> Tensor:
        """From x [rows, features] to logits [rows, classes]."""
        return self.layer(self.normalise(x))

    def reached_leaves(self, examples: Examples) -> Tensor:
        """How many leaves each row reaches in each tree, as floats [rows, trees]."""
        x = outputs(self.normalise, examples.x)
        counts = tel.reached_leaves(x, self.layer.split_weight, gamma=self.layer.gamma)
        return counts.float()
