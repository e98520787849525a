"""Reading quantities: numbers, dates and durations, as objects or as people type them.

A quantity is read as a number and a *unit*, such as "kg", "$", or "" for a plain number. A column's
*notation* says how its text is written. It is the decimal mark, "." or ",", or "" if none is known;
or else it is the `strptime` format of dates that are not in ISO 8601.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

# The unit of a date, which is read as a year with a fraction. Pickles hold this value.
DATE = "dates"
# The unit of a duration or a time of day, which is read in hours. Pickles hold this value.
DURATION = "times"

SECONDS_PER_HOUR = 3600
SECONDS_PER_YEAR = 365.2425 * 24 * SECONDS_PER_HOUR
EPOCH_YEAR = 1970
CURRENCIES = "$€£¥₹"

MISSING_MARK = re.compile(
    r"[-–—?.*_ ]*|#?n[/.]?a\.?|<na>|n\.?d\.?|nan|nat|null|none|nil|missing|unknown|\\n|#\S+[!?]",
    re.IGNORECASE,
)
# The digits of a number, by its decimal mark. With no mark known, a comma could be for decimals or
# for thousands, and is not allowed.
DIGITS = {
    "": r"\d+\.?\d*|\.\d+|[1-9]\d{0,2}(?:[\s']\d{3})+(?:\.\d*)?",
    ".": r"\d+\.?\d*|\.\d+|[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+(?:\.\d*)?",
    ",": r"\d+(?:,\d+)?|[1-9]\d{0,2}(?:[\s'.]\d{3})+(?:,\d+)?",
}
NUMBER = {
    mark: re.compile(
        rf"""
        ([-−+(]?)                                   # a sign, or an accountant's bracket
        ([{CURRENCIES}]?) \s?
        ([-−]?)                                     # a sign after the currency
        ({digits})
        ([eE][-+]?\d+)? \s?
        ([%{CURRENCIES}]? | [°\w/]{{1,12}}(?<!\d))  # a unit
        (\)?)
        """,
        re.VERBOSE,
    )
    for mark, digits in DIGITS.items()
}

DAY_FORMATS = (
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%A, %B %d, %Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%m.%d.%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
)
TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y")
DATE_FORMATS = [*(day + hour for day, hour in product(DAY_FORMATS, TIME_FORMATS)), *MONTH_FORMATS]
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ].+)?")
CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")

MONTH_NAME = re.compile(
    r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b", re.IGNORECASE
)
# Text that starts with a number, has a mark between digits, or starts with a currency's code.
NUMBER_LIKE = re.compile(r"^\W{0,3}\d|\d[.,:]\d|^([A-Z]{3} |Rs\.? ?|kr\.? ?|[A-Z]{1,2}\$ ?)\d")
PHONE_OR_IP_ADDRESS = re.compile(r"[\d\s()+-]*\d{3}[\s)-]+(\d+[\s-])?\d{4,}|(\d+\.){3}\d+")
# Texts look like quantities if this many patterns cover more than this share of them.
MAX_PATTERNS = 8
MIN_PATTERN_SHARE = 0.8


def read_quantity(value: Any, notation: str) -> tuple[float, str] | None:
    """Returns a value's number and unit, or None if it is no quantity.

    Text that marks a missing value, such as "?", gives NaN.
    """
    if isinstance(value, str):
        return _read_text(value.strip(), notation)
    if isinstance(value, (timedelta, np.timedelta64)):
        return pd.Timedelta(value).total_seconds() / SECONDS_PER_HOUR, DURATION
    if isinstance(value, (Real, Decimal, np.bool_)):
        return float(value), ""
    if isinstance(value, time):
        seconds = value.second + value.microsecond / 1e6
        return _hours(value.hour, value.minute, seconds), DURATION
    if isinstance(value, (date, np.datetime64, pd.Period)):
        moment = value.start_time if isinstance(value, pd.Period) else pd.Timestamp(value)
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return EPOCH_YEAR + seconds / SECONDS_PER_YEAR, DATE
    return None


def text_unit(word: str) -> str:
    """Returns the unit of a number that is followed by this word.

    It is the word itself, but in quotes if it would be taken for `DATE` or `DURATION`: "3 times"
    is a count, and not three hours.
    """
    return f'"{word}"' if word in (DATE, DURATION) else word


def find_format(values: Sequence[Any]) -> tuple[str, str] | None:
    """Returns the one unit and notation under which all values are quantities, or else None."""
    for mark in DIGITS:
        units = _units(values, mark)
        if units is None:
            continue
        # People often leave a currency out.
        if units & set(CURRENCIES):
            units.discard("")
        return (units.pop(), mark) if len(units) == 1 else None

    formats = [notation for notation in DATE_FORMATS if _units(values, notation) == {DATE}]
    # Until some day is past the 12th, 01/02/2024 may be in January or February. Formats that name
    # the month can also both fit, as %b and %B fit "May", but they agree.
    is_ambiguous = len(formats) > 1 and "%m" in formats[0]
    if not formats or is_ambiguous:
        return None
    return DATE, formats[0]


def find_ambiguous_number(texts: Sequence[str], notation: str) -> str | None:
    """Returns a text such as "12,345" or "12.345" if nothing shows what its mark means."""
    if notation not in ("", ".") or not all(read_quantity(text, ",") for text in texts):
        return None
    numbers = [text for text in texts if re.search(r"\d", text)]
    mark = "," if notation else "."
    marked = [text for text in numbers if mark in text]
    # A point is a decimal one unless some numbers have three digits after it and others have none.
    if marked and (mark == "," or len(marked) < len(numbers)):
        return marked[0]
    return None


def look_like_quantities(texts: Sequence[str]) -> bool:
    """Returns whether most texts are numbers in one of a few patterns.

    "5 ft 11" and "3 May 2021" are such texts, and "patient 17" is not.
    """
    patterns: Counter[str] = Counter()
    for text in texts:
        without_months = MONTH_NAME.sub("0", text)
        if NUMBER_LIKE.search(without_months) and not PHONE_OR_IP_ADDRESS.fullmatch(text):
            patterns[re.sub(r"[\d.,]+", "0", without_months)] += 1
    covered = sum(count for _, count in patterns.most_common(MAX_PATTERNS))
    return covered > MIN_PATTERN_SHARE * len(texts)


def _units(values: Sequence[Any], notation: str) -> set[str] | None:
    """The units of the values that are present, or None if some value is no quantity."""
    units = set()
    for value in values:
        quantity = read_quantity(value, notation)
        if quantity is None:
            return None
        number, unit = quantity
        if not np.isnan(number):
            units.add(unit)
    return units


def _read_text(text: str, notation: str) -> tuple[float, str] | None:
    if MISSING_MARK.fullmatch(text):
        return np.nan, ""
    if notation not in NUMBER:
        with suppress(ValueError):
            return read_quantity(datetime.strptime(text, notation), "")
    elif match := NUMBER[notation].fullmatch(text):
        return _read_number(match, notation)
    if match := CLOCK.fullmatch(text):
        return _hours(int(match[1]), int(match[2]), float(match[3])), DURATION
    if ISO_DATE.fullmatch(text):
        with suppress(ValueError):
            return read_quantity(datetime.fromisoformat(text), notation)
    return None


def _read_number(match: re.Match[str], decimal_mark: str) -> tuple[float, str] | None:
    sign, currency, inner_sign, digits, exponent, unit, closing_bracket = match.groups("")
    if (sign == "(") != bool(closing_bracket) or re.search(r"\d", unit):
        return None
    if decimal_mark == ",":
        digits = re.sub(r"[^\d,]", "", digits).replace(",", ".")
    else:
        digits = re.sub(r"[^\d.]", "", digits)
    number = float(digits + exponent)
    if sign.strip("+") or inner_sign:
        number = -number
    return number, text_unit(currency + unit)


def _hours(hours: int, minutes: int, seconds: float) -> float:
    return hours + minutes / 60 + seconds / SECONDS_PER_HOUR
