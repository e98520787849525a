"""The layout of a program's tracks, and of the masses that backward keeps beside them.

A program has a track for each of its rows. They are interleaved, as [capacity, rows, 2] words. A
word is an int32, or an int64 if the sums are float64, and a float is stored by its bits. Each row
fills its track from both ends:

    slot                 record
    0                    (leaves, forks): how many of each follow
    1                    (start, stop): the leaves that this leg covers, reached or not
    2 + i                leaf i: (its number, its probability)
    capacity - 1 - j     fork j: (the number of its split, its logit)

Leaves and splits are numbered from the first tree of the program's group.

The masses are [capacity, rows] floats. They are apart from the tracks because backward may run more
than once, and so must leave the tape as it was.

    slot                 value
    0 to 2 · depth - 1   masses that the fold carries between legs: two slots for each height
    2 · depth + i        the mass of leaf i
    capacity - 1 - j     the gradient of fork j's logit
"""

import triton
import triton.language as tl

RECORD_WORDS = tl.constexpr(2)
COUNTS_SLOT = tl.constexpr(0)
RANGE_SLOT = tl.constexpr(1)
HEADER_SLOTS = tl.constexpr(2)


@triton.jit
def tracks_of_program(tracks_ptr: tl.tensor, capacity: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Return the start of this program's tracks. Each program's follow the previous one's."""
    return tracks_ptr + tl.program_id(0) * capacity * (RECORD_WORDS * ROWS)


@triton.jit
def leaf_slot(i: tl.tensor) -> tl.tensor:
    """Return the slot of a row's leaf i."""
    return i + HEADER_SLOTS


@triton.jit
def fork_slot(j: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """Return the slot of a row's fork j, in its track and among the masses."""
    return capacity - 1 - j


@triton.jit
def record_at(track_ptr: tl.tensor, slot: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Return the address of a slot, given the address of slot 0 in the same track."""
    return track_ptr + slot * (RECORD_WORDS * ROWS)


@triton.jit
def write_record(
    record_ptr: tl.tensor, number: tl.tensor, value: tl.tensor, mask: tl.tensor
) -> None:
    """Write (number, value) at each address, in one store. The value may be a float."""
    WORD: tl.constexpr = record_ptr.dtype.element_ty
    record = tl.join(number.to(WORD), value.to(WORD, bitcast=value.dtype.is_floating()))
    tl.store(record_ptr[:, None] + tl.arange(0, RECORD_WORDS)[None, :], record, mask[:, None])


@triton.jit
def read_record(tracks_ptr: tl.tensor, slot: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return both words of a slot of each row, as two [rows] tensors, with zeros where masked."""
    ROWS: tl.constexpr = mask.shape[0]
    record_ptr = tracks_ptr + (slot * ROWS + tl.arange(0, ROWS)) * RECORD_WORDS
    word_ptr = record_ptr[:, None] + tl.arange(0, RECORD_WORDS)[None, :]
    return tl.split(tl.load(word_ptr, mask[:, None], 0))


@triton.jit
def _read_header(tracks_ptr: tl.tensor, SLOT: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    record_ptr = tracks_ptr + (tl.arange(0, ROWS) + SLOT * ROWS) * RECORD_WORDS
    return tl.load(record_ptr).to(tl.int32), tl.load(record_ptr + 1).to(tl.int32)


@triton.jit
def read_counts(tracks_ptr: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Return how many leaves and how many forks each row has in its track, as [ROWS] each."""
    return _read_header(tracks_ptr, COUNTS_SLOT, ROWS)


@triton.jit
def read_range(tracks_ptr: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Return the start and the stop of the leaves that the leg covers, as [ROWS] each."""
    return _read_header(tracks_ptr, RANGE_SLOT, ROWS)


@triton.jit
def is_complete(tracks_ptr: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Return whether the tracks of a finished walk hold all of it, because it took one leg."""
    start, _ = read_range(tracks_ptr, ROWS)
    return tl.max(start) == 0


@triton.jit
def read_leaf(tracks_ptr: tl.tensor, i: tl.tensor, mask: tl.tensor, SUM: tl.constexpr) -> tl.tuple:
    """Return the number and the probability of each row's leaf i, with zeros where masked."""
    number, bits = read_record(tracks_ptr, leaf_slot(i), mask)
    return number.to(tl.int32), bits.to(SUM, bitcast=True)


@triton.jit
def read_fork_gradient(
    tracks_ptr: tl.tensor, mass_ptr: tl.tensor, capacity: tl.tensor, j: tl.tensor, mask: tl.tensor
) -> tl.tuple:
    """Return the split of each row's fork j, and the gradient that the fold found for its logit.

    Where masked, they are -1 and 0.
    """
    ROWS: tl.constexpr = mask.shape[0]
    row = tl.arange(0, ROWS)
    slot = fork_slot(j, capacity)
    split = tl.load(tracks_ptr + (row + slot * ROWS) * RECORD_WORDS, mask, -1)
    return split.to(tl.int32), tl.load(mass_at(mass_ptr, slot, ROWS), mask, 0)


@triton.jit
def read_node_numbers(
    tracks_ptr: tl.tensor,
    capacity: tl.tensor,
    index: tl.tensor,
    leaves: tl.tensor,
    forks: tl.tensor,
) -> tl.tuple:
    """Read several leaves and forks of each row at once.

    Args:
        index: [count], which of a row's leaves, and which of its forks.
        leaves, forks: [rows], from `read_counts`.

    Returns:
        The numbers of the leaves and of the splits, as [count, rows] each, with -1 past the end.
    """
    ROWS: tl.constexpr = leaves.shape[0]
    track_ptr = tracks_ptr + tl.arange(0, ROWS)[None, :] * RECORD_WORDS
    i = index[:, None]
    leaf = tl.load(record_at(track_ptr, leaf_slot(i), ROWS), i < leaves[None, :], -1)
    split = tl.load(record_at(track_ptr, fork_slot(i, capacity), ROWS), i < forks[None, :], -1)
    return leaf, split


@triton.jit
def mass_at(mass_ptr: tl.tensor, slot: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Return the address of a slot of each row's masses, as [ROWS]."""
    return mass_ptr + tl.arange(0, ROWS) + slot * ROWS


@triton.jit
def leaf_mass_at(
    mass_ptr: tl.tensor, i: tl.tensor, DEPTH: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Return the address of the mass of each row's leaf i, as [ROWS]."""
    return mass_at(mass_ptr, 2 * DEPTH + i, ROWS)
