"""Scalar formulas, traced from Python arithmetic into straight-line programs that every backend can run.

A backend supplies the primitive operations, and so needs to know nothing about what a formula computes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

# Every primitive, and what it means. Comparisons are false for NaN, and `saturate` turns NaN into 0.
NUMPY: dict[str, Callable[..., Any]] = {
    "constant": np.float64,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "decay": lambda a: np.exp(-a),  # only of numbers that are not negative
    "saturate": lambda a: np.fmin(np.fmax(a, 0), 1),
    "less": np.less,
    "less_equal": np.less_equal,
    "where": np.where,
}
MOST_STEPS = 500  # kernels unroll a formula at each of dozens of nodes

Step = tuple[Any, ...]  # ("constant", a float), or a primitive and the numbers of its operands


class Formula(NamedTuple):
    """Values are numbered: first the inputs, then each step's result."""

    inputs: int
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @classmethod
    def trace(cls, function: Callable[..., Sequence[Any]], inputs: int) -> "Formula":
        """Record `function`, which returns a tuple. Repeated steps are merged, and unused ones dropped."""
        record: dict[Step, int] = {("input", number): number for number in range(inputs)}
        arguments = [Value(record, number) for number in range(inputs)]
        outputs = [arguments[0].lift(result).number for result in function(*arguments)]
        steps, used = list(record), {*range(inputs), *outputs}
        for number, (name, *operands) in reversed(list(enumerate(steps))):
            used.update(operands if number in used and name != "constant" else ())
        new = {old: number for number, old in enumerate(sorted(used))}
        kept = [steps[old] for old in sorted(used)[inputs:]]
        kept = [
            step if step[0] == "constant" else (step[0], *(new[old] for old in step[1:]))
            for step in kept
        ]
        return cls(inputs, tuple(kept), tuple(new[old] for old in outputs))

    def run(self, primitives: Mapping[str, Callable[..., Any]], *inputs: Any) -> tuple[Any, ...]:
        values = list(inputs)
        for name, *operands in self.steps:
            values.append(
                primitives[name](
                    *(operands if name == "constant" else [values[i] for i in operands])
                )
            )
        return tuple(values[number] for number in self.outputs)

    def __str__(self) -> str:
        """Such as "1; constant 2.0; multiply 0 1; 2", which doubles its one input. `parse` reads it back."""
        return "; ".join(
            " ".join(map(str, words)) for words in ((self.inputs,), *self.steps, self.outputs)
        )


@cache
def parse(text: str) -> Formula:
    (inputs,), *lines, outputs = (line.split() for line in text.split(";"))
    steps = tuple(
        (name, *map(float if name == "constant" else int, operands)) for name, *operands in lines
    )
    return Formula(int(inputs), steps, tuple(map(int, outputs)))


def _operator(name: str, is_reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: (
        apply(name, other, self) if is_reflected else apply(name, self, other)
    )


class Value:
    """A number in a formula that is being traced."""

    __array_ufunc__ = None  # so that a NumPy scalar defers to the reflected operators

    def __init__(self, record: dict[Step, int], number: int) -> None:
        self.record, self.number = record, number

    def step(self, *step: Any) -> "Value":
        if len(self.record) > MOST_STEPS:
            raise TypeError(f"it takes more than {MOST_STEPS} operations")
        return Value(self.record, self.record.setdefault(step, len(self.record)))

    def lift(self, other: Any) -> "Value":
        if isinstance(other, Value):
            return other
        if not isinstance(other, Real):
            raise TypeError(f"a constant must be a plain number, got {type(other).__name__}")
        return self.step("constant", float(other))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)

    def __neg__(self) -> "Value":
        return -1 * self

    def __pos__(self) -> "Value":
        return self

    def __abs__(self) -> "Value":
        return apply("abs", self)

    def __pow__(self, exponent: float) -> "Value":
        if not isinstance(exponent, Real) or not math.isfinite(exponent) or 2 * float(exponent) % 1:
            raise TypeError("an exponent must be a whole number, or a whole number and a half")
        if exponent <= 0:
            return 1 / self**-exponent if exponent else self.lift(1)
        if exponent in (0.5, 1):
            return self if exponent == 1 else apply("sqrt", self)
        odd = exponent % 1 or exponent % 2
        return (
            self ** (exponent - odd) * self**odd
            if odd
            else (half := self ** (exponent // 2)) * half
        )

    def _refuse(self, *_: Any) -> Any:
        raise TypeError(
            "it branches on its argument, or passes it to a function that needs a number"
        )

    __bool__ = __float__ = __eq__ = __ne__ = _refuse


def apply(name: str, *operands: Any) -> Any:
    """A primitive on values and plain numbers. The 0s and 1s that differentiation makes are folded away."""
    traced = [operand for operand in operands if isinstance(operand, Value)]
    if not traced:
        return float(NUMPY[name](*operands))
    first, last = (
        operand if isinstance(operand, Real) else None for operand in (operands[0], operands[-1])
    )
    if (name, first) in (("add", 0), ("multiply", 1)):
        return operands[-1]
    if (name, last) in (("add", 0), ("subtract", 0), ("multiply", 1), ("divide", 1)):
        return operands[0]
    if (name == "multiply" and 0 in (first, last)) or (name, first) == ("divide", 0):
        return 0.0
    return traced[0].step(name, *(traced[0].lift(operand).number for operand in operands))


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    return apply("where", condition, then, otherwise)


def _root(a: Any, slope: Any) -> tuple[Any, Any]:
    """Rounding may push a square root's argument just below 0, and at 0 its slope is taken as 0."""
    root = apply("sqrt", where(a < 0, 0, a))
    return root, where(root > 0, 0.5 * slope / root, 0)


# Forward-mode differentiation: each primitive on pairs (value, slope).
DUAL: dict[str, Callable[..., tuple[Any, Any]]] = {
    "constant": lambda number: (number, 0.0),
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[0], a[1] - b[1]),
    "multiply": lambda a, b: (
        a[0] * b[0],
        2 * a[0] * a[1] if a is b else a[1] * b[0] + a[0] * b[1],
    ),
    "divide": lambda a, b: (a[0] / b[0], (a[1] - a[0] / b[0] * b[1]) / b[0]),
    "sqrt": lambda a: _root(*a),
    "abs": lambda a: (abs(a[0]), where(a[0] < 0, -a[1], a[1])),
}
