"""The time of a training run against its AUC, and the best speed-up that costs no AUC.

An *arm* is one way to train, such as "depth 10, rate 0.003, hierarchical leaves, a target of 4". It
has a run for each data set and seed. Among the arms of one depth, or of all:

- The baseline is the logistic arm with the best mean test AUC. Hindsight favours it.
- Each seed chooses a smooth-step arm by its own validation rows, since another seed's include its
  test rows. It takes the fastest that ties with or beats every logistic arm there, or else the one
  with the best AUC.
- That choice costs no AUC if it ties with or beats the baseline on the test rows.
"""

from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from paper_figures.builtin.accuracy.paired import TIE
from paper_figures.common import (
    LOOKS,
    NAVY,
    Look,
    finish,
    line_with_band,
    mean_and_error,
    panels,
    signed,
    span,
    split_by,
)

ARM = ["depth", "method", "learning_rate", "is_hierarchical", "target_leaves"]
PAIR = ["dataset", "seed"]
SPARSE_METHODS = ("smooth_step", "sparse_grad")
NO_TARGET = 0
TARGET_LOOK = Look("Smooth-step, with a target", NAVY, "D")


class Comparison(NamedTuple):
    """Smooth-step runs and the baseline's, each with a line for every data set and seed."""

    runs: pd.DataFrame
    baseline: pd.DataFrame

    @property
    def speed_ups(self) -> pd.Series:
        """For each data set."""
        seconds = self.runs.groupby("dataset").seconds.mean()
        return self.baseline.groupby("dataset").seconds.mean() / seconds

    @property
    def speed_up(self) -> float:
        """The geometric mean over the data sets."""
        return float(np.exp(np.log(self.speed_ups).mean()))

    @property
    def leads(self) -> pd.Series:
        """In test AUC, for each data set and seed."""
        return self.runs.set_index(PAIR).test_auc - self.baseline.set_index(PAIR).test_auc

    @property
    def costs_auc(self) -> bool:
        """Whether the runs trail the baseline by more than a tie."""
        return bool(self.leads.mean() < -TIE)


def draw(frame: pd.DataFrame) -> Figure:
    """Test AUC against time: a panel for each depth, and a point for each arm."""
    frame = _with_arms(frame)
    depths = split_by(frame.sort_values("depth", kind="stable"), "depth")
    rows = ceil(len(depths) / 2)
    figure, grid = panels(rows, 2, 1.5 + 1.7 * rows, sharex=True, sharey=True)
    for axes, (depth, results) in zip(grid.flat, depths.items(), strict=False):
        _draw_arms(axes, results)
        axes.set(title=f"Depth {depth}", xscale="log")
    if len(depths) % 2:
        grid[-1, -1].remove()

    # The last two panels have none below them.
    for axes in figure.axes[-2:]:
        axes.set_xlabel("Seconds for a run")
        axes.tick_params(labelbottom=True)
    for axes in grid[:, 0]:
        axes.set_ylabel("Test AUC")
    _use_plain_ticks(grid[0, 0].xaxis)
    footnote = (
        f"{_setup(frame)} Means over {frame.dataset.nunique()} data sets and "
        f"{frame.seed.nunique()} seeds. Filled marks have hierarchical leaves. The line is the "
        "best logistic run's AUC."
    )
    return finish(figure, footnote)


