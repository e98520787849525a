"""A layer's complete trees as linked nodes without their padding, and back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import MAX_GAMMA, TreeEnsemble, leaf_probabilities

ALWAYS_LEFT = (
    MAX_GAMMA  # a padding split's bias: outside the band at any gamma, so it gets no gradient
)
WEIGHT_NAMES = "split_weight", "leaf_weight", "split_bias"


@dataclass(frozen=True, eq=False)
class Leaf:
    index: int  # into the leaves of the tree that it came from
    value: Tensor


@dataclass(frozen=True, eq=False)
class Split:
    weight: Tensor
    bias: Tensor
    # It makes the left (0) or right (1) one, so that a reader pays only for those it visits.
    child: Callable[[int], "Node"]

    @cached_property
    def left(self) -> "Node":
        return self.child(0)

    @cached_property
    def right(self) -> "Node":
        return self.child(1)


Node = Leaf | Split


def blank_layer(*shape: int, **options: Any) -> TreeEnsemble:
    """A layer of zeros on the CPU, made without drawing from PyTorch's global generator."""
    layer = TreeEnsemble(*shape, device="meta", **options).to_empty(device="cpu")
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    return layer


def weights(layer: TreeEnsemble) -> tuple[Tensor, Tensor, Tensor]:
    """The split weights, leaf weights and split biases, detached, with zeros where there is no bias."""
    weight = layer.split_weight.detach()
    bias = (
        weight.new_zeros(weight.shape[:2])
        if layer.split_bias is None
        else layer.split_bias.detach()
    )
    return weight, layer.leaf_weight.detach(), bias


@torch.no_grad()
def plain_view(layer: TreeEnsemble) -> TreeEnsemble:
    """A layer on the CPU that computes the same, without parametrizations, masks or hooks. It may share memory."""
    modes = [(module, module.training) for module in layer.modules()]
    layer.eval()  # in training, reading a weight under spectral_norm would change it
    try:
        if any(
            isinstance(value, Tensor) for name, value in vars(layer).items() if name in WEIGHT_NAMES
        ):
            # torch.nn.utils.prune and weight_norm keep a plain tensor, which is stale until the next forward.
            layer(next(layer.parameters()).new_zeros(0, layer.in_features))
        sources = weights(layer)
    finally:
        for module, was_training in modes:  # parents come first, so each part ends in its own
            module.train(was_training)
    shape = layer.in_features, layer.out_features, layer.num_trees, layer.depth
    view = TreeEnsemble(*shape, device="meta", **_settings(layer)).to_empty(device="cpu")
    for name, source in zip(WEIGHT_NAMES, sources, strict=True):
        setattr(view, name, torch.nn.Parameter(source.cpu(), requires_grad=False))
    return view


def _settings(layer: TreeEnsemble) -> dict[str, Any]:
    return {"gamma": layer.gamma, "routing": layer.routing, "sum_trees": layer.sum_trees}


def left_share(layer: TreeEnsemble, logit: Tensor) -> Tensor:
    """How much of a row with this logit the layer sends left."""
    one = logit.new_ones(1, 1, 1)
    return leaf_probabilities(logit[..., None], one, gamma=layer.gamma, routing=layer.routing)[
        ..., 0, 0
    ]


def unpack(layer: TreeEnsemble, tree: int) -> Node:
    """One tree in float64, without the splits that send every input the same way."""
    weight, leaves, bias = (tensor[tree] for tensor in weights(layer))

    def build(node: int) -> Node:
        if node >= len(bias):
            return Leaf(node - len(bias), leaves[node - len(bias)].double())
        if not weight[node].any() and (share := left_share(layer, bias[node].double()).item()) in (
            0,
            1,
        ):
            return build(2 * node + 2 - int(share))
        return Split(
            weight[node].double(), bias[node].double(), lambda side: build(2 * node + 1 + side)
        )

    return build(0)


def pack(roots: Sequence[Node], like: TreeEnsemble) -> TreeEnsemble:
    """The shallowest layer that holds these trees, with the settings, dtype and device of `like`."""
    depth, parameter = max(1, *map(height, roots)), next(like.parameters())
    shape = like.in_features, like.out_features, len(roots), depth
    layer = blank_layer(*shape, dtype=parameter.dtype, **_settings(like))
    layer.backend, layer.sparse_grad = like.backend, like.sparse_grad
    weight, leaves, bias = weights(layer)
    bias.fill_(min(ALWAYS_LEFT, torch.finfo(bias.dtype).max))

    def write(tree: int, node: Node, level: int, position: int) -> None:
        if isinstance(node, Leaf):
            width = 2 ** (depth - level)
            leaves[tree, position * width : (position + 1) * width] = node.value
        else:
            slot = 2**level - 1 + position
            weight[tree, slot], bias[tree, slot] = node.weight, node.bias
            write(tree, node.left, level + 1, 2 * position)
            write(tree, node.right, level + 1, 2 * position + 1)

    for tree, root in enumerate(roots):
        write(tree, root, 0, 0)
    return layer.to(parameter.device)


def height(node: Node) -> int:
    return 0 if isinstance(node, Leaf) else 1 + max(height(node.left), height(node.right))


def leaves_of(node: Node) -> Iterator[Leaf]:
    if isinstance(node, Leaf):
        yield node
    else:
        yield from leaves_of(node.left)
        yield from leaves_of(node.right)
