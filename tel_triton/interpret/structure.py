"""Converting between a layer's complete trees and linked nodes.

A layer stores complete binary trees. A smaller tree is padded with splits that send every input
the same way. `unpack` skips those splits, and `pack` puts them back.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import MAX_GAMMA, TreeEnsemble, leaf_probabilities
from .._layer.parametrizations import refresh

# The bias of a padding split. It is outside the band at any gamma, so the split sends every row
# left and gets no gradient.
PADDING_BIAS = MAX_GAMMA


@dataclass(frozen=True, eq=False)
class Leaf:
    """A leaf of an unpacked tree.

    Attributes:
        index: its position among the leaves of the complete tree that it came from.
        value: [outputs].
    """

    index: int
    value: Tensor


@dataclass(frozen=True, eq=False)
class Split:
    """An inner node of an unpacked tree.

    Its children are made at first use, so following one path of a deep tree costs only that path.

    Attributes:
        weight: [features].
        bias: a scalar.
        make_left, make_right: functions that return the children.
    """

    weight: Tensor
    bias: Tensor
    make_left: Callable[[], "Node"]
    make_right: Callable[[], "Node"]

    @cached_property
    def left(self) -> "Node":
        """The child that a positive logit leads to."""
        return self.make_left()

    @cached_property
    def right(self) -> "Node":
        """The child that a negative logit leads to."""
        return self.make_right()


Node = Leaf | Split


def blank_layer(
    in_features: int, out_features: int, num_trees: int, depth: int, **options: Any
) -> TreeEnsemble:
    """Makes a `TreeEnsemble` of zeros on the CPU, without drawing from PyTorch's generator."""
    layer = TreeEnsemble(in_features, out_features, num_trees, depth, device="meta", **options)
    layer.to_empty(device="cpu")
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    return layer


def detached_weights(layer: TreeEnsemble) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the split weights, leaf weights and split biases, sharing the layer's memory.

    A layer without biases gets zeros for them.
    """
    split_weight = layer.split_weight.detach()
    if layer.split_bias is None:
        split_bias = split_weight.new_zeros(split_weight.shape[:2])
    else:
        split_bias = layer.split_bias.detach()
    return split_weight, layer.leaf_weight.detach(), split_bias


@torch.no_grad()
def plain_layer(layer: TreeEnsemble) -> TreeEnsemble:
    """Returns a layer on the CPU that computes the same without parametrizations, masks or hooks.

    It may share memory with `layer`.
    """
    split_weight, leaf_weight, split_bias = _current_weights(layer)
    shape = (layer.in_features, layer.out_features, layer.num_trees, layer.depth)
    plain = TreeEnsemble(*shape, device="meta", **_settings(layer)).to_empty(device="cpu")
    plain.split_weight = torch.nn.Parameter(split_weight.cpu(), requires_grad=False)
    plain.leaf_weight = torch.nn.Parameter(leaf_weight.cpu(), requires_grad=False)
    plain.split_bias = torch.nn.Parameter(split_bias.cpu(), requires_grad=False)
    return plain


def left_share(layer: TreeEnsemble, logit: Tensor) -> Tensor:
    """Returns the fraction of a row that the layer's routing sends left, for each logit."""
    # The logit is the only input of a tree with one split, whose weight is 1.
    unit_weight = logit.new_ones(1, 1, 1)
    probabilities = leaf_probabilities(
        logit[..., None], unit_weight, gamma=layer.gamma, routing=layer.routing
    )
    return probabilities[..., 0, 0]


def unpack(layer: TreeEnsemble, tree: int) -> Node:
    """Returns the root of one tree, in float64 and without its padding."""
    split_weight, leaf_weight, split_bias = (tensor[tree] for tensor in detached_weights(layer))
    num_splits = len(split_bias)

    def build(node: int) -> Node:
        if node >= num_splits:
            leaf = node - num_splits
            return Leaf(leaf, leaf_weight[leaf].double())
        left = 2 * node + 1
        right = 2 * node + 2
        weight = split_weight[node].double()
        bias = split_bias[node].double()
        if not weight.any():
            share = left_share(layer, bias).item()
            if share == 1:
                return build(left)
            if share == 0:
                return build(right)
        return Split(weight, bias, lambda: build(left), lambda: build(right))

    return build(0)


def pack(roots: Sequence[Node], like: TreeEnsemble) -> TreeEnsemble:
    """Builds the shallowest layer that holds these trees.

    Args:
        roots: the root of each tree.
        like: the layer whose settings, dtype and device the new one gets.

    Returns:
        A new layer, which always has biases.
    """
    depth = max(1, *map(_height, roots))
    parameter = next(like.parameters())
    shape = (like.in_features, like.out_features, len(roots), depth)
    layer = blank_layer(*shape, dtype=parameter.dtype, **_settings(like))
    layer.backend = like.backend
    layer.sparse_grad = like.sparse_grad
    split_weight, leaf_weight, split_bias = detached_weights(layer)
    split_bias.fill_(min(PADDING_BIAS, torch.finfo(split_bias.dtype).max))

    def write(tree: int, node: Node, level: int, position: int) -> None:
        if isinstance(node, Leaf):
            leaves_below = 2 ** (depth - level)
            first = position * leaves_below
            leaf_weight[tree, first : first + leaves_below] = node.value
            return
        index = 2**level - 1 + position
        split_weight[tree, index] = node.weight
        split_bias[tree, index] = node.bias
        write(tree, node.left, level + 1, 2 * position)
        write(tree, node.right, level + 1, 2 * position + 1)

    for tree, root in enumerate(roots):
        write(tree, root, level=0, position=0)
    return layer.to(parameter.device)


def leaves_of(node: Node) -> Iterator[Leaf]:
    """Yields the leaves of a subtree, from left to right."""
    if isinstance(node, Leaf):
        yield node
    else:
        yield from leaves_of(node.left)
        yield from leaves_of(node.right)


def _height(node: Node) -> int:
    if isinstance(node, Leaf):
        return 0
    return 1 + max(_height(node.left), _height(node.right))


def _current_weights(layer: TreeEnsemble) -> tuple[Tensor, Tensor, Tensor]:
    """The weights that a forward pass in evaluation mode would use."""
    modes = [(module, module.training) for module in layer.modules()]
    # In training mode, reading a weight under spectral_norm would take a step of power iteration.
    layer.eval()
    try:
        refresh(layer)
        return detached_weights(layer)
    finally:
        # `train` also sets a module's children, but they come later in the list.
        for module, was_training in modes:
            module.train(was_training)


def _settings(layer: TreeEnsemble) -> dict[str, Any]:
    return {"gamma": layer.gamma, "routing": layer.routing, "sum_trees": layer.sum_trees}
