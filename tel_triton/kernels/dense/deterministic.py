"""How a deterministic backward shares out a tier of blocks among launches, so that no two programs write one address.

In a turn, each block stores its share of grad_x for some rows, and those are then added in order. Each of a block's
programs adds to a copy of the block's weights' gradients, and those are added after the block's last turn.
"""

from functools import lru_cache
from typing import NamedTuple

from ..runtime.jit import cdiv

# In units of a tile's time. They are guesses from counts, and decide only the speed.
TURN_COST, PROGRAM_COST, LISTED_SHARE = 2, 1, 0.25


class Turn(NamedTuple):
    blocks: int
    tiles: int  # of rows: a power of 2, as the step is
    step: int  # tiles to a program


class Demand(NamedTuple):
    blocks: int
    tiles: int
    part_bytes: int  # for one block's share of a tile of grad_x
    copy_bytes: int  # for one program
    is_listed: bool


@lru_cache(maxsize=1024)
def best_turn(demand: Demand, room: int, resident: int, max_step: int) -> Turn:
    """Of those that fit the room, with `resident` programs on the card at a time."""

    def cost(turn: Turn) -> float:
        waves = cdiv(turn.blocks * turn.tiles // turn.step, resident)
        typical = turn.step * (LISTED_SHARE if demand.is_listed else 1)
        each = TURN_COST + max(
            waves * (typical + PROGRAM_COST), turn.step
        )  # some list may have every row
        return cdiv(demand.blocks, turn.blocks) * (
            cdiv(demand.tiles, turn.tiles) * each + TURN_COST + waves
        )

    turns = []
    for tiles in _powers(2 * demand.tiles - 1):
        for step in _powers(min(tiles, max_step)):
            if most := room // max(
                1, tiles * demand.part_bytes + tiles // step * demand.copy_bytes
            ):
                turns.append(Turn(cdiv(demand.blocks, cdiv(demand.blocks, most)), tiles, step))
    return min(turns, key=cost, default=Turn(1, 1, 1))


def _powers(most: int) -> list[int]:
    return [1 << exponent for exponent in range(most.bit_length())]
