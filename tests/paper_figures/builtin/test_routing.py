"""Building the fractional tree."""

from paper_figures.builtin.routing.fractional_tree import fractional_parents


def test_the_fractional_tree_skips_one_way_splits():
    # The root is fractional. Node 1 goes right to node 4, which is fractional too. Node 2 goes left
    # to node 5, and left again to leaf 11.
    parents = fractional_parents({0, 1, 2, 4, 5, 9, 10, 11}, depth=3)
    assert parents == {0: None, 4: 0, 9: 4, 10: 4, 11: 0}


def test_the_fractional_tree_of_one_path_is_its_leaf():
    assert fractional_parents({0, 2, 5}, depth=2) == {5: None}
