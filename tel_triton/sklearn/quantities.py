"""Values that stand for a quantity: numbers, dates and durations, as objects or as people type them."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

DATE, DURATION = (
    "dates",
    "times",
)  # the units of a date, as a year with a fraction, and of a time, in hours
SECONDS_A_YEAR = 365.2425 * 24 * 3600
GAP_MARK = re.compile(
    r"[-–—?.*_ ]*|#?n[/.]?a\.?|<na>|n\.?d\.?|nan|nat|null|none|nil|missing|unknown|\\n|#\S+[!?]",
    re.I,
)
# The digits of a number, by its decimal mark. With no mark known, a comma could be either, and is not allowed.
DIGITS = {
    "": r"\d+\.?\d*|\.\d+|[1-9]\d{0,2}(?:[\s']\d{3})+(?:\.\d*)?",
    ".": r"\d+\.?\d*|\.\d+|[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+(?:\.\d*)?",
    ",": r"\d+(?:,\d+)?|[1-9]\d{0,2}(?:[\s'.]\d{3})+(?:,\d+)?",
}
NUMBER = {
    mark: re.compile(
        rf"([-−+(]?)([$€£¥₹]?)\s?([-−]?)({digits})([eE][-+]?\d+)?\s?([%$€£¥₹]?|[°\w/]{{1,12}}(?<!\d))(\)?)"
    )
    for mark, digits in DIGITS.items()
}
DAYS = (
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%A, %B %d, %Y",
)
HOURS = "", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"
MONTHS = "%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y"
DAYS_OR_MONTHS_FIRST = [
    mark.join([*pair, "%Y"]) for mark in "/.-" for pair in (("%d", "%m"), ("%m", "%d"))
]
# A column's notation is its decimal mark, or the format of its dates if that is not ISO 8601.
DATE_FORMATS = [*(day + hour for day in (*DAYS, *DAYS_OR_MONTHS_FIRST) for hour in HOURS), *MONTHS]
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ].+)?")
CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
MONTH = re.compile(r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b", re.I)
DIALLED = re.compile(
    r"[\d\s()+-]*\d{3}[\s)-]+(\d+[\s-])?\d{4,}|(\d+\.){3}\d+"
)  # telephone numbers and the like


def read_quantity(value: Any, notation: str) -> tuple[float, str] | None:
    """The value as a number and its unit, or None if it is neither. A mark for a gap, such as "?", is NaN."""
    if isinstance(value, str):
        return _read_text(value.strip(), notation)
    if isinstance(value, (timedelta, np.timedelta64)):
        return pd.Timedelta(value).total_seconds() / 3600, DURATION
    if isinstance(value, (Real, Decimal, np.bool_)):
        return float(value), ""
    if isinstance(value, time):
        return value.hour + value.minute / 60 + (
            value.second + value.microsecond / 1e6
        ) / 3600, DURATION
    if isinstance(value, (date, np.datetime64, pd.Period)):
        moment = value.start_time if isinstance(value, pd.Period) else pd.Timestamp(value)
        return 1970 + moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS_A_YEAR, DATE
    return None


def find_format(values: Sequence[Any]) -> tuple[str, str] | None:
    """The unit and notation under which all these values are quantities, if there is one."""
    for mark in DIGITS:
        if (units := _units(values, mark)) is not None:
            if units & {*"$€£¥₹"}:  # people often leave a currency out
                units.discard("")
            return (units.pop(), mark) if len(units) == 1 else None
    formats = [form for form in DATE_FORMATS if _units(values, form) == {DATE}]
    # Until some day is past the 12th, 01/02/2024 may be in January or February. "May" fits both %b and %B.
    is_in_doubt = len(formats) > 1 and "%m" in formats[0]
    return (DATE, formats[0]) if formats and not is_in_doubt else None


def mark_in_doubt(texts: Sequence[str], notation: str) -> str | None:
    """One such as "12,345" or "12.345", if nothing in the column says which of its two readings is meant."""
    if notation not in ("", ".") or not all(read_quantity(text, ",") for text in texts):
        return None
    numbers = [text for text in texts if re.search(r"\d", text)]
    marked = [text for text in numbers if ("," if notation else ".") in text]
    # A point is a decimal one unless some numbers have three digits after it and the others have none.
    return marked[0] if marked and (notation or len(marked) < len(numbers)) else None


def look_like_quantities(texts: Sequence[str]) -> bool:
    """Whether most are numbers in one of a few patterns, as "5 ft 11" and "3 May 2021" are, and "patient 17" is not."""
    patterns = Counter(
        re.sub(r"[\d.,]+", "0", MONTH.sub("0", text))
        for text in texts
        if re.search(
            r"^\W{0,3}\d|\d[.,:]\d|^([A-Z]{3} |Rs\.? ?|kr\.? ?|[A-Z]{1,2}\$ ?)\d",
            MONTH.sub("0", text),
        )
        and not DIALLED.fullmatch(text)
    )
    return sum(count for _, count in patterns.most_common(8)) > 0.8 * len(texts)


def _units(values: Sequence[Any], notation: str) -> set[str] | None:
    units = set()
    for value in values:
        if (quantity := read_quantity(value, notation)) is None:
            return None
        if not np.isnan(quantity[0]):
            units.add(quantity[1])
    return units


def _read_text(text: str, notation: str) -> tuple[float, str] | None:
    if GAP_MARK.fullmatch(text):
        return np.nan, ""
    if notation not in NUMBER:
        with suppress(ValueError):
            return read_quantity(datetime.strptime(text, notation), "")
    elif match := NUMBER[notation].fullmatch(text):
        sign, currency, inner_sign, digits, exponent, unit, bracket = match.groups("")
        if (sign == "(") != bool(bracket) or re.search(r"\d", unit):
            return None
        digits = (
            re.sub(r"[^\d,]", "", digits).replace(",", ".")
            if notation == ","
            else re.sub(r"[^\d.]", "", digits)
        )
        return float(digits + exponent) * (
            -1 if sign.strip("+") or inner_sign else 1
        ), currency + unit
    if match := CLOCK.fullmatch(text):
        return int(match[1]) + int(match[2]) / 60 + float(match[3]) / 3600, DURATION
    if ISO_DATE.fullmatch(text):
        with suppress(ValueError):
            return read_quantity(datetime.fromisoformat(text), notation)
    return None
