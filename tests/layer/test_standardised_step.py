"""Splits that were placed on raw rows train as they would on standardised ones."""

import copy
import pickle

import pytest
import torch
from cases import assert_close
from sklearn.datasets import load_sample_image
from torch import nn
from torch.nn.utils import prune

import tel_triton as tel
from tests.layer.helpers import through_a_file

MEAN = torch.tensor([300.0, 0.0, -40.0], dtype=torch.float64)
SCALE = torch.tensor([120.0, 1e-4, 0.1], dtype=torch.float64)


def standardised_rows():
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(100, 3, dtype=torch.float64, generator=generator)
    return (rows - rows.mean(0)) / rows.std(0, correction=0)


STANDARDISED = standardised_rows()
RAW = MEAN + SCALE * STANDARDISED
TARGET = STANDARDISED.prod(1, keepdim=True).tanh()


def new_layer(**options):
    torch.manual_seed(0)
    return tel.TreeEnsemble(3, 1, num_trees=2, depth=4, dtype=torch.float64, **options)


def adam(layer):
    return torch.optim.Adam(tel.param_groups(layer, 0.03, weight_decay=0.1))


def lazy_adam(layer):
    return tel.LazyAdam(tel.param_groups(layer, 0.03))


def sgd(layer):
    return torch.optim.SGD(tel.param_groups(layer, 0.5, adaptive=False), momentum=0.9)


