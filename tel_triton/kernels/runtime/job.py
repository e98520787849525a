"""Everything that decides how a call is launched, with the settings that are tuned for each GPU."""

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

# The settings that differ from the defaults, by `table_key`. The script kernels/adopt.py writes it.
TABLE = Path(__file__).parents[1] / "tuned.json"


class Settings(NamedTuple):
    """What a sweep tunes. The fields' names are keys in tuned.json and in the sweep's results.

    The defaults were timed on an H100, except the thresholds between algorithms, which come from
    counts of instructions.

    Attributes:
        block_programs: The programs that the dense algorithm aims at, for each multiprocessor.
        list_step: The tiles of a row list that a dense program takes, a power of 2. It takes half
            as many if there are over 64 features.
        stream_depth: The depth from which wide rows in bfloat16 are streamed, and follow row lists.
            In other precisions it is one level less.
        probe_depth: The depth from which narrow rows in bfloat16 are worth a probe. In other
            precisions it is two levels less. For large jobs at full precision, see `Plan.is_slow`.
        walk_programs: The programs that the sparse algorithm aims at, for each multiprocessor.
        walk_rows: The rows to a warp of the sparse algorithm, if they are narrow.
        dense_share: The time of a node in the dense algorithm in bfloat16, relative to that of a
            reached split in the sparse one. Without row lists, the dense algorithm therefore wins
            once a row reaches this fraction of a tree's splits. See `Plan.break_even`.
    """

    block_programs: int = 4
    list_step: int = 16
    stream_depth: int = 9
    probe_depth: int = 12
    walk_programs: int = 8
    walk_rows: int = 32
    dense_share: float = 0.04


def table_key(gpu: Gpu) -> str:
    """Return the key in tuned.json for a GPU and this Triton, such as "sm_90, Triton 3.6"."""
    release = ".".join(triton.__version__.split(".")[:2])
    return f"{gpu.architecture}, Triton {release}"


@cache
def settings_for(gpu: Gpu) -> Settings:
    """Return a GPU's tuned settings, with the default for each that has not been tuned."""
    table = json.loads(TABLE.read_text())
    return Settings(**table.get(table_key(gpu), {}))


class Dtypes(NamedTuple):
    """The dtypes of a call's inputs and output. The bias has None if there is none."""

    x: torch.dtype
    split_weight: torch.dtype
    leaf_weight: torch.dtype
    split_bias: torch.dtype | None
    y: torch.dtype


class Job(NamedTuple):
    """A call without its tensors. It is hashable, so all that follows from it can be cached.

    Attributes:
        shape: The sizes.
        dtypes: The tensors' dtypes.
        routing: How a logit becomes the factors on a split's branches.
        sum_trees: Whether y is summed over trees.
        allows_tf32: Whether PyTorch lets float32 products have less than full precision.
        is_deterministic: Whether this is a backward pass that must repeat bit for bit. A forward
            pass always does.
        gpu: The GPU that it runs on.
        settings: That GPU's tuned settings.
        narrowing: By how many steps the dense kernels hold fewer features and outputs than they
            could, so as to fit the GPU.
        is_compact: Whether the dense algorithm has compact lists, which can overflow.
    """

    shape: Shape
    dtypes: Dtypes
    routing: Routing
    sum_trees: bool
    allows_tf32: bool
    is_deterministic: bool
    gpu: Gpu
    settings: Settings
    narrowing: int = 0
    is_compact: bool = False

    @staticmethod
    def of(problem: Problem, is_backward: bool = False, allows_tf32: bool | None = None) -> "Job":
        """Return the job of one pass, on the current GPU and with PyTorch's current switches.

        Args:
            problem: The inputs.
            is_backward: Whether it is a backward pass.
            allows_tf32: If it is not None, this takes the place of PyTorch's switch.
        """
        gpu = current_gpu()
        bias = problem.split_bias
        # Every eager call comes here, and positional arguments are the fastest.
        dtypes = Dtypes(
            problem.x.dtype,
            problem.split_weight.dtype,
            problem.leaf_weight.dtype,
            None if bias is None else bias.dtype,
            problem.output_dtype,
        )
        if allows_tf32 is None:
            allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        is_deterministic = is_backward and torch.are_deterministic_algorithms_enabled()
        return Job(
            problem.shape,
            dtypes,
            problem.routing,
            problem.sum_trees,
            allows_tf32,
            is_deterministic,
            gpu,
            settings_for(gpu),
        )


def if_within(size: int, limit: int) -> int:
    """Return 1 if size <= limit, and else 0. It has no branch, so the size may be symbolic.

    A size of 0 counts as 1.
    """
    return smaller(1, limit // larger(size, 1))
