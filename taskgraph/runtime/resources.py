"""What a task must hold while it runs: counted resources (`needs=`), the locks of `tg.accumulate`, and `chunk_locks`.

A task takes all that it needs or nothing, so tasks can't deadlock over resources. A task that must wait is parked, off
any thread, under a resource that it lacks. Whoever frees that resource grants it to the waiters and queues them again.
"""

from __future__ import annotations

import heapq
import itertools
import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from taskgraph.core.state import RUNNING
from taskgraph.errors import GraphError
from taskgraph.graph.options import count
from taskgraph.runtime import chunk_locks

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution
    from taskgraph.runtime.submission import Submission

Demand = dict[Hashable, int]
Rank = tuple[int, float, int]  # no two waiters have the same


class _Lock(NamedTuple):
    execution: int
    lock: int


class _Waiter(NamedTuple):
    rank: Rank
    execution: Execution
    task: int
    demand: Demand


class Resources:
    def __init__(self, capacities: Mapping[str, int] | None) -> None:
        if not isinstance(capacities, Mapping | None):
            raise TypeError(f"resources must be a dict such as {{'db': 2}}, not {capacities!r}")
        self._capacities: Demand = {name: count(f"resources[{name!r}]", n) for name, n in (capacities or {}).items()}
        self._used: Counter[Hashable] = Counter()
        self._held: dict[Execution, dict[int, Demand]] = {}
        self._lines: dict[Hashable, list[Rank]] = {}  # heaps, in which the rank of one that was dismissed may linger
        self._waiters: dict[Rank, _Waiter] = {}
        self._parked: dict[Submission, dict[Rank, Hashable]] = {}  # the line that each of its waiters is in
        self._arrivals = itertools.count()
        self._lock = threading.RLock()

    def check(self, task_name: str, needs: Mapping[str, int], callers: Iterable[tuple[Execution, int]]) -> None:
        """`callers` are the tasks that this run is nested in. What they hold can't come back before it ends."""
        for name, amount in needs.items():
            if name not in self._capacities:
                raise GraphError(
                    f"task {task_name!r} needs {name!r}, which this runtime doesn't have; "
                    f"give it as Runtime(resources={{{name!r}: {max(amount, 1)}}})"
                )
            lent = self._held_by(callers, name)
            if amount > self._capacities[name] - lent:
                held = f", of which the task that started this run holds {lent}" if lent else ""
                raise GraphError(
                    f"task {task_name!r} needs {amount} of {name!r}, but there are only {self._capacities[name]}{held}"
                )

    def acquire(self, execution: Execution, task: int) -> bool:
        plan = execution.plan
        options = plan.options(task)
        demand: Demand = {name: amount for name, amount in (options.needs or {}).items() if amount}
        demand |= {_Lock(id(execution), lock): 1 for lock in plan.locks.get(plan.call_of[task], ())}
        if plan.table.details:
            demand |= chunk_locks.demand(plan.table, plan.call_of[task], execution.operands(task))
        with self._lock:
            if task in self._held.get(execution, ()):
                return True
            waiter = _Waiter(
                (-len(execution.submission.callers), -options.priority, next(self._arrivals)), execution, task, demand
            )
            lacking = self._lacking(demand)
            if lacking is None:
                self._grant(waiter)
                return True
            if execution.submission.callers:
                self._refuse_deadlock(waiter, lacking)
            if execution.progress[task] == RUNNING:
                execution.progress[task] = 0
            if execution.stopped:
                execution.requeue(task)
            else:
                self._park(waiter, lacking)
            return False

    def release(self, execution: Execution, task: int, keep_locks: bool = False) -> None:
        with self._lock:
            held = self._held.get(execution, {})
            demand = held.pop(task, {})
            if keep_locks:
                held[task] = {
                    key: demand.pop(key) for key in list(demand) if isinstance(key, _Lock | chunk_locks.Chunk)
                }
            self._used -= Counter(demand)
            for key in demand:
                self._serve(key)

    def release_all(self, execution: Execution) -> None:
        """For tasks that were granted their needs, and then cancelled."""
        with self._lock:
            for task in list(self._held.get(execution, ())):
                self.release(execution, task)
            self._held.pop(execution, None)

    def dismiss(self, submission: Submission) -> None:
        """A stopped run's tasks must not wait for resources just to be cancelled."""
        with self._lock:
            lines = self._parked.pop(submission, {})
            for waiter in [self._waiters.pop(rank) for rank in lines]:
                waiter.execution.requeue(waiter.task)
            for key in set(lines.values()):
                self._serve(key)

    def _park(self, waiter: _Waiter, key: Hashable) -> None:
        heapq.heappush(self._lines.setdefault(key, []), waiter.rank)
        self._waiters[waiter.rank] = waiter
        self._parked.setdefault(waiter.execution.submission, {})[waiter.rank] = key

    def _unpark(self, waiter: _Waiter) -> None:
        submission = waiter.execution.submission
        del self._waiters[waiter.rank], self._parked[submission][waiter.rank]
        if not self._parked[submission]:
            del self._parked[submission]

    def _held_by(self, tasks: Iterable[tuple[Execution, int]], key: Hashable) -> int:
        return sum(self._held.get(execution, {}).get(task, {}).get(key, 0) for execution, task in tasks)

    def _refuse_deadlock(self, waiter: _Waiter, key: Hashable) -> None:
        """Tasks that hold a resource while they wait for runs that need it can use it all up between them."""
        waiters = [waiter, *(self._waiters[rank] for rank in self._lines.get(key, ()) if rank in self._waiters)]
        stuck = self._held_by({caller for each in waiters for caller in each.execution.submission.callers}, key)
        if waiter.demand[key] > self._capacity(key) - stuck:
            raise GraphError(
                f"task {waiter.execution.plan.name(waiter.task)!r} needs {key!r}, but tasks that are waiting for "
                "runs which need it hold too much of it; have them continue as their graphs instead of waiting"
            )

    def _capacity(self, key: Hashable) -> int:
        return chunk_locks.CAPACITY if type(key) is chunk_locks.Chunk else self._capacities.get(key, 1)

    def _lacking(self, demand: Demand) -> Any:
        short = (key for key, amount in demand.items() if self._used[key] + amount > self._capacity(key))
        return next(short, None)

    def _grant(self, waiter: _Waiter) -> None:
        self._used.update(waiter.demand)
        self._held.setdefault(waiter.execution, {})[waiter.task] = waiter.demand

    def _serve(self, key: Hashable) -> None:
        line = self._lines.get(key, [])
        while line:
            waiter = self._waiters.get(line[0])
            if waiter is not None and self._lacking({key: waiter.demand[key]}) is not None:
                return
            heapq.heappop(line)
            if waiter is None:
                continue
            if (lacking := self._lacking(waiter.demand)) is not None:
                self._park(waiter, lacking)
            else:
                self._unpark(waiter)
                self._grant(waiter)
                waiter.execution.requeue(waiter.task)
        self._lines.pop(key, None)