def draw_details(frame: pd.DataFrame) -> Figure:
    """Time against depth: a row of panels for each rate and kind of leaves."""
    frame = _with_arms(frame)
    # One target is enough to show the trend.
    frame = frame[frame.target_leaves.isin([NO_TARGET, _least_target(frame)])]
    recipes = frame.groupby(["learning_rate", "is_hierarchical"])
    height = 1.3 + 1.5 * len(recipes)
    figure, grid = panels(len(recipes), frame.dataset.nunique(), height, sharex=True, sharey=True)
    for row, ((rate, is_hierarchical), runs) in zip(grid, recipes, strict=True):
        for axes, (dataset, results) in zip(row, split_by(runs, "dataset").items(), strict=True):
            for (method, target), curve in results.groupby(["method", "target_leaves"]):
                style = _look(method, target)
                if target:
                    style["label"] = f"Smooth-step, target {target:g}"
                line_with_band(axes, curve, "depth", "seconds", **style)
            title = dataset if axes in grid[0] else ""
            axes.set(title=title, xticks=frame.depth.unique(), yscale="log")
        row[0].set_ylabel(f"Seconds at {rate:g},\n{_leaves(is_hierarchical)}")

    for axes in grid[-1]:
        axes.set_xlabel("Tree depth")
    _use_plain_ticks(grid[0, 0].yaxis)
    footnote = f"{_setup(frame)} A row of panels has one learning rate and one kind of leaves."
    return finish(figure, footnote, frame.seed)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Every arm's time and AUC, the speed-ups at each depth, and the best that costs no AUC."""
    frame = _with_arms(frame)
    depth_title = f"Depth, on {frame.device[0]}"
    return {
        "training_time": _full_table(frame).rename(columns={"Depth": depth_title}),
        "training_time_summary": _summary(frame).rename(columns={"Depth": depth_title}),
        "training_time_headline": _headline(frame),
    }


# The comparisons.


def _compare(frame: pd.DataFrame) -> Comparison:
    """Each seed's choice among the frame's smooth-step arms, against its baseline."""
    chosen = [_choose(results) for _, results in frame.groupby("seed")]
    return Comparison(pd.concat(chosen), _baseline(frame))


def _baseline(frame: pd.DataFrame) -> pd.DataFrame:
    logistic = frame[frame.method == "logistic"]
    best = logistic.groupby("arm").test_auc.mean().idxmax()
    return logistic[logistic.arm == best]


def _choose(one_seed: pd.DataFrame) -> pd.DataFrame:
    means = one_seed.groupby(["method", "arm"])[["validation_auc", "seconds"]].mean()
    goal = means.validation_auc["logistic"].max() - TIE
    candidates = means.query("method in @SPARSE_METHODS").droplevel("method")
    good_enough = candidates[candidates.validation_auc >= goal]
    chosen = (
        good_enough.seconds.idxmin() if len(good_enough) else candidates.validation_auc.idxmax()
    )
    return one_seed[one_seed.arm == chosen]


# The tables.


def _headline(frame: pd.DataFrame) -> pd.DataFrame:
    """The fastest choice that costs no AUC or, if every one does, the one that costs least."""
    if not _can_choose(frame):
        return pd.DataFrame([{"Against the best logistic run": "not measured"}])
    comparisons = {
        "of the same depth": [_compare(results) for _, results in frame.groupby("depth")],
        "of any depth": [_compare(frame)],
    }
    rows = []
    for scope, candidates in comparisons.items():
        free = [each for each in candidates if not each.costs_auc]
        if free:
            best = max(free, key=lambda each: each.speed_up)
        else:
            best = max(candidates, key=lambda each: each.leads.mean())
        depths = _distinct(best.runs.depth)
        baseline_depth = _distinct(best.baseline.depth)
        rows.append(
            {
                "Against the best logistic run": scope,
                "Best speed-up at no cost in AUC": _speed_up(best) if free else "none",
                "Depth, smooth-step / logistic": f"{depths} / {baseline_depth}",
                "Lead in test AUC": _lead(best),
            }
        )
    return pd.DataFrame(rows)


def _summary(frame: pd.DataFrame) -> pd.DataFrame:
    """At each depth, the chosen arm and the one with the highest rate."""
    rows = []
    for depth, results in frame.groupby("depth"):
        comparisons = [_compare(results)] if _can_choose(frame) else []
        untargeted = results[
            (results.method == "smooth_step") & (results.target_leaves == NO_TARGET)
        ]
        hardening = untargeted[untargeted.learning_rate == untargeted.learning_rate.max()]
        comparisons.append(Comparison(hardening, _baseline(results)))

        for comparison in comparisons:
            runs = comparison.runs
            leaves = runs.groupby("dataset").reached_leaves.mean()
            rows.append(
                {
                    "Depth": str(depth),
                    "Smooth-step run": "high rate" if runs is hardening else "chosen",
                    "Rate": _distinct(runs.learning_rate),
                    "Target": _distinct(runs.target_leaves),
                    "Leaves reached": _range(leaves),
                    "Speed-up": _speed_up(comparison),
                    "Test AUC": f"{runs.test_auc.mean():.3f}",
                    "Lead over logistic": _lead(comparison),
                }
            )
    return pd.DataFrame(rows)


