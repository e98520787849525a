"""A tree as a picture. It grows from left to right, which leaves room for long column names."""

from dataclasses import dataclass, field
from itertools import islice
from textwrap import wrap
from typing import TYPE_CHECKING, Any, Unpack

from torch import Tensor

from .leaves import describe_leaf, describe_rows, observed_targets
from .reading import Names, Readable, Reading, check_max_terms, read
from .rules import describe_routing, describe_split, percent
from .structure import Leaf, Node, leaves_of, left_share, unpack

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_LEAVES = 64  # a taller picture cannot be read
WRAP = 34  # characters
GLUE = "\N{NO-BREAK SPACE}"
FONT, LINE, PADDING, ROW_GAP, COLUMN_GAP = 9, 12, 6, 8, 62  # points


@dataclass
class _Box:
    lines: list[tuple[str, bool]]  # each with whether it is a side note
    level: int
    rows: float  # its share of all rows
    degree: float | None  # the highlighted row's membership
    tint: tuple[int, float] = (0, 0.0)  # a colour of the palette, and its strength
    children: list["_Box"] = field(default_factory=list)
    middle: float = 0.0

    @property
    def height(self) -> float:
        return LINE * len(self.lines) + 2 * PADDING

    def family(self) -> list["_Box"]:
        return [self, *(box for child in self.children for box in child.family())]


def plot_tree(
    model: Readable,
    x: Any = None,
    y: Any = None,
    *,
    tree: int = 0,
    row: Any = None,
    max_terms: int | None = 3,
    ax: "Axes | None" = None,
    **names: Unpack[Names],
) -> "Axes":
    """Draw what `export_text` writes of one tree. Branches are as thick as their share of the rows.

    With `row`, they are as thick as that row's membership, and those that it does not take are faded.
    A new figure is sized to the tree; on a given `ax`, the text is scaled to fit.
    """
    check_max_terms(max_terms)
    reading = read(
        model
    )  # without the rows, so that a refusal does not wait for them to be counted
    reading.check_tree(tree)
    root = unpack(reading.layer, tree)
    if any(islice(leaves_of(root), MOST_LEAVES, None)):
        raise ValueError(
            f"a picture holds at most {MOST_LEAVES} leaves, and tree {tree} has more; prune it, or use export_text"
        )
    reading = read(model, x, y, **names)
    box = _boxes(
        reading, tree, root, None if row is None else reading.read_row(row).inputs, max_terms
    )
    key = describe_routing(reading)
    if reading.layer.num_trees > 1:
        key = f"Tree {tree} of {reading.layer.num_trees}. {key}"
    if row is not None:
        key += " Percentages on branches are the given row's membership."
    return _draw(box, key, ax)


def _boxes(
    reading: Reading, tree: int, root: Node, inputs: Tensor | None, max_terms: int | None
) -> _Box:
    census = reading.census
    values = [leaf.value[0].item() for leaf in leaves_of(root)]

    def tint(leaf: Leaf) -> tuple[int, float]:
        is_alone = reading.logits and reading.layer.num_trees == 1
        shares = (
            reading.probabilities(leaf.value) if is_alone else observed_targets(reading, tree, leaf)
        )
        if reading.classes and shares is not None:
            return int(shares.argmax()), (shares.max() - shares.mean()).item() / (
                1 - 1 / max(2, len(shares))
            )
        if reading.classes or len(leaf.value) > 1 or max(values) == min(values):
            return 0, 0.0
        return 0, (leaf.value.item() - min(values)) / (max(values) - min(values))

    def build(node: Node, level: int, degree: float | None) -> _Box:
        rows = census.rows(tree, node) / census.rows(tree, root) if census else 0.0
        if isinstance(node, Leaf):
            prediction, *notes = describe_leaf(reading, tree, node)
            notes = [f"leaf {node.index}" + "".join(f", {note}" for note in notes[:1]), *notes[1:]]
            return _Box(_wrapped([prediction], notes), level, rows, degree, tint(node))
        rule = describe_split(reading, node, max_terms)
        condition = [*rule.subject, f"{rule.relation} {rule.bound}"]
        notes = [*rule.notes, *([describe_rows(census.rows(tree, node))] if census else [])]
        lines = _wrapped(
            [" ".join(condition)] if len(" ".join(condition)) <= WRAP else condition, notes
        )
        left = right = None
        if inputs is not None and degree is not None:
            share = left_share(reading.layer, node.weight @ inputs + node.bias).item()
            left, right = degree * share, degree * (1 - share)
        children = [build(node.left, level + 1, left), build(node.right, level + 1, right)]
        return _Box(lines, level, rows, degree, children=children)

    return build(root, 0, None if inputs is None else 1.0)


