"""A picture shows every node, with no overlap and no text cut off."""

import pytest
from matplotlib import pyplot
from table_cases import random_layer

from tel_triton.interpret import plot_tree


@pytest.mark.parametrize("figure_size", [None, (4, 3)])
def test_pictures_hold_their_text(model, patients, figure_size):
    given_axes = None
    if figure_size is not None:
        _, given_axes = pyplot.subplots(figsize=figure_size, dpi=400)
    name = "dose $ per $"
    tree = next(tree for tree in range(model.num_trees) if name in model.export_text(tree=tree))
    ax = model.plot_tree(tree=tree, row=patients.iloc[0], ax=given_axes)
    ax.figure.canvas.draw()

    num_leaves = model.export_text(tree=tree).count("leaf ")
    boxes = [patch.get_window_extent() for patch in ax.patches]
    assert len(boxes) == 2 * num_leaves - 1
    assert any(name in text.get_text() for text in ax.texts)
    # Each box overlaps only itself.
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    for text in ax.texts:
        extent = text.get_window_extent()
        corners = extent.corners()
        assert ax.figure.bbox.count_contains(corners) == 4
        assert all(box.count_contains(corners) == 4 for box in boxes if box.overlaps(extent))


def test_a_tree_with_too_many_leaves_is_refused():
    with pytest.raises(ValueError, match="at most 64 leaves"):
        plot_tree(random_layer(3, 2, 2, 7))
