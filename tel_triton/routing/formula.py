"""Scalar formulas, traced from Python arithmetic into straight-line programs.

`Formula.trace` calls a Python function on `Value`s, which record each operation as a step. A
backend runs the steps on its own primitives (Triton's, LLVM's or PyTorch's), and so needs to know
nothing about what a formula computes.

Example:
    >>> double = Formula.trace(lambda u: (u * 2,), 1)
    >>> str(double)
    '1; constant 2.0; multiply 0 1; 2'
    >>> double.run(NUMPY, 21)
    (np.float64(42.0),)
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

# Every primitive, defined by its NumPy version. Comparisons are false for NaN.
NUMPY: dict[str, Callable[..., Any]] = {
    "constant": np.float64,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "sqrt": np.sqrt,
    "abs": np.abs,
    # It is never given a negative number.
    "decay": lambda a: np.exp(-a),
    # It clamps to [0, 1], and turns NaN into 0.
    "saturate": lambda a: np.fmin(np.fmax(a, 0), 1),
    "less": np.less,
    "less_equal": np.less_equal,
    "where": np.where,
}

# Kernels unroll a formula at each of dozens of nodes, so it must be short.
MAX_STEPS = 520

# Either ("constant", a float), or a primitive's name followed by the numbers of its operands.
Step = tuple[Any, ...]


class Formula(NamedTuple):
    """A straight-line program. Its values are numbered: first the inputs, then each step's result.

    Attributes:
        inputs: How many inputs it takes.
        steps: The operations, in order.
        outputs: The numbers of the values that it returns.
    """

    inputs: int
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @classmethod
    def trace(cls, function: Callable[..., Sequence[Any]], inputs: int) -> "Formula":
        """Record what a function computes. Repeated steps are merged, and unused ones dropped.

        Args:
            function: It takes `Value`s, and returns a tuple of `Value`s or plain numbers.
            inputs: How many arguments it takes.

        Raises:
            TypeError: If the function does something that a `Value` cannot record.
        """
        record: dict[Step, int] = {("input", number): number for number in range(inputs)}
        arguments = [Value(record, number) for number in range(inputs)]
        outputs = [arguments[0].lift(result).number for result in function(*arguments)]
        steps = list(record)[inputs:]
        return _without_unused_steps(cls(inputs, tuple(steps), tuple(outputs)))

    def run(self, primitives: Mapping[str, Callable[..., Any]], *inputs: Any) -> tuple[Any, ...]:
        """Run the steps on a backend's primitives.

        Args:
            primitives: A function for each name in `NUMPY` that the formula uses.
            *inputs: The formula's inputs, as whatever those functions take.

        Returns:
            The formula's outputs.
        """
        values = list(inputs)
        for name, *operands in self.steps:
            if name != "constant":
                operands = [values[number] for number in operands]
            values.append(primitives[name](*operands))
        return tuple(values[number] for number in self.outputs)

    def __str__(self) -> str:
        """The count of inputs, each step, and the outputs. `parse` reads this back.

        It is stored format, since it names a user's routing in pickles and exported programs.
        """
        clauses = [(self.inputs,), *self.steps, self.outputs]
        return "; ".join(" ".join(map(str, clause)) for clause in clauses)


@cache
def parse(text: str) -> Formula:
    """Rebuild a formula from its `str`."""
    (inputs,), *step_clauses, outputs = (clause.split() for clause in text.split(";"))
    steps = []
    for name, *operands in step_clauses:
        operand_type = float if name == "constant" else int
        steps.append((name, *map(operand_type, operands)))
    return Formula(int(inputs), tuple(steps), tuple(map(int, outputs)))


def _without_unused_steps(formula: Formula) -> Formula:
    """Drop the steps that no output depends on, and renumber the values."""
    numbered_steps = list(enumerate(formula.steps, start=formula.inputs))

    used = {*range(formula.inputs), *formula.outputs}
    for number, (name, *operands) in reversed(numbered_steps):
        if number in used and name != "constant":
            used.update(operands)
    new_number = {old: new for new, old in enumerate(sorted(used))}

    steps = []
    for number, (name, *operands) in numbered_steps:
        if number not in used:
            continue
        if name != "constant":
            operands = [new_number[operand] for operand in operands]
        steps.append((name, *operands))
    outputs = tuple(new_number[output] for output in formula.outputs)
    return Formula(formula.inputs, tuple(steps), outputs)


# Tracing.


def _operator(name: str) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: apply(name, self, other)


def _reflected_operator(name: str) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: apply(name, other, self)


class Value:
    """A number in a formula that is being traced. Arithmetic on it records steps.

    Args:
        record: The steps so far, each with the number of its result. All values of one trace share
            it, so a step that is repeated gets the number that it had the first time.
        number: This value's number.
    """

    # This makes a NumPy scalar on the left of an operator defer to the reflected operators below.
    __array_ufunc__ = None

    def __init__(self, record: dict[Step, int], number: int) -> None:
        self.record = record
        self.number = number

    def record_step(self, *step: Any) -> "Value":
        """Add a step to this value's trace, and return its result."""
        if len(self.record) > MAX_STEPS:
            raise TypeError(f"it takes more than {MAX_STEPS} operations")
        number = self.record.setdefault(step, len(self.record))
        return Value(self.record, number)

    def lift(self, other: Any) -> "Value":
        """Turn a plain number into a constant of this value's trace. A `Value` is left as it is."""
        if isinstance(other, Value):
            return other
        if not isinstance(other, Real):
            raise TypeError(f"a constant must be a plain number, got {type(other).__name__}")
        return self.record_step("constant", float(other))

    __add__ = _operator("add")
    __radd__ = _reflected_operator("add")
    __sub__ = _operator("subtract")
    __rsub__ = _reflected_operator("subtract")
    __mul__ = _operator("multiply")
    __rmul__ = _reflected_operator("multiply")
    __truediv__ = _operator("divide")
    __rtruediv__ = _reflected_operator("divide")
    __lt__ = _operator("less")
    __gt__ = _reflected_operator("less")
    __le__ = _operator("less_equal")
    __ge__ = _reflected_operator("less_equal")

    def __neg__(self) -> "Value":
        return -1 * self

    def __pos__(self) -> "Value":
        return self

    def __abs__(self) -> "Value":
        return apply("abs", self)

    def __pow__(self, exponent: float) -> "Value":
        """A power, by repeated squaring and at most one square root."""
        is_number = isinstance(exponent, Real) and math.isfinite(exponent)
        if not is_number or (2 * float(exponent)) % 1 != 0:
            raise TypeError("an exponent must be a whole number, or a whole number and a half")
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 0:
            return self.lift(1)
        if exponent == 0.5:
            return apply("sqrt", self)
        if exponent == 1:
            return self
        if exponent % 1 != 0:
            return self ** (exponent - 0.5) * self**0.5
        if exponent % 2 != 0:
            return self ** (exponent - 1) * self
        root = self ** (exponent // 2)
        return root * root

    def _refuse(self, *_: Any) -> Any:
        raise TypeError(
            "it branches on its argument, or passes it to a function that needs a number"
        )

    # Each of these needs the number itself, which a trace does not have.
    __bool__ = __float__ = __eq__ = __ne__ = _refuse


def apply(name: str, *operands: Any) -> Any:
    """Apply a primitive to `Value`s and plain numbers.

    Differentiation makes many sums with 0 and products with 0 or 1, so those are simplified.

    Args:
        name: A key of `NUMPY`.
        *operands: The primitive's operands.

    Returns:
        A `Value`, or a float if the result does not depend on any `Value`.
    """
    traced = [operand for operand in operands if isinstance(operand, Value)]
    if not traced:
        return float(NUMPY[name](*operands))

    first_constant = operands[0] if isinstance(operands[0], Real) else None
    last_constant = operands[-1] if isinstance(operands[-1], Real) else None
    if (name, first_constant) in (("add", 0), ("multiply", 1)):
        return operands[-1]
    if (name, last_constant) in (("add", 0), ("subtract", 0), ("multiply", 1), ("divide", 1)):
        return operands[0]
    if name == "multiply" and 0 in (first_constant, last_constant):
        return 0.0
    if name == "divide" and first_constant == 0:
        return 0.0

    numbers = [traced[0].lift(operand).number for operand in operands]
    return traced[0].record_step(name, *numbers)


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    """A formula's conditional expression. Both alternatives are always computed."""
    return apply("where", condition, then, otherwise)
