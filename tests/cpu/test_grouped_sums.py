"""Adding a list's entries by groups, and the other loops that depend on a row's width."""

import numpy as np
import pytest
import torch
from cases import assert_accurate, assert_close, exact, make, run

import tel_triton as tel
from tel_triton.cpu import groups

# In float32 these are three, four, five, six and eleven cache lines.
WHOLE_LINES = [48, 64, 80, 96, 176]
FIRST_ROW = 2
TARGET_ROWS = 7


def add_entries(width, entries, room_bytes):
    """Add a random list to some rows of a target.

    Returns:
        Whether it was grouped, then the target, the products and the totals, and then what these
        three should be.
    """
    generator = np.random.default_rng(0)

    def normal(*shape):
        return generator.standard_normal(shape, np.float32)

    target = normal(FIRST_ROW + TARGET_ROWS + 1, width)
    source = normal(20, width)
    table = normal(TARGET_ROWS, width)
    scales = normal(entries)
    products = normal(entries)
    totals = normal(TARGET_ROWS)
    # The last group stays empty.
    group = generator.integers(TARGET_ROWS - 1, size=entries, dtype=np.uint32)
    source_rows = generator.integers(len(source), size=entries, dtype=np.uint32)

    expected_target = target.astype(np.float64)
    np.add.at(expected_target, FIRST_ROW + group, scales[:, None] * source[source_rows])
    expected_products = (source[source_rows].astype(np.float64) * table[group]).sum(1)
    expected_totals = totals + np.bincount(group, scales, TARGET_ROWS)

    is_grouped = groups.add_entries(
        target,
        (FIRST_ROW, TARGET_ROWS),
        FIRST_ROW + group,
        (scales, source, source_rows),
        np.empty(room_bytes, np.uint8),
        (products, table),
        totals,
    )
    expected = (expected_target, expected_products, expected_totals)
    return is_grouped, (target, products, totals), expected


@pytest.mark.parametrize("width", WHOLE_LINES)
def test_groups_give_the_sums_the_products_and_the_totals(width):
    is_grouped, results, expected = add_entries(width, entries=100, room_bytes=4096)
    assert is_grouped
    assert_close(list(map(torch.from_numpy, results)), list(map(torch.from_numpy, expected)), 1e-6)


@pytest.mark.parametrize("width", WHOLE_LINES)
def test_groups_that_do_not_fit_are_added_one_by_one_with_the_same_bits(width):
    _, (grouped, _, _), _ = add_entries(width, entries=100, room_bytes=4096)
    is_grouped, (plain, _, _), _ = add_entries(width, entries=100, room_bytes=200)
    assert not is_grouped
    assert np.array_equal(plain, grouped)


@pytest.mark.parametrize(("width", "entries"), [(16, 100), (65, 100), (64, TARGET_ROWS)])
def test_short_rows_ragged_rows_and_small_groups_are_not_grouped(width, entries):
    is_grouped, (target, _, _), (expected, _, _) = add_entries(width, entries, room_bytes=4096)
    assert not is_grouped
    assert_close([torch.from_numpy(target)], [torch.from_numpy(expected)], 1e-6)


class TestInALayer:
    """A row reaches about 15 of 32 leaves, so all four sums of a list are grouped."""

    GAMMA = 2

    @pytest.mark.parametrize("sum_trees", [True, False])
    @pytest.mark.parametrize(("features", "outputs"), [(64, 48), (96, 80)])
    def test_accuracy(self, features, outputs, sum_trees, kernel_log):
        tensors = make(301, features, outputs, 3, 5)
        assert_accurate(tensors, "cpu", gamma=self.GAMMA, sum_trees=sum_trees)
        assert kernel_log.parts == [2, 2]

    @pytest.mark.parametrize("frozen", range(4))
    def test_one_gradient_is_not_needed(self, frozen):
        needs_grad = [place != frozen for place in range(4)]
        assert_accurate(make(100, 64, 64, 2, 5), "cpu", gamma=self.GAMMA, needs_grad=needs_grad)

    def test_float64_without_a_bias(self):
        tensors = make(100, 24, 40, 2, 5, bias=False, dtype=torch.float64)
        assert_close(run(tensors, "cpu", gamma=self.GAMMA), exact(tensors, gamma=self.GAMMA), 1e-12)

    def test_blocked_sums_over_many_rows(self):
        assert_accurate(make(5000, 48, 48, 1, 5), "cpu", gamma=self.GAMMA)


def test_every_width_of_row():
    for width in range(1, 83):
        tensors = make(9, width, 83 - width, 1, 3)
        assert_close(run(tensors, "cpu", gamma=2), exact(tensors, gamma=2))


@pytest.mark.parametrize("width", [5, 16, 32, 45, 48, 64, 96])
def test_the_output_of_a_row_does_not_depend_on_the_other_rows(width):
    # On their own, some of these rows reach enough leaves to be grouped, and some do not.
    x, *weights = make(41, width, width, 2, 6)
    together = tel.tree_ensemble(x, *weights, backend="cpu")
    apart = [tel.tree_ensemble(row, *weights, backend="cpu") for row in x.split(1)]
    assert torch.equal(torch.cat(apart), together)
