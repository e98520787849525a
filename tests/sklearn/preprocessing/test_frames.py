"""A table gives the same model in any container, and keeps its column names."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.preprocessing import OneHotEncoder
from table_cases import (
    AMOUNT,
    CENTS,
    IS_FLAGGED,
    KIND,
    NOISE,
    SIXTY_STEPS,
    TWO_TREES,
    assert_same_model,
    fit_payments,
    no_warnings,
    payments,
)

from tel_triton.sklearn import TELClassifier, TELRegressor

pl = pytest.importorskip("polars")

pytestmark = no_warnings


def arrow_table():
    """Columns of many Arrow types, each with its first value missing."""

    def column(values, dtype=None):
        return pa.array([None, *values[1:]], dtype)

    cents = CENTS.tolist()
    return pa.table(
        {
            "amount": column([Decimal(c) / 100 for c in cents], pa.decimal128(9, 2)),
            "kind": column(KIND.tolist()).dictionary_encode(),
            "text": column(KIND[::-1].tolist(), pa.large_string()),
            "count": column([c % 100 for c in cents], pa.int16()),
            "flag": column((NOISE > 0.5).tolist()),
            "day": column([dt.date(2020, 1, 1) + dt.timedelta(c % 900) for c in cents]),
            "stay": column([dt.timedelta(minutes=c % 700) for c in cents]),
            "hour": column([dt.time(c % 24, c % 59) for c in cents]),
            "empty": pa.nulls(300),
        }
    )


@pytest.mark.parametrize(
    "convert",
    [lambda table: table, pl.from_arrow, lambda table: table.to_pandas(types_mapper=pd.ArrowDtype)],
)
def test_every_library_gives_the_same_model_and_names(convert):
    plain = arrow_table().to_pandas()
    X = convert(arrow_table())
    expected = TELClassifier(**TWO_TREES).fit(plain, pl.Series(IS_FLAGGED))
    model = TELClassifier(**TWO_TREES).fit(X, pl.Series(IS_FLAGGED))
    output = model.decision_function(X)
    np.testing.assert_array_equal(output, expected.decision_function(plain))
    assert model.export_text() == expected.export_text()
    assert set(np.argsort(model.feature_importances_)[-2:]) == {0, 1}

    reversed_row = plain.iloc[5][::-1]
    reversed_tuple = next(plain.iloc[5:, ::-1].itertuples(index=False))
    for row in (X[5:6], reversed_row, reversed_row.to_dict(), reversed_tuple):
        assert model.explain(row).output == pytest.approx(output[5])

    reversed_table = convert(arrow_table().select(range(8, -1, -1)))
    for method in (model.predict, model.explain, model.export_text, model.prune):
        with pytest.raises(ValueError, match="'empty' in the place of 'amount'"):
            method(reversed_table[:1])


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.table,
        pa.RecordBatch.from_pandas,
        lambda X: X.to_records(index=False),
        lambda X: X.to_dict("records"),
        lambda X: list(X.itertuples(index=False)),
        lambda X: [row for _, row in X.iterrows()],
    ],
)
def test_names_survive_any_container(convert):
    X = payments().drop(columns="kind")
    model = TELClassifier(1, 1, max_steps=20).fit(convert(X), AMOUNT > 4000)
    assert model.export_text().startswith("amount")
    with pytest.raises(ValueError, match="'noise' in the place of 'amount'"):
        model.predict(convert(X[["noise", "amount"]]))


def test_a_row_whose_names_are_numbers_is_read_by_them():
    X = pd.DataFrame(np.column_stack([AMOUNT, NOISE]))
    model = fit_payments(X)
    assert model.explain(X.iloc[3][::-1]).output == pytest.approx(model.decision_function(X)[3])


def test_arrays_and_lists_may_hold_strings(patients):
    table, y = patients
    # Only a frame can mark numbers as categories.
    table = table.drop(columns="ward")
    expected = TELClassifier(**SIXTY_STEPS).fit(table[:400], y[:400]).predict_proba(table)
    for rows in (table.to_numpy(), table.to_numpy().tolist()):
        model = TELClassifier(**SIXTY_STEPS).fit(rows[:400], y[:400].tolist())
        np.testing.assert_array_equal(model.predict_proba(rows), expected)


def test_sparse_rows_fit_as_dense_ones():
    X = OneHotEncoder().fit_transform(np.column_stack([KIND, AMOUNT > 4000]))
    dense = X.toarray()
    sparse_frame = pd.DataFrame(dense).astype(pd.SparseDtype(float, 0))
    for same in (X, sparse.coo_array(X), sparse_frame):
        assert_same_model(same, dense)


def test_a_sparse_matrix_too_large_to_be_made_dense_is_refused():
    with pytest.raises(ValueError, match="made dense"):
        TELClassifier().fit(sparse.eye(10**5), np.arange(10**5) % 2)


def test_a_masked_value_is_missing():
    x = np.ma.masked_greater(np.arange(80).reshape(40, 2), 50)
    model = TELRegressor(**SIXTY_STEPS).fit(x, np.arange(40))
    np.testing.assert_array_equal(model.predict(x), model.predict(x.astype(float).filled(np.nan)))


def test_masked_rows_in_a_list_keep_their_masks():
    x = np.ma.masked_greater(np.column_stack([AMOUNT, NOISE]), 8000)
    assert_same_model(list(x), x.filled(np.nan))


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="collect it"):
        fit_payments(pl.LazyFrame({"amount": AMOUNT}))


def test_a_frame_without_rows_is_refused(patients, patient_model):
    table, _ = patients
    with pytest.raises(ValueError, match="at least one row"):
        patient_model.predict(table[:0])


def test_two_columns_of_one_name_are_refused(patients):
    table, y = patients
    with pytest.raises(ValueError, match=r"(?s)several columns.*'age'"):
        TELClassifier(**SIXTY_STEPS).fit(table.rename(columns={"dose": "age"}), y)
