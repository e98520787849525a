"""Files that were stored at commit 4a6d887 open to the same outputs.

They add a user's routing, a training run with row-sparse gradients, and estimators for a table with
dates, prices and many categories.
"""

import pickle

import pytest
import torch
from cases import CURVES, assert_close

import tel_triton as tel
from tests.released.helpers import ESTIMATOR_FILES, Release, any_sklearn_version

RELEASE = Release("4a6d887")
GAMMA = 0.4
QUINTIC = tel.Routing(CURVES["quintic"])
ROUTINGS = {
    "smooth_step": "smooth_step",
    "logistic": "logistic",
    "hard": "hard",
    "quintic": QUINTIC,
}


def load_traced(name):
    return torch.jit.load(RELEASE.folder / name)


def training_from_state(name):
    """The schedule is built with other settings, which the stored ones must replace."""
    layer = tel.TreeEnsemble(5, 2, num_trees=3, depth=6, sparse_grad=True)
    optimizer = tel.LazyAdam(tel.param_groups(layer, 0.01, weight_decay=0.1))
    scheduler = tel.GammaScheduler(layer, final_gamma=5, total_steps=99, optimizer=optimizer)
    training = {"layer": layer, "optimizer": optimizer, "scheduler": scheduler}
    states = RELEASE.load_state(name)
    for key, part in training.items():
        part.load_state_dict(states[key])
    return training


QUINTIC_LOADERS = {
    "quintic_whole.pt": RELEASE.load_pickled,
    "quintic_exported.pt2": RELEASE.load_exported,
    "quintic_traced.pt": load_traced,
}
TRAINING_LOADERS = {
    "training_state.pt": training_from_state,
    "training_whole.pt": RELEASE.load_pickled,
}


def test_every_file_has_a_test():
    states = [f"{name}_state.pt" for name in ROUTINGS]
    assert RELEASE.model_files() == {*states, *QUINTIC_LOADERS, *TRAINING_LOADERS, *ESTIMATOR_FILES}


@pytest.mark.parametrize("name", ROUTINGS)
def test_a_checkpoint_predicts_and_trains(name):
    layer = tel.TreeEnsemble(5, 2, num_trees=3, depth=3, routing=ROUTINGS[name])
    state = RELEASE.load_state(f"{name}_state.pt")
    assert list(state) == list(layer.state_dict())
    layer.load_state_dict(state)
    assert layer.gamma == GAMMA
    RELEASE.assert_layer_predicts_and_trains(layer, name, gamma=GAMMA, routing=ROUTINGS[name])


@pytest.mark.parametrize("name", QUINTIC_LOADERS)
def test_a_layer_with_a_users_routing_predicts_and_trains(name):
    layer = QUINTIC_LOADERS[name](name)
    RELEASE.assert_layer_predicts_and_trains(layer, "quintic", gamma=GAMMA, routing=QUINTIC)


def test_a_pickled_layer_has_every_method_and_can_be_stored_again():
    layer = RELEASE.load_pickled("quintic_whole.pt")
    assert layer.gamma == GAMMA
    assert layer.routing == QUINTIC
    assert layer.sparsity_report(RELEASE.x).reached_leaves >= 1
    assert layer.routing_entropy(RELEASE.x) > 0

    layer.gamma = 2.0
    from_state = tel.TreeEnsemble(5, 2, num_trees=3, depth=3, routing=QUINTIC)
    from_state.load_state_dict(layer.state_dict())
    from_pickle = pickle.loads(pickle.dumps(layer))
    assert repr(layer) == repr(from_state)
    assert torch.equal(from_pickle(RELEASE.x), from_state(RELEASE.x))


@pytest.mark.parametrize("name", TRAINING_LOADERS)
def test_training_resumes(name):
    training = TRAINING_LOADERS[name](name)
    layer = training["layer"]
    optimizer = training["optimizer"]
    scheduler = training["scheduler"]
    for _ in range(2):
        optimizer.zero_grad()
        (layer(RELEASE.x) - 1).square().mean().backward()
        optimizer.step()
        scheduler.step()
    assert_close([layer(RELEASE.x)], [RELEASE.expected["training"]], 1e-5)


@any_sklearn_version
@pytest.mark.parametrize("name", ESTIMATOR_FILES)
def test_an_estimator_predicts(name):
    RELEASE.assert_estimator_predicts(name)
