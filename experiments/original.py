"""The layer as its authors' code sets it up, for the experiments that follow routing through training."""

import torch
from sklearn.preprocessing import StandardScaler
from torch import nn

import tel_triton as tel

from . import data
from .data import Rows


def original_model(
    rows: Rows, device: torch.device, *, trees: int, depth: int, gamma: float, routing: str = "smooth_step"
) -> nn.Sequential:
    """Batch normalisation, then trees without biases and with weights from U(±0.01).

    The library's own initialisation scales with gamma and starts sparse, which would hide what is measured.
    """
    features = rows.x.shape[1]
    layer = tel.TreeEnsemble(features, rows.classes, trees, depth, gamma=gamma, routing=routing, bias=False)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -0.01, 0.01)
    return nn.Sequential(nn.BatchNorm1d(features), layer).to(device)


def standardised(dataset: str, seed: int) -> tuple[Rows, Rows]:
    """Training and test rows, both scaled by the training rows' means and deviations."""
    train, test = data.table(dataset, seed)
    scale = StandardScaler().fit(train.x).transform
    return Rows(scale(train.x), train.y), Rows(scale(test.x), test.y)


@torch.no_grad()
def mean_reached_leaves(model: nn.Sequential, rows: Rows) -> float:
    normalise, layer = model.eval()
    x = normalise(torch.as_tensor(rows.x, device=layer.split_weight.device))
    return tel.reached_leaves(x, layer.split_weight, gamma=layer.gamma).float().mean().item()
