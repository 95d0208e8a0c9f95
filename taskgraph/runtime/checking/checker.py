"""Watching each CPU task's arguments around its call.

Tasks that read the same data take turns, so that a change has one suspect. They may be waiting for each other, though,
so a turn is only waited for briefly; after that the error names everyone who was there.
"""

import contextlib
import operator
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from taskgraph.access import Access
from taskgraph.errors import RaceError
from taskgraph.graph.op import Op
from taskgraph.graph.task import Item, Task
from taskgraph.runtime.checking import aliases, methods, strays
from taskgraph.runtime.checking.snapshots import Poison, cells, has_changed, snapshot
from taskgraph.runtime.checking.uses import Running, Use, data_in, overlap, uses_of

_TURN_SECONDS = 0.5

R = TypeVar("R", bound=Running)
Callers: TypeAlias = Sequence[tuple[Running, int]]  # the tasks that are waiting for a run


class _Visit:
    """A task that is running."""

    def __init__(self, execution: Running, task: int, callers: Callers) -> None:
        self.execution, self.task, self.callers = execution, task, callers
        self.name = execution.plan.name(task)
        self.uses = uses_of(execution, task)
        self.watched = [use.datum for use in self.uses if isinstance(use.datum, np.ndarray | list | dict | set)]
        self.watched += [use.whole for use in self.uses if use.whole is not None]
        self.company: set[str] = set()

    def meets(self, other: "_Visit") -> bool:
        if (other.execution, other.task) in self.callers:
            return False
        return any(overlap(ours, theirs) for ours in self.watched for theirs in other.watched)


class Checker:
    def __init__(self, check: bool | int) -> None:
        self.seed = secrets.randbelow(10**9) + 2 if check is True else operator.index(check)
        self._visits: list[_Visit] = []
        self._turns = threading.Condition()
        if check is True:
            print(
                f"taskgraph: checking, with ready tasks shuffled; check={self.seed} repeats the order", file=sys.stderr
            )

    def shuffle_seed(self, serial: int) -> int:
        """Each run gets another order. Never 0, which means no shuffling."""
        return (hash((self.seed, serial)) >> 2) | 1

    def call(self, execution: R, task: int, callers: Callers, call: Callable[[R, int], Any]) -> Any:
        visit = _Visit(execution, task, callers)
        plan = execution.plan
        strays.warn_of_placeholders(plan, task, visit.uses)
        is_op = type(plan.table.function(task)) is Op
        with self._turn(visit):
            saved = [
                (use, before)
                for use in visit.uses
                if not use.access.writes and (before := snapshot(use.datum)) is not None
            ]
            written = [use.datum for use in visit.uses if use.access.writes]
            # What is outside an at= must stay as it is, though a device's results may land there at any time.
            around = [(use, snapshot(use.whole)) for use in visit.uses if not plan.may_leave_cpu]
            around = [(use, before) for use, before in around if before is not None]
            compared = [use.datum for use, _ in saved] + [use.whole for use, _ in around]
            under_reads = [
                (cells(array), cells(array).copy())
                for array in written
                if isinstance(array, np.ndarray) and any(overlap(array, datum) for datum in compared)
            ]
            # A group's tasks overwrite an array only together, and a generator only when it is consumed.
            writes_now = plan.first_of_group[plan.call_of[task]] < 0 and task not in plan.table.borrowed
            poisons = self._poisons(visit.uses) if writes_now else []
            try:
                with methods.watching_self(plan, task, visit.uses):
                    result = call(execution, task)
            except BaseException:
                _undo(poisons)
                raise
            if isinstance(result, Task | Item):
                _undo(poisons, only_if_untouched=True)  # its graph has yet to write
                aliases.check_continuation(
                    visit.name, visit.uses, (result if isinstance(result, Task) else result._task)._graph
                )
            else:
                _check_overwritten(visit, poisons, is_op)
            with _swapped_back(under_reads):
                changed = [use for use, before in saved if has_changed(use.datum, before)]
                strayed = [use for use, before in around if has_changed(use.whole, before)]
            for use in changed:
                if not any(use.datum is datum for datum in written):
                    raise _undeclared_write(visit, use, is_op)
            if strayed and not visit.company:
                raise RaceError(f"task {visit.name!r} changed its {strayed[0].argument} outside the at= of its mark")
        if not is_op:
            aliases.check_result(execution, task, visit.uses, result)
            if not isinstance(result, Task | Item):
                strays.warn_of_unrun_tasks(plan, task, result)
        return result

    @contextlib.contextmanager
    def _turn(self, visit: _Visit) -> Iterator[None]:
        with self._turns:
            self._turns.wait_for(lambda: not any(map(visit.meets, self._visits)), _TURN_SECONDS)
            for other in filter(visit.meets, self._visits):
                visit.company.add(other.name)
                other.company.add(visit.name)
            self._visits.append(visit)
        try:
            yield
        finally:
            with self._turns:
                self._visits.remove(visit)
                self._turns.notify_all()

    def _poisons(self, uses: Sequence[Use]) -> list[tuple[Use, Poison]]:
        """Not where another argument shares the memory: the task may read that, or the two poisons would mix."""
        overwritten = [
            use for use in uses if use.access is Access.WRITE and use.exact and isinstance(use.datum, np.ndarray)
        ]
        rng = np.random.default_rng(abs(self.seed)) if overwritten else None
        return [
            (use, Poison(use.datum, rng))
            for use in overwritten
            if rng
            and Poison.suits(use.datum)
            and not any(other is not use and overlap(use.datum, other.datum) for other in uses)
        ]


