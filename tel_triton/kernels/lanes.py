"""Vector operations for the sparse walk, between each lane's `own` row and an `other` row that it gathers.

A tuple of narrow chunks, unlike one wide tile, keeps a row within a few threads. A dot product then ends in
one shuffle, with no shared memory and no barrier.
"""

import triton
import triton.language as tl

from .chunks import add, load


@triton.jit
def dot(
    held: tl.tuple, own: tl.tensor, other: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """own · other"""
    # Adding 0 rounds the product here. Fused into the sum's first step, it would give a lane's threads different
    # logits, and at the band's edge they would take different branches.
    total = 0.0 + (held[0] if len(held) > 0 else load(own, live, 0, WIDTH, CHUNK)) * load(other, live, 0, WIDTH, CHUNK)
    for i in tl.static_range(1, len(held)):
        total += held[i] * load(other, live, i * CHUNK, WIDTH, CHUNK)
    for start in tl.range((len(held) if len(held) > 0 else 1) * CHUNK, WIDTH, CHUNK, loop_unroll_factor=2):
        total += load(own, live, start, WIDTH, CHUNK) * load(other, live, start, WIDTH, CHUNK)
    return tl.sum(total, 1)


@triton.jit
def gather_add(
    held: tl.tuple, own: tl.tensor, scale: tl.tensor, other: tl.tensor, live: tl.tensor,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, ATOMIC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """own += scale · other. Returns the new held chunks. Lanes that are not live need a finite scale."""
    sums = ()
    for i in tl.static_range(len(held)):
        sums = sums + (held[i] + scale[:, None] * load(other, live, i * CHUNK, WIDTH, CHUNK),)
    for start in range(len(held) * CHUNK, WIDTH, CHUNK):
        add(own, live, start, scale[:, None] * load(other, live, start, WIDTH, CHUNK), WIDTH, ATOMIC)
    return sums


@triton.jit
def scatter_add(
    other: tl.tensor, scale: tl.tensor, held: tl.tuple, own: tl.tensor, live: tl.tensor,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, ATOMIC: tl.constexpr,
) -> None:  # fmt: skip
    """other += scale · own"""
    for i in tl.static_range(len(held)):
        add(other, live, i * CHUNK, scale[:, None] * held[i], WIDTH, ATOMIC)
    for start in range(len(held) * CHUNK, WIDTH, CHUNK):
        add(other, live, start, scale[:, None] * load(own, live, start, WIDTH, CHUNK), WIDTH, ATOMIC)
