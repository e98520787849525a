"""The sizes of the experiment `transformer`, which `--sizes` chooses among.

The usual block of a transformer is an MLP with four times the model's width in units, or a SwiGLU
with as many parameters. Each list of blocks has those two. The full ones also have narrower blocks,
which take more steps in a given time, and wider ones with as many parameters as the trees.
"""

from typing import NamedTuple

from .blocks import MLP, Block, SwiGLU, Trees


class Model(NamedTuple):
    """The transformer around the blocks, and its batches.

    Attributes:
        width: The features of a token.
        heads: Of attention.
        layers: Each has one feed-forward block.
        context: The bytes in a sequence.
        batch_size: The sequences in a batch.
        scored_batches: How many batches give the validation loss, and the test loss.
    """

    width: int
    heads: int
    layers: int
    context: int
    batch_size: int
    scored_batches: int


class Sizes(NamedTuple):
    """What is compared, and for how long.

    Attributes:
        model: The same for every block.
        trees: The main block of trees.
        rivals: The blocks that are compared with it at equal steps and at equal time.
        untimed: Further blocks, which are compared only at equal steps.
        other_targets: Further values of `target_leaves` for `trees`.
        steps: The length of a run at equal steps.
        seconds: The lengths of the runs at equal time. The learning rate is tuned at the first.
        middle_rate: The learning rate around which every search starts.
    """

    model: Model
    trees: Trees
    rivals: tuple[Block, ...]
    untimed: tuple[Block, ...]
    other_targets: tuple[float, ...]
    steps: int
    seconds: tuple[float, ...]
    middle_rate: float

    @property
    def timed_blocks(self) -> tuple[Block, ...]:
        """The blocks that are compared at equal time."""
        return (self.trees, *self.rivals)

    @property
    def blocks(self) -> tuple[Block, ...]:
        """All of them. The slow ones come first, so that several jobs end at about one time."""
        return (*self.untimed, *self.timed_blocks)


CPU = Sizes(
    Model(width=64, heads=4, layers=2, context=64, batch_size=16, scored_batches=48),
    trees=Trees(num_trees=8, depth=8, target_leaves=12),
    rivals=(
        Trees(num_trees=16, depth=6, target_leaves=6),
        *(MLP(units) for units in (128, 256)),
        *(SwiGLU(units) for units in (80, 168, 336)),
    ),
    # At equal steps, the widest blocks take about as long as the longest timed runs.
    untimed=(MLP(2048), SwiGLU(1360), Trees(num_trees=4, depth=6, target_leaves=12)),
    other_targets=(3, 6, 24),
    steps=400,
    seconds=(10, 25),
    middle_rate=0.012,
)

# Enough to check the comparison at equal time on another text.
CPU_BRIEF = CPU._replace(
    rivals=(MLP(256), SwiGLU(168)), untimed=(), other_targets=(), steps=100, seconds=(25,)
)

GPU = Sizes(
    Model(width=256, heads=4, layers=4, context=256, batch_size=32, scored_batches=16),
    trees=Trees(num_trees=8, depth=8, target_leaves=12),
    rivals=(MLP(1024), MLP(2048), SwiGLU(352), SwiGLU(672), SwiGLU(1360)),
    untimed=(),
    other_targets=(4, 32),
    steps=300,
    seconds=(3,),
    middle_rate=0.005,
)

GPU_DEEP = GPU._replace(
    model=GPU.model._replace(width=768, heads=12, layers=2),
    trees=Trees(num_trees=2, depth=12, target_leaves=12),
    rivals=(MLP(3072), SwiGLU(1024), SwiGLU(2048)),
    untimed=(MLP(8192), SwiGLU(5456)),
    middle_rate=0.0025,
)

# Only enough to show that everything runs.
SMOKE = Sizes(
    Model(width=8, heads=2, layers=1, context=8, batch_size=2, scored_batches=2),
    trees=Trees(num_trees=2, depth=3, target_leaves=3),
    rivals=(MLP(16), SwiGLU(8)),
    untimed=(),
    other_targets=(2,),
    steps=3,
    seconds=(0.01,),
    middle_rate=0.04,
)

SIZES = {"cpu": CPU, "cpu-brief": CPU_BRIEF, "gpu": GPU, "gpu-deep": GPU_DEEP, "smoke": SMOKE}
