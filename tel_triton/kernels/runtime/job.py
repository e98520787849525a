"""All that decides how a call is launched, and the settings that a sweep tunes for each card."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from ...problem import Problem, Shape
from ...routing import Routing
from .device import Gpu, current_gpu
from .jit import larger, smaller

TABLE = Path(__file__).parents[1] / "tuned.json"  # by `table_key`, and written by kernels/adopt.py


class Settings(NamedTuple):
    """The defaults were timed on an H100, but for the thresholds between algorithms, which come from counts."""

    block_programs: int = 4  # to aim at, for each multiprocessor
    list_step: int = (
        16  # tiles of a list to a program, or half as many of over 64 features: a power of 2
    )
    stream_depth: int = 9  # from which wide rows in bfloat16 go by lists; others do a level sooner
    probe_depth: int = (
        12  # from which narrow rows in bfloat16 are worth a probe; others are two levels sooner
    )
    walk_programs: int = 8  # to aim at, for each multiprocessor
    walk_rows: int = 32  # to a warp, if they are narrow
    dense_share: float = (
        0.04  # the share of splits reached above which the probe chooses the blocks
    )


def table_key(gpu: Gpu) -> str:
    return f"{gpu.architecture}, Triton {'.'.join(triton.__version__.split('.')[:2])}"


@cache
def settings_for(gpu: Gpu) -> Settings:
    return Settings(**json.loads(TABLE.read_text()).get(table_key(gpu), {}))


class Dtypes(NamedTuple):
    x: torch.dtype
    split_weight: torch.dtype
    leaf_weight: torch.dtype
    split_bias: torch.dtype | None
    y: torch.dtype


class Job(NamedTuple):
    """It holds no tensor, so what follows from it is worked out once."""

    shape: Shape
    dtypes: Dtypes
    routing: Routing
    sum_trees: bool
    allows_tf32: bool
    is_deterministic: bool  # only backward can be anything else
    gpu: Gpu
    settings: Settings
    narrowing: int = (
        0  # steps down from the widest rows and outputs that a block holds, until the kernels fit
    )

    @staticmethod
    def of(problem: Problem, is_backward: bool = False) -> "Job":
        gpu, (x, split_weight, leaf_weight, bias) = current_gpu(), problem.inputs
        return Job(
            problem.shape,
            Dtypes(
                x.dtype,
                split_weight.dtype,
                leaf_weight.dtype,
                getattr(bias, "dtype", None),
                problem.output_dtype,
            ),
            problem.routing,
            problem.sum_trees,
            torch.backends.cuda.matmul.fp32_precision == "tf32",
            is_backward and torch.are_deterministic_algorithms_enabled(),
            gpu,
            settings_for(gpu),
        )


def if_within(size: int, limit: int) -> int:
    """1 or 0, with no branch, so that the size may be symbolic."""
    return smaller(1, limit // larger(size, 1))
