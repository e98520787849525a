"""Files that version 0.1.0 stored must open to the same outputs, however the code has moved since."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cases import assert_close, exact, make

import tel_triton as tel

FOLDER = Path(__file__).with_name("0.1.0")
EXPECTED = {name: torch.tensor(value) for name, value in np.load(FOLDER / "expected.npz").items()}
X = EXPECTED["x"]


def from_state(name, **options):
    layer = tel.TreeEnsemble(5, 2, 3, 3, **options)
    layer.load_state_dict(torch.load(FOLDER / name))
    return layer


LAYERS = {
    "layer_state.pt": from_state,
    "layer_whole.pt": lambda name: torch.load(FOLDER / name, weights_only=False),
    "layer_exported.pt2": lambda name: torch.export.load(FOLDER / name).module(),
}
ESTIMATORS = ["classifier", "tree", "regressor"]


def test_every_file_has_a_test():
    others = ["logistic_state.pt", "scheduler_state.pt", "expected.npz", "table.csv"]
    assert {path.name for path in FOLDER.iterdir()} == {
        *LAYERS,
        *(f"{name}.pkl" for name in ESTIMATORS),
        *others,
    }


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_predicts_and_trains(name):
    layer, x = LAYERS[name](name), X.clone().requires_grad_()
    inputs = [x, layer.split_weight, layer.leaf_weight, layer.split_bias]
    y = layer(x)
    assert_close([y], [EXPECTED["layer"]], 1e-6)
    assert_close(
        torch.autograd.grad(y.sum(), inputs), exact(inputs, gamma=0.4, grad_y=torch.ones(7, 2))[1:]
    )


def test_a_pickled_layer_is_whole():
    layer = LAYERS["layer_whole.pt"]("layer_whole.pt")
    assert (layer.gamma, layer.routing, layer.sum_trees) == (0.4, "smooth_step", True)
    assert layer.sparsity_report(X).reached_leaves >= 1
    assert layer.routing_entropy(X) > 0
    layer.gamma = 2.0
    fresh = tel.TreeEnsemble(5, 2, 3, 3)
    fresh.load_state_dict(layer.state_dict())
    assert repr(layer) == repr(fresh)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(X), fresh(X))


def test_a_logistic_checkpoint():
    layer = from_state("logistic_state.pt", routing="logistic", bias=False, sum_trees=False)
    assert_close([layer(X)], [EXPECTED["logistic"]], 1e-6)


def test_a_scheduler_resumes():
    layer = tel.TreeEnsemble(5, 2, 3, 3)
    scheduler = tel.GammaScheduler(layer, 5, 99)
    scheduler.load_state_dict(torch.load(FOLDER / "scheduler_state.pt"))
    scheduler.step()
    assert layer.gamma == pytest.approx(EXPECTED["next_gamma"].item(), rel=1e-12)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_predicts(name):
    model, table = (
        pickle.loads((FOLDER / f"{name}.pkl").read_bytes()),
        pd.read_csv(FOLDER / "table.csv"),
    )
    predict = model.predict if name == "regressor" else model.predict_proba
    np.testing.assert_allclose(predict(table), EXPECTED[name], rtol=1e-5, atol=1e-6)


def test_the_operator_keeps_its_schema():
    problem = (
        "Tensor x, Tensor split_weight, Tensor leaf_weight, Tensor? split_bias, Tensor gamma, "
        "int routing, bool sum_trees, str backend"
    )
    assert (
        str(torch.ops.tel_triton.forward.default._schema)
        == f"tel_triton::forward({problem}) -> (Tensor, Tensor)"
    )


@pytest.mark.parametrize(("code", "routing"), list(enumerate(["smooth_step", "logistic", "hard"])))
def test_the_routings_keep_their_codes(code, routing):
    tensors, grad_y = [tensor.requires_grad_() for tensor in make(9, 4, 2, 3, 3)], torch.randn(9, 2)
    y, gamma = torch.ops.tel_triton.forward(*tensors, torch.tensor(0.75), code, True, "auto")
    assert gamma == 0.75
    assert_close(
        [y, *torch.autograd.grad(y, tensors, grad_y)],
        exact(tensors, gamma=0.75, routing=routing, grad_y=grad_y),
    )
    halves = [tensor.bfloat16() for tensor in tensors]
    y, _ = torch.ops.tel_triton.forward(*halves, torch.tensor(0.75), code, True, "auto")
    assert y.dtype == torch.float32
    assert_close([y], exact(halves, gamma=0.75, routing=routing)[:1])


def test_the_sparsity_measures_keep_their_codes():
    x, split_weight, _, split_bias = make(9, 4, 1, 3, 3)
    probability = tel.leaf_probabilities(x, split_weight, split_bias)
    for code, expected in {3: (probability > 0).sum(-1), 4: probability.square().sum(-1)}.items():
        arguments = (
            x,
            split_weight,
            torch.ones(3, 8, 1),
            split_bias,
            torch.tensor(1.0),
            code,
            False,
            "auto",
        )
        assert_close([torch.ops.tel_triton.forward(*arguments)[0].squeeze(-1)], [expected])
