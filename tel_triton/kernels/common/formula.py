"""A routing's formulas in Triton. A kernel takes one as its text, which the compiler unrolls and keys its cache by."""

from functools import cache

import triton
import triton.language as tl

from ...routing import Routing
from ..runtime.jit import INTERPRETED


@cache
def text(routing: Routing, formula: str) -> str:
    return str(getattr(routing, formula))


@triton.constexpr_function
def _count(formula: str, line: int | None) -> int:
    """Of a line's words, or else of the lines."""
    return len(formula.split(";") if line is None else formula.split(";")[line].split())


@triton.constexpr_function
def _word(formula: str, line: int, place: int) -> str | int | float:
    """A primitive's name, a constant, or the number of an earlier value."""
    words = formula.split(";")[line].split()
    if words[place].isidentifier():
        return words[place]
    return float(words[place]) if words[0] == "constant" else int(words[place])


@triton.jit
def run(FORMULA: tl.constexpr, values: tl.tuple) -> tl.tuple:
    """The formula's outputs, elementwise, in the shape and dtype of its first input."""
    LAST: tl.constexpr = _count(FORMULA, None) - 1
    for line in tl.static_range(1, LAST):
        if _word(FORMULA, line, 0) == "constant":
            values = values + (tl.full([], _word(FORMULA, line, 1), values[0].dtype),)
        else:
            operands = ()
            for place in tl.static_range(1, _count(FORMULA, line)):
                operands = operands + (values[_word(FORMULA, line, place)],)
            values = values + (_primitive(_word(FORMULA, line, 0), operands),)
    outputs = ()
    for place in tl.static_range(_count(FORMULA, LAST)):
        outputs = outputs + (tl.broadcast(values[_word(FORMULA, LAST, place)], values[0])[0],)
    return outputs


@triton.jit
def _primitive(NAME: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    a, b = operands[0], operands[len(operands) - 1]
    if NAME == "add":
        return a + b
    elif NAME == "subtract":
        return a - b
    elif NAME == "multiply":
        return a * b
    elif NAME == "divide":
        return a / b
    elif NAME == "sqrt":
        return tl.sqrt(a)
    elif NAME == "abs":
        return tl.abs(a)
    elif NAME == "decay":
        return tl.exp(-a)
    elif (
        NAME == "saturate"
    ):  # a GPU folds this into the instruction that makes `a`; the interpreter would keep NaN
        return tl.minimum(tl.where(a > 0, a, 0.0) if INTERPRETED else tl.maximum(a, 0.0), 1.0)
    elif NAME == "less":
        return a < b
    elif NAME == "less_equal":
        return a <= b
    else:
        tl.static_assert(NAME == "where")
        return tl.where(a, operands[1], b)
