"""The layer and the public functions under `torch.fx.symbolic_trace` and `torch.jit.script`."""

import copy
import pickle

import pytest
import torch
from cases import CURVES, DEVICE, assert_close, make, small_layer, with_gradients
from torch import nn
from torch.fx import symbolic_trace
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn.utils import prune

import tel_triton as tel

QUINTIC = tel.Routing(CURVES["quintic"])


def small_model(**options):
    return nn.Sequential(nn.Linear(3, 3, device=DEVICE), small_layer(**options))


def rows():
    return torch.randn(7, 3, device=DEVICE)


@pytest.mark.parametrize("routing", ["smooth_step", QUINTIC], ids=["smooth_step", "quintic"])
def test_a_traced_model_trains_and_anneals_as_the_model_does(routing, no_reference):
    model = small_model(routing=routing)
    traced = symbolic_trace(copy.deepcopy(model))
    x = rows()
    for each in (model, traced):
        optimizer = torch.optim.Adam(tel.param_groups(each, 0.01))
        scheduler = tel.GammaScheduler(each, 0.3, 3, optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            each(x).square().sum().backward()
            optimizer.step()
            scheduler.step()
    torch.testing.assert_close(traced.state_dict(), model.state_dict())
    assert torch.equal(traced(x), model(x))


def test_it_follows_gamma_and_can_be_copied_and_traced_again():
    model = small_model(routing=QUINTIC)
    traced = symbolic_trace(model)
    x = rows()
    before = traced(x)
    model[1].gamma = 5.0
    assert not torch.allclose(model(x), before)
    copies = [copy.deepcopy(traced), pickle.loads(pickle.dumps(traced)), symbolic_trace(traced)]
    for each in (traced, *copies):
        assert torch.equal(each(x), model(x))
        assert each.get_submodule("1").gamma == 5.0


def test_hooks_subclasses_and_pruning_act_once():
    class Doubled(tel.TreeEnsemble):
        def forward(self, x):
            return 2 * super().forward(x)

    layer = Doubled(3, 2, device=DEVICE)
    layer.register_forward_hook(lambda _layer, _inputs, y: y + 1)
    prune.l1_unstructured(layer, "split_weight", 0.5)
    model = nn.Sequential(layer)
    traced = symbolic_trace(model)
    x = rows()
    assert_close(with_gradients(traced, model, x), with_gradients(model, model, x), 1e-6)


def test_a_layer_can_be_traced_alone():
    layer = small_layer(routing=QUINTIC, sum_trees=False)
    traced = symbolic_trace(layer)
    layer.gamma = 5.0
    x = rows()
    assert_close(with_gradients(traced, layer, x), with_gradients(layer, layer, x), 1e-6)


def test_the_penalty_is_traced_and_shapes_propagate():
    class Penalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.trees = small_layer()

        def forward(self, x):
            return self.trees(x) + self.trees.routing_entropy(x)

    model = Penalised()
    traced = symbolic_trace(model)
    x = rows()
    assert torch.equal(ShapeProp(traced).propagate(x), model(x))
    metas = [node.meta.get("tensor_meta") for node in traced.graph.nodes]
    assert [meta.shape for meta in metas if meta] == [(7, 3), (7, 2), (), (7, 2), (7, 2)]


@pytest.mark.parametrize(
    "name",
    ["tree_ensemble", "reached_leaves", "routing_entropy", "leaf_probabilities", "decision_path"],
)
def test_a_public_function_is_one_node(name):
    function = getattr(tel, name)
    x, split_weight, leaf_weight, split_bias = make(5, 3, 2, 2, 2)
    third = leaf_weight if name == "tree_ensemble" else split_bias

    def call(x, split_weight, third, gamma):
        return function(x, split_weight, third, gamma=gamma, routing=QUINTIC)

    traced = pickle.loads(pickle.dumps(symbolic_trace(call)))
    assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [function]
    arguments = (x, split_weight, third, 0.7)
    torch.testing.assert_close(traced(*arguments), call(*arguments))

    alone = symbolic_trace(function)
    torch.testing.assert_close(alone(x, split_weight, third), function(x, split_weight, third))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripting_is_refused_with_advice_that_works():
    model = small_model()
    with pytest.raises(NotImplementedError, match=r"torch.jit.trace\(layer, x\) and script"):
        torch.jit.script(model)
    x = rows()
    expected = model(x)
    model[1] = torch.jit.trace(model[1], x)
    torch.testing.assert_close(torch.jit.script(model)(x), expected)
