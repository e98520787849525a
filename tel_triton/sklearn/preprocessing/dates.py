"""Reading dates as years, and durations and times of day as hours, from objects or text.

pandas parses the text. Left alone it would also make a date of "1.2.3" or "now", drop a time zone
that it does not know, and swap day and month from one row to the next. So the patterns here only
decide what it is given: text that has one meaning, once the order of day and month is known.

A column's *notation* records what `fit` found. For dates it is a `strptime` format, or "" if none
is needed. It gives the order of day and month, and reads most rows much faster than the parser.
"""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

SECONDS_PER_HOUR = 3600
SECONDS_PER_YEAR = 365.2425 * 24 * SECONDS_PER_HOUR
EPOCH_YEAR = 1970
# The notation of a column in which "12:27" is hours and minutes. Beside a duration such as
# "1:02:03" it could as well be minutes and seconds.
HOURS_AND_MINUTES = "%H:%M"
# A column's format is inferred from up to this many of its texts.
SAMPLED_TEXTS = 12
# pandas' parser is slow beside one row's prediction, and times of day and quarters recur.
CACHED_TEXTS = 4096

ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ].+)?")
YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)")
YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})")
MONTH_NAME = re.compile(
    r"(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*", re.IGNORECASE
)
# Without a day, only a likely year tells a month from a code such as "4512-3" or "DEC-1001".
LIKELY_YEAR = r"(?:1[6-9]|2[01])\d\d"
MONTH_IN_DIGITS = re.compile(rf"{LIKELY_YEAR}[-/]\d\d?|\d\d?[-/]{LIKELY_YEAR}")
MONTH_IN_WORDS = re.compile(
    rf"{MONTH_NAME.pattern}\W*{LIKELY_YEAR}|{LIKELY_YEAR}\W*{MONTH_NAME.pattern}", re.IGNORECASE
)
QUARTER = re.compile(rf"{LIKELY_YEAR}-?Q[1-4]")
# How pandas writes a weekly period: its first and last days.
WEEK = re.compile(r"(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d")
TIME_OF_DAY = re.compile(
    r"""
    (?: ^ | \s | (?<=\d)T | (?<=\d{4}): )                 # what sets it off from a day
    ( (?: \d\d? (?::\d\d){0,2} (?:\.\d+)? \s? [ap]\.?m\b\.?   # on a clock of 12 hours
        | \d\d? (?::\d\d){1,2} (?:\.\d+)? )               # or of 24
      (?: \s? (?: Z | UTC | GMT | [-+]\d\d(?::?\d\d)? ) \b )? )
    """,
    re.IGNORECASE | re.VERBOSE,
)
CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
# How pandas, Python and ISO 8601 write a duration.
TIMEDELTA = re.compile(
    r"-?\d+ days?(,? \+?\d+:\d\d:\d\d(\.\d+)?)?|-\d+:\d\d:\d\d(\.\d+)?"
    r"|-?P(-?\d+D)?T(?=\d)(\d+H)?(\d+M)?([\d.]+S)?"
)


def read_date(value: Any, notation: str) -> float | None:
    """Returns a date as a year with a fraction, or None if it is no date. No zone means UTC."""
    if isinstance(value, str):
        moment = _parse_date(value.strip(), notation)
    elif isinstance(value, datetime):
        moment = value
    elif isinstance(value, (date, np.datetime64)):
        moment = pd.Timestamp(value)
    elif isinstance(value, pd.Period):
        moment = value.start_time
    else:
        moment = None
    return None if moment is None else _years(moment)


def read_duration(value: Any, notation: str) -> float | None:
    """Returns a duration or a time of day in hours, or None if it is neither."""
    if isinstance(value, str):
        return _parse_duration(value.strip(), notation)
    if isinstance(value, (timedelta, np.timedelta64)):
        return pd.Timedelta(value).total_seconds() / SECONDS_PER_HOUR
    if isinstance(value, time):
        return _hours(value.hour, value.minute, value.second + value.microsecond / 1e6)
    return None


def find_date_notation(values: Sequence[Any]) -> str | None:
    """Returns the notation under which all values are dates, or None if there is not just one."""
    texts = sorted(value for value in values if isinstance(value, str))
    notations = []
    for order in _day_orders(texts):
        notation = _infer_format(texts, order)
        if all(read_date(value, notation) is not None for value in values):
            notations.append(notation)
    # Until some day is past the 12th, 01/02/2024 may be in January or February.
    return notations[0] if len(notations) == 1 else None


def find_duration_notation(values: Sequence[Any]) -> str | None:
    """Returns the notation under which all values are durations or times of day, or else None."""
    notation = "" if any(map(_may_be_duration, values)) else HOURS_AND_MINUTES
    are_read = all(read_duration(value, notation) is not None for value in values)
    return notation if are_read else None


def _parse_date(text: str, notation: str) -> datetime | None:
    if "%" in notation:
        with suppress(ValueError):
            return datetime.strptime(text, notation)
    if ISO_DATE.fullmatch(text):
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    return _parse_with_pandas(text, notation)


@lru_cache(CACHED_TEXTS)
def _parse_with_pandas(text: str, notation: str) -> datetime | None:
    day, time_of_day = _split_off_time(text)
    with suppress(ValueError, OverflowError):
        if QUARTER.fullmatch(text):
            return pd.Period(text, "Q").start_time
        if certain_day := _unambiguous_day(day, notation):
            return pd.Timestamp(f"{certain_day} {time_of_day}".strip())
    return None


