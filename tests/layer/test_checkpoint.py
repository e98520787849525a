"""Gamma and the routing, through every way of building, casting, storing and loading a layer."""

import copy
import io
import pickle

import pytest
import torch
from cases import DEVICE, ROOT
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import tel_triton as tel
from tel_triton.routing import Routing

RELEASED = ROOT / "tests" / "released" / "0.1.0"
ROUTINGS = {
    "smooth_step": "smooth_step",
    "logistic": "logistic",
    "hard": "hard",
    "linear": Routing(lambda u: u),
    "quintic": Routing(lambda u: u * u * u * (10 - u * (15 - 6 * u))),
}


def model(routing="smooth_step", **options):
    return nn.Sequential(
        nn.Identity(), tel.TreeEnsemble(3, 2, 2, 2, routing=ROUTINGS[routing], **options)
    )


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def assert_computes_with(layer, gamma):
    x = torch.randn(50, 3).to(layer.leaf_weight)
    weights = layer.split_weight, layer.leaf_weight, layer.split_bias
    assert layer.gamma == gamma
    assert torch.equal(layer(x), tel.tree_ensemble(x, *weights, gamma=gamma))


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}], ids=str)
@pytest.mark.parametrize("loading", ROUTINGS)
@pytest.mark.parametrize("saved", ROUTINGS)
def test_a_checkpoint_never_loads_as_another_model(saved, loading, options):
    source, target, x = model(saved, gamma=0.3), model(loading), torch.randn(20, 3)
    state, before = through_a_file(source.state_dict()), target(x)
    if saved == loading or (saved, loading) == ("smooth_step", "hard"):
        assert tuple(target.load_state_dict(state, **options)) == ([], [])
        source[1].routing = target[1].routing
        assert torch.equal(target(x), source(x))
    else:
        with pytest.raises(RuntimeError, match="Load it into a layer with the same routing"):
            target.load_state_dict(state, **options)
        assert torch.equal(target(x), before)


@pytest.mark.parametrize(
    ("saved", "loading"), [("logistic", "smooth_step"), ("smooth_step", "quintic")]
)
def test_a_plain_dict_keeps_the_routing(saved, loading):
    with pytest.raises(RuntimeError, match=f"the checkpoint is of a layer with routing='{saved}'"):
        model(loading).load_state_dict(
            {key: value.half() for key, value in model(saved).state_dict().items()}
        )


def test_the_checkpoint_has_the_present_routing():
    x = torch.randn(40, 3)
    layer = tel.TreeEnsemble.from_sklearn(DecisionTreeClassifier(max_depth=2).fit(x, x.sum(1) > 0))
    default = tel.TreeEnsemble(3, 2, 1, 2)
    with pytest.raises(
        RuntimeError, match="routing='hard', but this one has routing='smooth_step'"
    ):
        default.load_state_dict(layer.state_dict())
    layer.routing = "smooth_step"
    assert set(layer.state_dict()) == {"split_weight", "split_bias", "leaf_weight", "gamma_value"}
    with pytest.raises(ValueError, match="routing must be one of"):
        layer.routing = "soft"
    assert layer.routing == "smooth_step"


def test_a_checkpoint_without_the_layer_leaves_it_alone():
    assert "1.leaf_weight" in model("quintic").load_state_dict({}, strict=False).missing_keys


def test_a_released_pickle_of_a_hard_layer_stores_its_routing():
    released = torch.load(RELEASED / "layer_whole.pt", weights_only=False)
    assert released.given_gamma == 0.4
    del released.given_gamma
    vars(released)["routing"] = "hard"
    assert "routing_is_hard" in pickle.loads(pickle.dumps(released)).state_dict()


@pytest.mark.parametrize("gamma", [0.0, -1.0, torch.nan, torch.inf])
def test_a_checkpoint_with_an_impossible_gamma_is_refused(gamma):
    with pytest.raises(RuntimeError, match="gamma must be from"):
        model().load_state_dict(model().state_dict() | {"1.gamma_value": torch.tensor(gamma)})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_assigning_a_checkpoint_leaves_gamma_exact_and_the_layers_own(device, dtype):
    state = {key: value.to(DEVICE, dtype) for key, value in model(gamma=0.25).state_dict().items()}
    loaded = model(device=device)
    loaded.load_state_dict(state, assign=True)
    assert_computes_with(loaded[1], 0.25)
    assert loaded[1].gamma_value.device.type == DEVICE
    loaded[1].gamma = 0.3
    assert_computes_with(loaded[1], 0.3)
    assert state["1.gamma_value"] == 0.25


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("gamma", [0.3, 1e-9])
def test_casting_the_buffers_behind_the_layers_back(gamma, dtype):
    layer = model(gamma=gamma, dtype=torch.float64)[1]
    for use in (
        lambda: None,
        layer.double,
        layer.reset_parameters,
        lambda: setattr(layer, "gamma", gamma),
    ):
        for buffer in layer.buffers():  # as FSDP's mixed precision does
            buffer.data = buffer.to(dtype)
        assert layer.state_dict()["gamma_value"].item() == gamma
        use()
        assert_computes_with(layer, gamma)
    layer.gamma_value = layer.gamma_value.to(dtype)
    assert layer.gamma_value.item() == gamma


@pytest.mark.parametrize("garbage", [1e-310, 0.0, torch.nan, -3.0, 1e200])
def test_uninitialised_memory_does_not_become_gamma(garbage):
    layer = model(gamma=0.3)[1]
    layer.gamma_value = torch.full_like(layer.gamma_value, garbage)
    assert_computes_with(layer, 0.3)


def by_setting(layer):
    layer.gamma = 0.25


def by_a_tensor(layer):
    layer.gamma = (gamma := torch.tensor(0.25))
    gamma.zero_()


def by_loading(layer):
    layer.load_state_dict(model(gamma=0.25)[1].state_dict())


@pytest.mark.parametrize("garbage", [1e-310, 7.0])
@pytest.mark.parametrize("give", [by_setting, by_a_tensor, by_loading])
def test_reset_parameters_restores_the_given_gamma(give, garbage):
    layer = model(gamma=5.0)[1]
    give(layer)
    layer = copy.deepcopy(layer)
    for tensor in layer.state_dict().values():
        tensor.fill_(garbage)
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(
        layer.state_dict(), model(gamma=0.25)[1].state_dict(), rtol=0, atol=0
    )


def test_gamma_stays_where_a_cuda_graph_would_read_it():
    layer = model(device=DEVICE)[1]
    address = layer.gamma_value.data_ptr()
    for change in (
        by_setting,
        by_a_tensor,
        by_loading,
        tel.TreeEnsemble.reset_parameters,
        nn.Module.half,
    ):
        change(layer)
        assert layer.gamma_value.data_ptr() == address


def test_gamma_is_shared_with_the_parameters():
    assert model().share_memory()[1].gamma_value.is_shared()


@pytest.mark.parametrize(
    "gamma",
    [
        nn.Parameter(torch.tensor(0.5)),
        nn.Parameter(torch.tensor(0.5), requires_grad=False),
        torch.zeros((), requires_grad=True).exp(),
    ],
)
def test_a_gamma_that_is_meant_to_be_learned_is_refused(gamma):
    layer = model(gamma=0.3)[1]
    for give in (
        lambda: model(gamma=gamma),
        lambda: setattr(layer, "gamma", gamma),
        lambda: setattr(layer, "gamma_value", gamma),
        lambda: tel.GammaScheduler(layer, gamma, 10),
    ):
        with pytest.raises(ValueError, match=r"To learn it, call tel_triton\.tree_ensemble"):
            give()
    assert_computes_with(layer, 0.3)
