"""`TreeEnsemble.from_keras_weights`, on weights and an output from the authors' Keras layer."""

import numpy as np
import pytest
import torch
from cases import ROOT, assert_close

import tel_triton as tel

STORED = dict(np.load(ROOT / "tests" / "vectors" / "keras_layer.npz"))

# The splits and leaves of three trees, and then 1 / gamma.
WEIGHTS = [STORED[f"w{index}"] for index in range(7)]

MALFORMED = {
    "no gamma": WEIGHTS[:-1],
    "no first splits": WEIGHTS[1:],
    "empty": [],
    "leaves before splits": [WEIGHTS[1], WEIGHTS[0], WEIGHTS[-1]],
    "infinite gamma": [*WEIGHTS[:-1], 0.0],
}


def test_keras_weights_give_the_keras_output():
    layer = tel.TreeEnsemble.from_keras_weights(WEIGHTS)
    assert layer.gamma == pytest.approx(1 / WEIGHTS[-1].item())
    assert_close([layer(torch.tensor(STORED["x"]))], [torch.tensor(STORED["output"])], 2e-5)


@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_weights_are_refused(fault):
    with pytest.raises(ValueError, match="weights must be"):
        tel.TreeEnsemble.from_keras_weights(MALFORMED[fault])
