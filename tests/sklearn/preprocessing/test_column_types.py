"""Whether a column is read as quantities, as categories, or not at all."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score
from table_cases import (
    AMOUNT,
    CENTS,
    IS_FLAGGED,
    TWO_TREES,
    assert_same_model,
    fit_payments,
    infer_column,
    payments,
    read_column,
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


def polars_column(values, dtype):
    pl = pytest.importorskip("polars")
    texts = [str(value) for value in values]
    declared = pl.Enum(sorted(set(texts))) if dtype == "enum" else pl.Categorical
    return pl.DataFrame({"code": pl.Series(texts, dtype=declared)})


def arrow_column(values):
    return pa.table({"code": pa.array(values).dictionary_encode()})


@pytest.mark.parametrize(
    "declare",
    [
        lambda values: pd.DataFrame({"code": pd.Categorical(values)}),
        lambda values: pd.DataFrame({"code": pd.Categorical(values, ordered=True)}),
        lambda values: polars_column(values, "categorical"),
        lambda values: polars_column(values, "enum"),
        arrow_column,
        lambda values: arrow_column(values).to_pandas(types_mapper=pd.ArrowDtype),
    ],
)
@pytest.mark.parametrize("spell", [int, lambda code: code + 0.5, "34-{}".format, "{},000".format])
def test_a_categorical_dtype_gives_categories(declare, spell):
    # There are 40 common codes, and most rows have one of their own.
    codes = [*range(100, 140)] * 5 + [*range(300, 600)]
    with pytest.warns(UserWarning, match="all but 40 of them"):
        column = infer_column(declare([spell(code) for code in codes]))
    assert len(column.categories) == 41


def test_codes_with_a_long_tail_fit_as_well_in_a_categorical_dtype_as_in_text():
    codes = np.array([*range(100, 112)] * 10 + [*range(1000, 1180)])
    with pytest.warns(UserWarning, match="'amount' occur only once"):
        assert_same_model(payments(pd.Categorical(codes)), payments([f"p{code}" for code in codes]))


def test_a_categorical_dtype_keeps_apart_words_that_differ_in_case():
    words = ["Polish", "polish"] * 5
    assert read_column(pd.Categorical(words), words[:2]) == [0, 1]


def test_measurements_in_a_categorical_dtype_get_advice():
    with pytest.warns(UserWarning, match="left out; if they are quantities"):
        read_column(pd.Categorical(AMOUNT))


def test_version_numbers_are_learnt():
    X = pd.DataFrame({"version": ["3.1", "3.10", "3.9", "3.11"] * 30})
    y = X.version.isin(["3.10", "3.11"])
    assert TELClassifier(**TWO_TREES).fit(X, y).score(X, y) == 1


@pytest.mark.parametrize(
    "labels",
    [
        ["250", "250.0", "250.00", "401.9"],
        ["1.1", "01.1", "2.5"],
        ["1E3", "10E2", "2E1"],
        ["1,1", "1,10", "1,2"],
        ["1", "2", "none", "unknown"],
        [str(2**60 + code) for code in range(40)],
    ],
)
def test_labels_that_would_be_one_number_stay_apart(labels):
    assert sorted(read_column(labels * 5, labels)) == list(range(len(labels)))


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["$5", "$5.00", "$7.5"], [5, 5, 7.5]),
        (["5%", "5.0%", "7.5%"], [5, 5, 7.5]),
        (["-0.0", "0.0", ".5", "0.5", "+0.5"], [0, 0, 0.5, 0.5, 0.5]),
        (["1,000.5", "1000.5", "3"], [1000.5, 1000.5, 3]),
        ([*map(str, range(40)), "7.0"], [*range(40), 7]),
    ],
)
def test_one_quantity_may_have_two_spellings(texts, numbers):
    assert read_column(texts * 5, texts) == numbers


def test_many_labels_that_would_merge_are_refused_with_advice_that_works():
    versions = pd.Series([f"3.{minor}" for minor in range(40)] * 2)
    with pytest.raises(ValueError, match=r"'value' holds '3.1' and '3.10'.*categorical dtype"):
        read_column(versions)
    assert len(set(read_column(versions.astype("category")))) == 40
    assert read_column(pd.to_numeric(versions))[:2] == [3.0, 3.1]
