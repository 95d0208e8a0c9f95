"""Cuts a kernel into stages, and makes functions and launches of them.

Each `prange` at the top of the body is a stage, and with the `prange` loops nested straight inside it makes a grid.
Statements between them that touch a written array are a stage of one work-item. The others only compute, so every later
stage repeats them. The host simply runs the whole body in order.
"""

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from taskgraph.access import Access
from taskgraph.device import Parameter
from taskgraph.device.steps import Target
from taskgraph.steps.numbers import Guards, Number, formula_of, stand_in
from taskgraph.steps.programs import Array, DeviceCode, HostCode, Launch, Layouts, Program, Stage, groups_for
from taskgraph.steps.refusals import StepError
from taskgraph.steps.scalar.expressions import I64, Expr, constant, walk
from taskgraph.steps.statements import (
    Block,
    For,
    Function,
    If,
    Jump,
    Names,
    Statement,
    assign,
    expressions_of,
    identifier,
    rewritten,
    statements_in,
    work_item,
)
from taskgraph.steps.translating import outputs, races, ranges
from taskgraph.steps.translating.control import Exits, Translator, is_prange
from taskgraph.steps.translating.joins import Unusable, close
from taskgraph.steps.translating.memory import Memory, Subarray
from taskgraph.steps.translating.ranges import Counter
from taskgraph.steps.translating.sources import Definition
from taskgraph.steps.translating.values import Arithmetic, Refusal, Scalar, as_expr, is_host_number, range_of

_MOST_AXES = 3
_WHOLE = ("...", ":", ":, :", ":, :, :")
_CARRIED = Unusable(
    "is set in a prange, whose iterations run at once, so it can't pass from one to another or out of the loop; "
    "add into an element, as in `total[0] += x[i]`, or use a reduction in @tg.fuse"
)
_LEFT_BEHIND = Unusable(
    "was read from an array that the kernel writes, before this prange began; read it inside the loop"
)


class _Stage(NamedTuple):
    body: Block
    extents: tuple[int, ...] = (1,)  # the fastest first


