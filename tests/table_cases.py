"""Tables, settings and small layers that the tests of `sklearn` and `interpret` share."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_wine

from tel_triton import TreeEnsemble
from tel_triton.sklearn import TELClassifier
from tel_triton.sklearn.preprocessing.column_types import infer_columns
from tel_triton.sklearn.preprocessing.columns import to_matrix
from tel_triton.sklearn.preprocessing.frames import read_table
from tel_triton.sklearn.table import Column

# Settings for fits that take a moment. They train on the CPU, since a GPU rounds anew in each run.
QUICK = {"num_trees": 4, "depth": 2, "max_steps": 40, "learning_rate": 0.03, "device": "cpu"}
TWO_TREES = QUICK | {"num_trees": 2}
SIXTY_STEPS = QUICK | {"max_steps": 60}
EIGHT_TREES = {"num_trees": 8, "depth": 2, "max_steps": 100, "learning_rate": 0.02}

# Any warning fails the test, except that about the identifiers in the `patients` fixture.
no_warnings = pytest.mark.filterwarnings("error", "ignore:most values of column '(record|x4)'")

WINE_X, WINE_Y = load_wine(return_X_y=True)

# The columns and the labels of `payments`.
_rng = np.random.default_rng(0)
CENTS = _rng.integers(-(10**5), 10**6, 300)
AMOUNT = CENTS / 100
NOISE = _rng.random(300)
KIND = _rng.choice(["a", "b", "c"], 300)
IS_FLAGGED = (AMOUNT > 4000) ^ (KIND == "a")


def payments(amount=AMOUNT, kind=KIND):
    """A clean table of 300 rows, in which a test can replace a column by another spelling of it."""
    return pd.DataFrame({"amount": amount, "kind": kind, "noise": NOISE})


def fit_payments(X):
    return TELClassifier(**TWO_TREES).fit(X, IS_FLAGGED)


def assert_same_model(X, clean):
    """Asserts that fitting and predicting two forms of `payments` gives exactly the same."""
    np.testing.assert_array_equal(
        fit_payments(X).decision_function(X), fit_payments(clean).decision_function(clean)
    )


def infer_column(X):
    """How `fit` reads the first column of a table."""
    return infer_columns(read_table(X), np.ones(len(X), bool))[0]


def read_column(fitted, predicted=None):
    """The numbers or codes that `predicted` gets, in a column "value" that held `fitted` in fit."""
    X = pd.DataFrame({"value": fitted})
    column = infer_column(X)
    matrix = to_matrix(read_table(X), [column])
    if predicted is not None:
        matrix = to_matrix(read_table(pd.DataFrame({"value": predicted})), [column])
    return matrix[:, 0].tolist()


def stored_column(**attributes):
    """A `Column` as unpickling makes it, which sets what was stored and calls no `__init__`."""
    column = Column.__new__(Column)
    vars(column).update(name="value", **attributes)
    return column


def survey(num_rows, seed):
    """Five answers from 0 to 3, and a noisy label that depends on two of them."""
    rng = np.random.default_rng(seed)
    x = rng.integers(4, size=(num_rows, 5))
    y = rng.logistic(size=num_rows) < 0.7 * (x[:, 0] - x[:, 1])
    return x, y


def visits(num_subjects, seed):
    """Eight nearly equal rows for each subject, their noisy label, and each row's subject."""
    rng = np.random.default_rng(seed)
    subject = np.repeat(np.arange(num_subjects), 8)
    traits = rng.normal(size=(num_subjects, 10))
    y = rng.logistic(size=num_subjects) < traits[:, 0]
    x = traits[subject] + 0.05 * rng.normal(size=(len(subject), 10))
    return x, y[subject], subject


def random_layer(*shape, **options):
    layer = TreeEnsemble(*shape, dtype=torch.float64, **options)
    generator = torch.Generator().manual_seed(0)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.4, generator=generator)
    return layer


def random_rows(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def set_weights(layer, weight, bias, leaves):
    """Sets a layer's parameters from flat lists."""
    layer.split_weight.detach().flatten().copy_(torch.tensor(weight))
    layer.split_bias.detach().flatten().copy_(torch.tensor(bias))
    layer.leaf_weight.detach().flatten().copy_(torch.tensor(leaves))


def stump(weight, bias, leaves, **options):
    """One tree with one split and one output."""
    layer = TreeEnsemble(len(weight), 1, 1, 1, **options)
    set_weights(layer, weight, [bias], leaves)
    return layer
