"""Translates a kernel's expressions. `control` builds on it, and translates the calls of helper functions."""

import ast
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from taskgraph.steps.refusals import locate
from taskgraph.steps.scalar.expressions import Expr
from taskgraph.steps.statements import Block, If, Names
from taskgraph.steps.translating import joins, library
from taskgraph.steps.translating.joins import Path, Unusable
from taskgraph.steps.translating.memory import Memory, Subarray
from taskgraph.steps.translating.sources import Definition
from taskgraph.steps.translating.values import (
    Arithmetic,
    Refusal,
    Scalar,
    compute_on_host,
    dtype_of,
    is_host_number,
    is_number,
    range_of,
    truth,
)

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Div: operator.truediv,
    ast.Eq: operator.eq,
    ast.FloorDiv: operator.floordiv,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Invert: operator.invert,
    ast.LShift: operator.lshift,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Mod: operator.mod,
    ast.Mult: operator.mul,
    ast.NotEq: operator.ne,
    ast.Pow: operator.pow,
    ast.RShift: operator.rshift,
    ast.Sub: operator.sub,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_NO_CONTAINERS = "a kernel has no lists, sets or dicts; use a tuple or separate variables, or pass an array"
_INSTEAD = {
    **dict.fromkeys((ast.List, ast.Set, ast.Dict), _NO_CONTAINERS),
    **dict.fromkeys(
        (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp), f"{_NO_CONTAINERS}, and write the loop out"
    ),
    ast.Lambda: "a kernel can't make functions; define a helper with def, outside the kernel",
    ast.Slice: "a kernel takes no slices; loop over the indices, or use @tg.fuse",
}


