"""The layer as its authors' code sets it up, for the experiments that follow routing through training."""

from torch import Tensor, nn

import tel_triton as tel
from tel_triton.datasets import Examples

from .training import outputs


class OriginalModel(nn.Module):
    """Batch normalisation, then trees without biases and with weights from U(±0.01).

    The library's own initialisation scales with gamma and starts sparse, which would hide what is measured.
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
            nn.init.uniform_(parameter, -0.01, 0.01)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(self.normalise(x))

    def reached_leaves(self, examples: Examples) -> Tensor:
        x = outputs(self.normalise, examples.x)
        return tel.reached_leaves(x, self.layer.split_weight, gamma=self.layer.gamma).float()
