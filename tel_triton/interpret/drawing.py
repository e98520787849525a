"""A tree as a picture. It grows from left to right, which leaves room for long column names.

Each node becomes a box of text, the boxes are laid out, and then they are painted. Lengths are in
points, and y grows downwards. Matplotlib is imported inside the functions that use it, because
the import takes half a second and text output does not need it.
"""

from dataclasses import dataclass, field
from itertools import islice
from textwrap import wrap
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from torch import Tensor

from .leaves import describe_leaf, describe_rows, observed_targets
from .rules import check_max_terms, describe_routing, describe_split, format_percent
from .structure import Leaf, Node, Split, leaves_of, left_share, unpack
from .view import Model, ModelView, Names, probabilities, view_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A taller picture cannot be read.
MAX_LEAVES = 64
LINE_CHARACTERS = 34
NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"

POINTS_PER_INCH = 72
FONT_SIZE = 9
LINE_HEIGHT = 12
PADDING = 6
VERTICAL_GAP = 8
HORIZONTAL_GAP = 62
# How far a branch runs from its parent before it turns.
BRANCH_STEM = 10
# Small text is drawn in whole pixels, so it can come out wider than it measures.
TEXT_WIDTH_MARGIN = 1.08

# The strongest tint, as a fraction of the palette's colour.
MAX_TINT = 0.35
# For the boxes and branches that the highlighted row does not reach.
FADED_ALPHA = 0.4
FADED_BRANCH_COLOR = "#CCCCCC"


class _Line(NamedTuple):
    text: str
    is_note: bool


class _Tint(NamedTuple):
    color: int = 0  # an index into the palette
    strength: float = 0.0  # from 0 to 1


NO_TINT = _Tint()


@dataclass
class _Box:
    """The picture of one node."""

    lines: list[_Line]
    level: int
    share_of_rows: float
    membership: float | None  # of the highlighted row, if there is one
    tint: _Tint = NO_TINT
    children: list["_Box"] = field(default_factory=list)
    center_y: float = 0.0

    @property
    def height(self) -> float:
        return LINE_HEIGHT * len(self.lines) + 2 * PADDING

    @property
    def alpha(self) -> float:
        return FADED_ALPHA if self.membership == 0 else 1.0

    def subtree(self) -> list["_Box"]:
        boxes = [self]
        for child in self.children:
            boxes += child.subtree()
        return boxes


def plot_tree(
    model: Model,
    x: Any = None,
    y: Any = None,
    *,
    tree: int = 0,
    row: Any = None,
    max_terms: int | None = 3,
    ax: "Axes | None" = None,
    **names: Unpack[Names],
) -> "Axes":
    """Draws what `export_text` writes of one tree. Branches are as thick as their share of rows.

    Args:
        model: a fitted estimator or a `TreeEnsemble`.
        x, y: as in `export_text`.
        tree: the index of the tree, which may have up to 64 leaves.
        row: a row to highlight. Branches are then as thick as its membership, and those that it
            does not take are faded.
        max_terms: as in `export_text`.
        ax: where to draw, with the text scaled to fit. By default, a new figure sized to the tree.
        **names: as in `export_text`.

    Returns:
        The axes.

    Example:
        plot_tree(model, row=X.iloc[0]).figure.savefig("tree.png")
    """
    check_max_terms(max_terms)
    # Check the tree before counting the rows, so that an error does not have to wait for that.
    view = view_of(model)
    view.check_tree(tree)
    root = unpack(view.layer, tree)
    if any(islice(leaves_of(root), MAX_LEAVES, None)):
        raise ValueError(
            f"a picture holds at most {MAX_LEAVES} leaves, and tree {tree} has more; "
            "prune it, or use export_text"
        )

    view = view_of(model, x, y, **names)
    inputs = None if row is None else view.read_row(row).inputs
    root_box = _BoxBuilder(view, tree, root, inputs, max_terms).build()
    caption = describe_routing(view)
    if view.layer.num_trees > 1:
        caption = f"Tree {tree} of {view.layer.num_trees}. {caption}"
    if row is not None:
        caption += " Percentages on branches are the given row's membership."
    return _draw(root_box, caption, ax)


