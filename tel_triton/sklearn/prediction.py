"""A fitted layer's output for a table. A row gets the same bits in any batch."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from math import inf, nextafter
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from .. import TreeEnsemble, tree_ensemble
from ..cpu import piecewise
from ..interpret.census import CHUNK_ELEMENTS
from ..interpret.structure import weights
from ..interpret.terms import Term
from .encoding import LARGEST_INPUT, encode

LARGEST = np.finfo(float).max


class Predictor:
    def __init__(self, terms: Sequence[Term]) -> None:
        self.terms = terms

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.terms,)  # the knots are no part of the stored format

    def output(self, layer: TreeEnsemble, matrix: ndarray) -> ndarray:
        if layer.depth <= piecewise.MAX_DEPTH:
            return piecewise.forward(
                matrix, self.knots, *weights(layer), layer.gamma, layer.routing
            )
        # The backend "auto" would choose by the batch's size, and its algorithms round differently.
        options: dict[str, Any] = {"gamma": layer.gamma, "routing": layer.routing, "backend": "cpu"}
        size = max(1, CHUNK_ELEMENTS // len(self.terms))
        chunks = (
            encode(rows, self.terms, torch.float64)
            for rows in np.split(matrix, range(size, len(matrix), size))
        )
        return torch.cat(
            [tree_ensemble(inputs, *weights(layer), **options) for inputs in chunks]
        ).numpy()

    @cached_property
    def knots(self) -> piecewise.Knots:
        columns, first, positions, entries, base = [], [0], [], [], np.zeros(len(self.terms))
        by_column = sorted(range(len(self.terms)), key=lambda i: self.terms[i].column)
        for column, group in groupby(by_column, lambda i: self.terms[i].column):
            inputs = np.array(list(group))
            terms = [self.terms[i] for i in inputs]
            position = np.unique(
                np.clip([bend for term in terms for bend in _bends(term)], -LARGEST, LARGEST)
            )
            position = np.append(position if len(position) else 0, np.nan)
            values = encode(
                np.broadcast_to(position[:, None], (len(position), column + 1)),
                terms,
                torch.float64,
            )
            base[inputs] = values.median(
                0
            ).values.numpy()  # so that an indicator changes at one knot only
            changes = values.numpy() - base[inputs]
            knot, term = changes.nonzero()
            entries.append((knot + first[-1], inputs[term], changes[knot, term]))
            columns.append(column)
            first.append(first[-1] + len(position))
            positions.append(position)
        entries.append((np.full(len(base), first[-1]), np.arange(len(base)), base))
        knot, term, value = map(np.concatenate, zip(*entries, strict=True))
        order = term.argsort(stable=True)  # so that no sum waits for the one before it
        sparse = knot[order].astype(np.uint32), term[order].astype(np.uint32), value[order]
        return piecewise.Knots(
            np.array(columns), np.array(first), np.concatenate(positions), *sparse
        )


def _bends(term: Term) -> list[float]:
    """The values between which the term is linear. It steps between two neighbouring floats."""
    match term.kind:
        case "number":
            reach = LARGEST_INPUT * term.scale
            # Between two far ends, the values near the centre would lose their digits.
            middle = [term.center] if np.isinf([term.low, term.high]).any() else []
            return [
                max(term.low, term.center - reach),
                *middle,
                min(term.high, term.center + reach),
            ]
        case "jump":
            return [term.low, nextafter(term.low, inf)]
        case "category":
            return [
                nextafter(0, -1),
                0,
                nextafter(term.low, -inf),
                term.low,
                nextafter(term.low, inf),
            ]
        case "effect":
            return list(range(-1, len(term.effects)))
        case "missing":
            return []
