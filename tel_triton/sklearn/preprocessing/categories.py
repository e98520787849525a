"""Finding a value's category, although a file or a cast may have changed how it is written."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd

from .dates import ISO_DATE
from .frames import EXACT_INTEGER_LIMIT
from .spelling import normal_form

MAX_FLOAT16 = float(np.finfo(np.float16).max)


def plain_value(value: Any) -> Any:
    """Returns a value as Python's own text, number or boolean, which any file format can store.

    Intervals, dates and other objects become their text.
    """
    if type(value) in (str, int, float, bool, bytes):
        return value
    if isinstance(value, (timedelta, np.timedelta64)):
        return str(pd.Timedelta(value))
    if isinstance(value, np.datetime64):
        return str(pd.Timestamp(value))
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, (np.integer, np.bool_, np.bytes_)):
        return value.item()
    return str(value)


class CategoryIndex:
    """Finds the categories that a value may stand for.

    Args:
        categories: the category behind each code, as from `plain_value`.
    """

    def __init__(self, categories: Sequence[Hashable]) -> None:
        self.categories = categories
        self.by_text = {str(category): code for code, category in enumerate(categories)}
        self.by_key: dict[Hashable, list[int]] = defaultdict(list)
        for code, category in enumerate(categories):
            self.by_key[_loose_key(category)].append(code)
        self.has_long_codes = any(map(_is_long_code, categories))
        self.has_equal_numbers = any(
            isinstance(key, float) and len(codes) > 1 for key, codes in self.by_key.items()
        )

    def find(self, value: Any) -> list[int]:
        """Returns the codes of the categories that a plain value matches.

        A new value has none. Only a number can have several: 3.1 may have been "3.1" or "3.10".
        """
        if not isinstance(value, str):
            return self.by_key.get(_loose_key(value), [])
        code = self.by_text.get(value.strip())
        if code is not None:
            return [code]
        key = _loose_key(value)
        codes = self.by_key.get(key, [])
        if len(codes) != 1:
            return []
        if isinstance(key, float) and isinstance(self.categories[codes[0]], str):
            # A spreadsheet turns "007" into "7", but "3.10" is another label than "3.1".
            is_respelling = key.is_integer() and not self.has_equal_numbers
            return codes if is_respelling else []
        return codes

    def has_lost_digits(self, value: Any) -> bool:
        """Returns whether a value may be one of the codes, rounded to fit in a float."""
        is_rounded = isinstance(value, float) and abs(value) >= EXACT_INTEGER_LIMIT
        return is_rounded and self.has_long_codes


def _is_long_code(category: Hashable) -> bool:
    text = str(category)
    return text.isdecimal() and float(text) >= EXACT_INTEGER_LIMIT


def _loose_key(value: Any) -> Hashable:
    """`normal_form`, but also the same for a fraction in any float dtype, or a time in any zone."""
    key = normal_form(value)
    if isinstance(key, float):
        return key if key.is_integer() else _round_fraction(key)
    assert isinstance(key, str)
    if not key[:1].isdigit():
        return key
    if ISO_DATE.fullmatch(key.upper()):
        with suppress(ValueError):
            return datetime.fromisoformat(key.upper())
    # pandas writes "3 days" if no duration in the column has hours.
    return key.removesuffix(" 00:00:00")


def _round_fraction(number: float) -> float:
    if abs(number) < MAX_FLOAT16 and float(np.float16(number)) == number:
        # Its shortest text undoes a cast to float16.
        number = float(str(np.float16(number)))
    rounded = float(np.float32(number))
    # A whole number is a code, which no fraction matches.
    return number if rounded.is_integer() else rounded