class Evaluator(ABC):
    def __init__(self, definition: Definition, memory: Memory, numbers: Arithmetic, names: Names) -> None:
        self.definition, self.memory, self.numbers, self.names = definition, memory, numbers, names
        self.values: dict[str, Any] = {}
        self.block: Block = []
        self.guarded = False  # in a branch or a loop

    @abstractmethod
    def call_helper(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def at(self, node: ast.stmt | ast.expr) -> None:
        self.memory.where = locate(self.definition.file, node.lineno)

    def operate(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        return self.numbers.operate(function, [self.as_number(value) for value in values], self.guarded)

    def as_number(self, value: Any) -> Any:
        if type(value) is Subarray:  # an array with no axes left
            return self.memory.read(self.block, value)
        if not is_number(value):
            raise Refusal(f"expected a number, not {type(value).__name__}")
        return value

    def number(self, node: ast.expr) -> Any:
        return self.as_number(self.evaluate(node))

    def condition(self, node: ast.expr) -> Expr:
        value = self.evaluate(node)
        return truth(bool(value) if value is None or type(value) in (str, tuple) else self.as_number(value))

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._look_up(name)
            case ast.Tuple(elements):
                return tuple(map(self.evaluate, elements))
            case ast.UnaryOp(ast.Not(), operand):
                holds = self.condition(operand)
                return not holds.value if holds.op == "constant" else Scalar(~holds, bool)
            case ast.UnaryOp(op, operand):
                return self.operate(OPERATORS[type(op)], [self.number(operand)])
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return self.operate(OPERATORS[type(op)], [self.number(left), self.number(right)])
            case ast.Compare(left, ops, comparators):
                return self._compare(self.evaluate(left), list(zip(ops, comparators, strict=True)))
            case ast.BoolOp(op, [first, *rest]):
                value = self.number(first)
                others = rest[0] if len(rest) == 1 else ast.BoolOp(op, rest)
                sides = lambda: self.number(others), lambda: value
                return self._either(truth(value), *(sides if isinstance(op, ast.And) else sides[::-1]))
            case ast.IfExp(test, body, orelse):
                return self._either(self.condition(test), lambda: self.evaluate(body), lambda: self.evaluate(orelse))
            case ast.Attribute(owner, name):
                return self._attribute(self.evaluate(owner), name)
            case ast.Subscript(owner, key):
                return self._item(self.evaluate(owner), key)
            case ast.Call():
                return self._call(node)
        raise Refusal(
            _INSTEAD.get(type(node), "a kernel can't use this kind of expression; keep to arithmetic on numbers")
        )

    def _look_up(self, name: str) -> Any:
        if name in self.values or self.definition.is_local(name):
            value = self.values.get(name, joins.MAYBE_UNSET)
            if type(value) is Unusable:
                raise Refusal(f"{name!r} {value.why}")
            return value
        try:
            return _from_outside(name, self.definition.free(name))
        except (KeyError, ValueError):
            raise Refusal(f"{name!r} is not defined") from None

    def _compare(self, left: Any, rest: Sequence[tuple[ast.cmpop, ast.expr]]) -> Any:
        (op, node), *later = rest
        right = self.evaluate(node)
        result: Any
        if isinstance(op, ast.Is | ast.IsNot) and (left is None or right is None):
            result = (left is right) == isinstance(op, ast.Is)
        elif isinstance(op, ast.In | ast.NotIn) and type(right) is tuple:
            matches = [Scalar(truth(self.operate(operator.eq, [left, each])), bool) for each in right]
            found = reduce(lambda a, b: self.operate(operator.or_, [a, b]), matches, False)
            result = found if isinstance(op, ast.In) else Scalar(~truth(found), bool)
        elif type(op) not in OPERATORS:
            raise Refusal("`is` can test only for None, and `in` only a tuple; compare with ==")
        elif any(isinstance(side, str | np.dtype) for side in (left, right)):
            result = bool(OPERATORS[type(op)](left, right))
        else:
            result = self.operate(OPERATORS[type(op)], [left, right])
        return self._either(truth(result), lambda: self._compare(right, later), lambda: result) if later else result

    def _either(self, condition: Expr, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Evaluates only the side that is chosen, since the other may index out of bounds."""
        if condition.op == "constant":
            return then() if condition.value else otherwise()
        outer, guarded, certain, paths = self.block, self.guarded, self.memory.certain, []
        for side in then, otherwise:
            self.block, self.guarded, self.memory.certain = [], True, False
            value = side()
            paths.append(Path(self.block, {"chosen": value}))
        self.block, self.guarded, self.memory.certain = outer, guarded, certain
        results = [path.values["chosen"] for path in paths]
        if not any(path.block for path in paths) and all(map(is_number, results)):
            return library.choose(self.numbers, condition, *results)
        chosen = joins.meet(self.numbers, self.names, paths)["chosen"]
        if type(chosen) is Unusable:
            raise Refusal(f"the result {chosen.why}")
        outer.append(If(condition, paths[0].block, paths[1].block))
        return chosen

    def _attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is Subarray:
            shape, dtype = self.memory.shape(owner), self.memory.arrays[owner.position].dtype
            facts = {"shape": shape, "ndim": len(shape), "dtype": dtype, "size": reduce(operator.mul, shape, 1)}
            if name not in facts:
                raise Refusal("in a kernel, an array has only .shape, .size, .ndim and .dtype; write the loop out")
            return facts[name]
        if not is_number(owner):
            return _from_outside(name, getattr(owner, name))
        if name in ("real", "imag"):
            return library.part_of(owner, name)
        if name != "dtype":
            raise Refusal("in a kernel, a number has only .real, .imag, .dtype and .conjugate()")
        return dtype_of(owner)

    def keys(self, key: ast.expr) -> list[Any]:
        keys = self.evaluate(key)
        keys = [each for each in (keys if type(keys) is tuple else [keys]) if each is not ... or type(keys) is tuple]
        return [self.as_number(each) if type(each) is Subarray else each for each in keys]

    def _item(self, owner: Any, key: ast.expr) -> Any:
        if type(owner) is Subarray:
            return self.element_or_row(self.memory.index(self.block, owner, self.keys(key)))
        if type(owner) is not tuple:
            raise Refusal(f"only arrays and tuples can be indexed, not {type(owner).__name__}")
        if isinstance(key, ast.Slice):
            start, stop, step = (
                None if each is None else self.fixed(each) for each in (key.lower, key.upper, key.step)
            )
            return owner[start:stop:step]
        return self.pick(owner, self.number(key))

    def element_or_row(self, part: Subarray) -> Any:
        return part if self.memory.shape(part) else self.memory.read(self.block, part)

    def pick(self, options: tuple[Any, ...], index: Any) -> Any:
        if is_host_number(index):
            return options[index]
        if not range_of(index).within(0, len(options) - 1):
            raise Refusal("a tuple's index must be a constant, or count within its length; pass an array instead")
        if all(type(option) is tuple for option in options):
            return tuple(self.pick(column, index) for column in zip(*options, strict=True))
        chosen = self.as_number(options[-1])
        for at, option in enumerate(options[:-1]):
            chosen = library.choose(
                self.numbers, truth(self.operate(operator.eq, [index, at])), self.as_number(option), chosen
            )
        return chosen

    def fixed(self, node: ast.expr) -> int:
        value = self.number(node)
        if not is_host_number(value):
            raise Refusal("this must be the same for every iteration; use a constant or an argument, or a while loop")
        return operator.index(value)

    def _call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("conj", "conjugate") and not node.args:
            value = self.number(node.func.value)
            if is_host_number(value):
                return compute_on_host(lambda number: number.conjugate(), [value], False)
            return Scalar(self.numbers.apply(np.conjugate, [value])[0].expr, value.python)
        function, args = self.evaluate(node.func), [self.evaluate(arg) for arg in node.args]
        kwargs = {str(keyword.arg): self.evaluate(keyword.value) for keyword in node.keywords}
        if function is len and len(args) == 1 and type(args[0]) in (Subarray, tuple):
            return self._attribute(args[0], "shape")[0] if type(args[0]) is Subarray else len(args[0])
        if function in (np.finfo, np.iinfo):
            return function(*args)
        if not library.knows(function):
            return self.call_helper(function, args, kwargs)
        if kwargs:
            raise Refusal(f"{function.__name__} takes no keywords in a kernel")
        if function in (min, max) and len(args) == 1 and type(args[0]) is tuple:
            args = list(args[0])
        return library.apply(self.numbers, function, [self.as_number(arg) for arg in args], self.guarded)


def _from_outside(name: str, value: Any) -> Any:
    """A value from outside the kernel, which becomes part of its code."""
    if isinstance(value, np.ndarray | list | dict | set):
        raise Refusal(
            f"{name!r} is a {type(value).__name__} from outside the kernel; pass it as an array, or make it a tuple"
        )
    return value
