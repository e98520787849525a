"""Making and scoring scikit-learn estimators."""

import numpy as np
import torch
from sklearn.dummy import DummyRegressor

from experiments import data
from experiments.estimators import score, tel_estimator
from tel_triton.datasets import Examples
from tel_triton.sklearn import TELClassifier

CPU = torch.device("cpu")


def test_an_estimator_gets_the_device_and_keeps_its_steps_unless_the_budget_cuts_them():
    training, _ = data.table("heart_c", seed=0)
    unlimited = tel_estimator(training, CPU, max_steps=None, depth=2)
    limited = tel_estimator(training, CPU, max_steps=5, depth=2)
    assert unlimited.get_params() == TELClassifier(device=CPU, depth=2).get_params()
    assert limited.max_steps == 5


def test_a_regressor_is_scored_in_its_targets_unit():
    examples = Examples(np.zeros((2, 1)), np.array([1.0, 7.0]))
    assert score(DummyRegressor().fit(*examples), examples) == {"rmse": 3}
