"""Turns a tape's operations into as few passes over memory as give the same result.

1. Operations whose results nobody reads are dropped.
2. A temporary's formula is put in place of its uses, through whatever view they take of it. A temporary stays if its
   inputs are overwritten first, or if it is dear and would be worked out several times.
3. An operation that reads what it writes, at other elements, gets a temporary: `x[1:] += x[:-1]`.
4. Operations of one shape that meet only element for element are put in one *group*, which becomes one loop nest.

A group may reduce, always over the same axes. The other axes then number its *rows*, and each row goes through the
group's *phases* while it is in cache. Layer normalisation is one group with three phases: the mean, the variance, and
the result. A total, and anything that depends on a row alone, is kept in a register.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from taskgraph.steps.fusing.tape import Operation, Tape, views_in
from taskgraph.steps.fusing.views import STILL, View
from taskgraph.steps.programs import Shape
from taskgraph.steps.scalar.expressions import Expr, leaf, node, parts, rewrite, walk

_CALL_COST = 10  # in additions
_CHEAP = 12  # a formula that costs less is repeated instead of stored
_LARGEST_FORMULA = 300
_MOST_WORDS = 100  # OpenCL promises room for 128 parameters of 8 bytes


class Total(NamedTuple):
    name: Expr  # the leaf that stands for it
    fold: np.ufunc
    value: Expr


@dataclass
class Phase:
    stores: dict[View, Expr] = field(default_factory=dict)
    totals: list[Total] = field(default_factory=list)

    def values(self) -> list[Expr]:
        return [*self.stores.values(), *(total.value for total in self.totals)]


@dataclass
class Group:
    shape: Shape
    axes: tuple[int, ...] = ()  # that are reduced
    phases: list[Phase] = field(default_factory=lambda: [Phase()])
    row_stores: dict[View, Expr] = field(default_factory=dict)  # made after the last phase

    def values(self) -> list[Expr]:
        return [*(value for phase in self.phases for value in phase.values()), *self.row_stores.values()]

    def writes(self) -> list[View]:
        return list(dict.fromkeys([*(view for phase in self.phases for view in phase.stores), *self.row_stores]))

    def reads(self) -> list[View]:
        return views_in(self.values())


def schedule(tape: Tape) -> list[Group]:
    groups: list[Group] = []
    for operation in _inline(tape, _needed(tape.operations)):
        for each in _without_overlap(tape, operation):
            _place(tape, groups, each)
    return _without_dead_stores(groups)


def substitute(value: Expr, replacement: Callable[[View], Expr | None]) -> Expr:
    found = {view: replacement(view) for view in views_in([value])}

    def replace(each: Expr) -> Expr | None:
        new = found[each.value[0]] if each.op == "element" else None
        return None if new is None else parts(new)[each.value[1]]

    return rewrite([value], replace)[0] if any(new is not None for new in found.values()) else value


def with_views(value: Expr, change: Callable[[View], View]) -> Expr:
    def replace(each: Expr) -> Expr | None:
        return (
            node("element", each.dtype, value=(change(each.value[0]), each.value[1])) if each.op == "element" else None
        )

    return rewrite([value], replace)[0]


def conflict(tape: Tape, a: Group, b: Group) -> bool:
    return any(_clashes(tape, a.reads(), a.writes(), b.reads(), b.writes()))


def words(values: Sequence[Expr], targets: Sequence[View] = ()) -> int:
    """About how many parameters a kernel needs for these."""
    views = {*views_in(values), *targets}
    strides = {(view.array, view.moves) for view in views}
    numbers = sum(each.op == "number" for each in walk(values))
    return len({view.array for view in views}) + len(views) + sum(max(len(moves), 2) for _, moves in strides) + numbers


def fit_together(groups: Iterable[Group]) -> bool:
    return sum(words(group.values(), group.writes()) + 4 for group in groups) <= _MOST_WORDS


def _needed(operations: Sequence[Operation]) -> list[Operation]:
    read: set[int] = set()
    needed = []
    for operation in reversed(operations):
        if operation.target.array >= 0 or operation.target.array in read:
            needed.append(operation)
            read.update(view.array for view in views_in([operation.value]))
    return needed[::-1]


def _inline(tape: Tape, operations: Sequence[Operation]) -> list[Operation]:
    writes: dict[int, int] = defaultdict(int)
    uses: dict[int, set[View]] = defaultdict(set)
    last_use: dict[int, int] = {}
    for index, operation in enumerate(operations):
        writes[operation.target.array] += 1
        for view in views_in([operation.value]):
            uses[view.array].add(view)
            last_use[view.array] = index
    formulas: dict[int, Operation] = {}
    kept: list[Operation] = []

    def formula(view: View) -> Expr | None:
        if view.array not in formulas:
            return None
        value = formulas[view.array].value
        return value if tape.is_whole(view) else with_views(value, view.through)

    for index, operation in enumerate(operations):
        target, inputs = operation.target, views_in([operation.value])
        operation = operation._replace(value=substitute(operation.value, formula))
        for view in inputs:
            if last_use[view.array] == index:
                formulas.pop(view.array, None)
        defines = target.array < 0 and writes[target.array] == 1
        if defines and not operation.fold and tape.is_whole(target) and _is_repeatable(operation, uses[target.array]):
            formulas[target.array] = operation
            continue
        for array, pending in list(formulas.items()):
            if any(tape.overlap(view, target) for view in views_in([pending.value])):
                kept.append(formulas.pop(array))
        kept.append(operation)
    return kept


def _is_repeatable(operation: Operation, uses: set[View]) -> bool:
    nodes = walk([operation.value])
    cost = sum(_CALL_COST if each.op in ("call", "loop") else bool(each.args) for each in nodes)
    spread = any(math.prod(view.shape) > math.prod(operation.target.shape) for view in uses)  # as by broadcasting
    if any(view.flat for view in uses) or len(nodes) > _LARGEST_FORMULA or words([operation.value]) > _MOST_WORDS // 3:
        return False
    return cost < _CHEAP if len(uses) > 1 else cost < _CALL_COST or not (spread and operation.target.shape)


def _without_overlap(tape: Tape, operation: Operation) -> list[Operation]:
    target = operation.target
    if operation.value is tape.element(target):
        return []
    if not any(view != target and tape.overlap(view, target) for view in views_in([operation.value])):
        return [operation]
    apart = tape.temporary(target.shape, operation.value.dtype)
    return [operation._replace(target=apart), Operation(target, tape.element(apart))]


def _clashes(
    tape: Tape, reads: Sequence[View], writes: Sequence[View], later_reads: Sequence[View], later_writes: Sequence[View]
) -> Iterable[tuple[View, View]]:
    pairs = [(a, b) for a in writes for b in (*later_reads, *later_writes)] + [
        (a, b) for a in reads for b in later_writes
    ]
    return (pair for pair in pairs if tape.overlap(*pair))


def _place(tape: Tape, groups: list[Group], operation: Operation) -> None:
    """Joins the latest group that can take the operation, passing those that it has nothing to do with."""
    reads = views_in([operation.value])
    for group in reversed(groups):
        if _join(tape, group, operation):
            return
        if any(_clashes(tape, group.reads(), group.writes(), reads, [operation.target])):
            break
    groups.append(Group(operation.target.shape))
    _add(groups[-1], operation, by_row=False)


def _join(tape: Tape, group: Group, operation: Operation) -> bool:
    shape = operation.target.shape
    by_row = shape != group.shape
    if operation.fold and (by_row or group.axes not in ((), operation.axes)):
        return False
    if by_row:
        rows = [axis for axis, length in enumerate(group.shape) if length > 1 and axis not in group.axes]
        own = [axis for axis, length in enumerate(shape) if length > 1]
        if not group.axes or [shape[axis] for axis in own] != [group.shape[axis] for axis in rows]:
            return False

        def widen(view: View) -> View:
            moves = {axis: view.moves[source] for axis, source in zip(rows, own, strict=True)}
            return view.along(group.shape, [moves.get(axis, STILL) for axis in range(len(group.shape))])

        operation = Operation(widen(operation.target), with_views(operation.value, widen))
    clashes = _clashes(tape, group.reads(), group.writes(), views_in([operation.value]), [operation.target])
    if any(a != b for a, b in clashes):
        return False
    if words([*group.values(), operation.value], [*group.writes(), operation.target]) > _MOST_WORDS:
        return False
    _add(group, operation, by_row)
    return True


def _add(group: Group, operation: Operation, by_row: bool) -> None:
    value = substitute(operation.value, group.row_stores.get)
    if by_row:
        group.row_stores[operation.target] = value
        return
    phase = group.phases[-1]
    if not {part for total in phase.totals for part in parts(total.name)}.isdisjoint(walk([value])):
        group.phases.append(phase := Phase())
    value = substitute(value, phase.stores.get)
    if operation.fold:
        group.axes = operation.axes
        name = group.row_stores[operation.target] = leaf("total", value.dtype, operation.target)
        phase.totals.append(Total(name, operation.fold, value))
    else:
        phase.stores[operation.target] = value


def _without_dead_stores(groups: list[Group]) -> list[Group]:
    """A temporary whose readers all found its value in a register needs no memory."""
    read = {view.array for group in groups for view in group.reads()}
    for group in groups:
        for stores in (group.row_stores, *(phase.stores for phase in group.phases)):
            for view in [view for view in stores if view.array < 0 and view.array not in read]:
                del stores[view]
    return [group for group in groups if group.writes()]
