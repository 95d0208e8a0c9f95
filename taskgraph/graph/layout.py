"""How a call's operands, which the scheduler can see, make up the arguments that its function gets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple


class Nest(NamedTuple):
    """A container to rebuild. A child that is None takes the next operand."""

    rebuild: Callable[[list[Any]], Any]
    children: Sequence["Nest | None"]


class Layout(NamedTuple):
    """The last `len(keywords)` arguments are passed by name.

    Operands beyond those that the arguments take are *indirect*: data that the task uses without being passed it, such
    as the array in `task[array]`. They order tasks and are copied from devices like any other.
    """

    arguments: Sequence[Nest | None]
    keywords: tuple[str, ...]

    def assemble(self, operands: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        values = _fill(self.arguments, iter(operands))
        positional = len(values) - len(self.keywords)
        return values[:positional], dict(zip(self.keywords, values[positional:], strict=True))


def _fill(children: Sequence[Nest | None], operands: Iterator[Any]) -> list[Any]:
    return [next(operands) if nest is None else nest.rebuild(_fill(nest.children, operands)) for nest in children]


def operand_count(nest: Nest | None) -> int:
    return 1 if nest is None else sum(map(operand_count, nest.children))
