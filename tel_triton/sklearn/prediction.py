"""A fitted layer's output for a table. A row gets the same bits in any batch.

Every encoded feature is a piecewise-linear function of one column. For shallow trees, the kernel in
`piecewise` uses that to skip the encoding: it interpolates each split's logit between *knots*, the
values of a column at which some feature bends. This module finds the knots.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from math import inf, nextafter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from .. import TreeEnsemble, tree_ensemble
from ..interpret.census import rows_per_chunk
from ..interpret.structure import detached_weights
from ..interpret.terms import Term
from . import piecewise
from .preprocessing.encoding import MAX_INPUT, encode

MAX_FLOAT = np.finfo(float).max


class Predictor:
    """Computes a layer's output from a table's matrix. Pickled estimators hold this class.

    Args:
        terms: the encoded feature behind each of the layer's inputs.
    """

    def __init__(self, terms: Sequence[Term]) -> None:
        self.terms = terms

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached knots are no part of the stored format.
        return Predictor, (self.terms,)

    def output(self, layer: TreeEnsemble, matrix: ndarray) -> ndarray:
        """Computes the sum of the layer's trees, from its current weights.

        Args:
            layer: a float64 layer on the CPU.
            matrix: [rows, columns], from `columns.to_matrix`.

        Returns:
            [rows, outputs].
        """
        weights = detached_weights(layer)
        if layer.depth <= piecewise.MAX_DEPTH:
            return piecewise.forward(matrix, self.knots, *weights, layer.gamma, layer.routing)

        chunk_rows = rows_per_chunk(len(self.terms))
        outputs = []
        for start in range(0, len(matrix), chunk_rows):
            inputs = encode(matrix[start : start + chunk_rows], self.terms, torch.float64)
            # The backend "auto" would choose by the batch's size, and its algorithms round
            # differently.
            output = tree_ensemble(
                inputs, *weights, gamma=layer.gamma, routing=layer.routing, backend="cpu"
            )
            outputs.append(output)
        return torch.cat(outputs).numpy()

    @cached_property
    def knots(self) -> piecewise.Knots:
        """The knots of the columns in use, and the features' values at them."""
        return _tabulate(self.terms)


class _Entries(NamedTuple):
    """Nonzero entries of the sparse matrix [knots + 1, features] in `piecewise.Knots`."""

    knot: ndarray
    feature: ndarray
    value: ndarray


def _tabulate(features: Sequence[Term]) -> piecewise.Knots:
    indices_by_column = defaultdict(list)
    for index, feature in enumerate(features):
        indices_by_column[feature.column].append(index)
    columns = sorted(indices_by_column)

    first_knots = [0]
    positions = []
    entries = []
    base = np.zeros(len(features))
    for column in columns:
        indices = np.array(indices_by_column[column])
        own_features = [features[index] for index in indices]
        position = _knot_positions(own_features)
        # `encode` reads only this column of the matrix.
        matrix = np.broadcast_to(position[:, None], (len(position), column + 1))
        values = encode(matrix, own_features, torch.float64)

        # Values are stored as changes from their median, so an indicator needs few entries.
        base[indices] = values.median(0).values.numpy()
        changes = values.numpy() - base[indices]
        knot, own_index = changes.nonzero()
        entries.append(
            _Entries(first_knots[-1] + knot, indices[own_index], changes[knot, own_index])
        )
        first_knots.append(first_knots[-1] + len(position))
        positions.append(position)

    # The matrix's last row holds the medians.
    last_row = np.full(len(features), first_knots[-1])
    entries.append(_Entries(last_row, np.arange(len(features)), base))
    merged = _Entries(*(np.concatenate(field) for field in zip(*entries, strict=True)))
    # In this order, successive entries add to different knots, so no sum waits for the last one.
    order = merged.feature.argsort(stable=True)
    return piecewise.Knots(
        column=np.array(columns),
        first=np.array(first_knots),
        position=np.concatenate(positions),
        knot=merged.knot[order].astype(np.uint32),
        input=merged.feature[order].astype(np.uint32),
        value=merged.value[order],
    )


def _knot_positions(features: Sequence[Term]) -> ndarray:
    """The knots of one column's features in rising order, and then NaN for a missing value."""
    bends = [bend for feature in features for bend in _bends(feature)]
    # A column with only a missing-value indicator still needs one knot, for values that are there.
    positions = np.unique(np.clip(bends or [0.0], -MAX_FLOAT, MAX_FLOAT))
    return np.append(positions, np.nan)


def _bends(feature: Term) -> list[float]:
    """The values between which a feature is linear. A step lies between two neighbouring floats."""
    match feature.kind:
        case "number":
            # `encode` clips the feature this far from its centre.
            limit = MAX_INPUT * feature.scale
            bends = [
                max(feature.low, feature.center - limit),
                min(feature.high, feature.center + limit),
            ]
            # Interpolated between two far ends, the values near the centre would lose digits.
            if feature.low == -inf or feature.high == inf:
                bends.insert(1, feature.center)
            return bends
        case "jump":
            return [feature.low, nextafter(feature.low, inf)]
        case "category":
            # It steps from the unknown codes, which are negative, and on both sides of its own.
            code = feature.low
            return [nextafter(0, -1), 0, nextafter(code, -inf), code, nextafter(code, inf)]
        case "effect":
            return list(range(-1, len(feature.effects)))
        case "missing":
            return []
