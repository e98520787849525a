"""What every backend is given, and the names of its dimensions."""

from typing import NamedTuple

import torch
from torch import Tensor

from .routing import Routing

WORKSPACE_BYTES = 256 * 10**6
# A weight's gradient is summed apart over each slab: added one by one, four million rows left it wrong by 1e-3.
SUM_CHUNK_ROWS = 2**16

SavedTensors = tuple[Tensor, ...]  # what a backend's forward keeps for its backward: see `dispatch`


class Shape(NamedTuple):
    rows: int  # B
    features: int  # p
    outputs: int  # k
    trees: int  # T
    depth: int  # d


class Problem(NamedTuple):
    """One call's checked arguments."""

    x: Tensor  # [rows, features]
    split_weight: Tensor  # [trees, leaves - 1, features]
    leaf_weight: Tensor  # [trees, leaves, outputs]
    split_bias: Tensor | None  # [trees, leaves - 1]
    gamma: float | Tensor  # 0-d
    routing: Routing
    sum_trees: bool
    output_dtype: torch.dtype  # what the caller gets

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The tensors that can have a gradient."""
        return self.x, self.split_weight, self.leaf_weight, self.split_bias

    @property
    def shape(self) -> Shape:
        rows, features = self.x.shape
        trees, leaves, outputs = self.leaf_weight.shape
        return Shape(rows, features, outputs, trees, leaves.bit_length() - 1)

    @property
    def output_shape(self) -> tuple[int, ...]:
        trees, _, outputs = self.leaf_weight.shape
        return (self.x.shape[0], outputs) if self.sum_trees else (self.x.shape[0], trees, outputs)

    def gamma_tensor(self) -> Tensor:
        return as_tensor(self.gamma, self.x)

    def copy_of_gamma(self) -> Tensor:
        """On x's device and in the dtype of sums, as a memo holds it."""
        return self.gamma_tensor().to(
            self.x.device, sum_dtype(self.x), non_blocking=True, copy=True
        )


class NeedsGrad(NamedTuple):
    """Whether each gradient is to be found."""

    x: bool
    split_weight: bool
    leaf_weight: bool
    split_bias: bool


class Gradients(NamedTuple):
    """None where a gradient is not wanted."""

    x: Tensor | None
    split_weight: Tensor | None
    leaf_weight: Tensor | None
    split_bias: Tensor | None

    @property
    def through_splits(self) -> bool:
        return self.x is not None or self.split_weight is not None or self.split_bias is not None


NO_GRADIENTS = Gradients(None, None, None, None)


def sum_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def coo(weight: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """A weight's row-sparse gradient. `indices` is [2, rows]: trees and nodes, in order and each pair once."""
    with torch.sparse.check_sparse_tensor_invariants(
        False
    ):  # given as an argument, PyTorch 2.11 still warns
        return torch.sparse_coo_tensor(indices, values, weight.shape, is_coalesced=True)


def as_tensor(gamma: float | Tensor, x: Tensor) -> Tensor:
    if isinstance(gamma, Tensor):
        return gamma
    if (
        torch.compiler.is_compiling()
    ):  # a product takes gamma as a variable, where `full` compiles for each value
        return x.new_ones((), dtype=sum_dtype(x)) * gamma
    return torch.full((), float(gamma), dtype=sum_dtype(x), device=x.device)
