"""Numbers such as "850.000" and "12,345", whose mark may be for decimals or for thousands.

`fit` refuses a column in which the choice matters and nothing settles it. Otherwise it records
what the column showed about points, so that later rows cannot be read in the other way.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from .quantities import is_missing_mark, read_number

# What a column's text showed about points. Pickles hold these values.
# It had text such as "1.250.000", part of which a reader of files takes for floats.
POINT_FOR_THOUSANDS = "thousands"
# It had no point, and no comma between thousands.
POINT_UNSEEN = "unseen"
# Every number had three digits after its point, which was taken for a decimal one.
POINT_IN_DOUBT = "in doubt"
# After these, a number may be in doubt too, and not only text.
NUMBERS_NEED_CHECK = (POINT_FOR_THOUSANDS, POINT_IN_DOUBT)

POINT_BEFORE_THREE_DIGITS = re.compile(r"\D*[1-9]\d{0,2}\.\d{3}\D*")
# Amounts that start with these signs never have a decimal comma before three digits.
DOLLARS_OR_POUNDS = re.compile(r"\W?[$£]")


def find_ambiguous_number(texts: Sequence[str], notation: str) -> str | None:
    """Returns a text such as "12,345", or "1.234" beside "900", if nothing shows what it means."""
    if notation == "," or not _may_have_decimal_commas(texts):
        return None
    numbers = [text for text in texts if re.search(r"\d", text)]
    with_point = [text for text in numbers if "." in text]
    if notation == "":
        # If all have a point, the two readings differ only in scale.
        return with_point[0] if 0 < len(with_point) < len(numbers) else None
    if not with_point and any(DOLLARS_OR_POUNDS.match(text) for text in numbers):
        return None
    return next((text for text in numbers if "," in text), None)


def find_use_of_points(texts: Sequence[str], notation: str) -> str:
    """Returns one of the `POINT_` values for a column's text, or "" if no check is needed."""
    numbers = [text for text in texts if re.search(r"\d", text)]
    has_points = any("." in text for text in numbers)
    if notation == ",":
        if any("." in text and "," not in text for text in numbers):
            return POINT_FOR_THOUSANDS
        return "" if has_points else POINT_UNSEEN
    if notation == "" and numbers and not has_points:
        return POINT_UNSEEN
    if notation == "" and has_points and _may_have_decimal_commas(texts):
        return POINT_IN_DOUBT
    return ""


def find_doubtful_value(values: Sequence[Any] | ndarray, points: str) -> Any | None:
    """Returns a value that has two readings after what `fit` saw, or None if there is none.

    Args:
        values: a column's values, or its distinct ones.
        points: from `find_use_of_points`.
    """
    if points == POINT_FOR_THOUSANDS:
        return _find_misread_float(_numbers_among(values, (float, np.floating)))
    is_numeric = isinstance(values, ndarray) and values.dtype != object
    texts = [] if is_numeric else [value for value in values if isinstance(value, str)]
    if points == POINT_UNSEEN:
        return _find_unexplained_point(texts)

    # After "850.000" alone, the place of "900" or of 850000 depends on what the point meant.
    whole = [text for text in texts if "." not in text and re.search(r"[1-9]", text)]
    if whole and _may_have_decimal_commas(texts):
        return whole[0]
    numbers = _numbers_among(values, (int, float, np.number))
    large = numbers[abs(numbers) >= 1000]
    return float(large[0]) if len(large) and not (numbers % 1).any() else None


def _may_have_decimal_commas(texts: Sequence[str]) -> bool:
    return all(read_number(text, ",") for text in texts)


def _find_unexplained_point(texts: Sequence[str]) -> str | None:
    """A text such as "1.200", unless one such as "1.200,5" or "1.25" shows what points mean."""
    with_point = [text for text in texts if "." in text and not is_missing_mark(text)]
    if all(POINT_BEFORE_THREE_DIGITS.fullmatch(text) for text in with_point):
        return next(iter(with_point), None)
    return None


def _numbers_among(values: Sequence[Any] | ndarray, types: tuple[type, ...]) -> ndarray:
    """The finite values that have one of these types, in float64."""
    if isinstance(values, ndarray) and values.dtype != object:
        numbers = values.astype(float) if issubclass(values.dtype.type, types) else np.empty(0)
    else:
        numbers = np.array([value for value in values if isinstance(value, types)], float)
    return numbers[np.isfinite(numbers)]


def _find_misread_float(floats: ndarray) -> float | None:
    """A float that a reader of files may have made of text such as "850.000"."""
    sizes = abs(floats)
    doubtful = floats[(sizes >= 1) & (sizes < 1000)]
    # No such text becomes 12500 or 1250.5, so these show that the file was read rightly. 1250 does
    # not, since some languages write four digits without a mark.
    if not len(doubtful) or sizes.max() >= 10_000 or (sizes[sizes > 1000] % 1).any():
        return None
    return float(doubtful[0])