class _BoxBuilder:
    """Turns a tree's nodes into boxes. `inputs` are those of the highlighted row, if any."""

    def __init__(
        self, view: ModelView, tree: int, root: Node, inputs: Tensor | None, max_terms: int | None
    ) -> None:
        self.view = view
        self.tree = tree
        self.root = root
        self.inputs = inputs
        self.max_terms = max_terms
        leaf_values = [leaf.value[0].item() for leaf in leaves_of(root)]
        self.lowest = min(leaf_values)
        self.highest = max(leaf_values)

    def build(self) -> _Box:
        return self._box(self.root, level=0, membership=None if self.inputs is None else 1.0)

    def _box(self, node: Node, level: int, membership: float | None) -> _Box:
        census = self.view.census
        share_of_rows = 0.0
        if census:
            share_of_rows = census.rows(self.tree, node) / census.rows(self.tree, self.root)
        if isinstance(node, Leaf):
            return _Box(self._leaf_lines(node), level, share_of_rows, membership, self._tint(node))

        to_left = None
        to_right = None
        if self.inputs is not None and membership is not None:
            share = left_share(self.view.layer, node.weight @ self.inputs + node.bias).item()
            to_left = membership * share
            to_right = membership * (1 - share)
        left = self._box(node.left, level + 1, to_left)
        right = self._box(node.right, level + 1, to_right)
        lines = self._split_lines(node)
        return _Box(lines, level, share_of_rows, membership, children=[left, right])

    def _leaf_lines(self, leaf: Leaf) -> list[_Line]:
        prediction, *details = describe_leaf(self.view, self.tree, leaf)
        # The count of rows, if there is one, shares a line with the leaf's number.
        heading = ", ".join([f"leaf {leaf.index}", *details[:1]])
        notes = [heading, *details[1:]]
        return _wrap_all([prediction], is_note=False) + _wrap_all(notes, is_note=True)

    def _split_lines(self, split: Split) -> list[_Line]:
        rule = describe_split(self.view, split, self.max_terms)
        condition = [*rule.subject, f"{rule.relation} {rule.bound}"]
        on_one_line = " ".join(condition)
        if len(on_one_line) <= LINE_CHARACTERS:
            condition = [on_one_line]
        notes = list(rule.notes)
        if self.view.census:
            notes.append(describe_rows(self.view.census.rows(self.tree, split)))
        return _wrap_all(condition, is_note=False) + _wrap_all(notes, is_note=True)

    def _tint(self, leaf: Leaf) -> _Tint:
        if self.view.classes:
            return self._class_tint(leaf)
        if len(leaf.value) > 1 or self.highest == self.lowest:
            return NO_TINT
        return _Tint(0, (leaf.value.item() - self.lowest) / (self.highest - self.lowest))

    def _class_tint(self, leaf: Leaf) -> _Tint:
        """The likeliest class's colour, from none if all are equal to full if it is certain."""
        shares: Tensor | None
        if self.view.has_logits and self.view.layer.num_trees == 1:
            shares = probabilities(leaf.value)
        else:
            shares = observed_targets(self.view, self.tree, leaf)
        if shares is None:
            return NO_TINT
        lead = (shares.max() - shares.mean()).item()
        largest_possible_lead = 1 - 1 / max(2, len(shares))
        return _Tint(int(shares.argmax()), lead / largest_possible_lead)


def _wrap_all(texts: list[str], is_note: bool) -> list[_Line]:
    return [_Line(line, is_note) for text in texts for line in _wrap(text)]


def _wrap(text: str) -> list[str]:
    """Breaks lines at commas where that is enough, so that a number stays beside its name."""
    clauses = [
        clause.replace(" ", NO_BREAK_SPACE) if len(clause) < LINE_CHARACTERS else clause
        for clause in text.split(", ")
    ]
    lines = wrap(", ".join(clauses), LINE_CHARACTERS, break_on_hyphens=False)
    return [line.replace(NO_BREAK_SPACE, " ") for line in lines]


def _place_vertically(box: _Box, top: float) -> float:
    """Sets `center_y` throughout a subtree that starts at `top`. Returns where the next starts."""
    bottom = top
    for child in box.children:
        bottom = _place_vertically(child, bottom)
    if box.children:
        box.center_y = sum(child.center_y for child in box.children) / 2
    else:
        box.center_y = top + box.height / 2

    # A parent that is taller than its children would stick out above them.
    overhang = top + box.height / 2 - box.center_y
    if overhang > 0:
        bottom += overhang
        for member in box.subtree():
            member.center_y += overhang
    return max(bottom, box.center_y + box.height / 2 + VERTICAL_GAP)


