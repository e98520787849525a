"""Gamma stays exact through every way of setting it, and of casting, copying or loading a layer."""

import copy
import pickle

import pytest
import torch
from cases import DEVICE
from torch import nn

import tel_triton as tel
from tests.layer.helpers import nested_layer


def small_layer(**options):
    return tel.TreeEnsemble(3, 2, num_trees=2, depth=2, **options)


def assert_computes_with(layer, gamma):
    assert layer.gamma == gamma
    x = torch.randn(50, 3).to(layer.leaf_weight)
    expected = tel.tree_ensemble(
        x, layer.split_weight, layer.leaf_weight, layer.split_bias, gamma=gamma
    )
    assert torch.equal(layer(x), expected)


# Setting. Each of these three functions gives a layer a gamma of 0.25.


def set_to_a_float(layer):
    layer.gamma = 0.25


def set_to_a_tensor_that_then_changes(layer):
    gamma = torch.tensor(0.25)
    layer.gamma = gamma
    gamma.zero_()


def load_a_checkpoint(layer):
    layer.load_state_dict(small_layer(gamma=0.25).state_dict())


WAYS_TO_SET = [set_to_a_float, set_to_a_tensor_that_then_changes, load_a_checkpoint]


def test_a_bad_gamma_is_refused_and_the_old_one_kept():
    layer = small_layer(gamma=0.3)
    bad_tensors = torch.tensor([-1.0, 0.0, torch.nan, torch.inf])
    for gamma in (-1.0, nn.Parameter(torch.tensor(0.5)), *bad_tensors):
        with pytest.raises(ValueError, match="gamma must"):
            layer.gamma = gamma
    assert layer.gamma == 0.3


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_refuses_a_bad_gamma_tensor_too():
    layer = small_layer()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def set_gamma(gamma):
        layer.gamma = gamma

    set_gamma(torch.tensor(0.25))
    with pytest.raises(ValueError, match="gamma must be from"):
        set_gamma(torch.tensor(-1.0))
    assert layer.gamma == 0.25


@pytest.mark.parametrize(
    "gamma",
    [
        nn.Parameter(torch.tensor(0.5)),
        nn.Parameter(torch.tensor(0.5), requires_grad=False),
        torch.zeros((), requires_grad=True).exp(),
    ],
    ids=["parameter", "frozen parameter", "computed"],
)
def test_a_gamma_that_is_meant_to_be_learned_is_refused(gamma):
    layer = small_layer(gamma=0.3)
    advice = r"To learn it, call tel_triton\.tree_ensemble"
    with pytest.raises(ValueError, match=advice):
        small_layer(gamma=gamma)
    with pytest.raises(ValueError, match=advice):
        layer.gamma = gamma
    with pytest.raises(ValueError, match=advice):
        layer.gamma_value = gamma
    with pytest.raises(ValueError, match=advice):
        tel.GammaScheduler(layer, gamma, 10)
    assert_computes_with(layer, 0.3)


def test_the_buffer_keeps_the_address_that_a_cuda_graph_would_read():
    layer = small_layer(device=DEVICE)
    address = layer.gamma_value.data_ptr()
    for change in (*WAYS_TO_SET, tel.TreeEnsemble.reset_parameters, nn.Module.half):
        change(layer)
        assert layer.gamma_value.data_ptr() == address


# Casts, and other damage to the buffer.


@pytest.mark.parametrize(
    "cast",
    [nn.Module.half, nn.Module.bfloat16, lambda model: model.to(DEVICE, torch.float16)],
    ids=["half", "bfloat16", "to"],
)
def test_casting_a_model_does_not_round_gamma(cast):
    layer = cast(nested_layer(gamma=1e-4))[1]
    assert layer.split_weight.itemsize == 2
    assert layer.gamma == 1e-4
    assert layer.gamma_value.device == layer.split_weight.device


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("gamma", [0.3, 1e-9])
def test_casting_the_buffers_directly_does_not_round_gamma(gamma, dtype):
    layer = small_layer(gamma=gamma, dtype=torch.float64)

    def do_nothing():
        pass

    def set_gamma():
        layer.gamma = gamma

    for after_the_cast in (do_nothing, layer.double, layer.reset_parameters, set_gamma):
        # FSDP's mixed precision casts buffers like this.
        for buffer in layer.buffers():
            buffer.data = buffer.to(dtype)
        assert layer.state_dict()["gamma_value"].item() == gamma
        after_the_cast()
        assert_computes_with(layer, gamma)

    layer.gamma_value = layer.gamma_value.to(dtype)
    assert layer.gamma_value.item() == gamma


