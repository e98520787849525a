"""Tile sizes and the dense/sparse threshold: plain functions of shapes and a table of settings.

The table has a row for each GPU architecture and Triton release that has been tuned, written by
`kernels/adopt.py`. Any other takes the defaults, which were chosen from the compiler's output for sm_90 and
have no timing behind them yet. The interpreter takes sm_90's row, so that what is tested is what ships.
"""

import json
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from ..problem import WORKSPACE_BYTES, Shape
from .block import count_blocks
from .program import cdiv

TABLE = Path(__file__).with_name("tuned.json")


class Settings(NamedTuple):
    walk_rows: int = 16  # to a warp, for narrow rows
    walk_warps: int = 1
    # Some Triton releases miscompile Hopper's wgmma on computed tiles (flash-linear-attention issues 640 and
    # 984). It takes four warps, so only a sweep that has checked the results on the card may choose those.
    forward_rows: int = 32
    forward_warps: int = 2
    backward_rows: int = 32
    backward_warps: int = 2
    dense_chunk: int = 32
    programs: int = 2048  # to aim at: about 16 for each multiprocessor of an H100
    dense_share: float = 0.1  # the share of splits reached above which the dense kernels are faster


class WalkTile(NamedTuple):
    rows: int
    warps: int
    chunk: int
    x_held: int  # chunks of x in registers
    y_held: int


class DenseTile(NamedTuple):
    rows: int
    warps: int
    x_chunk: int
    y_chunk: int
    x_held: int
    y_held: int


class Plan(NamedTuple):
    walk: WalkTile
    dense_forward: DenseTile
    dense_backward: DenseTile
    tree_step: int  # trees to a program; the same for both forward kernels, so that they fill the same y
    row_step: int  # rows to a program of the dense backward


def table_key(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return f"sm_{major}{minor}, Triton {'.'.join(triton.__version__.split('.')[:2])}"


@cache
def settings_for(device: torch.device) -> Settings:
    return Settings(**json.loads(TABLE.read_text()).get(table_key(device), {}))


@lru_cache(maxsize=1024)
def plan(shape: Shape, sum_trees: bool, is_double: bool, settings: Settings) -> Plan:
    rows, features, outputs, trees, depth = shape

    # A chunk is 16 bytes of sums for each thread of a warp, and x takes at most 8. Wider rows get fewer
    # lanes so that they still fit; past 256 columns they stream from memory. Half precision has the same
    # chunks: with twice the columns, its loads and the gradients' atomics disagree on the layout, and the
    # walk takes 60 instructions a row and turn instead of 43.
    widest = triton.next_power_of_2(max(features, 4 * outputs))
    lanes = max(4, min(settings.walk_rows, 1024 // widest))
    chunk = (64 if is_double else 128) // lanes
    x_held, y_held = min(cdiv(features, chunk), 8), min(cdiv(outputs, chunk), 4)
    walk = WalkTile(lanes * settings.walk_warps, settings.walk_warps, chunk, x_held, y_held * sum_trees)

    x_chunk = max(16, min(settings.dense_chunk, triton.next_power_of_2(features)))
    y_chunk = 16 if outputs <= 16 else 32
    chunks = x_chunk, y_chunk, cdiv(min(features, 64), x_chunk), int(sum_trees)
    forward = DenseTile(settings.forward_rows, settings.forward_warps, *chunks)
    backward = DenseTile(settings.backward_rows, settings.backward_warps, *chunks)

    groups = cdiv(settings.programs, cdiv(rows, walk.rows))
    groups = max(1, min(groups, WORKSPACE_BYTES // (16 * rows * outputs)))  # each has a partial sum
    whole_block = max(1, 64 >> depth)
    # At least four blocks, so that a small problem needs no second launch to add partial sums.
    tree_step = cdiv(max(cdiv(trees, groups), 256 >> depth), whole_block) * whole_block
    row_groups = cdiv(settings.programs, count_blocks(trees, depth))
    return Plan(walk, forward, backward, tree_step, cdiv(cdiv(rows, row_groups), backward.rows) * backward.rows)
