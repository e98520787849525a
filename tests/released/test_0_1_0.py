"""Files that version 0.1.0 stored open to the same outputs."""

import pickle
from pathlib import Path

import pytest
import torch
from cases import assert_close

import tel_triton as tel
from tests.released.helpers import ESTIMATOR_FILES, Release, any_sklearn_version

RELEASE = Release("0.1.0")
GAMMA = 0.4


def new_layer(**options):
    return tel.TreeEnsemble(5, 2, num_trees=3, depth=3, **options)


def layer_from_state(name, **options):
    layer = new_layer(**options)
    layer.load_state_dict(RELEASE.load_state(name))
    return layer


LAYER_LOADERS = {
    "layer_state.pt": layer_from_state,
    "layer_whole.pt": RELEASE.load_pickled,
    "layer_exported.pt2": RELEASE.load_exported,
}


def test_every_file_has_a_test():
    tested = {*LAYER_LOADERS, *ESTIMATOR_FILES, "logistic_state.pt", "scheduler_state.pt"}
    assert RELEASE.model_files() == tested


@pytest.mark.parametrize("name", LAYER_LOADERS)
def test_a_layer_predicts_and_trains(name):
    layer = LAYER_LOADERS[name](name)
    RELEASE.assert_layer_predicts_and_trains(layer, "layer", gamma=GAMMA)


def test_a_pickled_layer_has_every_method_and_can_be_stored_again():
    layer = RELEASE.load_pickled("layer_whole.pt")
    assert layer.gamma == GAMMA
    assert layer.routing == "smooth_step"
    assert layer.sum_trees is True
    assert layer.sparsity_report(RELEASE.x).reached_leaves >= 1
    assert layer.routing_entropy(RELEASE.x) > 0

    layer.gamma = 2.0
    from_state = new_layer()
    from_state.load_state_dict(layer.state_dict())
    from_pickle = pickle.loads(pickle.dumps(layer))
    assert repr(layer) == repr(from_state)
    assert torch.equal(from_pickle(RELEASE.x), from_state(RELEASE.x))


def test_a_pickled_hard_layer_gains_its_routing_key():
    layer = RELEASE.load_pickled("layer_whole.pt")
    assert layer.given_gamma == GAMMA
    # Turn it into what that version pickled for a hard layer.
    del layer.given_gamma
    vars(layer)["routing"] = "hard"
    assert "routing_is_hard" in pickle.loads(pickle.dumps(layer)).state_dict()


def test_a_logistic_checkpoint_loads_without_a_routing_key():
    layer = layer_from_state("logistic_state.pt", routing="logistic", bias=False, sum_trees=False)
    assert_close([layer(RELEASE.x)], [RELEASE.expected["logistic"]], 1e-6)


def test_the_first_checkpoint_of_format_1_loads():
    stored = torch.load(Path(__file__).with_name("checkpoint_v1.pt"))
    layer = new_layer()
    layer.load_state_dict(stored["state_dict"])
    assert layer.gamma == 0.7
    assert_close([layer(stored["x"])], [stored["y"]], 1e-6)


def test_a_scheduler_resumes():
    layer = new_layer()
    scheduler = tel.GammaScheduler(layer, final_gamma=5, total_steps=99)
    scheduler.load_state_dict(RELEASE.load_state("scheduler_state.pt"))
    scheduler.step()
    assert layer.gamma == pytest.approx(RELEASE.expected["next_gamma"].item(), rel=1e-12)


@any_sklearn_version
@pytest.mark.parametrize("name", ESTIMATOR_FILES)
def test_an_estimator_predicts(name):
    RELEASE.assert_estimator_predicts(name)
