"""The weights of the authors' Keras layer, `tf_trees.TEL`, in this package's layout."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

EXPECTED = (
    "weights must be [features, 2**depth - 1] and [outputs, 2**depth] for each tree, then 1 / gamma"
)


def convert_weights(weights: Sequence[ArrayLike]) -> tuple[Tensor, Tensor, float]:
    """Check and convert the result of the Keras layer's `get_weights()`.

    Args:
        weights: for each tree, the splits as [features, leaves - 1] and the leaves as
            [outputs, leaves], and then 1 / gamma.

    Returns:
        `split_weight` [trees, leaves - 1, features], `leaf_weight` [trees, leaves, outputs] and
        gamma. The tensors are float32.
    """
    arrays = [np.asarray(weight, dtype=np.float32) for weight in weights]
    _check_arrays(arrays)
    tree_arrays = arrays[:-1]
    split_weight = torch.from_numpy(np.stack(tree_arrays[0::2])).mT
    leaf_weight = torch.from_numpy(np.stack(tree_arrays[1::2])).mT
    gamma = 1 / arrays[-1].item()
    return split_weight, leaf_weight, gamma


def _check_arrays(arrays: list[np.ndarray]) -> None:
    shapes = [array.shape for array in arrays]
    if len(arrays) < 3 or arrays[0].ndim != 2 or arrays[1].ndim != 2 or arrays[-1].size != 1:
        raise ValueError(f"{EXPECTED}; got shapes {shapes}")

    # The first tree gives the sizes that every tree must have.
    num_features, num_splits = shapes[0]
    num_outputs = shapes[1][0]
    num_leaves = 2 ** num_splits.bit_length()
    num_trees = len(arrays) // 2
    tree_shapes = [(num_features, num_leaves - 1), (num_outputs, num_leaves)]
    inverse_gamma = arrays[-1].item()
    # "not >" also refuses NaN.
    if shapes[:-1] != tree_shapes * num_trees or not inverse_gamma > 0:
        raise ValueError(f"{EXPECTED}; got shapes {shapes}, ending in {inverse_gamma}")
