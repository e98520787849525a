"""A category is found again after its type has changed, and is never taken for another."""

import datetime as dt
import io
from decimal import Decimal
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from table_cases import infer_column, read_column, stored_column

from tel_triton.sklearn.preprocessing.columns import UNKNOWN

pytestmark = pytest.mark.filterwarnings("error")

VERSIONS = ["3.1", "3.10", "3.9"]


@pytest.mark.parametrize(("fitted", "predicted"), list(permutations(["f2", "f4", "f8"], 2)))
def test_a_category_is_the_same_in_any_float_dtype(fitted, predicted):
    doses = np.array([0.1, 0.25, 0.3, 2, 7.7])
    # pandas has no categories in float16, so those are widened again.
    declared = pd.Categorical(np.tile(doses.astype(fitted).astype(float), 2))
    assert read_column(declared, doses.astype(predicted)) == [0, 1, 2, 3, 4]


def test_neighbouring_codes_are_not_rounded_together():
    declared = pd.Categorical([2048, 2**24] * 2)
    assert read_column(declared, [2048.0, 2049.0, 2.0**24 + 1]) == [1, UNKNOWN, UNKNOWN]


def test_a_number_that_may_be_two_labels_is_refused_with_advice_that_works():
    text = "value\n3.10\n3.9"
    with pytest.raises(ValueError, match=r"'value'.*'3.1' or '3.10'.*dtype=\{'value': str\}"):
        read_column(VERSIONS * 2, pd.read_csv(io.StringIO(text)).value)
    as_text = pd.read_csv(io.StringIO(text), dtype={"value": str})
    assert read_column(VERSIONS * 2, as_text.value) == [1, 2]
    assert read_column(VERSIONS * 2, [3.9]) == [2]


def test_a_long_code_that_has_become_a_float_is_refused():
    codes = [2**60 + 1, 2**60 + 2]
    with pytest.raises(ValueError, match=r"'value'.*long codes"):
        read_column(pd.Categorical(codes * 2), np.array(codes, float))


def test_a_new_label_is_not_taken_for_one_of_equal_value():
    assert read_column(pd.Categorical(["3.1", "3.9"] * 2), ["3.10", "3.9"]) == [UNKNOWN, 1]
    assert read_column(["007", "012"] * 2, ["7", "12"]) == [0, 1]


def test_spaces_do_not_turn_a_label_into_its_neighbour():
    assert read_column(["A", "a"] * 2, [" A", "a "]) == [0, 1]
    assert read_column(VERSIONS * 2, ["3.1 ", " 3.10"]) == [0, 1]


@pytest.mark.parametrize(
    "levels",
    [
        pd.interval_range(0, 2),
        pd.date_range("2020", periods=2),
        pd.date_range("2020", periods=2, tz="Asia/Tokyo"),
        pd.to_timedelta([1, 2], unit="D"),
        pd.period_range("2020-01", periods=2, freq="M"),
        [dt.date(2020, 1, 1), dt.date(2020, 1, 2)],
        [Decimal("0.10"), Decimal("0.20")],
        pd.Index([np.str_("a"), np.str_("b")], object),
    ],
)
def test_a_column_stores_only_plain_values(levels):
    X = pd.DataFrame({"value": pd.Categorical.from_codes([0, 1] * 2, levels)})
    column = infer_column(X)
    from_file = pd.read_csv(io.StringIO(X.to_csv(index=False)))
    for same in (X, from_file):
        assert column.encode(same.value.to_numpy(object)).tolist() == [0, 1] * 2

    state = column.__getstate__()
    assert {type(category) for category in state.pop("categories")} == {str}
    assert {type(value) for value in state.values()} == {str, bool}


def test_a_stored_column_finds_categories_as_it_was_trained_to():
    column = stored_column(categories=("007", "7", "A", "a"))
    assert column.encode(np.array([" A", 7, "A"], object)).tolist() == [3, 1, 2]