def _split_off_time(text: str) -> tuple[str, str]:
    """The text without its time of day, and that time with its zone, or "" if it has none."""
    match = TIME_OF_DAY.search(text)
    if match is None:
        return text, ""
    day = text[: match.start()] + text[match.end() :]
    # pandas would take the "M" in "P.M." for a time zone.
    time_of_day = re.sub(r"([AP])\.?M\.?", r"\1M", match[1].upper())
    return day.strip(" ,"), time_of_day


def _unambiguous_day(text: str, notation: str) -> str | None:
    """A day or month in a form that pandas can read in only one way, or else None."""
    if match := YEAR_LAST.fullmatch(text):
        first, separator, second, year = match.groups()
        day_first, month_first = _orders_with(separator)
        if day_first in notation:
            return _iso_day(year, second, first)
        return _iso_day(year, first, second) if month_first in notation else None
    if match := YEAR_FIRST.fullmatch(text):
        return _iso_day(match[1], match[3], match[4])
    if match := WEEK.fullmatch(text):
        return match[1]
    if MONTH_IN_DIGITS.fullmatch(text) or MONTH_IN_WORDS.fullmatch(text):
        return text
    lengths = sorted(len(digits) for digits in re.findall(r"\d+", text))
    has_day_and_year = lengths in ([1, 4], [2, 4])
    return text if has_day_and_year and MONTH_NAME.search(text) else None


def _iso_day(year: str, month: str, day: str) -> str | None:
    # pandas may take a 13th month for the day.
    return f"{year}-{month:0>2}-{day:0>2}" if int(month) <= 12 else None


def _orders_with(separator: str) -> list[str]:
    return [separator.join(["%d", "%m", "%Y"]), separator.join(["%m", "%d", "%Y"])]


def _day_orders(values: Sequence[Any]) -> list[str]:
    """Both orders of day and month if some value is like 01/02/2024. Otherwise only ""."""
    for value in values:
        if isinstance(value, str) and (match := YEAR_LAST.search(value)):
            return _orders_with(match[2])
    return [""]


def _infer_format(texts: Sequence[str], order: str) -> str:
    """The format that agrees with pandas on most of a sample, or else the `order` alone."""
    sample = texts[:: max(1, ceil(len(texts) / SAMPLED_TEXTS))]
    moments = {text: _parse_with_pandas(text, order) for text in sample}
    formats = set()
    for text, moment in moments.items():
        if moment is not None and not _is_iso(text):
            formats |= _guess_formats(text, order)

    best_format = order
    most_texts = 0
    for candidate in sorted(formats):
        agreements = []
        for text, moment in moments.items():
            with suppress(ValueError, re.error):
                parsed = datetime.strptime(text, candidate)
                agreements.append(moment is None or _years(parsed) == _years(moment))
        if order in candidate and all(agreements) and len(agreements) > most_texts:
            best_format = candidate
            most_texts = len(agreements)
    return best_format


def _is_iso(text: str) -> bool:
    with suppress(ValueError):
        return bool(datetime.fromisoformat(text))
    return False


def _guess_formats(text: str, order: str) -> set[str]:
    """The formats that pandas suggests for a text, with "" for none. They need to be checked."""
    # It suggests none for a month's name in capitals, for most hours after noon, or without a day.
    example = re.sub(r"[AP]m\b", "AM", text.title())
    if MONTH_IN_DIGITS.fullmatch(text) or MONTH_IN_WORDS.fullmatch(text):
        day_last = _guess_format(f"{example} 28", dayfirst=False)
        day_first = _guess_format(f"28/{example}", dayfirst=True)
        return {day_last.removesuffix(" %d"), day_first.removeprefix("%d/")}
    dayfirst = order.startswith("%d")
    return {_guess_format(text, dayfirst), _guess_format(example, dayfirst)}


def _guess_format(text: str, dayfirst: bool) -> str:
    with warnings.catch_warnings(action="ignore"):
        guess = guess_datetime_format(text, dayfirst=dayfirst) or ""
    # For %Z, `strptime` would take the name of the machine's own zone as UTC.
    return guess.replace("%Z", "UTC")


def _parse_duration(text: str, notation: str) -> float | None:
    if match := CLOCK.fullmatch(text):
        hours, minutes, seconds = match.groups()
        if seconds is None and notation != HOURS_AND_MINUTES:
            return None
        return _hours(int(hours), int(minutes), float(seconds or 0))
    return _parse_duration_with_pandas(text)


@lru_cache(CACHED_TEXTS)
def _parse_duration_with_pandas(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if TIMEDELTA.fullmatch(text):
            # Python's "-1 day, 23:00:00" adds the hours, which pandas does only after a plus.
            return read_duration(pd.Timedelta(re.sub(r"^(-.*), ", r"\1 +", text)), "")
        if TIME_OF_DAY.fullmatch(text):
            _, time_of_day = _split_off_time(text)
            return read_duration(pd.Timestamp(f"2000-01-01 {time_of_day}").time(), "")
    return None


def _may_be_duration(value: Any) -> bool:
    """Whether a value may be a length of time with seconds, and not a time of day."""
    if not isinstance(value, str):
        return not isinstance(value, time)
    clock = CLOCK.fullmatch(value)
    return clock[3] is not None if clock else bool(TIMEDELTA.fullmatch(value))


def _years(moment: datetime) -> float:
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=UTC)
    return EPOCH_YEAR + moment.timestamp() / SECONDS_PER_YEAR


def _hours(hours: int, minutes: int, seconds: float) -> float:
    return hours + minutes / 60 + seconds / SECONDS_PER_HOUR
