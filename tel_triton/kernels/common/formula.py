"""Runs a routing's formulas inside a Triton kernel.

A kernel takes a formula as its text, in a `tl.constexpr`. The compiler unrolls it to straight-line
code, and the text is part of the key of Triton's cache. This formula doubles its input:

    "1; constant 2.0; multiply 0 1; 2"

Lines end at semicolons. The first is the number of inputs, and the last lists the outputs. Each
line between makes one value. Values are numbered from 0, starting with the inputs.
"""

from functools import cache

import triton
import triton.language as tl

from ...routing import Routing
from ..runtime.jit import INTERPRETED


@cache
def text(routing: Routing, formula: str) -> str:
    """Return the text of a routing's formula, given its name, such as "branches"."""
    return str(getattr(routing, formula))


@triton.jit
def run(FORMULA: tl.constexpr, values: tl.tuple) -> tl.tuple:
    """Evaluate a formula elementwise.

    Args:
        FORMULA: Its text.
        values: Its inputs.

    Returns:
        Its outputs, in the shape and dtype of the first input.
    """
    LAST_LINE: tl.constexpr = _line_count(FORMULA) - 1
    for line in tl.static_range(1, LAST_LINE):
        if _word(FORMULA, line, 0) == "constant":
            values = values + (tl.full([], _word(FORMULA, line, 1), values[0].dtype),)
        else:
            operands = ()
            for index in tl.static_range(1, _word_count(FORMULA, line)):
                operands = operands + (values[_word(FORMULA, line, index)],)
            values = values + (_apply(_word(FORMULA, line, 0), operands),)

    outputs = ()
    for index in tl.static_range(_word_count(FORMULA, LAST_LINE)):
        # An output may be a constant, which has no shape.
        output = tl.broadcast(values[_word(FORMULA, LAST_LINE, index)], values[0])[0]
        outputs = outputs + (output,)
    return outputs


@triton.constexpr_function
def _line_count(formula: str) -> int:
    return len(formula.split(";"))


@triton.constexpr_function
def _word_count(formula: str, line: int) -> int:
    return len(formula.split(";")[line].split())


@triton.constexpr_function
def _word(formula: str, line: int, index: int) -> str | int | float:
    """Return one word of a line: a primitive's name, a constant, or an earlier value's number."""
    words = formula.split(";")[line].split()
    word = words[index]
    if word.isidentifier():
        return word
    return float(word) if words[0] == "constant" else int(word)


@triton.jit
def _apply(PRIMITIVE: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    first = operands[0]
    last = operands[len(operands) - 1]
    if PRIMITIVE == "add":
        return first + last
    elif PRIMITIVE == "subtract":
        return first - last
    elif PRIMITIVE == "multiply":
        return first * last
    elif PRIMITIVE == "divide":
        return first / last
    elif PRIMITIVE == "sqrt":
        return tl.sqrt(first)
    elif PRIMITIVE == "abs":
        return tl.abs(first)
    elif PRIMITIVE == "decay":
        return tl.exp(-first)
    elif PRIMITIVE == "saturate":
        # A GPU folds this clamp into the instruction that makes the operand, and turns NaN into 0.
        # The interpreter's maximum would keep NaN.
        at_least_0 = tl.where(first > 0, first, 0.0) if INTERPRETED else tl.maximum(first, 0.0)
        return tl.minimum(at_least_0, 1.0)
    elif PRIMITIVE == "less":
        return first < last
    elif PRIMITIVE == "less_equal":
        return first <= last
    else:
        tl.static_assert(PRIMITIVE == "where")
        return tl.where(first, operands[1], last)
