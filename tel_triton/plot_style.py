"""The colours and style of every figure. Draw inside `with matplotlib.rc_context(STYLE)`."""

from typing import Any

from cycler import cycler

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
ORANGE = "#E69F00"
PURPLE = "#CC79A7"
SKY = "#56B4E9"
GREY = "#555555"
COLORS = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, GREY)

STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "figure.titlesize": 10,
    "font.size": 9,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4,
    # Embed TrueType fonts, since journals refuse Type 3.
    "pdf.fonttype": 42,
    "savefig.dpi": 200,
}
