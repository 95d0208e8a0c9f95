"""Where paths of control meet: after an `if`, at the top of a loop, and at the end of a helper function.

Each assignment makes a new variable, so a name may change its type as it does in Python. Where paths meet with
different values for a name, one more variable takes their common type, and each path sets it as its last act.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from taskgraph.steps.scalar.expressions import Expr
from taskgraph.steps.statements import Block, Names, Statement, assign
from taskgraph.steps.translating.ranges import Range
from taskgraph.steps.translating.values import Arithmetic, Scalar, as_expr, is_number, range_of


class Unusable(NamedTuple):
    """A name's value, where reading it has to be refused."""

    why: str


class Path(NamedTuple):
    block: Block  # it ends with `jump`, once that is added
    values: dict[str, Any]
    jump: Sequence[Statement] = ()


MAYBE_UNSET = Unusable("may have no value here; give it one before the `if` or the loop that sets it")
_MIXED = Unusable("may be either of two arrays or other objects here; only numbers can depend on a branch or a loop")


def holder(numbers: Arithmetic, names: Names, name: str, values: Sequence[Any]) -> Any:
    """New variables that can take any of the values."""
    for value in values:
        if type(value) is Unusable:
            return value
    if all(map(is_number, values)):
        dtype, python = numbers.common(values)
        return Scalar(names(name, dtype), python, Range(in_segment=all(range_of(x).in_segment for x in values)))
    if all(type(value) is tuple for value in values) and len({len(value) for value in values}) == 1:
        return tuple(holder(numbers, names, name, column) for column in zip(*values, strict=True))
    return values[0] if all(value is values[0] for value in values) else _MIXED


def same_types(a: Any, b: Any) -> bool:
    if type(a) is Scalar and type(b) is Scalar:
        return (a.expr.dtype, a.python, a.range) == (b.expr.dtype, b.python, b.range)
    return all(map(same_types, a, b)) if type(a) is type(b) is tuple else a is b


def _pairs(variable: Any, value: Any) -> list[tuple[Expr, Expr]]:
    if type(variable) is tuple:
        return [pair for each in zip(variable, value, strict=True) for pair in _pairs(*each)]
    return [(variable.expr, as_expr(value, variable.expr.dtype))] if type(variable) is Scalar else []


def close(path: Path, holders: dict[str, Any]) -> None:
    if pairs := [pair for name, variable in holders.items() for pair in _pairs(variable, path.values.get(name))]:
        path.block.append(assign(*pairs))
    path.block.extend(path.jump)


def meet(numbers: Arithmetic, names: Names, paths: Sequence[Path]) -> dict[str, Any]:
    """Closes the paths, and returns the names' values after them."""
    values, holders = {}, {}
    for name in dict.fromkeys(name for path in paths for name in path.values):
        each = [path.values.get(name, MAYBE_UNSET) for path in paths]
        if all(value is each[0] for value in each):
            values[name] = each[0]
        else:
            holders[name] = holder(numbers, names, name, each)
    for path in paths:
        close(path, holders)
    return values | holders
