"""What printing OpenCL C and printing Python have in common: naming, and the order of statements."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from taskgraph.steps.scalar.expressions import Expr, walk
from taskgraph.steps.statements import Function, Set, Statement

_LONGEST_INLINE = 60  # characters; a longer expression gets a line of its own


class Printer(ABC):
    def __init__(self, function: Function) -> None:
        self.function = function
        self.lines: list[str] = []
        self.numbers = {each: f"number{index}" for index, each in enumerate(function.numbers)}
        self._depth = 0
        self._temporaries = 0

    @abstractmethod
    def operation(self, expr: Expr, args: list[str]) -> str:
        """The text of a node, given that of its arguments. It binds as tightly as a name does."""

    @abstractmethod
    def define(self, name: str, expr: Expr, text: str) -> None: ...

    @abstractmethod
    def put(self, target: Expr, place: str, value: Expr, text: str) -> None:
        """`place` is a variable's name, or a store's index."""

    @abstractmethod
    def control(self, statement: Statement) -> None:
        """Prints any statement but a `Set`."""

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1

    def block(self, statements: Sequence[Statement]) -> None:
        with self.indented():
            for statement in statements:
                if isinstance(statement, Set):
                    self._set(statement)
                else:
                    self.control(statement)

    def name(self, expr: Expr) -> str:
        if expr.op == "number":
            return self.numbers[expr]
        name, part = expr.value
        return f"{name}i" if part else str(name)

    def texts(self, roots: Sequence[Expr], pinned: Sequence[Expr] = ()) -> list[str]:
        """Prints a temporary for each node that is used twice or is among `pinned`, and returns the roots' texts."""
        order = walk(roots)
        uses = Counter([*roots, *(arg for expr in order for arg in expr.args)])
        text: dict[Expr, str] = {}
        for expr in order:
            if expr.op in ("variable", "size", "number"):
                text[expr] = self.name(expr)
            else:
                text[expr] = self.operation(expr, [text[arg] for arg in expr.args])
            long = len(text[expr]) > _LONGEST_INLINE and expr not in roots
            if expr in pinned or (expr.args and (uses[expr] > 1 or long)):
                self._temporaries += 1
                self.define(f"t{self._temporaries}", expr, bare(text[expr]))
                text[expr] = f"t{self._temporaries}"
        return [text[root] for root in roots]

    def _set(self, statement: Set) -> None:
        pairs = [(target, value) for target, value in zip(*statement, strict=True) if target is not value]
        indices = [target.args[0] for target, _ in pairs if target.op == "load"]
        values = [value for _, value in pairs]
        pinned, assigned = [], set[Expr]()
        for target, value in pairs:  # a value that an earlier assignment could change is worked out first
            if assigned and any(each in assigned or each.op == "load" for each in walk([value])):
                pinned.append(value)
            assigned.add(target)
        texts = self.texts([*values, *indices], pinned)
        places = iter(texts[len(values) :])
        for (target, value), text in zip(pairs, texts, strict=False):
            self.put(target, bare(next(places)) if target.op == "load" else self.name(target), value, bare(text))


def bare(text: str) -> str:
    """Without the parentheses around the whole."""
    depth = 0
    for index, letter in enumerate(text):
        depth += (letter == "(") - (letter == ")")
        if depth == 0:
            return text[1:-1] if 0 < index == len(text) - 1 else text
    return text
