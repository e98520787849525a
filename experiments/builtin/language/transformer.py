"""Are trees a better feed-forward block for a transformer than an MLP or SwiGLU?

Protocol: the model of examples/transformer.py learns to predict the next byte of a text, with each
block in `sizes.py`, for a fixed number of steps and for some fixed times. Every run has a schedule
of its own, which ends when it does. A block's learning rate is tuned by the first seed's validation
loss, once at the fixed steps and once at the first of the times. Some blocks have as many
parameters as the trees, so equal steps also compare equal parameters.

Columns, with a line for each run in each comparison:
    comparison: "tuning", "steps", "seconds", or "leaves", in which the trees' target varies.
    block: "mlp" or "swiglu", with its `units`, or "trees", with its `num_trees`, `depth`,
        `target_leaves` and `backend`.
    width, heads, layers, context, batch_size, scored_batches: As in `sizes.Model`.
    learning_rate: The peak of the schedule.
    length, length_unit: The "steps" or "seconds" that the run was allowed.
    steps, seconds: What it took, without compilation and warm-up. On a CPU this is processor time.
    epochs: The bytes that it trained on, over those of the training text.
    block_parameters: Of one feed-forward block.
    validation_loss, test_loss: In nats for each byte.
    reached_leaves: The mean for a test token in a tree.
    dataset, dataset_sha256: The text's name, and the hash of its bytes.
"""

from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import inf, isnan

from experiments.run import Results, Row, Run
from experiments.text import Text, standard_library

from .blocks import Block
from .sizes import SIZES, Sizes
from .trial import Length, trial

TUNING_SEED = 0
# Neighbouring learning rates differ by this factor.
RATE_FACTOR = 2
# A search whose best rate is still at an edge after this many gives up.
MAX_RATES = 8


def measure(run: Run) -> Results:
    """Compare the blocks on the run's text, at its budget's sizes or else at its device's."""
    default_sizes = "gpu" if run.device.type == "cuda" else "cpu"
    sizes = SIZES[run.budget.transformer_sizes or default_sizes]
    return compare(run, run.text or standard_library(), sizes)


def compare(run: Run, text: Text, sizes: Sizes) -> Results:
    """Yield the lines of the three comparisons, and of their tuning."""
    # A text that is too short is refused here, and not by each process.
    text.windows(sizes.model.context)
    study = Study(text, sizes)

    in_steps = Length(sizes.steps, "steps")
    rates = yield from study.tune(run, sizes.blocks, in_steps)
    yield from study.repeat(run, "steps", rates, [in_steps])

    targets = sorted({sizes.trees.target_leaves, *sizes.other_targets})
    variants = [replace(sizes.trees, target_leaves=target) for target in targets]
    yield from study.repeat(run, "leaves", dict.fromkeys(variants, rates[sizes.trees]), [in_steps])

    # A faster block takes more steps in a given time, and may then need a lower rate.
    in_seconds = [Length(seconds, "seconds") for seconds in sizes.seconds]
    rates = yield from study.tune(run, sizes.timed_blocks, in_seconds[0])
    yield from study.repeat(run, "seconds", rates, in_seconds)


@dataclass
class Study:
    """The runs on one text at one set of sizes. The journal supplies any that is needed twice."""

    text: Text
    sizes: Sizes

    def tune(
        self, run: Run, blocks: Sequence[Block], length: Length
    ) -> Generator[Row, None, dict[Block, float]]:
        """Yield the lines of each block's search, and return each block's best learning rate."""
        rows = list(run.each(self._search, blocks, [length]))
        yield from rows
        rates = {}
        for block in blocks:
            own_rows = [row for row in rows if _columns(block).items() <= row.items()]
            rates[block] = _best_rate(own_rows)
        return rates

    def repeat(
        self, run: Run, comparison: str, rates: dict[Block, float], lengths: Sequence[Length]
    ) -> Results:
        """Train each block at its learning rate, for each length and from each seed."""

        def task(run: Run, length: Length, block: Block, seed: int) -> Results:
            yield self._train(run, comparison, block, rates[block], length, seed)

        return run.each(task, lengths, rates, range(run.budget.seeds))

    def _search(self, run: Run, block: Block, length: Length) -> list[Row]:
        """Try three learning rates, and then further ones for as long as the best is at an edge."""

        def try_rate(rate: float) -> Row:
            return self._train(run, "tuning", block, rate, length, TUNING_SEED)

        lowest = self.sizes.middle_rate / RATE_FACTOR
        highest = self.sizes.middle_rate * RATE_FACTOR
        rows = [try_rate(rate) for rate in (lowest, self.sizes.middle_rate, highest)]
        while len(rows) < MAX_RATES:
            best = _best_rate(rows)
            if best == lowest:
                lowest /= RATE_FACTOR
                rows.append(try_rate(lowest))
            elif best == highest:
                highest *= RATE_FACTOR
                rows.append(try_rate(highest))
            else:
                break
        return rows

    def _train(
        self, run: Run, comparison: str, block: Block, rate: float, length: Length, seed: int
    ) -> Row:
        """One line of the results."""
        model = self.sizes.model
        row = run.once(
            partial(trial, run.device, self.text, model, block, rate, length, seed),
            **_columns(block),
            **model._asdict(),
            learning_rate=rate,
            length=length.amount,
            length_unit=length.unit,
            dataset_sha256=self.text.sha256,
            seed=seed,
        )
        # These are not settings, so a run serves several comparisons and a renamed file resumes.
        return {"comparison": comparison, "dataset": self.text.name} | row


def _best_rate(rows: list[Row]) -> float:
    """The learning rate with the least validation loss. If all diverged, it is the lowest."""

    def rank(row: Row) -> tuple[float, float]:
        loss = row["validation_loss"]
        return inf if isnan(loss) else loss, row["learning_rate"]

    return min(rows, key=rank)["learning_rate"]


def _columns(block: Block) -> Row:
    return {"block": type(block).__name__.lower()} | asdict(block)
