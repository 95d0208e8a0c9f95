"""What both front ends produce and both backends print: functions of loops, branches and assignments.

A function has no list of parameters. They are the leaves of its expressions:

| Leaf | Stands for |
| --- | --- |
| `size` | An extent, offset or stride, under a name. So one build serves every shape. |
| `number` | A value that the host works out from the call's arguments. |
| `load` | An element at a `Pointer`, which is an argument unless the function owns the memory. |
| `variable` | A local variable. |
| `work_item` | One of OpenCL's indices. |
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from taskgraph.steps.scalar.expressions import (
    BOOL,
    I64,
    U8,
    DType,
    Expr,
    constant,
    convert,
    join,
    lane,
    leaf,
    node,
    pack,
    part_dtypes,
    parts,
    rewrite,
    walk,
)

Block: TypeAlias = list["Statement"]
Formula: TypeAlias = Callable[[Sequence[Any]], Any]  # from a call's arguments to a number


class Pointer(NamedTuple):
    """Memory, counted in parts: a complex element takes two places."""

    name: str
    dtype: DType  # of the array
    position: int | None = None  # among the arguments, then the temporaries; None if the function owns it
    length: int = 0  # in elements, if the function owns it
    shared: bool = False  # by the work-items of a group

    @property
    def stored(self) -> DType:
        return U8 if self.dtype == BOOL else part_dtypes(self.dtype)[0]

    @property
    def width(self) -> int:
        return len(part_dtypes(self.dtype))


class Set(NamedTuple):
    """Works out all the values, and then assigns them to variables or stores them in the places that loads name."""

    targets: Sequence[Expr]
    values: Sequence[Expr]


class AtomicAdd(NamedTuple):
    target: Expr
    value: Expr


class For(NamedTuple):
    counter: Expr
    start: Expr
    stop: Expr
    body: Block
    step: int = 1


class Loop(NamedTuple):
    """Repeats until a jump."""

    body: Block
    is_while: bool = False  # otherwise it only gives a helper's `return` somewhere to jump to


class If(NamedTuple):
    condition: Expr
    then: Block
    otherwise: Sequence["Statement"] = ()
    rare: bool = False


class Jump(NamedTuple):
    keyword: str  # "break" or "continue"


class Fail(NamedTuple):
    """Stops the function, or on OpenCL the work-item, and reports the code."""

    code: int


class Barrier(NamedTuple):
    pass


Statement: TypeAlias = Set | AtomicAdd | For | Loop | If | Jump | Fail | Barrier


def size(name: str) -> Expr:
    return leaf("size", I64, name)


def number(formula: Formula, dtype: DType) -> Expr:
    return leaf("number", dtype, (formula, dtype))


def work_item(function: str, axis: int = 0) -> Expr:
    return leaf("work_item", I64, f"{function}({axis})")


class Names:
    """Makes variables. They are numbered in order, so that the same step always gives the same text."""

    def __init__(self) -> None:
        self._count = 0

    def __call__(self, hint: str, dtype: DType = I64, lanes: int = 1) -> Expr:
        return leaf("variable", dtype, self.text(hint), lanes)

    def text(self, hint: str) -> str:
        self._count += 1
        return f"{identifier(hint)}_{self._count}"


def identifier(name: str) -> str:
    """A user's name, as far as C allows it. A number goes after it, which keeps it from being a keyword."""
    kept = "".join(letter for letter in name if letter.isascii() and (letter.isalnum() or letter == "_"))
    return kept.lstrip("_0123456789").lower()[:32] or "x"


def assign(*pairs: tuple[Expr, Expr]) -> Set:
    return Set([p for target, _ in pairs for p in parts(target)], [p for _, value in pairs for p in parts(value)])


def _places(pointer: Pointer, index: Expr, lanes: int) -> list[Expr]:
    if lanes > 1:
        return [node("load", pointer.stored, index, value=pointer, lanes=lanes * pointer.width)]
    return [node("load", pointer.stored, index + k, value=pointer) for k in range(pointer.width)]


