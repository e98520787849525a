"""Reading a layer's trees visits only the nodes it needs, and sees through wrapped weights."""

from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from table_cases import random_layer, random_rows
from torch.nn.utils import parametrizations, weight_norm
from torch.nn.utils.prune import l1_unstructured

from tel_triton import leaf_probabilities
from tel_triton.interpret import explain, export_text, plot_tree, prune, shrink_splits, structure


def test_one_path_of_a_deep_tree_costs_only_its_own_nodes():
    depth = 17
    layer = random_layer(3, 1, 1, depth, gamma=1e-6)
    row = torch.full((3,), 0.1, dtype=torch.float64)

    with patch.object(structure, "leaf_probabilities", wraps=leaf_probabilities) as routing:
        why = explain(layer, row)
        with pytest.raises(ValueError, match="at most 64 leaves"):
            plot_tree(layer, x="never read")

    assert why.output == pytest.approx(layer(row).item())
    assert why.baseline + sum(why.contributions.values()) == pytest.approx(why.output)
    logits_routed = sum(call.args[0].numel() for call in routing.call_args_list)
    assert logits_routed < 2**depth / 100


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        weight_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer, name: l1_unstructured(layer, name, 0.5),
    ],
)
@pytest.mark.parametrize("name", ["split_weight", "leaf_weight"])
def test_wrapped_weights_are_read_at_their_current_values(wrap, name):
    layer = wrap(random_layer(5, 1, 2, 2), name)
    x = random_rows(200, 5)
    # After a step, a weight that a hook computes is stale until the next forward pass.
    layer(x).square().mean().backward()
    torch.optim.Adam(layer.parameters(), lr=0.1).step()
    before = deepcopy(layer.state_dict())

    why = explain(layer, x[0], x)
    text = export_text(layer, x)
    pruned = prune(layer, x, min_rows=1e-9)
    assert layer.training
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)

    layer.eval()
    assert why.output == pytest.approx(layer(x[0]).item())
    torch.testing.assert_close(pruned(x), layer(x))
    assert text == export_text(pruned, x)
    with pytest.raises(ValueError, match="would be lost"):
        shrink_splits(getattr(layer, name), 0.1)


def test_reading_leaves_each_part_of_a_layer_in_its_own_mode():
    layer = parametrizations.spectral_norm(random_layer(5, 1, 2, 2), "split_weight")
    # This is how a user freezes the power iteration.
    layer.parametrizations.eval()
    before = [module.training for module in layer.modules()]
    export_text(layer)
    assert [module.training for module in layer.modules()] == before
