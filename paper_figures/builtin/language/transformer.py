"""A transformer's loss against its training time, and against the leaves that its trees reach."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from paper_figures.common import (
    LOOKS,
    WIDTH,
    finish,
    look,
    mean_and_error,
    panels,
    points_with_bars,
    signed,
    split_by,
)

# Each kind of block, and its key in `LOOKS`.
KINDS = {"trees": "trees", "mlp": "gelu_mlp", "swiglu": "swiglu"}
COMPARISONS = ("steps", "seconds")
RIVALS = ("mlp", "swiglu")
LOSS_LABEL = "Test loss (nats per byte)"
# The usual feed-forward block has two matrices, of 4 · width² numbers each.
USUAL_PARAMETERS_PER_SQUARED_WIDTH = 8


def draw(frame: pd.DataFrame) -> Figure:
    """Loss against time, and below it each block's loss at equal steps and at the longest time."""
    runs = _compared_runs(frame)
    figure = Figure(figsize=(WIDTH, 6.4))
    # As subfigures, the top does not inherit the margin that the blocks' names take below.
    grid = figure.add_gridspec(2, 1)
    top = figure.add_subfigure(grid[0])
    bottom = figure.add_subfigure(grid[1])
    _draw_curves(top.subplots(), runs)

    names = list(runs.name.unique())
    for axes, comparison in zip(bottom.subplots(1, 2, sharey=True), COMPARISONS, strict=True):
        compared = runs[runs.comparison == comparison]
        _draw_losses(axes, compared[compared.length == compared.length.max()], names)
    footnote = (
        "Each point ends a schedule of its own. A line is one block, and a lone point is one that "
        f"ran only at equal steps. {_setup(frame)}"
    )
    return finish(figure, footnote, frame.seed)


def draw_details(frame: pd.DataFrame) -> Figure:
    """Loss and a step's time against the leaves reached, at equal steps, beside the rivals'."""
    frame = _annotated(frame)
    trees = frame[frame.comparison == "leaves"]
    figure, (row,) = panels(1, 2, height=3.6)
    # The rivals are those nearest in parameters to the usual block, and to the trees.
    parameters_by_line = {
        "solid": USUAL_PARAMETERS_PER_SQUARED_WIDTH * trees.width.iloc[0] ** 2,
        "dashed": trees.block_parameters.iloc[0],
    }
    rivals: dict[str, tuple[pd.DataFrame, dict]] = {}
    for kind in RIVALS:
        runs = frame[(frame.comparison == "steps") & (frame.block == kind)]
        for line, parameters in parameters_by_line.items():
            name = runs.name[(runs.block_parameters - parameters).abs().idxmin()]
            style = {"color": LOOKS[KINDS[kind]].color, "linestyle": line, "linewidth": 1}
            rivals.setdefault(name, (runs[runs.name == name], style))

    for axes, column in zip(row, ("test_loss", "step_ms"), strict=True):
        style = look("trees") | {"label": _trees_name(trees.iloc[0])}
        points_with_bars(axes, trees, "target_leaves", "reached_leaves", column, **style)
        for name, (runs, style) in rivals.items():
            axes.axhline(runs[column].mean(), label=name, **style)
        axes.set(xlabel="Leaves reached in a tree", xscale="log")
        axes.set_xticks(trees.target_leaves.unique())
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    row[0].set_ylabel(LOSS_LABEL)
    row[1].set(ylabel="Time of a step (ms)", ylim=(0, None))
    return finish(figure, f"Each run takes {trees.allowed.iloc[0]}. {_setup(frame)}", frame.seed)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Every block's losses, and the best trees against the best of each rival."""
    return {"transformer": _all_blocks(frame), "transformer_summary": _best_blocks(frame)}


def _all_blocks(frame: pd.DataFrame) -> pd.DataFrame:
    searches = _annotated(frame).query("comparison == 'tuning'")
    rows = []
    for name, runs in split_by(_compared_runs(frame), "name").items():
        row = {
            "Block": name,
            "Parameters": f"{runs.block_parameters.iloc[0]:,}",
            "Step, ms": f"{runs[runs.comparison == 'steps'].step_ms.mean():.1f}",
        }
        for allowed, seeds in split_by(runs, "allowed").items():
            row[f"Loss, {allowed}"] = mean_and_error(seeds.test_loss)
        rates = []
        for unit, tuned in split_by(runs, "length_unit").items():
            search = searches[(searches.name == name) & (searches.length_unit == unit)]
            rates.append(_rate_in_words(tuned.learning_rate.iloc[0], search.learning_rate))
        rows.append(row | {"Learning rates": ", ".join(rates)})
    table = pd.DataFrame(rows)
    # The first block may lack the columns for equal time, which would then come after the rates.
    table["Learning rates"] = table.pop("Learning rates")
    return table