class AdamWithItsOwnStep(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def subclass_of_adam(layer):
    # Once Adam itself has been built, PyTorch runs the hooks around both classes' steps.
    return AdamWithItsOwnStep(adam(layer).param_groups)


def backward(layer, optimizer, x, step):
    # The batches are small, so that a sparse gradient's nodes change from step to step.
    batch = slice(10 * step, 10 * step + 10)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(layer(x[batch]), TARGET[batch])
    loss.backward()
    return loss


def train(layer, optimizer, x, steps=range(6)):
    for step in steps:
        backward(layer, optimizer, x, step)
        optimizer.step()
    return layer(x)


def trained_on(x, make_optimizer=adam, **options):
    layer = new_layer(**options).init_from_data(x)
    return train(layer, make_optimizer(layer), x)


def assert_same(outputs, expected):
    assert_close([outputs], [expected], 1e-6)


@pytest.mark.parametrize(
    ("make_optimizer", "sparse_grad"),
    [
        (adam, False),
        (subclass_of_adam, False),
        (sgd, False),
        (sgd, True),
        (lazy_adam, False),
        (lazy_adam, True),
    ],
)
def test_training_is_the_same_in_any_units(make_optimizer, sparse_grad):
    raw = trained_on(RAW, make_optimizer, sparse_grad=sparse_grad)
    assert_same(raw, trained_on(STANDARDISED, make_optimizer, sparse_grad=sparse_grad))


def test_with_no_bias_it_is_the_same_at_any_scale():
    assert_same(trained_on(STANDARDISED * SCALE, bias=False), trained_on(STANDARDISED, bias=False))


def test_it_is_the_same_with_a_closure_and_a_gamma_schedule():
    def trained_as_lightning_would(x):
        layer = new_layer().init_from_data(x)
        optimizer = adam(layer)
        scheduler = tel.GammaScheduler(layer, 0.5, 6, optimizer)
        for step in range(6):
            loss = optimizer.step(lambda step=step: backward(layer, optimizer, x, step))
            assert loss > 0
            scheduler.step()
        return layer(x)

    assert_same(trained_as_lightning_would(RAW), trained_as_lightning_would(STANDARDISED))


@pytest.mark.usefixtures("fresh_compiler")
def test_it_is_the_same_with_a_compiled_step():
    def compiled_sgd(layer):
        optimizer = sgd(layer)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return optimizer

    assert_same(trained_on(RAW, compiled_sgd), trained_on(STANDARDISED, sgd))


def test_the_optimiser_may_be_built_first_and_the_layer_placed_again():
    layer = new_layer()
    optimizer = adam(layer)
    for x in (RAW, STANDARDISED):
        torch.manual_seed(0)
        layer.load_state_dict(new_layer().state_dict())
        optimizer.state.clear()
        layer.init_from_data(x)
        assert_same(train(layer, optimizer, x), trained_on(STANDARDISED))


@pytest.mark.parametrize("has_metadata", [True, False])
def test_training_resumes(has_metadata):
    layer = new_layer().init_from_data(RAW)
    optimizer = adam(layer)
    train(layer, optimizer, RAW, range(3))
    # Formats such as safetensors keep only the tensors.
    state = layer.state_dict() if has_metadata else dict(layer.state_dict())
    assert list(state) == list(new_layer().state_dict())

    resumed = new_layer()
    resumed_optimizer = adam(resumed)
    resumed.load_state_dict(through_a_file(state))
    resumed_optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same(train(resumed, resumed_optimizer, RAW, range(3, 6)), trained_on(STANDARDISED))


def copy_by_state_dict(layer):
    model = nn.Sequential(new_layer())
    model.load_state_dict(through_a_file(nn.Sequential(layer).state_dict()))
    return model[0]


def copy_by_pickle(layer):
    return pickle.loads(pickle.dumps(layer))


@pytest.mark.parametrize("make_copy", [copy_by_state_dict, copy_by_pickle, copy.deepcopy])
def test_a_copy_trains_the_same_with_a_new_optimiser(make_copy):
    layer = make_copy(new_layer().init_from_data(RAW))
    assert_same(train(layer, adam(layer), RAW), trained_on(STANDARDISED))


def test_a_step_that_raises_leaves_the_layer_whole():
    layer = new_layer(sparse_grad=True).init_from_data(RAW)
    before = layer(RAW)
    with pytest.raises(RuntimeError, match="does not support sparse"):
        train(layer, adam(layer), RAW)
    assert torch.equal(layer(RAW), before)


def test_training_goes_on_after_a_step_that_was_interrupted():
    class Interrupted(torch.optim.Adam):
        is_first_step = True

        def step(self, closure=None):
            if self.is_first_step:
                self.is_first_step = False
                closure()
                raise KeyboardInterrupt
            return super().step(closure)

    layer = new_layer().init_from_data(RAW)
    optimizer = Interrupted(adam(layer).param_groups)
    with pytest.raises(KeyboardInterrupt):
        train(layer, optimizer, RAW)
    assert_same(train(layer, optimizer, RAW), trained_on(STANDARDISED))


def test_a_subclass_may_change_the_splits_before_it_calls_the_step_of_its_base():
    class Decaying(torch.optim.Adam):
        def step(self, closure=None):
            if closure is not None:
                closure()
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.detach().mul_(0.9)
            return super().step()

    def decaying(layer):
        return Decaying(adam(layer).param_groups)

    assert_same(trained_on(RAW, decaying), trained_on(STANDARDISED, decaying))


def test_pruning_after_the_splits_are_placed_is_as_pruning_before():
    def pruned(layer):
        return prune.identity(layer, "split_weight")

    before = pruned(new_layer()).init_from_data(RAW)
    after = pruned(new_layer().init_from_data(RAW))
    assert_same(train(after, adam(after), RAW), train(before, adam(before), RAW))


@pytest.mark.parametrize("wrap", [None, nn.utils.parametrizations.weight_norm])
def test_a_step_moves_no_logit_far_with_a_frozen_bias_or_a_wrapped_weight(wrap):
    x = MEAN[0] + SCALE[0] * STANDARDISED
    layer = new_layer()
    if wrap is None:
        layer.split_bias.requires_grad_(False)
    else:
        wrap(layer, "split_weight")
    layer.init_from_data(x)
    before = layer.split_weight.detach().clone()
    train(layer, lazy_adam(layer), x, range(1))
    largest_move = ((layer.split_weight - before) @ x.T).abs().max()
    assert 0.01 < largest_move < 0.3


def test_the_recipe_for_deep_trees_fits_a_photograph_to_raw_positions():
    image = torch.tensor(load_sample_image("china.jpg")[::6, ::6] / 255, dtype=torch.float32)
    axes = [6.0 * torch.arange(size) for size in image.shape[:2]]
    position = torch.cartesian_prod(*axes)
    colour = image.flatten(0, 1) - image.mean((0, 1))

    layer = tel.TreeEnsemble(2, 3, num_trees=4, depth=12, sparse_grad=True)
    layer.init_from_data(position)
    optimizer = tel.LazyAdam(tel.param_groups(layer, lr=0.03))
    for batch in torch.randint(len(position), (80, 1024)):
        optimizer.zero_grad()
        nn.functional.mse_loss(layer(position[batch]), colour[batch]).backward()
        optimizer.step()
    assert nn.functional.mse_loss(layer(position), colour) < 0.05 * colour.var()
