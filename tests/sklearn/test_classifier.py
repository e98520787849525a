"""The classifier's accuracy, its labels, and its class weights."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs, make_classification
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from table_cases import IS_FLAGGED, QUICK, TWO_TREES, fit_payments, no_warnings, payments

from tel_triton.sklearn import TELClassifier

YES_OR_NO = np.where(IS_FLAGGED, "yes", "no")


def test_the_default_classifier_beats_boosting():
    x, y = make_classification(1600, 10, n_informative=6, random_state=0)

    def auc(model):
        model.fit(x[::2], y[::2])
        return roc_auc_score(y[1::2], model.decision_function(x[1::2]))

    assert auc(TELClassifier()) > auc(HistGradientBoostingClassifier())


@no_warnings
def test_a_messy_table_is_learnt(patients, patient_model):
    table, y = patients
    assert patient_model.score(table[400:], y[400:]) > 0.93
    importance = pd.Series(patient_model.feature_importances_, patient_model.feature_names_in_)
    assert set(importance.nlargest(3).index) == {"age", "smoker", "diabetic"}
    assert not importance[["record", "site", "dose", "notes"]].any()
    assert importance.sum() == pytest.approx(1)


def test_many_classes_with_string_labels():
    x, y = make_blobs(900, 6, centers=30, random_state=0)
    labels = np.char.add("class ", y.astype(str))
    model = TELClassifier(8, 3, max_steps=100).fit(x[::2], labels[::2])
    assert model.score(x[1::2], labels[1::2]) > 0.95


@pytest.mark.parametrize("num_trees", [1, 40])
def test_a_tiny_table_with_a_class_of_one_row(num_trees):
    x = [[0, 0], [0, 1], [1, 0], [1, 1], [5, 5]]
    y = ["a", "b", "b", "a", "rare"]
    assert TELClassifier(num_trees).fit(x, y).predict(x).tolist() == y


def test_too_many_classes_are_refused_before_the_table_is_read():
    # Reading this table would raise an error of its own.
    infinite = np.full((30_000, 2), np.inf)
    with pytest.raises(ValueError, match="10,000 classes"):
        TELClassifier().fit(infinite, np.arange(30_000) % 10_000)


@no_warnings
@pytest.mark.parametrize(
    "y", [["a", "b", None], ["a", "b", np.nan], pd.array([0, 1, None], dtype="Int64")]
)
def test_a_missing_label_is_refused(y):
    with pytest.raises(ValueError, match="1 of its values are missing"):
        TELClassifier().fit([[0], [1], [2]], y)


@no_warnings
@pytest.mark.parametrize("label", ["yes ", "", "?", "#N/A", "nan"])
def test_a_mistyped_label_is_refused(label):
    with pytest.raises(ValueError, match=f"label {label!r}"):
        TELClassifier().fit(payments(), [label, *YES_OR_NO[1:]])


@no_warnings
def test_labels_may_differ_in_case_only_if_they_are_codes():
    with pytest.raises(ValueError, match=r"'yes'.*case"):
        TELClassifier().fit(payments(), ["Yes", *YES_OR_NO[1:]])
    model = TELClassifier(**TWO_TREES).fit(payments(), np.where(IS_FLAGGED, "A", "a"))
    assert model.classes_.tolist() == ["A", "a"]


@no_warnings
def test_labels_may_be_objects_of_one_type():
    X = payments()
    model = TELClassifier(**TWO_TREES).fit(X, IS_FLAGGED.astype(object))
    np.testing.assert_array_equal(model.decision_function(X), fit_payments(X).decision_function(X))
    with pytest.raises(ValueError, match="several types"):
        TELClassifier().fit(X, np.array([1, "1", 0] * 100, object))


@pytest.mark.parametrize(
    ("class_weight", "rare_weight", "expected"),
    [
        (None, 1, 0.1),
        ("balanced", 1, 0.5),
        ("balanced", 2.5, 0.5),
        ({"rare": 3}, 1, 0.25),
        (None, 4.5, 1 / 3),
    ],
)
def test_weights_set_the_odds(class_weight, rare_weight, expected):
    y = np.array(["rare"] * 100 + ["common"] * 900)
    model = TELClassifier(4, 2, max_steps=60, class_weight=class_weight)
    model.fit(np.zeros((1000, 1)), y, np.where(y == "rare", rare_weight, 1))
    assert model.predict_proba([[0]])[0, 1] == pytest.approx(expected, abs=0.03)


def test_class_weights_may_name_labels_that_look_like_numbers():
    model = TELClassifier(**QUICK, class_weight={"0": 1, "1": 3, "2": 5})
    model.fit(np.zeros((400, 1)), ["0", "1"] * 200)
    assert model.predict_proba([[0]])[0, 1] == pytest.approx(0.75, abs=0.03)
