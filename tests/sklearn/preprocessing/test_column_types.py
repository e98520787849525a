"""Whether a column is read as quantities, as categories, or not at all."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from table_cases import (
    AMOUNT,
    CENTS,
    IS_FLAGGED,
    TWO_TREES,
    assert_same_model,
    fit_payments,
    payments,
)

from tel_triton.sklearn import TELClassifier

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "spell", ["{} years old".format, lambda value: f"{value % 12 + 1}/{value // 12 + 1}/24"]
)
def test_unreadable_quantities_that_repeat_become_categories_with_a_warning(spell):
    with pytest.warns(UserWarning, match="'amount' holds quantities.*no order"):
        fit_payments(payments([spell(value) for value in CENTS % 40]))


@pytest.mark.parametrize(
    "spell",
    [
        "patient {}".format,
        "{:08}".format,
        "A-{}".format,
        "555-{:04}".format,
        lambda number: f"{number * 7919**5 % 16**12:x}",
    ],
)
def test_identifiers_are_left_out_with_a_warning(spell):
    X = payments().assign(record=[spell(number) for number in range(300)])
    # A heavy row is still one observation, so its identifier does not become a category.
    with pytest.warns(UserWarning, match="'record'.*left out"):
        model = TELClassifier(**TWO_TREES).fit(X, IS_FLAGGED, sample_weight=np.full(300, 500))
    assert model.feature_importances_[3] == 0


@pytest.mark.parametrize("share_without_code", [0.6, 0.1, 0.98])
def test_whether_a_row_has_an_identifier_can_be_learnt(share_without_code):
    has_code = np.random.default_rng(0).random(1000) > share_without_code
    X = pd.DataFrame({"code": np.where(has_code, [f"C{i}" for i in range(1000)], "none")})
    mostly_identifiers = share_without_code < 0.5
    with pytest.warns(UserWarning, match="'code'") if mostly_identifiers else nullcontext():
        model = TELClassifier(**TWO_TREES).fit(X[:500], has_code[:500])
    assert roc_auc_score(has_code[500:], model.decision_function(X[500:])) == 1


def test_measurements_keep_their_order_in_a_categorical_dtype():
    rounded = (AMOUNT / 1000).round(1)
    assert_same_model(payments(pd.Categorical(rounded)), payments(rounded))
