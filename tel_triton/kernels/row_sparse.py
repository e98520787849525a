"""Row-sparse gradients, at a cost that follows the tape. The host waits, to learn how many rows they have."""

import torch
from torch import Tensor

from ..problem import Gradients, Problem, Wanted, coo
from .sparse_launch import Walk


def backward(walk: Walk, problem: Problem, tape: Tensor | None, grad_y: Tensor, wanted: Wanted) -> Gradients | None:
    """None unless the rows fit in one tape. Without forward's, this walks again."""
    if not walk.tape_bytes:
        return None
    if tape is None:
        tape, y = (
            problem.x.new_empty(walk.tape_bytes, dtype=torch.uint8),
            torch.empty_like(grad_y, dtype=walk.sum_dtype),
        )
        walk.forward(problem, None, tape, y, torch.empty_like(problem.gamma_tensor()))
    kept = tape.view(walk.word)
    if (visited := _visited(walk, kept)) is None:
        return None
    splits, leaves = visited
    slots = _slots(splits, problem.split_weight), _slots(leaves, problem.leaf_weight)

    grad_x = torch.zeros_like(problem.x, dtype=walk.sum_dtype) if wanted.x else None
    dtype = torch.float64 if walk.writes.split_weight else walk.sum_dtype
    weights, rows = problem.inputs[1:], (splits, leaves, splits)
    sums = [  # with a row to spare, so that none is empty
        weight.new_zeros(len(own) + 1, *weight.shape[2:], dtype=dtype) if want and weight is not None else None
        for weight, own, want in zip(weights, rows, wanted[1:], strict=True)
    ]
    gradients, bounds = walk.bound(problem, None, kept, grad_y, Gradients(grad_x, *sums))
    walk.differentiate(problem, None, kept, grad_y, gradients, bounds=bounds, slots=slots)
    parts = zip(weights, rows, sums, strict=True)
    return Gradients(grad_x, *(None if w is None or each is None else _sparse(w, own, each) for w, own, each in parts))


def _visited(walk: Walk, tape: Tensor) -> tuple[Tensor, Tensor] | None:
    """The forks' splits and the leaves, in order and counted over all trees, if the tape is whole."""
    (groups, step, room), (rows, _, _, _, depth) = walk.sizes, walk.job.shape
    tiles = -(-rows // walk.lanes)
    records = tape[: groups * tiles * room * walk.lanes * 2].view(groups, tiles, room, walk.lanes, 2)
    counts = records[:, :, :1]
    most_leaves, most_forks, least = torch.cat([counts.amax((0, 1, 2, 3)), counts.amin()[None]]).tolist()
    if least < 0:
        return None
    first_tree = torch.arange(groups, device=tape.device)[:, None, None, None] * step
    number = torch.arange(most_leaves, device=tape.device)[:, None]  # there are fewer forks than leaves
    splits = records[:, :, room - 1 - 2 * number[:most_forks, 0], :, 0] + first_tree * (2**depth - 1)
    leaves = records[:, :, 1 : 1 + most_leaves, :, 0] + first_tree * 2**depth
    return splits[number[:most_forks] < counts[..., 1]].unique(), leaves[number < counts[..., 0]].unique()


def _slots(rows: Tensor, weight: Tensor) -> Tensor:
    """Each of these rows' place among them. The rest of the table is neither written nor read."""
    slots = weight.new_empty(weight.shape[:2].numel(), dtype=torch.int32)
    slots[rows] = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    return slots


def _sparse(weight: Tensor, rows: Tensor, sums: Tensor) -> Tensor:
    (places,) = sums.view(len(sums), -1).any(1).nonzero(as_tuple=True)
    rows, nodes = rows[places], weight.shape[1]
    return coo(weight, torch.stack([rows // nodes, rows % nodes]), sums[places].to(weight.dtype))
