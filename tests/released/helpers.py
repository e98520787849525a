"""Opening the files that a release stored.

Those files stand for the ones that users have, so they must never be regenerated.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cases import assert_close, exact

ESTIMATOR_FILES = ["classifier.pkl", "tree.pkl", "regressor.pkl"]

# The installed scikit-learn need not be the one that pickled the estimators.
any_sklearn_version = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning"
)


class Release:
    """One folder of stored files.

    Attributes:
        expected: each model's output when it was stored.
        x: the input of the layers. That of the estimators is `table.csv`.
    """

    def __init__(self, name):
        self.folder = Path(__file__).with_name(name)
        with np.load(self.folder / "expected.npz") as arrays:
            self.expected = {key: torch.tensor(array) for key, array in arrays.items()}
        self.x = self.expected["x"]

    def model_files(self):
        names = {path.name for path in self.folder.iterdir()}
        return names - {"expected.npz", "table.csv"}

    def load_state(self, name):
        return torch.load(self.folder / name)

    def load_pickled(self, name):
        return torch.load(self.folder / name, weights_only=False)

    def load_exported(self, name):
        return torch.export.load(self.folder / name).module()

    def assert_layer_predicts_and_trains(self, layer, output, **options):
        """Check the output against the stored one, and the gradients against the reference's."""
        x = self.x.clone().requires_grad_()
        y = layer(x)
        assert_close([y], [self.expected[output]], 1e-6)

        inputs = [x, layer.split_weight, layer.leaf_weight, layer.split_bias]
        expected_gradients = exact(inputs, grad_y=torch.ones_like(y), **options)[1:]
        assert_close(torch.autograd.grad(y.sum(), inputs), expected_gradients)

    def assert_estimator_predicts(self, name):
        file = self.folder / name
        estimator = pickle.loads(file.read_bytes())
        table = pd.read_csv(self.folder / "table.csv")
        predict = estimator.predict if file.stem == "regressor" else estimator.predict_proba
        np.testing.assert_allclose(predict(table), self.expected[file.stem], rtol=1e-5, atol=1e-6)