def _undo(poisons: Sequence[tuple[Use, Poison]], only_if_untouched: bool = False) -> None:
    """In a partly written array of narrow integers, this may also undo a write that equalled its poison."""
    for _, poison in poisons:
        mask = poison.unwritten()
        if mask is not None and (mask.all() or not only_if_untouched):
            poison.restore(mask)


def _check_overwritten(visit: _Visit, poisons: Sequence[tuple[Use, Poison]], is_op: bool) -> None:
    gaps = [(use, mask) for use, poison in poisons if (mask := poison.unwritten()) is not None]
    _undo(poisons if gaps else ())
    for use, mask in gaps:
        if use.owner is not None and not any(overlap(use.datum, datum) for datum in data_in(use.owner)):
            continue  # the task gave its argument new memory, as `grid.values = ...` does
        mark, fix = ("tg.Out", "annotate it tg.InOut") if is_op else ("tg.write", "mark it tg.update")
        first = tuple(int(index) for index in np.unravel_index(mask.argmax(), mask.shape))
        raise RaceError(
            f"task {visit.name!r} left {np.count_nonzero(mask):,} of the {mask.size:,} elements of its {use.argument} "
            f"unwritten, or made them from their old values, first at {first}; {mark} promises to overwrite them all, "
            f"so {fix}, or pass only the part that it writes"
        )


@contextlib.contextmanager
def _swapped_back(arrays: Sequence[tuple[Any, Any]]) -> Iterator[None]:
    """Hides the changes that the task was allowed to make, while its other arguments are compared."""
    current = [array.copy() for array, _ in arrays]
    for array, before in arrays:
        array[...] = before
    try:
        yield
    finally:
        for (array, _), after in zip(arrays, current, strict=True):
            array[...] = after


def _undeclared_write(visit: _Visit, use: Use, is_op: bool) -> RaceError:
    others = f" (or {', '.join(map(repr, sorted(visit.company)))}, which ran beside it)" if visit.company else ""
    fix = "annotate it tg.InOut" if is_op else "pass it as tg.update(...)"
    return RaceError(f"task {visit.name!r}{others} changed its {use.argument}, which isn't marked for that; {fix}")
