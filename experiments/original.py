"""The layer as its authors' code sets it up, for the experiments that follow routing through training."""

from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

import tel_triton as tel

from . import data
from .data import Rows
from .training import outputs


class OriginalModel(nn.Module):
    """Batch normalisation, then trees without biases and with weights from U(±0.01).

    The library's own initialisation scales with gamma and starts sparse, which would hide what is measured.
    """

    def __init__(self, rows: Rows, *, trees: int, depth: int, gamma: float, routing: str = "smooth_step") -> None:
        super().__init__()
        features = rows.x.shape[1]
        self.normalise = nn.BatchNorm1d(features)
        self.layer = tel.TreeEnsemble(features, rows.classes, trees, depth, gamma=gamma, routing=routing, bias=False)
        for parameter in self.layer.parameters():
            nn.init.uniform_(parameter, -0.01, 0.01)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(self.normalise(x))

    def reached_leaves(self, rows: Rows) -> Tensor:
        x = outputs(self.normalise, rows.x)
        return tel.reached_leaves(x, self.layer.split_weight, gamma=self.layer.gamma).float()


def standardised(dataset: str, seed: int) -> tuple[Rows, Rows]:
    """Training and test rows, both scaled by the training rows' means and deviations."""
    train, test = data.table(dataset, seed)
    scale = StandardScaler().fit(train.x).transform
    return Rows(scale(train.x), train.y), Rows(scale(test.x), test.y)
