"""Dates and times as text are read as the objects that they stand for, or refused."""

import io

import numpy as np
import pandas as pd
import pytest
from table_cases import CENTS, read_column, stored_column

pytestmark = pytest.mark.filterwarnings("error")

MOMENTS = pd.Series(pd.Timestamp("2015-01-01") + pd.to_timedelta(CENTS[:80] * 7, unit="min"))
DURATIONS = pd.Series(pd.to_timedelta(CENTS[:80], unit="s"))


def through_csv(values):
    text = pd.DataFrame({"value": values}).to_csv(index=False)
    return pd.read_csv(io.StringIO(text))["value"]


@pytest.mark.parametrize(
    "notation",
    [
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y-%m-%d %I:%M %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S %Y",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%m/%d/%Y, %I:%M:%S %p",
        "%d.%m.%Y %H:%M:%S.%f",
        "%B %d, %Y at %I:%M%p",
        "%H:%M %d/%m/%Y",
    ],
)
def test_a_timestamp_may_be_written_in_many_ways(notation):
    texts = MOMENTS.dt.strftime(notation)
    expected = read_column(MOMENTS)
    assert read_column(texts) == expected
    assert read_column(texts.str.upper()) == expected
    assert read_column(texts, MOMENTS) == expected


@pytest.mark.parametrize("notation", ["%I:%M %p", "%I:%M:%S%p", "%H:%M", "%H:%M:%S", "%H:%M:%SZ"])
def test_a_time_of_day_is_read_in_hours(notation):
    texts = MOMENTS.dt.strftime(notation)
    expected = (MOMENTS.dt.hour + MOMENTS.dt.minute / 60).tolist()
    assert read_column(texts) == expected
    assert read_column(MOMENTS.dt.time, texts) == expected


def test_noon_comes_before_one_in_the_afternoon():
    assert read_column(["12 PM", "1 PM", "11 PM"]) == [12, 13, 23]
    assert read_column(["12:30 a.m.", "1:30 p.m."]) == [0.5, 13.5]


@pytest.mark.parametrize(
    "values",
    [
        MOMENTS,
        MOMENTS + pd.Timedelta(microseconds=250_000),
        MOMENTS.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris"),
        MOMENTS.dt.time,
        *(MOMENTS.dt.to_period(frequency) for frequency in ["Q", "M", "W", "D", "h"]),
        DURATIONS,
        DURATIONS / 8,
    ],
)
def test_what_pandas_writes_is_read_as_what_it_held(values):
    expected = read_column(values)
    assert read_column(through_csv(values)) == expected
    assert read_column(values, through_csv(values)) == expected


def test_durations_may_be_written_by_python_in_iso_8601_or_in_days():
    expected = read_column(DURATIONS)
    assert read_column([str(value.to_pytimedelta()) for value in DURATIONS]) == expected
    assert read_column([value.isoformat() for value in DURATIONS]) == expected
    assert read_column(DURATIONS, ["3 days"]) == [72]


def test_the_order_of_day_and_month_is_that_of_fit_in_every_row():
    fitted = ["25/12/2022 10:00", "01/02/2022"]
    expected = read_column(pd.to_datetime(["2022-04-03 00:00", "2022-04-03 13:05"]))
    assert read_column(fitted, ["03/04/2022", "3/4/2022 1:05 PM"]) == expected


@pytest.mark.parametrize(
    "text",
    [
        "12/25/2022",
        "03.04.2022",
        "2022-13-05",
        "3/4/22",
        "now",
        "12:27",
        "2022-09-11 12:27:02 CST",
        # pandas would read this as two hours west of Greenwich.
        "2022-09-11 12:27:02 GMT+2",
    ],
)
def test_text_that_pandas_would_guess_at_is_refused(text):
    with pytest.raises(ValueError, match="'value' held dates"):
        read_column(["25/12/2022", "01/02/2022"], [text])


@pytest.mark.parametrize("labels", [["1.2.3", "1.2.4"], ["DEC-1001", "MAR-1002"], ["May", "June"]])
def test_labels_that_pandas_could_parse_stay_labels(labels):
    assert sorted(read_column(labels * 5, labels)) == [0, 1]


def test_a_two_digit_year_is_refused_with_advice_that_works():
    texts = MOMENTS.dt.strftime("%d/%m/%y %H:%M")
    with pytest.raises(ValueError, match=r"'value' holds.*to_datetime\(format=\)"):
        read_column(texts)
    assert read_column(pd.to_datetime(texts, format="%d/%m/%y %H:%M")) == read_column(MOMENTS)


def test_a_stored_column_keeps_its_notation():
    column = stored_column(categories=None, unit="dates", notation="%m.%d.%Y %H:%M")
    years = column.encode(np.array(["07.02.2022 12:00", "01.01.9999 00:00"], object))
    np.testing.assert_allclose(years, [2022.5, 9999], atol=0.005)