def load(pointer: Pointer, index: Expr, lanes: int = 1) -> Expr:
    """The element at `index`, or a vector of those from there on."""
    places = _places(pointer, index, lanes)
    if len(places) < pointer.width:
        places = [pack([lane(places[0], 2 * at + part) for at in range(lanes)]) for part in range(2)]
    return places[0].ne(0) if pointer.dtype == BOOL else join(pointer.dtype, places)


def store(pointer: Pointer, index: Expr, value: Expr, lanes: int = 1) -> list[tuple[Expr, Expr]]:
    """Pairs for `assign`."""
    places = _places(pointer, index, lanes)
    values = [convert(value, U8)] if pointer.dtype == BOOL else parts(value)
    if len(places) < pointer.width:
        values = [pack([lane(part, at) for at in range(lanes) for part in values])]
    return list(zip(places, values, strict=True))


def count_to(counter: Expr, stop: Expr, body: Block) -> For:
    return For(counter, constant(0), stop, body)


def statements_in(block: Sequence[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, For | Loop):
            yield from statements_in(statement.body)
        elif isinstance(statement, If):
            yield from statements_in([*statement.then, *statement.otherwise])


def assignments_in(statements: Sequence[Statement]) -> list[tuple[Expr, Expr]]:
    """Each target with its value. It doesn't look inside loops or branches."""
    return [pair for each in statements if isinstance(each, Set) for pair in zip(*each, strict=True)]


def expressions_of(statement: Statement) -> list[Expr]:
    if isinstance(statement, Set):
        return [*statement.values, *statement.targets]
    return [part for part in statement if isinstance(part, Expr)]


def rewritten(block: Sequence[Statement], replace: Callable[[Expr], Expr | None]) -> Block:
    def changed(part: Any) -> Any:
        if isinstance(part, Expr):
            return rewrite([part], replace)[0]
        if isinstance(part, Set):  # its expressions share most of their nodes
            both = rewrite([*part.targets, *part.values], replace)
            return Set(both[: len(part.targets)], both[len(part.targets) :])
        if isinstance(part, list):
            return [changed(each) for each in part]
        return type(part)(*map(changed, part)) if isinstance(part, Statement) else part

    return [changed(statement) for statement in block]


@dataclass
class Function:
    name: str
    body: Block
    nodes: list[Expr] = field(init=False)

    def __post_init__(self) -> None:
        statements = list(statements_in(self.body))
        self.nodes = walk(root for statement in statements for root in expressions_of(statement))
        pointers = dict.fromkeys(each.value for each in self.leaves("load"))
        self.arguments: list[Pointer] = [pointer for pointer in pointers if pointer.position is not None]
        self.owned: list[Pointer] = [pointer for pointer in pointers if pointer.position is None]
        self.sizes: list[str] = sorted(each.value[0] for each in self.leaves("size"))
        self.numbers = self.leaves("number")
        targets = [target for each in statements if isinstance(each, Set) for target in each.targets]
        self.atomics = [each.target.dtype for each in statements if isinstance(each, AtomicAdd)]
        targets += [each.target for each in statements if isinstance(each, AtomicAdd)]
        self.written = {target.value for target in targets if target.op == "load"}

    @cached_property
    def uses_fault_word(self) -> bool:
        """On OpenCL. A loop that the data ends might never end on what an earlier kernel's fault left unwritten."""
        return self.loops_on_data or any(isinstance(each, Fail) for each in statements_in(self.body))

    @cached_property
    def loops_on_data(self) -> bool:
        statements = list(statements_in(self.body))
        if any(isinstance(each, Loop) and each.is_while for each in statements):
            return True
        pending = [end for each in statements if isinstance(each, For) for end in (each.start, each.stop)]
        sources: dict[Expr, list[Expr]] = {}  # by variable
        for target, value in assignments_in(statements):
            sources.setdefault(target, []).append(value)
        while pending:
            nodes = walk(pending)
            if any(node.op == "load" for node in nodes):
                return True
            pending = [value for node in nodes for value in sources.pop(node, ())]
        return False

    def rewritten(self, replace: Callable[[Expr], Expr | None]) -> "Function":
        changes = any(replace(each) is not None for each in self.nodes)
        return Function(self.name, rewritten(self.body, replace)) if changes else self

    def leaves(self, op: str) -> list[Expr]:
        return [each for each in self.nodes if each.op == op]
