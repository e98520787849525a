"""What `tel-triton speed` shows when it ends: its printed tables and its saved figures."""

from pathlib import Path

import pandas as pd

from . import results, speed_figure
from .cli import files
from .methods import EIGHT_CALLS
from .speed_figure import POINT_COLUMNS

MODEL_COLUMNS = ["leaves", "test_accuracy", "test_r2"]
STATUS_COLUMNS = [*POINT_COLUMNS, "method", "status", "error", *MODEL_COLUMNS, "reason"]
EIGHT_CALLS_TITLE = "Each of eight eager calls under one backward(), as in a model"
DPI = 200
MAIN_FIGURE = "speed.png"
DETAILS_FIGURE = "speed_details.png"


def present(frame: pd.DataFrame, path: Path) -> None:
    """Print the results, and if any were timed, save their figures.

    Args:
        frame: The results.
        path: The file that they have been written to. The figures go beside it.
    """
    written = [path]
    untimed = frame
    if "median_ms" in frame:
        print(_times_table(frame))
        written += save_figures(frame, path.parent)
        untimed = frame[frame.status != "ok"].drop(columns=MODEL_COLUMNS, errors="ignore")
    if len(untimed):
        statuses = untimed.filter(STATUS_COLUMNS).dropna(axis=1, how="all")
        print(statuses.to_string(index=False, na_rep="", float_format="{:.3g}".format))
    print("Wrote", ", ".join(map(str, written)))


def save_figures(frame: pd.DataFrame, folder: Path) -> list[Path]:
    """Draw speed.png and speed_details.png from the results, and return their paths in `folder`."""
    frame = results.for_matplotlib(frame)
    with files.drafting(folder) as drafts:
        speed_figure.draw(frame).savefig(drafts / MAIN_FIGURE, dpi=DPI)
        speed_figure.draw_details(frame).savefig(drafts / DETAILS_FIGURE, dpi=DPI)
    return [folder / MAIN_FIGURE, folder / DETAILS_FIGURE]


def _times_table(frame: pd.DataFrame) -> str:
    """A table for each mode, with a line for each point: its leaves, and the times of each step.

    The eight calls have a table of their own, since the eager one is wide enough.
    """
    cells = speed_figure.compared(frame)
    cells = cells.rename(columns={"median_ms": "ms", "baseline_ms": "dense_ms"})
    sparse_grad = speed_figure.sparse_grad_cells(frame).set_index(POINT_COLUMNS)

    titles = (
        cells["mode"].map(speed_figure.MODES).mask(cells.step == EIGHT_CALLS, EIGHT_CALLS_TITLE)
    )

    lines = []
    for title, rows in cells.groupby(titles, sort=False):
        table = rows.pivot(
            index=POINT_COLUMNS, columns="step", values=["ms", "dense_ms", "speed_up", "mlp_ms"]
        )
        if title == speed_figure.MODES["eager"] and len(sparse_grad):
            table["sparse_ms", "training_step"] = sparse_grad.median_ms
        by_step = table.swaplevel(axis=1).sort_index(axis=1, level=0, sort_remaining=False)
        by_step.insert(0, ("leaves", "reached"), rows.groupby(POINT_COLUMNS).leaves.first())
        lines.append(f"{title}:")
        lines.append(by_step.to_string(na_rep="-", float_format="{:,.2f}".format))
        lines.append("")
    return "\n".join(lines)
