"""Computing the layer's inputs from a table's matrix, and the statistics that standardise them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...interpret.terms import Term

# Inputs are clipped to this. Every split has long saturated there, and no logit overflows.
MAX_INPUT = 1e6


def encode(matrix: ndarray, features: Sequence[Term], dtype: torch.dtype) -> Tensor:
    """Computes the encoded features.

    Args:
        matrix: [rows, columns], from `columns.to_matrix`.
        features: what to compute.
        dtype: that of the result.

    Returns:
        [rows, features] on the CPU, all finite. Missing and unknown values give 0.
    """
    transposed = torch.empty(len(features), len(matrix), dtype=dtype, device="cpu")
    with np.errstate(over="ignore"):
        for result, feature in zip(transposed.numpy(), features, strict=True):
            values = feature.unscaled(matrix[:, feature.column])
            # The difference of two halves cannot overflow.
            result[:] = (values / 2 - feature.center / 2) / (feature.scale / 2)
    return transposed.nan_to_num_(0).clamp_(-MAX_INPUT, MAX_INPUT).T.contiguous()


def mean_and_std(values: ndarray, weight: ndarray) -> tuple[ndarray, ndarray]:
    """Returns the weighted mean and standard deviation over the first axis.

    The values are first mapped to [0, 1]. So their squares neither overflow nor underflow, and a
    constant gives exactly itself and zero.
    """
    low = values.min(0)
    extent = np.ptp(values, axis=0)
    normalised = (values - low) / np.where(extent > 0, extent, 1)
    mean = np.average(normalised, 0, weight)
    variance = np.average((normalised - mean) ** 2, 0, weight)
    return low + extent * mean, extent * np.sqrt(variance)


def standardise(values: ndarray, mean: ndarray, std: ndarray) -> ndarray:
    """Returns `(values - mean) / std`, except that a constant column is only centred."""
    return (values - mean) / np.where(std > 0, std, 1)
