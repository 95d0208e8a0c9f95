"""Stand-ins for a step's number arguments, so that one trace serves all their values.

Arithmetic on numbers alone stays on the host, where Python does it at each launch: `dt / dx` reaches the kernel as one
argument. Where the body needs the value itself, for an `if`, a slice or `math.sin`, the trace gets a guard, and a call
that fails the guard is traced again.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from taskgraph.steps.statements import Formula

NUMBERS = (bool, int, float, complex, np.number, np.bool_)
# The numbers that get stand-ins. A bool or an IntEnum doesn't, since no stand-in would pass `flag is True`.
VARYING = frozenset(
    {int, float, complex, *(np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + "efdFD")}
)

Guards: TypeAlias = dict[Formula, str]  # numbers that the code was made for, each with its `repr`


class Number:
    """`guards` is None for a number that is the same in every call, such as an array's length."""

    __slots__ = ("formula", "guards", "value")
    stands_in = True

    def __init__(self, guards: Guards | None, value: Any, formula: Formula) -> None:
        self.guards = guards
        self.value = value
        self.formula = formula

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` answers as it does when the body runs."""
        return type(self.value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(hasattr(type(x), "recorded") for x in (*inputs, *options.get("out", ()))):
            return NotImplemented
        if method == "__call__" and not options and ufunc.nout == 1 and all(isinstance(x, NUMBERS) for x in inputs):
            return derive(ufunc, *inputs)
        return getattr(ufunc, method)(*map(concrete, inputs), **options)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(concrete(self), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return derive(operator.attrgetter(name), self) if name in ("real", "imag") else getattr(concrete(self), name)

    def __pow__(self, exponent: Any) -> Any:
        """The type of any other power depends on the values: 2 ** -1 is a float."""
        if type(exponent) is int and exponent >= 0:
            return derive(operator.pow, self, exponent)
        return concrete(self) ** concrete(exponent) if isinstance(exponent, NUMBERS) else NotImplemented

    def __rpow__(self, base: Any) -> Any:
        return base ** concrete(self)

    def __repr__(self) -> str:
        return repr(concrete(self))


def concrete(value: Any) -> Any:
    """The value itself, also inside a tuple or a slice. The trace then holds only for that value."""
    if type(value) is Number:
        if value.guards is not None:
            value.guards[value.formula] = repr(value.value)
        return value.value
    if type(value) is slice:
        return slice(concrete(value.start), concrete(value.stop), concrete(value.step))
    return type(value)(map(concrete, value)) if type(value) in (tuple, list) else value


def stand_in(guards: Guards, position: int, value: Any) -> Any:
    """For an argument that isn't an array."""
    return Number(guards, value, operator.itemgetter(position)) if type(value) in VARYING else value


def formula_of(value: Any) -> Formula:
    return value.formula if type(value) is Number else lambda arguments: value


def sample_of(value: Any) -> Any:
    return value.value if type(value) is Number else value


def derive(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, to be worked out again at each launch if one of them is a `Number`."""
    value = function(*map(sample_of, operands))
    numbers = [operand for operand in operands if type(operand) is Number]
    guards = next((number.guards for number in numbers if number.guards is not None), None)
    if guards is None:
        return Number(None, value, formula_of(value)) if numbers else value
    formulas = list(map(formula_of, operands))
    return Number(guards, value, lambda arguments: function(*[formula(arguments) for formula in formulas]))


def _deriving(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(isinstance(operand, NUMBERS) and not hasattr(type(operand), "recorded") for operand in operands):
            return NotImplemented
        return derive(function, *(operands[::-1] if reflected else operands))

    return method


def _looking(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*concrete(operands))


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift":
    setattr(Number, f"__{_name}__", _deriving(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _deriving(getattr(operator, f"__{_name}__"), reflected=True))
for _name in "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert":
    setattr(Number, f"__{_name}__", _deriving(getattr(operator, _name)))
for _function in (
    int,
    float,
    complex,
    operator.index,
    round,
    hash,
    str,
    format,
    divmod,
    math.floor,
    math.ceil,
    math.trunc,
):
    setattr(Number, f"__{_function.__name__}__", _looking(_function))
Number.__bool__ = lambda self: concrete(derive(bool, self))  # type: ignore[attr-defined]
