"""Feature importances: how much each column moves the predictions."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from .. import TreeEnsemble, tree_ensemble
from .attribution import attribute
from .census import rows_per_chunk
from .structure import detached_weights
from .view import Model, ModelView, unit_weights, view_of

# Attribution costs a matrix product for each output, so it runs on a sample of the rows.
ATTRIBUTED_ROWS = 512
# That sample is drawn from this many candidates, whose outputs guide the draw.
CANDIDATE_ROWS = 2**14


def feature_importances(model: Model, x: Any) -> ndarray:
    """Computes each column's mean absolute contribution, as `explain` gives it, over some rows.

    Past 512 rows, it is estimated from a weighted sample that favours unusual outputs.

    Args:
        model: a fitted estimator or a `TreeEnsemble`.
        x: the rows, in any form that the model takes.

    Returns:
        [columns]. They add up to 1, unless the output never changes.
    """
    # Contributions are measured from the mean row. An estimator remembers its own.
    view = view_of(model, x) if isinstance(model, TreeEnsemble) else view_of(model)
    inputs = view.encode_rows(x)
    return column_importances(view, inputs, unit_weights(inputs))


def column_importances(view: ModelView, inputs: Tensor, weight: Tensor) -> ndarray:
    """Computes `feature_importances` for rows that are already encoded.

    Args:
        view: the model.
        inputs: [rows, features].
        weight: [rows], in float64.

    Returns:
        [columns].
    """
    layer = view.layer
    candidates, weight = _systematic_sample(weight, CANDIDATE_ROWS)

    # A uniform sample would miss a column that is rarely set but decides the rows where it is. So
    # rows with unusual outputs are drawn more often, and weighted down by the same factor.
    distance = _distance_from_baseline(view, inputs, candidates)
    oversampling = 1 + (distance / distance.mean()).nan_to_num()
    drawn, weight = _systematic_sample(weight * oversampling, ATTRIBUTED_ROWS)
    sample = candidates[drawn]
    weight = weight / oversampling[drawn]

    chunk_rows = rows_per_chunk(layer.leaf_weight.numel() + layer.in_features * layer.out_features)
    total = weight.new_zeros(len(view.column_names))
    for rows, row_weight in zip(sample.split(chunk_rows), weight.split(chunk_rows), strict=True):
        contributions = attribute(layer, inputs[rows].double(), view.mean).contributions
        total += row_weight @ view.sum_by_column(contributions).abs().sum(2)
    if total.any():
        total = total / total.sum()
    return total.numpy()


def _distance_from_baseline(view: ModelView, inputs: Tensor, rows: Tensor) -> Tensor:
    """The L1 distance of each of these rows' outputs from the output for the mean row."""
    layer = view.layer
    weights = [tensor.double() for tensor in detached_weights(layer)]

    def output(x: Tensor) -> Tensor:
        return tree_ensemble(x, *weights, gamma=layer.gamma, routing=layer.routing)

    baseline = output(view.mean)
    distances = []
    for chunk in rows.split(rows_per_chunk(inputs.shape[1] + layer.out_features)):
        change = output(inputs[chunk].double()) - baseline
        distances.append(change.abs().sum(1))
    return torch.cat(distances)


def _systematic_sample(weight: Tensor, max_rows: int) -> tuple[Tensor, Tensor]:
    """Draws rows at even steps of the cumulative weight. Returns them and their new weights."""
    if len(weight) <= max_rows:
        return weight.nonzero()[:, 0], weight[weight != 0]
    draws = (weight.new_ones(max_rows).cumsum(0) - 0.5) * weight.sum() / max_rows
    rows, counts = torch.searchsorted(weight.cumsum(0), draws).unique(return_counts=True)
    return rows, counts.to(weight.dtype)
