"""Translates the statements that one iteration runs: assignments, branches, loops, and helpers, which are inlined."""

import ast
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from taskgraph.steps.refusals import StepError
from taskgraph.steps.scalar.expressions import BOOL, I64, Expr, constant, parts
from taskgraph.steps.statements import Block, For, If, Jump, Loop, assign
from taskgraph.steps.translating import joins, ranges
from taskgraph.steps.translating.evaluation import OPERATORS, Evaluator
from taskgraph.steps.translating.joins import Path, Unusable
from taskgraph.steps.translating.library import is_integer
from taskgraph.steps.translating.memory import Subarray
from taskgraph.steps.translating.ranges import Counter
from taskgraph.steps.translating.sources import assigned_in, definition_of
from taskgraph.steps.translating.values import Refusal, Scalar, as_expr, is_host_number, range_of

_MOST_ROUNDS = 6  # of widening the types of a loop's variables
_RESULT = "result"


class Iteration(NamedTuple):
    """What a `for` goes through: `item(k)` for each k in `range(start, stop, step)`."""

    start: Any
    stop: Any
    step: int = 1
    item: Callable[[Any], Any] = lambda k: k


@dataclass
class Exits:
    """The paths that leave a loop's body."""

    onwards: list[Path] = field(default_factory=list)
    out: list[Path] = field(default_factory=list)
    parallel: bool = False


@dataclass
class Returns:
    """The paths that leave a helper."""

    flag: Expr  # tells the loops around a `return` to end too
    paths: list[Path] = field(default_factory=list)


def is_prange(function: Any) -> bool:
    return getattr(function, "__name__", None) == "prange" and function.__module__.startswith("numba.")


def _leaves(node: ast.stmt, jumps: tuple[type, ...] = (ast.Break, ast.Continue, ast.Return)) -> bool:
    """Whether one of these jumps may leave the statement, or the body of the loop that it is."""
    for child in ast.iter_child_nodes(node):
        inner = (ast.Return,) if isinstance(child, ast.For | ast.While) else jumps
        if isinstance(child, jumps) or (isinstance(child, ast.stmt) and _leaves(child, inner)):
            return True
    return False