@pytest.mark.parametrize("garbage", [1e-310, 0.0, torch.nan, -3.0, 1e200])
def test_uninitialised_memory_does_not_become_gamma(garbage):
    layer = small_layer(gamma=0.3)
    layer.gamma_value = torch.full_like(layer.gamma_value, garbage)
    assert_computes_with(layer, 0.3)


@pytest.mark.parametrize("garbage", [1e-310, 7.0])
@pytest.mark.parametrize("set_gamma", WAYS_TO_SET)
def test_reset_parameters_restores_the_gamma_that_was_last_set(set_gamma, garbage):
    layer = small_layer(gamma=5.0)
    set_gamma(layer)
    layer = copy.deepcopy(layer)
    for tensor in layer.state_dict().values():
        tensor.fill_(garbage)

    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    expected = small_layer(gamma=0.25)
    torch.testing.assert_close(layer.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_share_memory_shares_gamma_too():
    model = nested_layer().share_memory()
    assert model[1].gamma_value.is_shared()


IN_INFERENCE_MODE = {
    "move": lambda layer: layer.to("cpu"),
    "load": lambda layer: layer.load_state_dict(layer.state_dict()),
    "reset": tel.TreeEnsemble.reset_parameters,
    "place": lambda layer: layer.init_from_data(100 * torch.randn(20, 3)),
    "set the routing": lambda layer: setattr(layer, "routing", "logistic"),
    "assign the buffer": lambda layer: setattr(layer, "gamma_value", torch.tensor(0.5)),
}


@pytest.mark.parametrize("change", IN_INFERENCE_MODE.values(), ids=IN_INFERENCE_MODE)
def test_a_layer_that_changed_in_inference_mode_loads_and_trains_outside_it(change):
    layer = small_layer(routing="logistic")
    with torch.inference_mode():
        change(layer)
    assert not any(buffer.is_inference() for buffer in layer.buffers())

    layer.load_state_dict(small_layer(routing="logistic", gamma=0.25).state_dict())
    assert layer.gamma == 0.25
    layer(torch.randn(5, 3)).sum().backward()


# Copies and checkpoints.


def copy_by_state_dict(layer):
    other = small_layer()
    other.load_state_dict(layer.state_dict())
    return other


def copy_by_way_of_the_meta_device(layer):
    with torch.device("meta"):
        other = small_layer(gamma=0.2)
        assert other(torch.empty(7, 3)).shape == (7, 2)
    other.to_empty(device="cpu")
    assert other.gamma == 0.2
    other.load_state_dict(layer.state_dict())
    return other


def copy_by_pickle(layer):
    return pickle.loads(pickle.dumps(layer))


@pytest.mark.parametrize(
    "make_copy", [copy_by_state_dict, copy_by_way_of_the_meta_device, copy.deepcopy, copy_by_pickle]
)
def test_a_copy_has_the_same_outputs_and_a_gamma_of_its_own(make_copy):
    layer = small_layer()
    layer.gamma = 0.3
    x = torch.randn(7, 3)
    other = make_copy(layer)
    expected = layer(x)

    layer.gamma = 5
    assert other.gamma == 0.3
    assert torch.equal(other(x), expected)


@pytest.mark.parametrize("gamma", [0.0, -1.0, torch.nan, torch.inf])
def test_a_checkpoint_with_an_impossible_gamma_is_refused(gamma):
    state = nested_layer().state_dict() | {"1.gamma_value": torch.tensor(gamma)}
    with pytest.raises(RuntimeError, match="gamma must be from"):
        nested_layer().load_state_dict(state)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_loading_with_assign_neither_rounds_gamma_nor_shares_it(device, dtype):
    saved = nested_layer(gamma=0.25).state_dict()
    state = {key: value.to(DEVICE, dtype) for key, value in saved.items()}
    model = nested_layer(device=device)
    model.load_state_dict(state, assign=True)
    layer = model[1]
    assert_computes_with(layer, 0.25)
    assert layer.gamma_value.device.type == DEVICE

    layer.gamma = 0.3
    assert_computes_with(layer, 0.3)
    assert state["1.gamma_value"] == 0.25


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("gamma", [0.25, torch.tensor(0.25)], ids=["float", "tensor"])
def test_a_compiled_function_computes_with_the_gamma_that_it_has_just_set(gamma):
    layer = tel.TreeEnsemble(3, 2)
    x = torch.randn(9, 3)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def set_and_call(gamma):
        layer.gamma = gamma
        return layer(x)

    y = set_and_call(gamma)
    assert layer.gamma == 0.25
    assert torch.equal(y, layer(x))
