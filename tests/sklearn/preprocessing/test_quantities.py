"""Numbers and dates as people type them give the model of a clean column, or an error."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from table_cases import (
    AMOUNT,
    CENTS,
    NOISE,
    assert_same_model,
    fit_payments,
    payments,
    stored_column,
)

from tel_triton.sklearn import TELClassifier

pytestmark = pytest.mark.filterwarnings("error")

DAYS = pd.to_datetime(CENTS % 9000, unit="D")


def european(text):
    return text.translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(
    "spell",
    [
        str,
        lambda value: f" {value} ",
        lambda value: f"{value:,.2f}",
        lambda value: f"{value:.6e}",
        lambda value: f"${value:,.2f}",
        lambda value: f"(${-value:,.2f})" if value < 0 else f"${value:,.2f}",
        lambda value: f"${value}" if value > 5000 else str(value),
        lambda value: f"{value}%",
        lambda value: f"{value} kg".replace("-", "−"),
        lambda value: european(f"{value:,.2f} €"),
        lambda value: european(str(value)),
        lambda value: f"{value:,.2f}".replace(",", "\N{NO-BREAK SPACE}"),
        lambda value: Decimal(str(value)),
        lambda value: value if value > 5000 else str(value),
    ],
)
def test_numbers_in_any_spelling_are_numbers(spell):
    assert_same_model(payments([spell(value) for value in AMOUNT.tolist()]), payments())


@pytest.mark.parametrize("mark", ["?", "-", " ", "n.a.", "#DIV/0!", "Unknown", "\\N"])
def test_a_mark_among_whole_numbers_is_a_missing_value(mark):
    text = payments([mark, *CENTS[1:]]).to_csv(index=False)
    # The noise is restored, since writing and reading it can change its last digit.
    typed = pd.read_csv(io.StringIO(text)).assign(noise=NOISE)
    assert_same_model(typed, payments([np.nan, *CENTS[1:]]))


@pytest.mark.parametrize(
    "values",
    [
        ["<0.1", *map(str, AMOUNT[1:])],
        ["refused", *map(str, CENTS[1:])],
        # 12,345 could also be a little over twelve.
        [f"{value:,}" for value in CENTS % 10**5],
        # Read with a decimal point, 1.234 € would sort below 900 €.
        [european(f"{value:,} €") for value in CENTS % 10**4],
        [f"{value % 1000} {'kg' if value % 2 else 'lb'}" for value in CENTS],
        [f"{value % 7} ft {value % 120 / 10} in" for value in CENTS],
        [f"USD {value}" for value in CENTS],
        [f"Rs {abs(value)}" for value in CENTS],
        # Beside "1:02:03", "59:30" may be minutes and seconds.
        ["1:02:03", *(f"{value % 60}:{value % 59:02}" for value in CENTS[1:])],
        # Either the day or the month may come first.
        [f"{value % 12 + 1}/{value % 11 + 1}/{1990 + value % 31}" for value in CENTS],
        DAYS.strftime("%d-%m-%y"),
    ],
)
def test_ambiguous_quantities_are_refused_by_name(values):
    with pytest.raises(ValueError, match="column 'amount' holds"):
        fit_payments(payments(values))


def test_a_unit_may_be_left_out_after_fit_but_not_changed():
    model = fit_payments(payments([f"{value} kg" for value in AMOUNT]))
    clean = payments()
    expected = fit_payments(clean).decision_function(clean)
    np.testing.assert_array_equal(model.decision_function(clean), expected)
    with pytest.raises(ValueError, match="'amount' held numbers in kg"):
        model.predict(payments([f"{value} lb" for value in AMOUNT]))


@pytest.mark.parametrize(
    ("word", "temporal"), [("times", pd.to_timedelta(CENTS, unit="s")), ("dates", DAYS)]
)
def test_a_count_of_times_or_dates_is_no_duration_or_date(word, temporal):
    counts = payments([f"{value} {word}" for value in CENTS])
    model = fit_payments(counts)
    expected = model.decision_function(counts)
    np.testing.assert_array_equal(model.decision_function(payments(CENTS)), expected)
    with pytest.raises(ValueError, match=f"'amount' held numbers in \"{word}\""):
        model.predict(payments(temporal))
    with pytest.raises(ValueError, match=f"'amount' held {word}"):
        fit_payments(payments(temporal)).predict(counts)


def test_a_few_counts_of_times_are_categories_as_with_any_other_word():
    few_values = CENTS % 3
    times = payments([f"{value} times" for value in few_values])
    assert_same_model(times, payments([f"{value} laps" for value in few_values]))


def test_a_column_from_an_older_pickle_still_reads_counts_of_times():
    column = stored_column(categories=None, unit="times", notation="")
    assert column.encode(np.array(["3 times"], object)).tolist() == [3]


def test_dates_are_years_in_any_container():
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(300) * 5, unit="D")
    X = pd.DataFrame({"seen": days})
    y = days > "2022-07-01"
    model = TELClassifier(1, 1, max_steps=40).fit(X, y)
    assert model.score(X, y) > 0.98
    assert model.export_text().startswith("seen ≤ 2022.")

    expected = model.decision_function(X)
    zoned = days.tz_localize("UTC").tz_convert("Asia/Tokyo")
    for same in (days.date, days.strftime("%Y-%m-%d"), zoned, zoned.astype(str), days.as_unit("s")):
        output = model.decision_function(pd.DataFrame({"seen": same}))
        np.testing.assert_array_equal(output, expected)
    with pytest.raises(ValueError, match="'seen' held dates"):
        model.predict(X.astype("int64"))


@pytest.mark.parametrize(
    "notation",
    [
        "%d/%m/%Y",
        "%m/%d/%Y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%Y/%m/%d",
        "%b %d, %Y",
        "%d %B %Y",
        "%Y-%m",
        "%b %Y",
    ],
)
def test_dates_may_be_in_any_unambiguous_notation(notation):
    dates = DAYS if "%d" in notation else DAYS.to_period("M").to_timestamp()
    assert_same_model(payments(dates.strftime(notation)), payments(dates))
