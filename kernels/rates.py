"""Measure the GPU's rates that the kernels' design depends on, and write them to OUT/rates.csv.

These are reads from memory and from L2, atomic additions, and the cost of a launch. Each kernel's
result is checked before it is timed.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from measuring import rehearsal
from torch import Tensor

from tel_triton.bench import timing
from tel_triton.bench.cli.errors import reporting

# The numbers in a *tile*, which a program reads or adds to at once.
TILE = 1024
LAUNCHES_IN_GRAPH = 100


class Sizes(NamedTuple):
    """The size of each measurement.

    Attributes:
        programs: The programs in a launch.
        tiles_each: The tiles that each program visits.
        cached_bytes: The size of a buffer that stays in L2.
        seconds: How long to run each measurement for.
    """

    programs: int
    tiles_each: int
    cached_bytes: int
    seconds: float

    @property
    def numbers(self) -> int:
        """How many numbers one launch reads or adds to."""
        return self.programs * self.tiles_each * TILE


# A launch covers a GiB of floats. 4 MiB is well inside the L2 of any GPU that Triton supports.
GPU_SIZES = Sizes(programs=4096, tiles_each=64, cached_bytes=2**22, seconds=0.2)
REHEARSAL_SIZES = Sizes(programs=4, tiles_each=2, cached_bytes=16 * TILE, seconds=0)


class Rate(NamedTuple):
    """One line of rates.csv."""

    name: str
    value: float
    unit: str


@triton.jit
def read_tiles(
    source: tl.tensor, sums: tl.tensor, tiles: int, TILES_EACH: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Each program adds up TILES_EACH consecutive tiles, with loads that bypass L1.

    Args:
        source: [tiles * TILE]. After its last tile, the programs start again from its first.
        sums: [programs], the output.
    """
    total = tl.zeros([TILE], tl.float32)
    for step in range(TILES_EACH):
        tile = (tl.program_id(0) * TILES_EACH + step) % tiles
        total += tl.load(source + tile * TILE + tl.arange(0, TILE), cache_modifier=".cg")
    tl.store(sums + tl.program_id(0), tl.sum(total))


@triton.jit
def add_to_tiles(
    target: tl.tensor, tiles: int, TILES_EACH: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Each program atomically adds 1 to every number of TILES_EACH consecutive tiles.

    Args:
        target: [tiles * TILE]. After its last tile, the programs start again from its first.
    """
    ones = tl.full([TILE], 1, target.dtype.element_ty)
    for step in range(TILES_EACH):
        tile = (tl.program_id(0) * TILES_EACH + step) % tiles
        tl.atomic_add(target + tile * TILE + tl.arange(0, TILE), ones, sem="relaxed")


@triton.jit
def store_one(target: tl.tensor) -> None:
    """Store a single 1: the least that a launch can do and still be checked."""
    tl.store(target, 1.0)


def measure_rates(device: torch.device) -> Iterator[Rate]:
    """Yield each rate as soon as it is measured. On a CPU, this is a rehearsal."""
    is_gpu = device.type == "cuda"
    sizes = GPU_SIZES if is_gpu else REHEARSAL_SIZES

    float_bytes = torch.float32.itemsize
    buffers = {"memory": sizes.numbers, "L2": sizes.cached_bytes // float_bytes}
    for place, length in buffers.items():
        seconds = _time_reads(length, sizes, device)
        yield Rate(f"reads from {place}", float_bytes * sizes.numbers / seconds / 1e9, "GB/s")

    for dtype in (torch.float32, torch.int64):
        name = str(dtype).removeprefix("torch.")
        seconds = _time_additions(sizes.cached_bytes // dtype.itemsize, dtype, sizes, device)
        yield Rate(f"{name} atomics in L2", dtype.itemsize * sizes.numbers / seconds / 1e9, "GB/s")

        # With a buffer of one tile, every program contends for the same addresses.
        seconds = _time_additions(TILE, dtype, sizes, device)
        additions = sizes.programs * sizes.tiles_each
        yield Rate(f"{name} atomics on the same addresses", seconds / additions * 1e9, "ns each")

    flag = torch.zeros(1, device=device)
    seconds = _median_seconds(lambda: store_one[(1,)](flag), sizes, device)
    yield Rate("a launch from Python", seconds * 1e6, "µs")
    _expect(flag, 1)

    def launch_many() -> None:
        for _ in range(LAUNCHES_IN_GRAPH):
            store_one[(1,)](flag)

    if is_gpu:
        seconds = _median_seconds(timing.as_cuda_graph(launch_many), sizes, device)
        yield Rate("a launch in a CUDA graph", seconds / LAUNCHES_IN_GRAPH * 1e6, "µs")


def _time_reads(length: int, sizes: Sizes, device: torch.device) -> float:
    """The seconds of one launch of `read_tiles` on a buffer of `length` floats."""
    # Sums of small integers are exact in float32.
    source = torch.randint(1, 8, (length,), device=device).float()
    sums = torch.zeros(sizes.programs, device=device)

    def launch() -> None:
        read_tiles[(sizes.programs,)](source, sums, length // TILE, sizes.tiles_each, TILE)

    launch()
    passes = sizes.numbers // length
    _expect(sums.double().sum(), source.double().sum().item() * passes)
    return _median_seconds(launch, sizes, device)


def _time_additions(length: int, dtype: torch.dtype, sizes: Sizes, device: torch.device) -> float:
    """The seconds of one launch of `add_to_tiles` on a buffer of `length` numbers."""
    target = torch.zeros(length, dtype=dtype, device=device)

    def launch() -> None:
        add_to_tiles[(sizes.programs,)](target, length // TILE, sizes.tiles_each, TILE)

    launch()
    passes = sizes.numbers // length
    _expect(target, passes)
    return _median_seconds(launch, sizes, device)


def _median_seconds(call: timing.Call, sizes: Sizes, device: torch.device) -> float:
    return timing.medians({"call": call}, device, sizes.seconds)["call"]


def _expect(actual: Tensor, expected: float) -> None:
    if not (actual == expected).all():
        raise ArithmeticError(
            f"a kernel gave {actual} in place of {expected}, so its time would mean nothing"
        )


@reporting("rates.py")
def main(argv: list[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rehearse", action="store_true", help=rehearsal.HELP)
    options = parser.parse_args(argv)
    rehearsal.check_triton_runs(options.rehearse)
    path = options.out / "rates.csv"
    rehearsal.check_can_record(path, options.rehearse)

    for rate in measure_rates(rehearsal.pick_device(options.rehearse)):
        value = None if options.rehearse else rate.value
        row = {"rate": rate.name, "value": value, "unit": rate.unit}
        rehearsal.record(path, [row], options.rehearse, key=["rate"])
        print(row, flush=True)


if __name__ == "__main__":
    main()