class Translated(Program):
    def __init__(
        self, name: str, definition: Definition, parameters: Sequence[Parameter], arguments: Sequence[Any]
    ) -> None:
        self._name = name
        super().__init__()
        self.arrays = {position: value for position, value in enumerate(arguments) if type(value) is Array}
        self._translate = partial(_Kernel, name, definition, parameters, arguments, self.arrays)
        self._on_host = self._translate(self.guards, None)
        self.faults = self._on_host.faults

    def for_host(self, layouts: Layouts, same: Mapping[int, int]) -> HostCode:
        memory = self._on_host.memory
        body = rewritten(self._on_host.whole, memory.unit_strides(layouts).get)
        return HostCode(Function(f"{identifier(self._name)}_0", body), memory.sizes(layouts), ())

    def for_device(self, target: Target) -> DeviceCode:
        kernel = self._translate({}, target)  # it finds the host's guards again, and other threads are reading those
        units = kernel.memory.unit_strides({position: array.dense() for position, array in self.arrays.items()})
        functions: list[Function] = []
        stages: list[Stage] = []
        for index, (body, extents) in enumerate(kernel.stages):
            name = f"{identifier(self._name)}_{index}"
            # A GPU doesn't mind a stride that is a parameter. On a CPU it costs the vectors.
            variants = [Function(name, rewritten(body, units.get))] * target.is_cpu
            variants.append(Function(name + "_strided" * target.is_cpu, body))
            items = max(min(math.prod(extents) // 32, target.largest_group, 256), 1 if target.is_cpu else 32)
            sizes = groups_for(extents, min(items, target.largest_group))
            functions += variants
            if all(extents):
                stages.append(Stage(variants, partial(_launch, kernel.memory, variants, len(units), *sizes)))
        return DeviceCode(functions, stages, (), kernel.faults)


def _launch(
    memory: Memory, variants: Sequence[Function], units: int, grid: Any, group: Any, layouts: Layouts
) -> Launch:
    return Launch(variants[0 if len(memory.unit_strides(layouts)) == units else -1], memory.sizes(layouts), grid, group)


class _Kernel(Translator):
    def __init__(
        self,
        name: str,
        definition: Definition,
        parameters: Sequence[Parameter],
        arguments: Sequence[Any],
        arrays: Mapping[int, Array],
        guards: Guards,
        target: Target | None,
    ) -> None:
        dtypes: list[Any] = [
            value.dtype for value in arguments if type(value) is Array or isinstance(value, np.generic)
        ]
        widths = {np.finfo(dtype).bits for dtype in dtypes if dtype.kind in "fc"}
        numbers, names = Arithmetic(max(widths, default=64) < 64, target is None or target.has_double), Names()
        super().__init__(definition, Memory(parameters, arrays, names), numbers, names)
        self._target = target
        self.whole: Block = []
        self.stages: list[_Stage] = []
        self._touches: list[races.Touch] = []  # of all the stages
        for position, (each, value) in enumerate(zip(definition.parameters, arguments, strict=True)):
            self.values[each] = Subarray(position) if position in arrays else stand_in(guards, position, value)
        try:
            self._body(definition.tree.body)
            for position, (_, access) in enumerate(parameters):
                if access is Access.WRITE:
                    self._check_output(position)
        except Refusal as refusal:
            raise StepError(f"{name}: {self.memory.where}: {refusal}") from None
        except Exception as error:
            error.add_note(f"while translating {name}: {self.memory.where}")
            raise
        self.faults = [f"{name}: {fault}" for fault in self.memory.faults]

    def _body(self, statements: Sequence[ast.stmt]) -> None:
        repeated: Block = []
        serial: Block = []
        stale: set[Expr] = set()  # variables that only the serial stage has
        for node in statements:
            if isinstance(node, ast.Return) and node.value is None:
                break
            self.at(node)
            self.block, self.memory.touches = [], []
            if self._is_parallel(node) or self._fills(node):
                self._end_serial(repeated, serial, stale)
                extents = self._grid(node)
                self.stages.append(_Stage([*repeated, *self.block], extents))
            else:
                if any(map(self._is_parallel, ast.walk(node))):
                    raise Refusal(
                        "a prange must be at the top of the kernel, not inside another statement; "
                        "move the `if` inside it, or repeat the task with rt.run(graph, repeat=n)"
                    )
                self.execute(node)
                used = walk(root for statement in statements_in(self.block) for root in expressions_of(statement))
                if self.memory.touches or not stale.isdisjoint(used):
                    shared = walk(root for statement in statements_in(repeated) for root in expressions_of(statement))
                    stale.update({each for each in used if each.op == "variable"}.difference(shared))
                    serial += self.block
                else:
                    repeated += self.block
            self.whole += self.block
            self._touches += self.memory.touches
        self._end_serial(repeated, serial, stale)

    def _check_output(self, position: int) -> None:
        touches = [touch for touch in self._touches if touch.position == position]
        if (misuse := outputs.misuse(touches, self.memory.arrays[position].shape)) is not None:
            (touch, problem), name = misuse, self.memory.name(position)
            self.at(self.definition.tree)
            self.memory.where = touch.where if touch else self.memory.where
            raise Refusal(
                f"{name!r} {problem}, and a tg.Out array starts undefined; "
                f"begin with `{name}[...] = 0`, or annotate it tg.InOut"
            )

    def _end_serial(self, repeated: Block, serial: Block, stale: set[Expr]) -> None:
        def is_stale(value: Any) -> bool:
            if type(value) in (tuple, Subarray):
                return any(map(is_stale, value if type(value) is tuple else value.indices))
            return type(value) is Scalar and not stale.isdisjoint(walk([value.expr]))

        if serial:
            self.stages.append(_Stage([*repeated, If(work_item("get_global_id").eq(0), list(serial))]))
            self.values |= {name: _LEFT_BEHIND for name, value in self.values.items() if is_stale(value)}
            serial.clear()

    def _is_parallel(self, node: ast.AST) -> bool:
        if not (isinstance(node, ast.For) and isinstance(node.iter, ast.Call) and not node.orelse):
            return False
        return is_prange(self.evaluate(node.iter.func))

    def _fills(self, node: ast.stmt) -> bool:
        """`x[:] = value` or `x[...] = value`, as before a histogram."""
        match node:
            case ast.Assign([ast.Subscript(ast.Name(name), key)]) if ast.unparse(key).strip("()") in _WHOLE:
                return type(self.values.get(name)) is Subarray and bool(self.memory.shape(self.values[name]))
        return False

    def _grid(self, node: ast.stmt) -> tuple[int, ...]:
        """Translates a stage again if some of its sums turn out to need atomics."""
        before, self.memory.atomic = self.values, frozenset()
        while True:
            self.block, self.values, self.memory.touches = [], dict(before), []
            counters: list[Counter] = []
            self._nest(node, counters) if isinstance(node, ast.For) else self._fill(node, counters)
            atomic, race = races.examine(self.memory.touches, counters)
            if race is not None:
                self.memory.where = race.write.where
                raise Refusal(self._explain(race))
            if self._target is None or atomic == self.memory.atomic:
                break
            self.memory.atomic = atomic
        self.values, self.memory.atomic = before, frozenset()
        self.values |= dict.fromkeys(self.assigned_in([node]), _CARRIED)
        axes = {
            work_item(f"axis{depth}"): work_item("get_global_id", len(counters) - 1 - depth)
            for depth in range(len(counters))
        }
        self.block = rewritten(self.block, axes.get)
        return tuple(counter.count for counter in reversed(counters))

    def _explain(self, race: races.Race) -> str:
        name = self.memory.name(race.write.position)
        if race.write is race.other:
            return (
                f"several iterations store to one element of {name!r}; index it with every prange's counter, or use +="
            )
        other = "" if race.other.where == race.write.where else f" ({race.other.where})"
        return (
            f"one iteration of the prange may write an element of {name!r} that another uses{other}; "
            "read from one array and write to another, sum with += alone, or use range"
        )

    def _axis(
        self, start: Any, stop: Any, step: int, counters: list[Counter], inside: Callable[[Scalar], None]
    ) -> None:
        span, count = ranges.counting(range_of(start), range_of(stop), step, parallel=True)
        span.guard()
        me = work_item(f"axis{len(counters)}")
        counters += span.terms or ()
        counter, outer, body = self.names("i"), self.block, list[Statement]()
        self.block, certain = body, self.memory.certain
        self.memory.certain = certain and count > 0
        inside(Scalar(counter, int, span))
        self.block, self.memory.certain, first = outer, certain, as_expr(start, I64)
        if self._target is None:
            outer.append(For(counter, first, as_expr(stop, I64), body, step))
            return
        if Jump("continue") in statements_in(body):
            body = [For(self.names("once"), constant(0), constant(1), body)]
        outer.append(
            If(me < as_expr(Number(None, count, formula_of(count)), I64), [assign((counter, first + me * step)), *body])
        )

    def _nest(self, node: ast.For, counters: list[Counter]) -> None:
        start, stop, step, _ = self.iteration(node.iter)
        if not is_host_number(start, stop):
            raise Refusal(
                "a prange's bounds must come from shapes and number arguments; loop to the largest, with an `if`, "
                "or annotate a 0-d argument `int`"
            )

        def inside(counter: Scalar) -> None:
            self.values |= dict.fromkeys(self.assigned_in(node.body), _CARRIED)
            self.bind(node.target, counter)
            guarded, self.guarded, self._exits = self.guarded, True, Exits(parallel=True)
            exits, touched = self._exits, len(self.memory.touches)
            *first, last = node.body
            if self.run(first):
                self.at(last)
                simple = all(isinstance(each, ast.Assign | ast.AnnAssign | ast.Expr) for each in first)
                if simple and len(self.memory.touches) == touched and self._extends_grid(last, counters):
                    assert isinstance(last, ast.For)
                    self._nest(last, counters)
                else:
                    self.execute(last)
            for path in exits.onwards:
                close(path, {})
            self.guarded, self._exits = guarded, None

        self._axis(start, stop, step, counters, inside)

    def _extends_grid(self, node: ast.stmt, counters: Sequence[Counter]) -> bool:
        """Any other inner prange is an ordinary loop, as it is in numba."""
        if len(counters) == _MOST_AXES or not self._is_parallel(node):
            return False
        assert isinstance(node, ast.For)
        outer, self.block = self.block, []
        (start, stop, *_), self.block = self.iteration(node.iter), outer
        return is_host_number(start, stop)

    def _fill(self, node: ast.stmt, counters: list[Counter]) -> None:
        assert isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)
        value = self.number(node.value)

        def along(part: Subarray) -> None:
            def inside(counter: Scalar) -> None:
                along(self.memory.index(self.block, part, [counter]))

            if not self.memory.shape(part):
                self.memory.write(self.block, part, value)
            elif len(counters) < _MOST_AXES:
                self._axis(0, self.memory.shape(part)[0], 1, counters, inside)
            else:
                raise Refusal(f"only an array of up to {_MOST_AXES} axes can be filled at once; write the loops out")

        along(self.evaluate(node.targets[0].value))
