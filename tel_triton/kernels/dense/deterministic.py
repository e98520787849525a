"""How a deterministic backward cuts a tier into rounds, so that no two programs write one address.

A *round* is one launch of the backward kernel, over some blocks and some tiles of rows.

- Each block stores its own part of grad_x for the round's rows. After the round, the parts are
  added in a fixed order.
- Each program adds to its own copy of its block's weight gradients. After a block's last round, the
  copies are added in a fixed order.

Parts and copies take memory, so a round is as large as the workspace allows. Of the sizes that
fit, a rough model of the time picks one.
"""

from functools import lru_cache
from typing import NamedTuple

from ..runtime.jit import cdiv

# The model's constants are guesses from counts, and decide only the speed. The overheads of a
# launch and of a program are in units of one tile's time.
LAUNCH_COST = 2
PROGRAM_COST = 1
# The fraction of the rows that a typical row list has.
LISTED_FRACTION = 0.25


class RoundSize(NamedTuple):
    """The size of a round.

    Attributes:
        blocks: The blocks in a round.
        tiles: The tiles of rows in a round, a power of 2.
        program_tiles: The tiles that one program takes, a power of 2.
    """

    blocks: int
    tiles: int
    program_tiles: int


class TierWork(NamedTuple):
    """What the rounds of one tier must cover, and the memory that they need.

    Attributes:
        blocks: The tier's blocks.
        tiles: The tiles of rows.
        part_bytes: The size of one block's part of one tile of grad_x.
        copy_bytes: The size of one program's copy of the weights' gradients.
        has_lists: Whether to expect row lists, and so fewer rows than all.
    """

    blocks: int
    tiles: int
    part_bytes: int
    copy_bytes: int
    has_lists: bool


@lru_cache(maxsize=1024)
def best_round(
    work: TierWork, free_bytes: int, resident_programs: int, max_program_tiles: int
) -> RoundSize:
    """Choose the size of a tier's rounds.

    Args:
        work: The tier.
        free_bytes: The memory that parts and copies may take.
        resident_programs: How many programs the GPU runs at a time.
        max_program_tiles: The most tiles that a program may take.

    Returns:
        The size that should be fastest of those that fit, or the smallest if none does.
    """
    sizes = []
    # The last of these is the first power of 2 that covers all the tiles.
    for tiles in _powers_of_2(up_to=2 * work.tiles - 1):
        for program_tiles in _powers_of_2(up_to=min(tiles, max_program_tiles)):
            block_bytes = tiles * work.part_bytes + tiles // program_tiles * work.copy_bytes
            most_blocks = free_bytes // max(1, block_bytes)
            if most_blocks > 0:
                # Spread the blocks evenly over the fewest sets.
                block_sets = cdiv(work.blocks, most_blocks)
                sizes.append(RoundSize(cdiv(work.blocks, block_sets), tiles, program_tiles))
    if not sizes:
        return RoundSize(blocks=1, tiles=1, program_tiles=1)
    return min(sizes, key=lambda size: _estimated_time(size, work, resident_programs))


def _estimated_time(size: RoundSize, work: TierWork, resident_programs: int) -> float:
    """For the whole tier, in units of one tile's time."""
    programs = size.blocks * size.tiles // size.program_tiles
    waves = cdiv(programs, resident_programs)
    typical_tiles = size.program_tiles * LISTED_FRACTION if work.has_lists else size.program_tiles
    # Some list may have every row, so a round lasts at least as long as one full program.
    round_time = LAUNCH_COST + max(waves * (typical_tiles + PROGRAM_COST), size.program_tiles)
    # Each set of blocks goes through all the rows, and then its copies are added up.
    set_time = cdiv(work.tiles, size.tiles) * round_time + LAUNCH_COST + waves
    return cdiv(work.blocks, size.blocks) * set_time


def _powers_of_2(up_to: int) -> list[int]:
    return [1 << exponent for exponent in range(up_to.bit_length())]
