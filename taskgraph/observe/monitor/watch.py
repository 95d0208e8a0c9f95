"""Snapshots of the runtimes that opted in, as plain data. Counts start when the watching does, and only grow.

Nothing is recorded until somebody watches. Queues and pools are read while their threads go on, so a snapshot is close
to one moment, and not exact. A watch never keeps its runtime from being dropped.
"""

from __future__ import annotations

import itertools
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from taskgraph.core import state
from taskgraph.device import processes
from taskgraph.observe.monitor.client import FORMAT, VERSION
from taskgraph.observe.monitor.tally import Tally

if TYPE_CHECKING:
    from taskgraph.runtime.runtime import Runtime

HOST = "cpu:0"
_MOST_EXECUTIONS = 2000  # that a snapshot examines
_MOST_RUNS_LISTED = 6

Snapshot = dict[str, Any]


class RuntimeWatch:
    def __init__(self, runtime: Runtime, number: int) -> None:
        self.number = number
        self._pool, self._devices, self._finalizer = runtime._pool, runtime._devices, runtime._finalizer
        self._sites: list[Any] = []  # remembered, since a closed runtime has none
        self._hub = runtime.events._hub
        self._tally = Tally(self._hub)
        self._began_ns = time.perf_counter_ns()
        with self._hub.lock:
            self._hub.add(self._tally)

    @property
    def is_open(self) -> bool:
        return bool(self._finalizer.alive)

    def close(self) -> None:
        with self._hub.lock:
            self._hub.remove(self._tally)

    def snapshot(self) -> Snapshot:
        tally = self._tally
        for devices in self._devices[:]:
            self._sites = devices.status()
        runs, queued, running = self._progress()
        with self._hub.lock:
            self._hub.collect()
            tally.add_up()
            busy = list(self._busy_workers())
            rows = [self._host_row(queued, running, busy), *map(self._device_row, self._sites)]
            if self._pool.processes is not None:
                rows.append(self._process_row(busy))
            known = {row["name"] for row in rows}
            rows += [self._row(name, "", 1) for name in tally.tasks if name is not None and name not in known]
            return {
                "number": self.number,
                "open": self.is_open,
                "devices": rows,
                "runs": runs[:_MOST_RUNS_LISTED],
                "in_flight": len(runs),
                "finished_runs": tally.runs,
                "errors": tally.errors,
                "last_errors": list(tally.last_errors),
                "workers": busy,
            }

    def _row(self, name: str, description: str, slots: int) -> Snapshot:
        tally = self._tally
        counts = {"tasks": tally.tasks[name], "busy_ns": tally.busy_ns[name], "copied": tally.copied[name]}
        now = {"queued": 0, "running": 0, "memory": None, "capacity": None}
        return {"name": name, "description": description, "slots": slots, **counts, **now}

    def _host_row(self, queued: int, running: int, busy: list[Snapshot]) -> Snapshot:
        threads = self._pool.threads
        row = self._row(HOST, f"{threads} thread{'s' * (threads != 1)}", threads)
        row["busy_ns"] += sum(worker["for_ns"] for worker in busy)  # or a long task would count only as it ended
        return row | {"queued": queued, "running": running, "memory": resident_bytes()}

    def _process_row(self, busy: list[Snapshot]) -> Snapshot:
        """The row of the worker processes. Also adds their running tasks to `busy`."""
        size, (unfinished, running) = self._pool.processes.size, self._pool.processes.status()
        row = self._row(processes.DEVICE, f"{size} process{'es' * (size != 1)}", size)
        for slot, execution, task, since in running:
            for_ns = max(time.perf_counter_ns() - max(since, self._began_ns), 0)
            busy.append({"worker": f"p{slot}", "task": execution.plan.name(task), "for_ns": for_ns})
            row["busy_ns"] += for_ns
        return row | {"queued": max(unfinished - len(running), 0), "running": len(running)}

    def _device_row(self, status: Any) -> Snapshot:
        site, used = status
        info, running = site.info, min(site.running, site.window, site.load)
        row = self._row(site.name, "simulated" if info.simulated else "OpenCL on a CPU" if info.emulated else "", 1)
        memory = {"memory": used, "capacity": info.memory}
        return row | memory | {"queued": site.load - running, "running": running}

    def _busy_workers(self) -> Iterator[Snapshot]:
        for address in self._pool.workers[:]:
            worker = state.Worker.C.from_address(address)
            key, task, since = worker.observed_run, worker.observed_task, worker.observed_since
            label = self._hub._describe(key) if key else None
            if label is not None and (key, task) == (worker.observed_run, worker.observed_task):
                try:
                    name = label.name(task)
                except IndexError:  # caught between two tasks
                    continue
                for_ns = time.perf_counter_ns() - max(since, self._began_ns)
                yield {"worker": worker.index, "task": name, "for_ns": max(for_ns, 0)}

    def _progress(self) -> tuple[list[Snapshot], int, int]:
        """The runs in flight, and the CPU's ready and running tasks."""
        runs: dict[Any, Snapshot] = {}
        queued = running = 0
        for execution in list(self._pool.executions.values())[:_MOST_EXECUTIONS]:
            if not hasattr(execution, "address"):  # still being made
                continue
            count, submission = execution.plan.task_count, execution.submission
            progress = np.array(execution.progress[:count], np.int32)
            run = runs.setdefault(submission, {"name": submission.plan.graph_name, "tasks": 0, "ended": 0})
            run["tasks"] += count
            run["ended"] += int(np.count_nonzero(progress < state.RUNNING))
            if execution.struct.started:
                on_host = np.array(execution.program._routes[:count], np.uint8) < state.TO_QUEUE
                queued += int(np.count_nonzero(on_host & (progress == 0)))
        for address in self._pool.workers[:]:
            worker = state.Worker.C.from_address(address)
            running += bool(worker.observed_run or worker.current_owner)
        return list(runs.values()), queued, running