def _best_blocks(frame: pd.DataFrame) -> pd.DataFrame:
    """The best of a kind is chosen on validation text. Differences are paired by seed."""
    rows = []
    for allowed, runs in split_by(_compared_runs(frame), "allowed").items():
        validation = runs.groupby(["block", "name"]).validation_loss.mean()
        test = runs.pivot(index="seed", columns="name", values="test_loss")
        trees = validation["trees"].idxmin()
        row = {"Each run": allowed, "Best trees": trees}
        for kind in RIVALS:
            rival = validation[kind].idxmin()
            gap = test[trees] - test[rival]
            title = f"Their loss less the best {LOOKS[KINDS[kind]].label}'s"
            row[title] = f"{signed(gap.mean(), '.3f')} ± {gap.sem():.3f} ({rival})"
        rows.append(row)
    return pd.DataFrame(rows)


def _rate_in_words(rate: float, tried: pd.Series) -> str:
    return f"{rate:g}" if tried.min() < rate < tried.max() else f"{rate:g} (at an edge)"


def _draw_curves(axes: Axes, runs: pd.DataFrame) -> None:
    """Each block's loss against its time. A block that ran only at equal steps is a lone point."""
    for block_runs in split_by(runs, "name").values():
        style = look(KINDS[block_runs.block.iloc[0]])
        _, labels = axes.get_legend_handles_labels()
        if style["label"] in labels:
            del style["label"]
        means = block_runs.groupby("allowed")[["seconds", "test_loss"]].mean()
        means = means.sort_values("seconds")
        axes.plot(means.seconds, means.test_loss, linewidth=0.8, **style)
    axes.set(xlabel="Training time (s)", ylabel=LOSS_LABEL, xscale="log")
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 3, 5)), major_formatter="{x:g}", minor_formatter=""
    )


def _draw_losses(axes: Axes, runs: pd.DataFrame, names: list[str]) -> None:
    """A point with an error bar for each block, on the line of its name."""
    for name, seeds in split_by(runs, "name").items():
        losses = seeds.test_loss
        style = look(KINDS[seeds.block.iloc[0]])
        axes.errorbar(losses.mean(), names.index(name), xerr=losses.sem(), elinewidth=0.8, **style)
    axes.set_yticks(range(len(names)), names)
    axes.set(title=runs.allowed.iloc[0], xlabel="Test loss", ylim=(len(names) - 0.5, -0.5))
    axes.locator_params("x", nbins=4, steps=[1, 2, 5, 10])


def _compared_runs(frame: pd.DataFrame) -> pd.DataFrame:
    """The runs at equal steps and at equal time, by kind of block, size and length."""
    runs = _annotated(frame[frame.comparison.isin(COMPARISONS)])
    runs = runs.assign(order=runs.block.map(list(KINDS).index))
    columns = ["comparison", "order", "block_parameters", "length"]
    return runs.sort_values(columns, ascending=[False, True, True, True])


def _annotated(frame: pd.DataFrame) -> pd.DataFrame:
    """Add each run's block and length in words, and the time of its steps."""
    units = frame.length_unit.replace("seconds", "s")
    return frame.assign(
        name=frame.apply(_block_name, axis="columns"),
        allowed=frame.length.map("{:g} ".format) + units,
        step_ms=1000 * frame.seconds / frame.steps,
    )


def _block_name(run: pd.Series) -> str:
    if run.block == "trees":
        return f"{_trees_name(run)}, {run.target_leaves:g} leaves"
    return f"{LOOKS[KINDS[run.block]].label} {run.units:g}"


def _trees_name(run: pd.Series) -> str:
    return f"{run.num_trees:g} trees of depth {run.depth:g}"


def _setup(frame: pd.DataFrame) -> str:
    run = frame.iloc[0]
    return f"{run.layers} layers of width {run.width}, on {run.dataset}. {run.device}."
