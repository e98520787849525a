"""Tallies a sample on a CPU, in one walk that reads no leaf and computes no probability."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...checks import MIN_GAMMA
from ...cpu import threads
from ...cpu.arrays import DTYPE_EXAMPLES, NUMPY_DTYPES, Packed
from ...cpu.codegen.memory import array_at
from ...cpu.codegen.simd import dots
from ...cpu.jit import kernel
from ...problem import sum_dtype

# The most paths that take a step together, so that their dot products overlap. `dots` needs room
# for a multiple of four.
STEP_PATHS = 256

# The fields of a path: its row, the split at which it stands, and whether the row would reach that
# split at the narrowest gamma too.
ROW = 0
NODE = 1
IS_ALWAYS_REACHED = 2
PATH_FIELDS = 3

# Roughly the time for one feature of one logit. It only decides how many threads to use.
NANOSECONDS_PER_PRODUCT = 0.1


def tally(
    x: Tensor, stride: int, split_weight: Tensor, split_bias: Tensor | None, gamma: Tensor
) -> ndarray:
    """Count the leaves that every `stride`-th row reaches.

    Within a training step the caches are cold, and a few of PyTorch's operators take as long as the
    walk. So the usual call makes none.

    Args:
        x: [..., features], contiguous and with at least one row.
        stride: the distance between the sample's rows.
        split_weight: [trees, splits, features].
        split_bias: [trees, splits], or None.
        gamma: 0-d.

    Returns:
        [parts, 3] in float64, a tally for each thread.
    """
    trees, splits, features = split_weight.shape
    dtype = sum_dtype(x)
    if x.dtype != dtype:
        x = x.view(-1, features)[::stride]
        stride = 1
    x = _readable(x, dtype)

    # A copy of a deep tree's weights would take far longer than the walk.
    stays_bfloat16 = (
        dtype == torch.float32
        and split_weight.dtype == torch.bfloat16
        and (split_bias is None or split_bias.dtype == torch.bfloat16)
    )
    weight_dtype = torch.bfloat16 if stays_bfloat16 else dtype
    split_weight = _readable(split_weight, weight_dtype)
    split_bias = None if split_bias is None else _readable(split_bias, weight_dtype)

    rows = x.numel() // features
    real = NUMPY_DTYPES[dtype]
    packed = (
        (x.data_ptr(), split_weight.data_ptr(), 0 if split_bias is None else split_bias.data_ptr()),
        (rows, features, trees, splits),
        (real(gamma.item() / 2), real(MIN_GAMMA / 2)),
        DTYPE_EXAMPLES[weight_dtype.itemsize],
    )

    depth = splits.bit_length()
    sample = np.arange(0, rows, stride, dtype=np.uint32)
    products = len(sample) * trees * depth * features
    parts = threads.count(NANOSECONDS_PER_PRODUCT * products, len(sample))
    # A stack stays sorted by depth, and a step takes its deepest paths, so no level gets over two
    # steps' worth. The extra level has room for the copy of a step's parents.
    stacks = np.empty((parts, PATH_FIELDS, 2 * STEP_PATHS * (depth + 1)), np.uint32)
    logits = np.empty((parts, STEP_PATHS), real)
    tallies = np.empty((parts, 3))
    threads.run(_tally, parts, packed, sample, stacks, logits, tallies)
    return tallies


def _readable(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor in a form that the kernel can read by its address."""
    if tensor.dtype == dtype and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.to(dtype).resolve_neg().contiguous()


@kernel
def _tally(
    part: int,
    parts: int,
    packed: Packed,
    sample: ndarray,
    stacks: ndarray,
    logits: ndarray,
    tallies: ndarray,
) -> None:
    """Write `tallies[part]`. A part owns some of the rows that `sample` lists, in every tree."""
    addresses, shape, edges, like_weight = packed
    x_address, weight_address, bias_address = addresses
    rows, features, trees, splits = shape
    x = array_at(x_address, (rows, features), edges[0])
    weight = array_at(weight_address, (trees, splits, features), like_weight)
    bias = array_at(bias_address, (trees, splits), like_weight)
    own_rows = sample[len(sample) * part // parts : len(sample) * (part + 1) // parts]

    # A row reaches one leaf more than it has forks.
    tallies[part, :] = len(own_rows) * trees
    stack = stacks[part]
    for tree in range(trees):
        tree_bias = bias[tree] if len(bias) else weight[tree, 0, :0]
        for start in range(0, len(own_rows), STEP_PATHS):
            size = min(STEP_PATHS, len(own_rows) - start)
            for path in range(size):
                stack[ROW, path] = own_rows[start + path]
                stack[NODE, path] = 0
                stack[IS_ALWAYS_REACHED, path] = 1
            while size > 0:
                size, forks, fixed_forks = _step(
                    x, weight[tree], tree_bias, edges, stack, size, logits[part]
                )
                tallies[part, 1] += forks
                tallies[part, 2] += fixed_forks


@kernel
def _step(
    x: ndarray,
    weight: ndarray,
    bias: ndarray,
    edges: tuple[float, float],
    stack: ndarray,
    size: int,
    logits: ndarray,
) -> tuple[int, int, float]:
    """Replace the paths at the top of the stack by those to the splits' reached children.

    Args:
        x: [rows, features].
        weight: one tree's, [splits, features].
        bias: [splits], or empty.
        edges: half of gamma, and half of the narrowest gamma.
        stack: [PATH_FIELDS, any], with the deepest paths last.
        size: the paths on it.
        logits: scratch, [STEP_PATHS].

    Returns:
        The stack's new size, the forks that were met, and those of them that no gamma removes. The
        last is NaN if a logit was.
    """
    edge, narrowest_edge = edges
    count = min(size, STEP_PATHS)
    # An unsigned index skips Numba's test for a negative one.
    top = np.uintp(size - count)
    # The children overwrite their parents, so those are read from a copy at the stack's far end.
    row = stack[ROW][-STEP_PATHS:]
    node = stack[NODE][-STEP_PATHS:]
    is_always_reached = stack[IS_ALWAYS_REACHED][-STEP_PATHS:]
    for field in range(PATH_FIELDS):
        parents = stack[field][size - count : size]
        copies = stack[field][-STEP_PATHS:]
        for path in range(count):
            copies[path] = parents[path]
    dots(logits, x, row[:count], weight, node, bias)

    forks = 0
    fixed_forks = 0
    has_nan = False
    for path in range(count):
        logit = logits[path]
        is_fork = abs(logit) < edge
        is_fixed_fork = (abs(logit) < narrowest_edge) & (is_always_reached[path] != 0)
        forks += is_fork
        fixed_forks += is_fixed_fork
        has_nan |= logit != logit

        # Both children are written, and the next path overwrites any that does not count. A branch
        # would often be mispredicted.
        left = 2 * node[path] + 1
        leans_right = logit < 0
        has_children = left < len(weight)
        stack[ROW, top] = row[path]
        stack[NODE, top] = left + leans_right
        stack[IS_ALWAYS_REACHED, top] = is_always_reached[path]
        top += np.uintp(has_children)
        stack[ROW, top] = row[path]
        stack[NODE, top] = left + 1 - leans_right
        stack[IS_ALWAYS_REACHED, top] = is_fixed_fork
        top += np.uintp(has_children & is_fork)
    return int(np.intp(top)), forks, np.nan if has_nan else float(fixed_forks)