def _full_table(frame: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (depth, method, rate, is_hierarchical, _), runs in frame.groupby(ARM):
        row = {
            "Depth": str(depth),
            "Method": LOOKS[method].label,
            "Rate": f"{rate:g}",
            "Leaves": _leaves(is_hierarchical),
            "Target": _distinct(runs.target_leaves),
            "Leaves reached": _range(runs.groupby("dataset").reached_leaves.mean()),
        }
        for dataset, results in runs.groupby("dataset"):
            row[f"{dataset} (s)"] = mean_and_error(results.seconds, 2)
            row[f"AUC, {dataset}"] = f"{results.test_auc.mean():.3f}"
        row["Mean test AUC"] = f"{runs.test_auc.mean():.3f}"
        rows.append(row)
    return pd.DataFrame(rows)


def _speed_up(comparison: Comparison) -> str:
    return f"{comparison.speed_up:.1f}× ({_range(comparison.speed_ups)})"


def _lead(comparison: Comparison) -> str:
    leads = comparison.leads
    return f"{signed(leads.mean(), '.4f')} ± {leads.sem():.4f}"


def _distinct(values: pd.Series) -> str:
    """The values of a setting, of which each seed may have chosen its own."""
    return ", ".join(f"{value:g}" if value else "none" for value in sorted(set(values)))


def _range(values: pd.Series) -> str:
    return span(f"{values.min():.1f}", f"{values.max():.1f}")


def _leaves(is_hierarchical: bool) -> str:
    return "hierarchical" if is_hierarchical else "plain"


# The figures.


def _draw_arms(axes: Axes, results: pd.DataFrame) -> None:
    axes.axhline(_baseline(results).test_auc.mean(), color=LOOKS["logistic"].color, linewidth=0.8)
    means = results.groupby(ARM)[["seconds", "test_auc"]].mean().reset_index()
    for (method, has_target), arms in means.groupby(["method", means.target_leaves > NO_TARGET]):
        style = _look(method, has_target)
        axes.scatter(
            arms.seconds,
            arms.test_auc,
            s=20,
            label=style["label"],
            marker=style["marker"],
            edgecolors=style["color"],
            facecolors=np.where(arms.is_hierarchical, style["color"], "none"),
        )


def _look(method: str, target: float) -> dict[str, Any]:
    return (TARGET_LOOK if target else LOOKS[method])._asdict()


def _least_target(frame: pd.DataFrame) -> float:
    return frame.target_leaves[frame.target_leaves > NO_TARGET].min()


def _use_plain_ticks(axis: Axis) -> None:
    axis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter="")


def _setup(frame: pd.DataFrame) -> str:
    recipe = f"{frame.trees[0]} trees, {frame.epochs[0]} epochs, batch {frame.batch_size[0]}"
    return f"{frame.device[0]}. {recipe}."


# Reading the files of every release.


def _with_arms(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame, with every column of `ARM` and a number for each arm."""
    # Earlier files lack these columns. That of release 0.1.0 times only the two routings.
    defaults = {"method": frame.routing, "is_hierarchical": False, "target_leaves": NO_TARGET}
    frame = frame.assign(**{name: value for name, value in defaults.items() if name not in frame})
    frame = frame.fillna({"target_leaves": NO_TARGET})
    return frame.assign(arm=frame.groupby(ARM).ngroup())


def _can_choose(frame: pd.DataFrame) -> bool:
    """Files from before `target_leaves` have no validation rows."""
    return "validation_auc" in frame
