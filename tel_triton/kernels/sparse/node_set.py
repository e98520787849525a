"""The set of the forks and the leaves that any row reaches, for row-sparse gradients.

A row-sparse gradient has one row for each member, in the order of the nodes. So a member's row is
its *rank*: the number of members before it. A deep tree has millions of nodes, and the set takes
only two bits for each. With words of 4 bits in place of 32:

    node     0 1 2 3   4 5 6 7   8 9 10 11
    bits     1 0 1 0   0 0 0 0   0 1  1  1
    ends           2         2           5     the members up to the end of each word

The rank of node 10 is 5, less the 2 members of its word from there on.

Nodes are numbered over all trees, as they lie in the weights. Splits and leaves are numbered apart,
and their words take turns in both arrays.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.bitmasks import popcount
from ..runtime.jit import cdiv
from .touched import TILE_RECORDS
from .tracks import read_node_numbers

# The kinds of node.
SPLIT = tl.constexpr(0)
LEAF = tl.constexpr(1)
KINDS = tl.constexpr(2)

WORD_NODES = tl.constexpr(32)
# Node numbers and ranks are int32.
MAX_NODES = 2**31 - 1


class NodeSet(NamedTuple):
    """The set's two arrays, each [words · KINDS] of int32.

    Attributes:
        bits: A bit for each node, lowest first.
        ends: The members in each word. `rank_members` makes that the members up to its end.
    """

    bits: Tensor
    ends: Tensor

    @staticmethod
    def empty(leaf_weight: Tensor) -> "NodeSet":
        """Return a set for the nodes of these trees, with no member."""
        trees, leaves, _ = leaf_weight.shape
        words = cdiv(trees * leaves, WORD_NODES.value)
        arrays = leaf_weight.new_zeros(2, words * KINDS.value, dtype=torch.int32)
        return NodeSet(*arrays.unbind())

    def rank_members(self) -> list[int]:
        """Finish the set, and return how many splits and leaves it has. This waits for the GPU."""
        # As the halves of an int64, both kinds are summed by one scan. No sum carries over.
        self.ends.view(torch.int64).cumsum_(0)
        return self.ends[-KINDS.value :].tolist()


@triton.jit
def insert_tracks(
    bits_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    # A program's tracks, the leaves and the forks in each, and the first tree of its group.
    tracks_ptr: tl.tensor,
    capacity: tl.tensor,
    leaves: tl.tensor,
    forks: tl.tensor,
    first_tree: tl.tensor,
    DEPTH: tl.constexpr,
) -> None:
    """Add each leaf and each fork in the tracks to a set that is not yet ranked."""
    TILE_SLOTS: tl.constexpr = TILE_RECORDS // leaves.shape[0]
    first_leaf = first_tree << DEPTH
    first_split = first_leaf - first_tree
    for start in range(0, tl.max(tl.maximum(leaves, forks)), TILE_SLOTS):
        index = start + tl.arange(0, TILE_SLOTS)
        leaf, split = read_node_numbers(tracks_ptr, capacity, index, leaves, forks)
        _insert(bits_ptr, ends_ptr, first_leaf + leaf, leaf >= 0, LEAF)
        _insert(bits_ptr, ends_ptr, first_split + split, split >= 0, SPLIT)


@triton.jit
def _insert(
    bits_ptr: tl.tensor, ends_ptr: tl.tensor, node: tl.tensor, mask: tl.tensor, KIND: tl.constexpr
) -> None:
    """Set the nodes' bits. Of the threads that set one bit, only the first counts it."""
    word, place = _locate(node, KIND)
    bit = (tl.full([], 1, tl.uint32) << place).to(tl.int32, bitcast=True)
    before = tl.atomic_or(bits_ptr + word, bit, mask, sem="relaxed")
    tl.atomic_add(ends_ptr + word, 1, mask & ((before & bit) == 0), sem="relaxed")


@triton.jit
def find_rank(
    bits_ptr: tl.tensor, ends_ptr: tl.tensor, node: tl.tensor, mask: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """Return how many members are before each node, and whether it is one. Masked nodes are not."""
    word, place = _locate(node, KIND)
    later_bits = tl.load(bits_ptr + word, mask, 0).to(tl.uint32, bitcast=True) >> place
    rank = tl.load(ends_ptr + word, mask, 0) - popcount(later_bits)
    return rank, (later_bits & 1) != 0


@triton.jit
def find_member(
    bits_ptr: tl.tensor, ends_ptr: tl.tensor, rank: tl.tensor, nodes: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """Return the member of each rank, among `nodes` nodes, by a binary search."""
    # It is the last node with at most `rank` members before it, and is in [first, first + size).
    first = tl.zeros_like(rank)
    size = nodes
    while size > 1:
        middle = first + size // 2
        before, _ = find_rank(bits_ptr, ends_ptr, middle, middle < nodes, KIND)
        first = tl.where(before <= rank, middle, first)
        size -= size // 2
    return first


@triton.jit
def _locate(node: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Return the index of a node's word in either array, and the place of its bit."""
    number = node.to(tl.uint32)
    return (number // WORD_NODES * KINDS + KIND).to(tl.int32), number % WORD_NODES
