"""Tensor-core products over rows of any width. See `chunks` for rows, masks and held tuples.

Half-precision inputs are widened and multiplied as TF32, which holds them exactly. Unlike float16, it also
has the range for small probabilities and large gradients.
"""

import triton
import triton.language as tl

from . import chunks


@triton.jit
def _round_to_tf32(value: tl.tensor) -> tl.tensor:
    return ((value.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRODUCTS: tl.constexpr) -> tl.tensor:
    """a @ b + total, from 1, 3 or 4 TF32 products.

    Three are as accurate as float32. Triton's "tf32x3" does the same, with care for infinities that costs a fifth
    more instructions in the forward kernel. The fourth brings in the last bit of a.
    """
    if PRODUCTS == 1:
        return tl.dot(a, b, total, input_precision="tf32")
    else:
        a_high, b_high = _round_to_tf32(a), _round_to_tf32(b)
        a_low, low = a - a_high, tl.dot(a_high, b - b_high, input_precision="tf32")
        if PRODUCTS == 4:
            low = tl.dot(a_low - _round_to_tf32(a_low), b_high, low, input_precision="tf32")
            a_low = _round_to_tf32(a_low)
        low = tl.dot(a_low, b_high, low, input_precision="tf32")
        return total + tl.dot(a_high, b_high, low, input_precision="tf32")  # tensor cores truncate a long sum


@triton.jit
def inner_products(
    a: tl.tensor,
    is_a: tl.tensor,
    b: tl.tensor,
    is_b: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    PRODUCTS: tl.constexpr,
) -> tl.tensor:
    """Of each row in a with each row in b."""
    total = tl.zeros([a.shape[0], b.shape[0]], tl.float32)
    for start in range(0, WIDTH, CHUNK):
        left, right = chunks.load(a, is_a, start, WIDTH, CHUNK), chunks.load(b, is_b, start, WIDTH, CHUNK)
        total = _multiply_add(left, tl.trans(right), total, PRODUCTS)
    return total


@triton.jit
def add_product(
    held: tl.tuple, target: tl.tensor, is_target: tl.tensor, weights: tl.tensor,
    source: tl.tensor, is_source: tl.tensor,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, PRODUCTS: tl.constexpr, ATOMIC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """target += weights @ source. Returns the new held chunks."""
    sums, zeros = (), tl.zeros([target.shape[0], CHUNK], tl.float32)
    for i in tl.static_range(len(held)):
        chunk = chunks.load(source, is_source, i * CHUNK, WIDTH, CHUNK)
        sums = sums + (_multiply_add(weights, chunk, held[i], PRODUCTS),)
    for start in range(len(held) * CHUNK, WIDTH, CHUNK):
        chunk = chunks.load(source, is_source, start, WIDTH, CHUNK)
        chunks.add(target, is_target, start, _multiply_add(weights, chunk, zeros, PRODUCTS), WIDTH, ATOMIC)
    return sums


@triton.jit
def add_transposed_product(
    held: tl.tuple, target: tl.tensor, is_target: tl.tensor, weights: tl.tensor,
    source: tl.tensor, is_source: tl.tensor,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, PRODUCTS: tl.constexpr, ATOMIC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """target += weights.T @ source, with the held chunks transposed.

    Transposing the weights instead makes the compiler route a second time, in the other layout.
    """
    sums, zeros = (), tl.zeros([CHUNK, target.shape[0]], tl.float32)
    for i in tl.static_range(len(held)):
        chunk = tl.trans(chunks.load(source, is_source, i * CHUNK, WIDTH, CHUNK))
        sums = sums + (_multiply_add(chunk, weights, held[i], PRODUCTS),)
    for start in range(len(held) * CHUNK, WIDTH, CHUNK):
        chunk = tl.trans(chunks.load(source, is_source, start, WIDTH, CHUNK))
        chunks.add(target, is_target, start, tl.trans(_multiply_add(chunk, weights, zeros, PRODUCTS)), WIDTH, ATOMIC)
    return sums


@triton.jit
def flush_transposed(
    held: tl.tuple, target: tl.tensor, is_target: tl.tensor, WIDTH: tl.constexpr, ATOMIC: tl.constexpr
) -> None:
    for i in tl.static_range(len(held)):
        chunks.add(target, is_target, i * held[i].shape[0], tl.trans(held[i]), WIDTH, ATOMIC)