def _text_width(text: str) -> float:
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    font = FontProperties(size=FONT_SIZE)
    width, _, _ = text_to_path.get_text_width_height_descent(text, font, ismath=False)
    return TEXT_WIDTH_MARGIN * width


def _level_widths(boxes: list[_Box]) -> list[float]:
    """All boxes of a level are as wide as its longest line needs."""
    widths = [0.0] * (1 + max(box.level for box in boxes))
    for box in boxes:
        longest = max(_text_width(line.text) for line in box.lines)
        widths[box.level] = max(widths[box.level], 2 * PADDING + longest)
    return widths


def _draw(root: _Box, caption: str, ax: "Axes | None") -> "Axes":
    from matplotlib import pyplot

    boxes = root.subtree()
    widths = _level_widths(boxes)
    lefts = [PADDING + sum(widths[:level]) + level * HORIZONTAL_GAP for level in range(len(widths))]
    width = max(lefts[-1] + widths[-1], PADDING + _text_width(caption)) + PADDING
    height = _place_vertically(root, PADDING) + LINE_HEIGHT + PADDING

    if ax is None:
        size = (width / POINTS_PER_INCH, height / POINTS_PER_INCH)
        ax = pyplot.figure(figsize=size, layout="none").add_axes((0, 0, 1, 1))
    pixels_per_point = min(ax.bbox.width / width, ax.bbox.height / height)
    painter = _Painter(ax, pixels_per_point * POINTS_PER_INCH / ax.figure.dpi, lefts, widths)
    ax.set(xlim=(0, width), ylim=(height, 0), aspect="equal")
    ax.set_axis_off()

    for box in boxes:
        painter.paint_box(box)
        for child, answer in zip(box.children, ("yes", "no"), strict=False):
            painter.paint_branch(box, child, answer)
    painter.write(PADDING, height - PADDING - LINE_HEIGHT / 2, _Line(caption, is_note=True))
    return ax


@dataclass(frozen=True)
class _Painter:
    ax: "Axes"
    scale: float  # shrinks or enlarges fonts and lines to fit the axes
    lefts: list[float]  # of the boxes, by level
    widths: list[float]

    def paint_box(self, box: _Box) -> None:
        from matplotlib.colors import to_rgb
        from matplotlib.patches import FancyBboxPatch

        from ..plot_style import COLORS, GREY

        left = self.lefts[box.level]
        top = box.center_y - box.height / 2
        color = to_rgb(COLORS[box.tint.color % len(COLORS)])
        strength = MAX_TINT * box.alpha * box.tint.strength
        fill = [1 - strength * (1 - channel) for channel in color]
        frame = FancyBboxPatch(
            (left, top), self.widths[box.level], box.height, "round,pad=0,rounding_size=4"
        )
        self.ax.add_patch(frame).set(
            facecolor=fill, edgecolor=(GREY, box.alpha), linewidth=0.8 * self.scale, zorder=2.5
        )
        for index, line in enumerate(box.lines):
            self.write(left + PADDING, top + PADDING + LINE_HEIGHT * (index + 0.5), line, box.alpha)

    def paint_branch(self, parent: _Box, child: _Box, answer: str) -> None:
        from ..plot_style import GREY

        start = self.lefts[parent.level] + self.widths[parent.level]
        turn = start + BRANCH_STEM
        end = self.lefts[child.level]
        share = child.share_of_rows if child.membership is None else child.membership
        thickness = 0.7 + 4 * share
        self.ax.plot(
            [start, turn, turn, end],
            [parent.center_y, parent.center_y, child.center_y, child.center_y],
            color=FADED_BRANCH_COLOR if child.membership == 0 else GREY,
            linewidth=thickness * self.scale,
            solid_capstyle="butt",
            # Siblings share their stem, where the thicker one should be on top.
            zorder=1 + thickness / 10,
        )
        label = f"{answer} {format_percent(child.membership)}" if child.membership else answer
        line = _Line(label, is_note=False)
        self.write(end - 3, child.center_y - FONT_SIZE, line, child.alpha, align="right")

    def write(
        self, x: float, y: float, line: _Line, alpha: float = 1.0, align: str = "left"
    ) -> None:
        from ..plot_style import GREY

        self.ax.text(
            x,
            y,
            line.text,
            size=FONT_SIZE * self.scale,
            color=GREY if line.is_note else "black",
            alpha=alpha,
            horizontalalignment=align,
            verticalalignment="center",
            parse_math=False,
        )
