"""`decision_path` and `leaf_probabilities`, against each other and against the layer."""

import pytest
import torch
from cases import ROUTINGS, as_inputs, assert_close, make

import tel_triton as tel
from tel_triton.diagnostics import gathered_dots, paths

# The ways to find logits level by level, and the setting that forces each.
ENTRIES_PER_GATHER = {"gathers": 0, "gathers and products": 2, "products": 2**30}


@pytest.fixture(params=[*ENTRIES_PER_GATHER, "every node"])
def each_method(request, monkeypatch):
    """Run the test once for each way in which `decision_path` can work."""
    method = request.param
    monkeypatch.setattr(paths, "_should_visit_every_node", lambda *_: method == "every node")
    if method in ENTRIES_PER_GATHER:
        monkeypatch.setattr(paths, "DENSE_ENTRIES_PER_GATHER", ENTRIES_PER_GATHER[method])


@pytest.mark.parametrize("routing", ROUTINGS)
def test_decision_path_lists_the_nodes_that_have_probability(routing, each_method):
    inputs = as_inputs(make(6, 3, 2, 2, 4, dtype=torch.float64), "cpu")
    x, split_weight, leaf_weight, split_bias = inputs
    options = {"gamma": 1.5, "routing": routing}
    arguments = (x.view(2, 3, 3), split_weight, split_bias)
    row, tree, node, probability = tel.decision_path(*arguments, **options)

    # The entries are sorted and distinct, and none has a probability of 0.
    flat_index = (row * 2 + tree) * 31 + node
    assert flat_index.diff().gt(0).all()
    nodes = torch.zeros(6, 2, 31, dtype=torch.float64).index_put((row, tree, node), probability)
    assert (nodes > 0).sum() == len(node)

    # A root has probability 1, and a split has the sum of its children's.
    splits = nodes[..., :15]
    leaves = nodes[..., 15:]
    assert splits[..., 0].eq(1).all()
    assert_close([splits], [nodes[..., 1::2] + nodes[..., 2::2]], 1e-12)
    assert_close([leaves], [tel.leaf_probabilities(*arguments, **options).view(6, 2, 16)], 1e-12)

    # The leaves give the layer's output and gradients.
    y = torch.einsum("btl,tlk->bk", leaves, leaf_weight)
    expected = tel.tree_ensemble(*inputs, **options)
    gradients = torch.autograd.grad(y.sum(), inputs)
    expected_gradients = torch.autograd.grad(expected.sum(), inputs)
    assert_close([y, *gradients], [expected, *expected_gradients], 1e-10)


@pytest.mark.parametrize("chunk_entries", [5, 1000])
def test_decision_path_has_every_derivative_in_any_chunks(chunk_entries, each_method, monkeypatch):
    features = 2
    workspace = chunk_entries * features * gathered_dots.BYTES_PER_FEATURE
    monkeypatch.setattr(gathered_dots, "WORKSPACE_BYTES", workspace)
    x, split_weight, _, split_bias = make(4, features, 1, 2, 2, dtype=torch.float64)
    inputs = as_inputs([x, split_weight, split_bias, torch.tensor(2.0).double()], "cpu")

    path = tel.decision_path(*inputs[:3], gamma=2)
    leaves = tel.leaf_probabilities(*inputs[:3], gamma=2)
    is_leaf = path.node >= 3
    assert_close([path.probability[is_leaf]], [leaves[leaves > 0]], 1e-12)

    def probability(x, split_weight, split_bias, gamma):
        return tel.decision_path(x, split_weight, split_bias, gamma=gamma).probability

    assert torch.autograd.gradcheck(probability, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(probability, inputs, fast_mode=True)
    expected = torch.autograd.functional.jacobian(probability, tuple(inputs))
    assert_close(torch.func.jacrev(probability, (0, 1, 2, 3))(*inputs), expected, 1e-12)


def test_decision_path_saves_for_backward_in_proportion_to_its_result(each_method):
    layer = tel.TreeEnsemble(256, 1)
    x = torch.randn(64, 256)
    bytes_by_address = {}

    def count(tensor):
        storage = tensor.untyped_storage()
        bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        path = tel.decision_path(x, layer.split_weight, layer.split_bias)
    assert path.probability.requires_grad
    extra_bytes = sum(bytes_by_address.values()) - x.nbytes - layer.split_weight.nbytes
    result_bytes = sum(column.nbytes for column in path)
    assert extra_bytes < 3 * result_bytes


def test_decision_path_of_a_deep_tree_is_small():
    x = torch.randn(50, 1)
    split_weight = torch.ones(1, 1, 1).expand(2, 2**24 - 1, 1)
    # Each of 50 rows takes one path of 25 nodes in each of 2 trees.
    assert len(tel.decision_path(x, split_weight, gamma=1e-9).node) == 50 * 2 * 25
    assert len(tel.decision_path(x[:0], split_weight).node) == 0


# NaN.


def test_hard_routing_gives_gradients_of_zero_despite_nan(each_method):
    x, split_weight, _, split_bias = make(5, 3, 2, 3, 2)
    x[0, 0] = torch.nan
    split_weight[1, 0] = torch.nan
    inputs = as_inputs([x, split_weight, split_bias], "cpu")
    leaves = tel.leaf_probabilities(*inputs, routing="hard")
    path = tel.decision_path(*inputs, routing="hard")
    for probability in (leaves, path.probability):
        gradients = torch.autograd.grad(probability.square().sum(), inputs)
        assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("routing", ["smooth_step", "hard"])
def test_a_nan_split_sends_a_row_left_and_spoils_no_row_that_avoids_it(routing, each_method):
    # Row 0 goes left at the root. Row 1 goes right, to the NaN split, whose left child is node 5.
    x = torch.tensor([[1.0], [-1.0]])
    split_weight = torch.tensor([[[1.0], [0.25], [torch.nan]]], requires_grad=True)
    row, _, node, probability = tel.decision_path(x, split_weight, routing=routing)
    assert node[row == 1].tolist() == [0, 2, 5]
    assert probability[-1].isnan()
    assert not probability[:-1].isnan().any()

    leaves = tel.leaf_probabilities(x[:1], split_weight, routing=routing)
    assert leaves[0, 0, 2:].tolist() == [0, 0]
    (gradient,) = torch.autograd.grad(leaves.square().sum(), split_weight)
    assert gradient.isfinite().all()
