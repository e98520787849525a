"""The types that every backend is given and returns, and the limits that all backends share."""

from typing import NamedTuple

import torch
from torch import Tensor

from .routing import Routing

# The temporary memory that a call aims to stay within. Larger work is cut into chunks.
WORKSPACE_BYTES = 256 * 10**6

# A weight's gradient is summed separately over each chunk of this many rows, and then over the
# chunks. Adding four million rows one by one in float32 gives an error of 1e-3.
SUM_CHUNK_ROWS = 2**16

# What a backend's forward keeps for its backward. `dispatch` says what it must hold.
SavedTensors = tuple[Tensor, ...]


class Shape(NamedTuple):
    """The sizes of a problem.

    Attributes:
        rows: The batch size, B in formulas.
        features: The width of x, p.
        outputs: The width of a leaf, k.
        trees: The number of trees, T.
        depth: The depth of each tree, d. A tree has 2**d leaves and 2**d - 1 splits.
    """

    rows: int
    features: int
    outputs: int
    trees: int
    depth: int


class Problem(NamedTuple):
    """One call's arguments, after they have been checked.

    Attributes:
        x: [rows, features].
        split_weight: [trees, leaves - 1, features], with the splits in breadth-first order.
        leaf_weight: [trees, leaves, outputs].
        split_bias: [trees, leaves - 1], or None.
        gamma: The width of the band, as a float or a 0-d tensor.
        routing: How a split's logit becomes the factors on its two branches.
        sum_trees: Whether the trees' outputs are added up.
        output_dtype: The dtype of the output that the caller gets.
    """

    x: Tensor
    split_weight: Tensor
    leaf_weight: Tensor
    split_bias: Tensor | None
    gamma: float | Tensor
    routing: Routing
    sum_trees: bool
    output_dtype: torch.dtype

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The tensors that can have a gradient, in the order of `NeedsGrad` and `Gradients`."""
        return self.x, self.split_weight, self.leaf_weight, self.split_bias

    @property
    def shape(self) -> Shape:
        """The problem's sizes."""
        rows, features = self.x.shape
        trees, leaves, outputs = self.leaf_weight.shape
        return Shape(rows, features, outputs, trees, leaves.bit_length() - 1)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """[rows, outputs], or [rows, trees, outputs] without `sum_trees`."""
        trees, _, outputs = self.leaf_weight.shape
        if self.sum_trees:
            return self.x.shape[0], outputs
        return self.x.shape[0], trees, outputs

    def gamma_tensor(self) -> Tensor:
        """Gamma as a 0-d tensor. One that is a tensor already is returned as it is."""
        return gamma_as_tensor(self.gamma, self.x)

    def copy_of_gamma(self) -> Tensor:
        """A copy of gamma for the saved tensors: 0-d, on x's device and in the dtype of sums."""
        return self.gamma_tensor().to(
            self.x.device, sum_dtype(self.x), non_blocking=True, copy=True
        )


class NeedsGrad(NamedTuple):
    """For each of `Problem.inputs`, whether its gradient is wanted."""

    x: bool
    split_weight: bool
    leaf_weight: bool
    split_bias: bool


class Gradients(NamedTuple):
    """For each of `Problem.inputs`, its gradient, or None if that is not wanted."""

    x: Tensor | None
    split_weight: Tensor | None
    leaf_weight: Tensor | None
    split_bias: Tensor | None

    @property
    def through_splits(self) -> bool:
        """Whether any of these gradients depends on the gradients of the splits' logits."""
        return self.x is not None or self.split_weight is not None or self.split_bias is not None


NO_GRADIENTS = Gradients(None, None, None, None)


def sum_dtype(x: Tensor) -> torch.dtype:
    """The "dtype of sums", in which logits and sums are kept: float64 if x is, or else float32."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def coo(weight: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """Build a weight's row-sparse gradient.

    Args:
        weight: [trees, nodes, ...]. Only its shape is used.
        indices: [2, listed rows], the (tree, node) pairs. They must be sorted and distinct, which
            is not checked.
        values: [listed rows, ...].

    Returns:
        A coalesced COO tensor of the weight's shape.
    """
    # PyTorch 2.11 warns about unchecked invariants even if given `check_invariants=False`.
    with torch.sparse.check_sparse_tensor_invariants(False):
        return torch.sparse_coo_tensor(indices, values, weight.shape, is_coalesced=True)


def gamma_as_tensor(gamma: float | Tensor, x: Tensor) -> Tensor:
    """Gamma as a 0-d tensor. A float is put on x's device, in the dtype of sums."""
    if isinstance(gamma, Tensor):
        return gamma
    if torch.compiler.is_compiling():
        # A product lets gamma be a variable of the graph. `torch.full` recompiles for each value.
        return x.new_ones((), dtype=sum_dtype(x)) * gamma
    return torch.full((), float(gamma), dtype=sum_dtype(x), device=x.device)
