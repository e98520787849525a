"""Which algorithms a call launches, and in which precision."""

import pytest
import torch
from cases import use_settings

import tel_triton as tel

pytest.importorskip("triton")

DENSE = {"dense"}
SPARSE = {"sparse"}
BOTH = DENSE | SPARSE


def launched_algorithms(launches, suffix):
    return {each.name.removesuffix(suffix) for each in launches if each.name.endswith(suffix)}


@pytest.mark.parametrize(
    ("shape", "routing", "expected"),
    [
        # Narrow rows.
        ((256, 32, 4, 10, 4), "smooth_step", DENSE),
        ((1024, 64, 8, 32, 6), "smooth_step", DENSE),
        ((1024, 64, 8, 32, 9), "smooth_step", DENSE),
        ((8192, 64, 8, 32, 5), "smooth_step", DENSE),
        ((8192, 64, 8, 32, 6), "smooth_step", BOTH),
        ((8192, 64, 8, 32, 9), "smooth_step", BOTH),
        ((8192, 64, 8, 32, 10), "smooth_step", BOTH),
        ((8192, 64, 8, 32, 12), "smooth_step", BOTH),
        ((8192, 64, 8, 32, 13), "smooth_step", SPARSE),
        ((4096, 64, 8, 16, 14), "smooth_step", BOTH),
        ((4096, 32, 8, 4, 16), "smooth_step", BOTH),
        ((4096, 64, 8, 4, 16), "smooth_step", BOTH),
        ((4096, 64, 8, 16, 16), "smooth_step", SPARSE),
        ((1024, 64, 8, 8, 14), "smooth_step", BOTH),
        ((1024, 64, 8, 8, 20), "smooth_step", SPARSE),
        ((8, 64, 8, 32, 9), "smooth_step", BOTH),
        # Wide rows.
        ((4096, 1024, 100, 32, 6), "smooth_step", DENSE),
        ((4096, 1024, 100, 2, 9), "smooth_step", BOTH),
        ((4096, 1024, 100, 2, 7), "smooth_step", BOTH),
        ((4096, 1024, 100, 2, 12), "smooth_step", BOTH),
        ((2**19, 1024, 100, 2, 12), "smooth_step", SPARSE),
        ((4096, 1024, 1000, 2, 12), "smooth_step", SPARSE),
        # Routings that reach every leaf, or only one.
        ((8, 64, 8, 2, 14), "logistic", DENSE),
        ((8192, 64, 8, 32, 8), "logistic", DENSE),
        ((8192, 64, 8, 32, 4), "hard", SPARSE),
    ],
)
def test_the_algorithms_for_each_shape(shape, routing, expected, dry_step, dry_launches):
    dry_step(shape, routing=tel.Routing.named(routing))
    assert launched_algorithms(dry_launches, "_forward_kernel") == expected
    assert launched_algorithms(dry_launches, "_backward_kernel") == expected
    names = [launch.name for launch in dry_launches]
    assert ("probe" in names) == (expected == BOTH)


def test_shallow_trees_are_probed_only_at_full_precision(tf32, dry_step, dry_launches):
    dry_step((8192, 64, 8, 32, 9))
    assert launched_algorithms(dry_launches, "_forward_kernel") == DENSE


@pytest.mark.parametrize("shape", [(4096, 64, 8, 16, 14), (8192, 256, 256, 8, 8)])
def test_a_soft_or_wide_layer_is_routed_once(shape, tf32, dry_step, dry_launches):
    dry_step(shape)
    assert [launch.name for launch in dry_launches].count("pack_inputs") == 1


@pytest.mark.parametrize(("rows", "expected"), [(2**18, DENSE), (2**18 + 1, SPARSE)])
def test_no_tuning_streams_more_rows_than_is_accurate(
    rows, expected, dry_step, dry_launches, monkeypatch
):
    # With this setting, the dense algorithm always counts as the faster.
    use_settings(monkeypatch, dense_share=0)
    dry_step((rows, 200, 8, 1, 8))
    assert launched_algorithms(dry_launches, "_backward_kernel") == expected


def test_precision_follows_pytorch(dry_step, dry_launches):
    try:
        for precision in ("highest", "high"):
            torch.set_float32_matmul_precision(precision)
            dry_step((1, 1, 1, 1, 1))
    finally:
        torch.set_float32_matmul_precision("highest")
    orders = [launch.arguments["ORDER"] for launch in dry_launches if "ORDER" in launch.arguments]
    assert orders == [3, 3, 2, 2]
