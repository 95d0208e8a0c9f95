"""When a task is given to a device in order to find out what it costs there.

The CPU is measured first. A device is tried only where it would win if its kernel took no time, so one behind a slow
link never is. It gets one trial at a time, and none for the rest of a run in which trials have lost more than
`ALLOWANCE` and a tenth of its time. A real driver builds the kernel in the background first.

A first time may have been a spike or a compilation, so a loser is tried again: soon, if its only time is recent and the
retry is cheap or that time looks like a device compiling; and after that whenever the loss is a small part of what the
winner has spent since. The CPU gets no such benefit of the doubt: it is the usual loser, and numba's time is left out.
"""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from taskgraph.planning.costs.book import MAX_ENTRIES, Book, Estimate
from taskgraph.planning.costs.keys import HOST

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution

ALLOWANCE = 0.5  # seconds
RETRY_SHARE = 0.01
COMPILE_SECONDS = 0.15, 3.0  # a first call that takes about this long may well have compiled


@dataclass(slots=True)
class Record:
    """What this process has done with calls of one operator and size. Devices go by their names in the book."""

    runs: int = 0
    last_run: int = 0
    spent: float = 0  # seconds
    tried: dict[str, tuple[int, float]] = field(default_factory=dict)  # `runs` and `spent` when it last ran there
    refused: set[str] = field(default_factory=set)

    def seen_in(self, run: int) -> None:
        self.runs += run > self.last_run
        self.last_run = max(run, self.last_run)

    def deserves_retry(self, device: str, estimate: Estimate, best: float) -> bool:
        runs, spent = self.tried.get(device, (None, 0))
        compiled = device != HOST and COMPILE_SECONDS[0] <= estimate.seconds <= COMPILE_SECONDS[1]
        if estimate.samples == 1 and runs is not None and runs < self.runs and (self.runs == 2 or compiled):
            return estimate.seconds <= COMPILE_SECONDS[1]
        share = RETRY_SHARE * (10 if estimate.samples == 1 else 1)
        return share * (self.spent - spent) > max(estimate.seconds - best, best / 2)


_records: WeakKeyDictionary[Book, dict[Hashable, Record]] = WeakKeyDictionary()


def record_of(book: Book, key: Hashable) -> Record:
    records = _records.setdefault(book, {})
    if key not in records and len(records) >= MAX_ENTRIES:
        records.clear()
    return records.get(key) or records.setdefault(key, Record())


class Budget:
    """What trials have lost in each run."""

    def __init__(self) -> None:
        self.runs: dict[Execution, tuple[float, float, int]] = {}  # when it was first seen, seconds lost, its number

    def number_of(self, execution: Execution) -> int:
        """Grows with each new run, in any runtime."""
        if execution not in self.runs:
            self.runs[execution] = time.perf_counter(), 0.0, time.perf_counter_ns()
        return self.runs[execution][2]

    def charge(self, execution: Execution, seconds: float) -> None:
        if execution in self.runs:
            began, lost, number = self.runs[execution]
            self.runs[execution] = began, lost + max(seconds, 0), number

    def allows(self, execution: Execution) -> bool:
        began, lost, _ = self.runs[execution]
        return not lost or lost < ALLOWANCE + 0.1 * (time.perf_counter() - began - lost)
