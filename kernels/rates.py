"""The rates of the card that the kernels' design leans on, written to OUT/rates.csv. Each kernel is checked first."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import rehearsal
import torch
import triton
import triton.language as tl
from torch import Tensor

from tel_triton.bench import timing

BLOCK = 1024
CACHED_BYTES = 2**22  # well inside the L2 of any card that Triton supports
LAUNCHES_IN_GRAPH = 100


@triton.jit
def read_blocks(
    source: tl.tensor, sums: tl.tensor, blocks: int, TURNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Each program adds up TURNS blocks of `source`, which wraps round after `blocks`. The loads bypass L1."""
    total = tl.zeros([BLOCK], tl.float32)
    for turn in range(TURNS):
        block = (tl.program_id(0) * TURNS + turn) % blocks
        total += tl.load(source + block * BLOCK + tl.arange(0, BLOCK), cache_modifier=".cg")
    tl.store(sums + tl.program_id(0), tl.sum(total))


@triton.jit
def add_to_blocks(target: tl.tensor, blocks: int, TURNS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Each program adds 1 atomically to TURNS blocks of `target`, which wraps round after `blocks`."""
    ones = tl.full([BLOCK], 1, target.dtype.element_ty)
    for turn in range(TURNS):
        block = (tl.program_id(0) * TURNS + turn) % blocks
        tl.atomic_add(target + block * BLOCK + tl.arange(0, BLOCK), ones, sem="relaxed")


@triton.jit
def store_one(target: tl.tensor) -> None:
    tl.store(target, 1.0)


def rates(device: torch.device) -> Iterator[tuple[str, float, str]]:
    """Each rate's name, value and unit."""
    is_gpu = device.type == "cuda"
    programs, turns, cached_bytes = (4096, 64, CACHED_BYTES) if is_gpu else (4, 2, 16 * BLOCK)
    numbers = programs * turns * BLOCK  # that a launch reads or adds to: a GiB of floats on a GPU

    def seconds(call: timing.Call) -> float:
        return timing.quartiles({"": call}, device, 0.2 * is_gpu)[""][1]

    def reading(size: int) -> float:
        source, sums = (
            torch.randint(1, 8, (size,), device=device).float(),
            torch.zeros(programs, device=device),
        )

        def call() -> None:
            read_blocks[(programs,)](source, sums, size // BLOCK, turns, BLOCK)

        call()
        expect(sums.double().sum(), source.double().sum().item() * (numbers // size))
        return seconds(call)

    def adding(size: int, dtype: torch.dtype) -> float:
        target = torch.zeros(size, dtype=dtype, device=device)

        def call() -> None:
            add_to_blocks[(programs,)](target, size // BLOCK, turns, BLOCK)

        call()
        expect(target, numbers // size)
        return seconds(call)

    yield "reads from memory", 4 * numbers / reading(numbers) / 1e9, "GB/s"
    yield "reads from L2", 4 * numbers / reading(cached_bytes // 4) / 1e9, "GB/s"
    for dtype in (torch.float32, torch.int64):
        name, width = str(dtype).removeprefix("torch."), dtype.itemsize
        yield (
            f"{name} atomics in L2",
            width * numbers / adding(cached_bytes // width, dtype) / 1e9,
            "GB/s",
        )
        yield (
            f"{name} atomics on the same addresses",
            adding(BLOCK, dtype) / (programs * turns) * 1e9,
            "ns each",
        )
    flag = torch.zeros(1, device=device)
    yield "a launch from Python", seconds(lambda: store_one[(1,)](flag)) * 1e6, "µs"
    expect(flag, 1)
    if is_gpu:
        replay = timing.as_cuda_graph(
            lambda: [store_one[(1,)](flag) for _ in range(LAUNCHES_IN_GRAPH)]
        )
        yield "a launch in a CUDA graph", seconds(replay) / LAUNCHES_IN_GRAPH * 1e6, "µs"


def expect(got: Tensor, right: float) -> None:
    if not (got == right).all():
        raise ArithmeticError(
            f"a kernel gave {got} in place of {right}, so its time would mean nothing"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rehearse", action="store_true", help=rehearsal.HELP)
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU")
    for rate, value, unit in rates(rehearsal.pick_device(options.rehearse)):
        row = {"rate": rate, "value": None if options.rehearse else value, "unit": unit}
        rehearsal.record(options.out / "rates.csv", [row], options.rehearse, ["rate"])
        print(row, flush=True)