class Watch:
    """One viewer's view of the process. It goes on showing the newest `remembered` closed runtimes."""

    def __init__(self, remembered: int = 0) -> None:
        self._remembered = remembered
        self._watches: list[RuntimeWatch] = []
        self._began = time.monotonic()
        with _lock:
            for runtime, number in list(_watchable.items()):
                self._add(runtime, number)
            _watching.append(self)

    def snapshot(self) -> Snapshot:
        with _lock:
            self._forget_closed()
            watches = self._watches[:]
        return {
            "format": FORMAT,
            "version": VERSION,
            "pid": os.getpid(),
            "command": " ".join(sys.argv),
            "seconds": time.monotonic() - self._began,
            "runtimes": [watch.snapshot() for watch in watches],
        }

    def close(self) -> None:
        with _lock:
            _watching.remove(self)
            for watch in self._watches:
                watch.close()

    def _add(self, runtime: Runtime, number: int) -> None:
        self._watches.append(RuntimeWatch(runtime, number))
        self._forget_closed()

    def _forget_closed(self) -> None:
        """Drops the older closed runtimes. The last runtime always stays, so that a program's end can be seen."""
        forgotten = [watch for watch in reversed(self._watches) if not watch.is_open][self._remembered :]
        self._watches = [watch for watch in self._watches if watch not in forgotten] or self._watches[-1:]


def make_watchable(runtime: Runtime) -> None:
    with _lock:
        if runtime not in _watchable:
            _watchable[runtime] = number = next(_numbers)
            for watch in _watching:
                watch._add(runtime, number)


def resident_bytes() -> int | None:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return None


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()
    _watchable.clear()
    _watching.clear()


_lock = threading.Lock()
_watchable: weakref.WeakKeyDictionary[Runtime, int] = weakref.WeakKeyDictionary()
_watching: list[Watch] = []
_numbers = itertools.count(1)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