def _wrapped(lines: list[str], notes: list[str]) -> list[tuple[str, bool]]:
    groups = (lines, False), (notes, True)
    return [(part, is_note) for group, is_note in groups for line in group for part in _wrap(line)]


def _wrap(line: str) -> list[str]:
    """Break at commas where that is enough, so that a number stays beside its name."""
    clauses = [c.replace(" ", GLUE) if len(c) < WRAP else c for c in line.split(", ")]
    return [
        part.replace(GLUE, " ") for part in wrap(", ".join(clauses), WRAP, break_on_hyphens=False)
    ]


def _stack(box: _Box, top: float) -> float:
    """Place a subtree below `top`, and return its lower edge."""
    bottom = top
    for child in box.children:
        bottom = _stack(child, bottom)
    box.middle = (
        sum(child.middle for child in box.children) / 2 if box.children else top + box.height / 2
    )
    if (overhang := top + box.height / 2 - box.middle) > 0:
        bottom += overhang
        for member in box.family():
            member.middle += overhang
    return max(bottom, box.middle + box.height / 2 + ROW_GAP)


def _draw(root: _Box, key: str, ax: "Axes | None") -> "Axes":
    from matplotlib import pyplot  # importing it takes half a second, which text does not need
    from matplotlib.colors import to_rgb
    from matplotlib.font_manager import FontProperties
    from matplotlib.patches import FancyBboxPatch
    from matplotlib.textpath import text_to_path

    from ..plot_style import COLORS, GREY

    def measure(text: str) -> float:
        """With room to spare, since small text is drawn in whole pixels."""
        return (
            1.08
            * text_to_path.get_text_width_height_descent(text, FontProperties(size=FONT), False)[0]
        )

    boxes = root.family()
    widths = [
        2 * PADDING
        + max(measure(line) for box in boxes if box.level == level for line, _ in box.lines)
        for level in range(1 + max(box.level for box in boxes))
    ]
    starts = [PADDING + sum(widths[:level]) + level * COLUMN_GAP for level in range(len(widths))]
    width = max(starts[-1] + widths[-1], PADDING + measure(key)) + PADDING
    height = _stack(root, PADDING) + LINE + PADDING
    if ax is None:
        ax = pyplot.figure(figsize=(width / 72, height / 72), layout="none").add_axes((0, 0, 1, 1))
    scale = min(ax.bbox.width / width, ax.bbox.height / height) * 72 / ax.figure.dpi
    ax.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
    ax.set_axis_off()

    def write(
        x: float, y: float, text: str, is_note: bool, alpha: float = 1.0, ha: str = "left"
    ) -> None:
        color = GREY if is_note else "black"
        ax.text(
            x,
            y,
            text,
            size=FONT * scale,
            color=color,
            alpha=alpha,
            ha=ha,
            va="center",
            parse_math=False,
        )

    for box in boxes:
        left, top, alpha = (
            starts[box.level],
            box.middle - box.height / 2,
            0.4 if box.degree == 0 else 1.0,
        )
        color, strength = box.tint
        fill = [
            1 - 0.35 * alpha * strength * (1 - channel)
            for channel in to_rgb(COLORS[color % len(COLORS)])
        ]
        frame = FancyBboxPatch(
            (left, top), widths[box.level], box.height, "round,pad=0,rounding_size=4"
        )
        ax.add_patch(frame).set(
            facecolor=fill, edgecolor=(GREY, alpha), linewidth=0.8 * scale, zorder=2.5
        )
        for index, (line, is_note) in enumerate(box.lines):
            write(left + PADDING, top + PADDING + LINE * (index + 0.5), line, is_note, alpha)
        for child, answer in zip(box.children, ("yes", "no"), strict=False):
            start, end = left + widths[box.level], starts[child.level]
            thickness = 0.7 + 4 * (child.rows if child.degree is None else child.degree)
            path = (
                [start, start + 10, start + 10, end],
                [box.middle, box.middle, child.middle, child.middle],
            )
            shade = "#CCCCCC" if child.degree == 0 else GREY
            ax.plot(
                *path,
                color=shade,
                lw=thickness * scale,
                solid_capstyle="butt",
                zorder=1 + thickness / 10,
            )
            label = f"{answer} {percent(child.degree)}" if child.degree else answer
            write(
                end - 3, child.middle - 9, label, False, 0.4 if child.degree == 0 else 1.0, "right"
            )
    write(PADDING, height - PADDING - LINE / 2, key, True)
    return ax
