"""Recognising different spellings of one category, such as "Yes " and "yes", or 7 and "007"."""

import re
from collections import Counter
from collections.abc import Hashable
from typing import Any
from unicodedata import normalize

from .frames import EXACT_INTEGER_LIMIT


def normal_form(value: Any) -> Hashable:
    """Returns a key that ignores case, spacing and Unicode form. For a number it is a float."""
    text = " ".join(normalize("NFKC", str(value)).casefold().split())
    # This spares most words the cost of an exception.
    if text[:1].isalpha():
        return text
    try:
        number = float(text)
    except ValueError:
        return text
    # Longer codes stay text, because as floats they would collide.
    return number if abs(number) < EXACT_INTEGER_LIMIT else text


def commonest_first(counts: Counter[Any]) -> list[Any]:
    """Returns the counted values by falling count. Ties go by text, and not by the rows' order."""
    return sorted(counts, key=lambda value: (-counts[value], str(value)))


def merge_spellings(counts: Counter[Any]) -> Counter[Any]:
    """Returns the counts with every word counted under its commonest spelling."""
    merged: Counter[Any] = Counter()
    commonest_spelling: dict[Hashable, Any] = {}
    for value in commonest_first(counts):
        # Compare as text: a file that is read in chunks may give 7 in one and "7" in the next.
        text = str(value)
        key = normal_form(text) if _is_word(text) else text
        spelling = commonest_spelling.setdefault(key, value)
        merged[spelling] += counts[value]
    return merged


def _is_word(text: str) -> bool:
    """Short texts and those with digits are codes, in which case may have a meaning."""
    return text.lower() == "no" or (len(text) > 2 and not re.search(r"\d", text))
