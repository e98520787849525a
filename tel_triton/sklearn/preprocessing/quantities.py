"""Reading quantities: numbers as objects or as people type them, and a column's one format.

A quantity is read as a number and a *unit*, such as "kg", "$", or "" for a plain number. A column's
*notation* says how its text is written. For numbers it is the decimal mark, "." or ",", or "" if
none is known. For dates and durations, see `dates`.
"""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from math import isnan
from numbers import Real
from typing import Any

import numpy as np

from .dates import MONTH_NAME, find_date_notation, find_duration_notation

# The unit of a date, which is read as a year with a fraction. Pickles hold this value.
DATE = "dates"
# The unit of a duration or a time of day, which is read in hours. Pickles hold this value.
DURATION = "times"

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
DIGIT = re.compile(r"\d")
THOUSANDS_MARK = {mark: re.compile(rf"[^\d{mark or '.'}]") for mark in DIGITS}

# Text that starts with a number, has a mark between digits, or starts with a currency's code.
NUMBER_LIKE = re.compile(r"^\W{0,3}\d|\d[.,:]\d|^([A-Z]{3} |Rs\.? ?|kr\.? ?|[A-Z]{1,2}\$ ?)\d")
PHONE_OR_IP_ADDRESS = re.compile(r"[\d\s()+-]*\d{3}[\s)-]+(\d+[\s-])?\d{4,}|(\d+\.){3}\d+")
# Texts look like quantities if this many patterns cover more than this share of them.
MAX_PATTERNS = 8
MIN_PATTERN_SHARE = 0.8


def read_number(value: Any, notation: str) -> tuple[float, str] | None:
    """Returns a value's number and unit, or None if it is no number.

    Text that marks a missing value, such as "?", gives NaN.
    """
    if isinstance(value, str):
        text = value.strip()
        if MISSING_MARK.fullmatch(text):
            return np.nan, ""
        match = NUMBER[notation].fullmatch(text) if notation in NUMBER else None
        return _read_match(match, notation) if match else None
    # To Python, NumPy's durations are integers.
    if isinstance(value, (Real, Decimal, np.bool_)) and not isinstance(value, np.timedelta64):
        return float(value), ""
    return None


def is_missing_mark(value: Any) -> bool:
    """Returns whether a value is text such as "?" or "n/a"."""
    return isinstance(value, str) and bool(MISSING_MARK.fullmatch(value.strip()))


def text_unit(word: str) -> str:
    """Returns the unit of a number that is followed by this word.

    It is the word itself, but in quotes if it would be taken for `DATE` or `DURATION`: "3 times"
    is a count, and not three hours.
    """
    return f'"{word}"' if word in (DATE, DURATION) else word


def find_format(values: Sequence[Any]) -> tuple[str, str] | None:
    """Returns the one unit and notation under which all values are quantities, or else None."""
    present = [value for value in values if not is_missing_mark(value)]
    if not present:
        return None
    for mark in DIGITS:
        unit = _common_unit(present, mark)
        if unit is None:
            continue
        # "3 pm" is a time of day, and "154 pm" is a length.
        if unit.lower() not in ("am", "pm") or find_duration_notation(present) is None:
            return unit, mark
    if (notation := find_date_notation(present)) is not None:
        return DATE, notation
    if (notation := find_duration_notation(present)) is not None:
        return DURATION, notation
    return None


def find_equal_numbers(texts: Sequence[str], notation: str) -> list[tuple[str, str]]:
    """Returns the pairs of texts with other digits but one value, such as "3.1" and "3.10"."""
    first_seen: dict[float, tuple[str, str]] = {}
    pairs = []
    for text in sorted(texts):
        quantity = read_number(text, notation)
        if quantity is None or isnan(quantity[0]):
            continue
        # Signs and the marks between thousands tell no labels apart, nor does the zero in "0.5".
        digits = re.sub(r"[^\deE]", "", re.sub(r"^\W*0(?=[.,])", "", text))
        first_text, first_digits = first_seen.setdefault(quantity[0], (text, digits))
        if digits != first_digits:
            pairs.append((first_text, text))
    return pairs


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


def _common_unit(values: Sequence[Any], notation: str) -> str | None:
    """The one unit of these values, or None if they have several or some value is no number."""
    units = set()
    for value in values:
        quantity = read_number(value, notation)
        if quantity is None:
            return None
        number, unit = quantity
        if not isnan(number):
            units.add(unit)
    # People often leave a currency out.
    if units & set(CURRENCIES):
        units.discard("")
    return units.pop() if len(units) == 1 else None


def _read_match(match: re.Match[str], decimal_mark: str) -> tuple[float, str] | None:
    sign, currency, inner_sign, digits, exponent, unit, closing_bracket = match.groups("")
    if (sign == "(") != bool(closing_bracket) or DIGIT.search(unit):
        return None
    digits = THOUSANDS_MARK[decimal_mark].sub("", digits).replace(",", ".")
    number = float(digits + exponent)
    if sign.strip("+") or inner_sign:
        number = -number
    return number, text_unit(currency + unit)