class Translator(Evaluator):
    _exits: Exits | None = None
    _returns: Returns | None = None
    _callers: tuple[Any, ...] = ()

    def run(self, statements: Sequence[ast.stmt]) -> bool:
        """Returns whether control may reach their end."""
        return all(self.execute(statement) for statement in statements)

    def execute(self, node: ast.stmt) -> bool:
        self.at(node)
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                pass
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self.bind(target, result)
            case ast.AnnAssign(target, _, value) if value is not None:
                self.bind(target, self.evaluate(value))
            case ast.AugAssign(target, op, value) if type(op) in OPERATORS:
                self._update(target, OPERATORS[type(op)], value)
            case ast.If():
                return self._branch(node)
            case ast.For(orelse=[]) | ast.While(orelse=[]):
                return self._loop(node)
            case ast.For() | ast.While():
                raise Refusal("a loop's `else` isn't supported; set a flag before the `break`, and test it afterwards")
            case ast.Break() | ast.Continue():
                assert self._exits is not None
                if isinstance(node, ast.Break) and self._exits.parallel:
                    raise Refusal("the iterations of a prange run at once, so one can't end the others; use `continue`")
                paths = self._exits.out if isinstance(node, ast.Break) else self._exits.onwards
                paths.append(Path(self.block, dict(self.values), [Jump(type(node).__name__.lower())]))
                return False
            case ast.Return(value):
                if self._returns is None:
                    raise Refusal(
                        "a kernel returns nothing; write to a tg.Out array, and skip work with `if` or `continue`"
                    )
                result = value and self.evaluate(value)
                leave: Block = [assign((self._returns.flag, constant(True, BOOL)))] * (self._exits is not None)
                self._returns.paths.append(Path(self.block, {_RESULT: result}, [*leave, Jump("break")]))
                return False
            case ast.Raise() | ast.Assert() | ast.Try():
                raise Refusal("a kernel has no exceptions; check the arguments in out=, or set a flag in an array")
            case _:
                raise Refusal("a kernel can't use this kind of statement; keep to assignments, if, for and while")
        return True

    def bind(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.values[name] = self._named(name, value)
            case ast.Tuple(targets) if type(value) is tuple and len(value) == len(targets):
                for each in zip(targets, value, strict=True):
                    self.bind(*each)
            case ast.Subscript(owner, key):
                self.memory.write(self.block, self._element(owner, key), self.as_number(value))
            case _:
                raise Refusal("a kernel can assign to a name or an element, or unpack a tuple of the same length")

    def _named(self, name: str, value: Any) -> Any:
        if type(value) is not Scalar or not any(part.args for part in parts(value.expr)):
            return value
        variable = self.names(name, value.expr.dtype)
        self.block.append(assign((variable, value.expr)))
        return Scalar(variable, value.python, value.range)

    def _element(self, owner: ast.expr, key: ast.expr) -> Subarray:
        array = self.evaluate(owner)
        if type(array) is not Subarray:
            raise Refusal(f"only an array's elements can be assigned, not those of a {type(array).__name__}")
        return self.memory.index(self.block, array, self.keys(key))

    def _update(self, target: ast.expr, function: Callable[..., Any], node: ast.expr) -> None:
        part = self._element(target.value, target.slice) if isinstance(target, ast.Subscript) else self.evaluate(target)
        if type(part) is not Subarray:
            self.bind(target, self.operate(function, [part, self.number(node)]))
        elif function in (operator.add, operator.sub):
            touched, term = len(self.memory.touches), self.number(node)
            if any(x.position == part.position and x.kind != "read" for x in self.memory.touches[touched:]):
                raise Refusal("the right side writes the array that it is added to; give it a line of its own")
            self.memory.add(self.block, part, function, term, self.operate)
        else:
            self.memory.write(self.block, part, self.operate(function, [self.as_number(part), self.number(node)]))

    def _branch(self, node: ast.If) -> bool:
        condition = self.condition(node.test)
        if condition.op == "constant":
            return self.run(node.body if condition.value else node.orelse)
        outer, values, guarded, pinned = self.block, self.values, self.guarded, self.memory.pinned
        blocks: list[Block] = []
        paths = []
        certain, self.memory.certain = self.memory.certain and not _leaves(node), False
        for statements, pins in (node.body, self._pinned_by(node.test)), (node.orelse, set()):
            self.block, self.values, self.guarded, self.memory.pinned = [], dict(values), True, pinned | pins
            blocks.append(self.block)
            if self.run(statements):
                paths.append(Path(self.block, self.values))
        self.block, self.guarded, self.memory.pinned, self.memory.certain = outer, guarded, pinned, certain
        self.at(node)
        self.values = joins.meet(self.numbers, self.names, paths)
        outer.append(If(condition, blocks[0], blocks[1]))
        return bool(paths)

    def _pinned_by(self, test: ast.expr) -> set[tuple[Counter, int]]:
        """Under `if i == 0`, only one iteration of i's loop runs."""
        match test:
            case ast.BoolOp(ast.And(), tests):
                return {pin for each in tests for pin in self._pinned_by(each)}
            case ast.Compare(ast.Name(name), [ast.Eq()], [other]) if type(self.values.get(name)) is Scalar:
                outer, self.block = self.block, []
                value, self.block = self.evaluate(other), outer
                counters = list(self.values[name].range.terms or ())
                if len(counters) == 1 and is_host_number(value) and is_integer(value):
                    return {(counters[0], range_of(value).constant - self.values[name].range.constant)}
        return set()

    def iteration(self, node: ast.expr) -> Iteration:
        function = self.evaluate(node.func) if isinstance(node, ast.Call) and not node.keywords else None
        args = node.args if isinstance(node, ast.Call) else []
        if (function is range or is_prange(function)) and 1 <= len(args) <= 3:
            bounds = [self.number(arg) for arg in args[:2]]
            if not all(map(is_integer, bounds)):
                raise Refusal("a range takes integers; use int() or //")
            step = self.fixed(args[2]) if args[2:] else 1
            if not step:
                raise Refusal("a range's step can't be zero")
            return Iteration(bounds[0] if bounds[1:] else 0, bounds[-1], step)
        if function in (enumerate, zip) and args and (function is zip or len(args) == 1):
            inner = [self.iteration(arg) for arg in args]
            if all(
                type(each.start) is int and (each.start, each.step) == (0, 1) and is_host_number(each.stop)
                for each in inner
            ):
                stop = min((each.stop for each in inner), key=lambda length: range_of(length).constant)
                for each in inner[1:]:
                    range_of(each.stop).guard()
                return Iteration(
                    0, stop, 1, lambda k: (*[k] * (function is enumerate), *(each.item(k) for each in inner))
                )
        elif type(items := self.evaluate(node)) is tuple:
            return Iteration(0, len(items), 1, lambda k: self.pick(items, k))
        elif type(items) is Subarray and self.memory.shape(items):
            length = self.memory.shape(items)[0]
            return Iteration(0, length, 1, lambda k: self.element_or_row(self.memory.index(self.block, items, [k])))
        raise Refusal("a kernel can loop over a range, an array or a tuple; write this one as `for i in range(...)`")

    def _loop(self, node: ast.For | ast.While) -> bool:
        changed = self.assigned_in([node])
        if isinstance(node, ast.For):
            start, stop, step, item = self.iteration(node.iter)
            span, fewest = ranges.counting(range_of(start), range_of(stop), step)
            counter = Scalar(self.names(ast.unparse(node.target)), int, span)
        else:
            endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        outer, before, guarded, exits = self.block, self.values, self.guarded, self._exits
        returned = len(self._returns.paths) if self._returns else 0
        carried = [name for name in changed if name in before and type(before[name]) is not Unusable]
        holders = {name: joins.holder(self.numbers, self.names, name, [before[name]]) for name in carried}
        certain, touched = self.memory.certain, len(self.memory.touches)
        runs_through = isinstance(node, ast.For) and fewest > 0 and not _leaves(node, (ast.Break, ast.Return))
        for _ in range(_MOST_ROUNDS):
            self.memory.certain = certain and runs_through
            del self.memory.touches[touched:]
            self.block, self.values, self.guarded, self._exits = [], before | holders, True, Exits()
            body, mine = self.block, self._exits
            if self._returns:
                del self._returns.paths[returned:]
            if isinstance(node, ast.For):
                self.bind(node.target, item(counter))
            elif not endless:
                mine.out.append(Path([], dict(self.values), [Jump("break")]))
                self.block.append(If(~self.condition(node.test), mine.out[0].block))
            if self.run(node.body):
                mine.onwards.append(Path(self.block, self.values))
            self.at(node)
            paths = [*mine.onwards, *mine.out]
            wider = {
                name: joins.holder(self.numbers, self.names, name, [before[name], *(p.values[name] for p in paths)])
                for name in carried
            }
            if all(joins.same_types(holders[name], wider[name]) for name in carried):
                break
            holders = wider
        else:
            raise Refusal("a variable keeps changing its type in this loop; start it with the type that it should have")
        self.block, self.guarded, self._exits = outer, guarded, exits
        self.memory.certain = certain and not _leaves(node, (ast.Return,))
        joins.close(Path(outer, before), holders)
        # A name that is first set in the loop outlives it only if the loop is sure to have run.
        later = [name for name in changed if name not in carried and self._is_read_after(name, node)]
        if later and isinstance(node, ast.For) and fewest:
            span.guard()
        for name in later if paths and (isinstance(node, ast.While) or fewest) else ():
            holders[name] = joins.holder(
                self.numbers, self.names, name, [p.values.get(name, joins.MAYBE_UNSET) for p in paths]
            )
            if type(holders[name]) is Scalar:
                outer.append(assign((holders[name].expr, constant(0, holders[name].expr.dtype))))
        for path in paths:
            joins.close(path, holders)
        self.values = before | dict.fromkeys(changed, joins.MAYBE_UNSET) | holders
        if isinstance(node, ast.For):
            loop = For(counter.expr, as_expr(start, I64), as_expr(stop, I64), body, step)
            outer.append(self.memory.with_checks_hoisted(loop))
        else:
            outer.append(Loop(body, is_while=True))
        if self._returns and len(self._returns.paths) > returned:
            outer.append(If(self._returns.flag, [Jump("break")]))
        return isinstance(node, ast.For) or bool(mine.out)

    def assigned_in(self, statements: Sequence[ast.stmt]) -> list[str]:
        return assigned_in(statements, [name for name, value in self.values.items() if type(value) is Subarray])

    def _is_read_after(self, name: str, loop: ast.stmt) -> bool:
        uses = (each for each in ast.walk(self.definition.tree) if isinstance(each, ast.Name) and each.id == name)
        return any(each.lineno > (loop.end_lineno or 0) for each in uses)

    def call_helper(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", type(function).__name__)
        function = getattr(function, "py_func", function)
        if hasattr(function, "step") and function.step is not None:  # another step: its body is a helper
            function = function.__wrapped__.__wrapped__
        if not inspect.isfunction(function) or function.__module__.partition(".")[0] in ("numpy", "numba"):
            raise Refusal(
                f"a kernel can't call {name}; it has math's and NumPy's functions of numbers, and your own helpers. "
                "Pass any array that it needs as an argument"
            )
        if function in self._callers or function is self.definition.function:
            raise Refusal(f"{name} calls itself, and a device has no recursion; write it as a loop")
        try:
            helper = Translator(definition_of(function), self.memory, self.numbers, self.names)
        except StepError as error:
            raise Refusal(str(error)) from None
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        helper.values = {each: self._named(each, value) for each, value in bound.arguments.items()}
        helper.guarded, helper._callers = self.guarded, (*self._callers, self.definition.function)
        helper._returns = returns = Returns(self.names("returned", BOOL))
        where, certain, body = self.memory.where, self.memory.certain, helper.block
        if helper.run(helper.definition.tree.body):
            returns.paths.append(Path(body, {_RESULT: None}, [Jump("break")]))
        self.memory.where, self.memory.certain = where, certain
        if len(returns.paths) == 1 and returns.paths[0].block is body:
            self.block += body
            return returns.paths[0].values[_RESULT]
        result = joins.meet(self.numbers, self.names, returns.paths).get(_RESULT)
        if type(result) is Unusable:
            raise Refusal(f"{name} must return the same kind of thing on every path, such as a number")
        self.block += [assign((returns.flag, constant(False, BOOL))), Loop(body)]
        return result
