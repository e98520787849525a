"""Counting the leaves that a sample of the rows reach, and moving gamma by the rule.

An *engine* does both. Triton's and Numba's count in one walk. PyTorch's operators take two passes
of the layer, but work on every device and with every kind of tensor.

A count gives one or more *tallies*, which are then added up. Each is three numbers:

    pairs            how many pairs of a row and a tree it covers
    leaves           the leaves that they reach
    fewest_leaves    those that they would reach at the narrowest gamma, or NaN if a logit is NaN

The last keeps gamma from chasing a target that it cannot reach. A logit of exactly 0 goes both ways
at any gamma, as with rows of zeros and no bias.
"""

import math
from typing import Any, NamedTuple

import torch
from numpy import ndarray
from torch import Tensor

from ... import dispatch
from ..._ops import entry, torch_internals
from ...checks import MIN_GAMMA
from ...problem import Problem, sum_dtype
from ...routing import Routing
from .. import fsdp
from . import rule

# A sample has about as many rows as make rows · trees · features equal SAMPLE_PRODUCTS, within the
# two limits. Of a large batch it takes one row in MAX_STRIDE, if that is more.
SAMPLE_PRODUCTS = 2**14
MIN_SAMPLE_ROWS = 32
MAX_SAMPLE_ROWS = 128
MAX_STRIDE = 32

# The engines.
TRITON = "triton"
NUMBA = "numba"
OPERATORS = "operators"


class Call(NamedTuple):
    """What steering must know of a call of the layer. These are the operator's arguments too.

    Attributes:
        x: the checked input, [..., features], detached.
        split_weight, split_bias: the splits that the call uses, detached.
        routing: the routing's name.
        backend: the layer's.
        target: its `target_leaves`.
        groups: the process groups to average over, from `fsdp.group_names`.
        is_grad_enabled: whether it is, at the call. Compiled code always runs with it off.
    """

    x: Tensor
    split_weight: Tensor
    split_bias: Tensor | None
    routing: str
    backend: str
    target: float
    groups: str
    is_grad_enabled: bool

    @property
    def depth(self) -> int:
        """The depth of the trees."""
        return self.split_weight.shape[1].bit_length()


def move_gamma(gamma: Tensor, call: Call) -> None:
    """Overwrite the layer's buffer with the gamma for its next call."""
    engine = _engine(gamma, call)
    tallies = _count(gamma, call, engine)
    if call.groups:
        own_tally = torch.as_tensor(tallies).sum(0, keepdim=True, dtype=torch.float64)
        tallies = fsdp.add_up(call.groups, own_tally)
    _move(gamma, call, tallies, engine)


def _engine(gamma: Tensor, call: Call) -> str:
    """TRITON or NUMBA where the layer's backend is built on it and it can read the tensors."""
    for tensor in (call.x, call.split_weight, call.split_bias):
        if tensor is not None and torch_internals.is_wrapper(tensor):
            return OPERATORS
    # FSDP may have freed the weight, and a library may have rounded or offloaded the buffer.
    is_plain_gamma = gamma.dtype == torch.float64 and gamma.device == call.x.device
    if call.split_weight.data_ptr() == 0 or not is_plain_gamma:
        return OPERATORS

    backend = dispatch.resolve(call.backend, call.x)
    if backend in ("triton", "triton_dense", "triton_sparse"):
        return TRITON
    return NUMBA if backend in ("auto", "cpu", "cpu_dense") else OPERATORS


def _count(gamma: Tensor, call: Call, engine: str) -> Tensor | ndarray:
    """The tallies of a sample of the rows, [any, 3]. The kernels are imported on first use."""
    x = call.x
    trees, _, features = call.split_weight.shape
    num_rows = x.numel() // features
    if num_rows == 0:
        return x.new_zeros(1, 3, dtype=sum_dtype(x))

    # The kernels read the sample in place if they can.
    stride = _sample_stride(num_rows, trees * features)
    if engine == OPERATORS or not x.is_contiguous():
        x = x.reshape(-1, features)[::stride].contiguous()
        stride = 1

    if engine == TRITON:
        from ...kernels import steering as triton_kernels

        return triton_kernels.tally(x, stride, call.split_weight, call.split_bias, gamma)
    if engine == NUMBA:
        from . import cpu_kernel

        return cpu_kernel.tally(x, stride, call.split_weight, call.split_bias, gamma)
    return _tally_with_operators(x, call, gamma)


def _sample_stride(num_rows: int, products_per_row: int) -> int:
    """The distance between the rows of the sample."""
    sample_rows = min(max(SAMPLE_PRODUCTS // products_per_row, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)
    stride = min(max(num_rows // sample_rows, 1), MAX_STRIDE)
    # In a batch of sequences, a stride that shares a factor with their length would meet only some
    # of the positions.
    while math.gcd(stride, num_rows) > 1:
        stride += 1
    return stride


def _tally_with_operators(rows: Tensor, call: Call, gamma: Tensor) -> Tensor:
    """Count by the layer's own backend, with every leaf holding 1, as `diagnostics` does."""
    trees, splits, _ = call.split_weight.shape
    ones = call.split_weight.new_ones(trees, splits + 1, 1)

    def sum_over_leaves(gamma: float | Tensor, routing: Routing) -> Tensor:
        problem = Problem(
            rows, call.split_weight, ones, call.split_bias, gamma, routing, False, sum_dtype(rows)
        )
        return entry.tree_ensemble(problem, call.backend).flatten()

    routing = Routing.named(call.routing)
    leaves = sum_over_leaves(gamma, routing.counting)
    # At the narrowest gamma, a row is shared evenly at each fork that is left. So the sum of
    # P(leaf)² is about 1 over its leaves. Unlike a count, it is NaN if a logit is.
    fewest_leaves = 1 / sum_over_leaves(MIN_GAMMA, routing.squared)
    return torch.stack([torch.ones_like(leaves), leaves, fewest_leaves], dim=1)


def _move(gamma: Tensor, call: Call, tallies: Any, engine: str) -> None:
    """Apply the rule to the buffer. As in `change_gamma`, autograd does not see the write."""
    if engine == TRITON:
        from ...kernels import steering as triton_kernels

        triton_kernels.move_gamma(gamma, tallies, rule.FORMULA, call.target, call.depth)
    elif engine == NUMBA:
        # Python's numbers are faster than a CPU's tensors, but cannot be divided by 0.
        pairs, leaves, fewest_leaves = map(sum, zip(*tallies.tolist(), strict=True))
        if pairs > 0:
            inputs = (gamma.item(), call.target, 2**call.depth, pairs, leaves, fewest_leaves)
            gamma.numpy()[()] = rule.moved_gamma(rule.where_for_floats, *inputs)
    else:
        tally = tallies.sum(0).to(gamma.device).double()
        moved = rule.moved_gamma(torch.where, gamma.double(), call.target, 2**call.depth, *tally)
        gamma.data.copy_(moved)
