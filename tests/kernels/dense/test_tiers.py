"""Trees of several tiers: what one tier hands to the next, in both passes."""

import pytest
import torch
from cases import CURVES, assert_accurate, make, run

import tel_triton as tel

pytestmark = [
    pytest.mark.kernels,
    # In the interpreter, NumPy warns of NaN.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def test_three_tiers():
    assert_accurate(make(2, 5, 2, 1, 13), "triton_dense", gamma=0.2)


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("depth", [5, 7])
def test_a_users_curve_works_in_every_tier(curve, depth):
    assert_accurate(make(9, 4, 2, 1, depth), "triton_dense", routing=tel.Routing(CURVES[curve]))


# With 64 features, backward's last tier takes x from registers.
@pytest.mark.parametrize("features", [32, 64])
@pytest.mark.emulated
def test_both_passes_put_a_row_on_the_same_side_of_the_bands_edge(features):
    """If only backward saw a row inside the band, it would take one child's value for 0.

    That gives a large wrong gradient where the curve is steep at its edge, as a ramp is.
    """
    x, split_weight, leaf_weight = make(512, features, 4, 1, 7, bias=False)
    # Move each row along the root's weights, until its logit there is on the edge, at 0.5.
    root = split_weight[0, 0].double()
    distance = (0.5 - x.double() @ root) / root.square().sum()
    x = (x + distance[:, None] * root).float()
    # With equal leaves, y does not depend on the routing, so grad_x must be 0.
    tensors = [x, split_weight, torch.ones_like(leaf_weight)]
    ramp = tel.Routing(lambda u: u)

    _, grad_x, _, _ = run(
        tensors, "triton_dense", gamma=1.0, routing=ramp, grad_y=torch.ones(512, 4)
    )

    assert grad_x.abs().max() < 1e-4
