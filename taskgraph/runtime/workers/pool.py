"""The worker threads of one runtime, and the native state that they share."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from ctypes import addressof
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from taskgraph.core import entry, state, thread_key
from taskgraph.core.parking import Idlers
from taskgraph.core.ring import SLOT_BITS
from taskgraph.device import HostExecutor
from taskgraph.errors import GraphError
from taskgraph.runtime.workers.thread_limits import thread_limits
from taskgraph.signals import shielded

if TYPE_CHECKING:
    from taskgraph.core.doorbell import Doorbell

MAX_RUNS = 1 << SLOT_BITS  # in flight, counting each continuation that hasn't ended
_BATCH = 1024


class _ThisThread(threading.local):
    pool: WorkerPool | None = None
    worker: Any = None  # its struct


this_thread = _ThisThread()
open_pools: set[WorkerPool] = set()  # those with threads, which must end before the interpreter does


class Listener(Protocol):
    """Turns what Python sees of executions into events. See `emitter`."""

    events: Any

    def began(self, execution: Any) -> None: ...
    def ended(self, execution: Any) -> None: ...
    def readied(self, execution: Any, tasks: Sequence[int]) -> None: ...
    def started(self, execution: Any, task: int, device: str) -> None: ...
    def finished(self, execution: Any, task: int, device: str, ns: int) -> None: ...
    def copied(self, execution: Any, task: int, device: str, kind: str, ns: int, nbytes: int) -> None: ...
    def failed(self, execution: Any, task: int, error: BaseException, device: str | None) -> None: ...
    def is_listening(self) -> bool: ...
    def interest(self, device: str) -> tuple[int, bool, bool]: ...


class Remote(Protocol):
    """Runs some of the workers' tasks elsewhere. See `remote.cluster_link`."""

    def takes(self, execution: Any, task: int) -> bool: ...
    def ends(self, execution: Any, done: Callable[[], None]) -> bool: ...


class Service(Protocol):
    """Something with a thread of its own, that only some programs need."""

    def close(self, join: bool) -> None: ...


S = TypeVar("S", bound=Service)


class WorkerPool:
    emitter: Listener | None = None  # once `rt.events` has been used
    driver: Any = None  # the thread that serves `cluster` and `processes`
    cluster: Remote | None = None
    awaiter: Any = None  # once a task has had on="asyncio"
    processes: Any = None  # a `Dispatcher`, once a run needs one

    def __init__(self, host: HostExecutor, hooks: int, ring_size: int) -> None:
        self._ring_size = ring_size
        self.host = host
        self.process = os.getpid()
        self.threads = host.threads
        self.executions: dict[int, Any] = {}  # by slot
        self.serials = itertools.count(1)
        self.services: dict[type, Any] = {}
        self._starting_service = threading.Lock()
        self._free_slots: list[int] = []
        self._new_slots = itertools.count()
        self._run_table = np.zeros(MAX_RUNS, np.int64)  # only the pages in use take memory
        self._struct = state.Pool.C(hooks, self._run_table.ctypes.data)
        self.address = addressof(self._struct)
        entry.open_pool(self.address)

        self.workers: list[int] = []  # their addresses
        self._unused_workers: list[int] = []
        self._adding_worker = threading.Lock()
        self._running: dict[threading.Thread, int] = {}
        self._queues = 0  # for devices
        self._struct.thread_key = thread_key.KEY
        # With one worker, a library may have every core.
        self._library_threads = max(1, host.cores // host.threads) if host.threads > 1 else None
        if self._library_threads is not None:
            thread_limits.refresh()
        self._limited_libraries = thread_limits.per_thread
        self._permanent_threads: list[threading.Thread] = []

    def start(self) -> None:
        """Apart from `__init__`, so that the owner can first arrange to close the pool, whenever a Ctrl-C comes."""
        try:
            shielded(self._start_permanent_threads)
        except BaseException:
            self.close()
            raise

    def _start_permanent_threads(self) -> None:
        open_pools.add(self)
        for _ in range(self.threads):
            self._permanent_threads.append(self._start(self._new_thread()))

    def close(self, join: bool = True) -> None:
        """Stops the threads. Call once no run is in flight."""
        running = self._running.copy()
        for worker in running.values():
            entry.retire(worker)
        for thread in running if join else ():
            thread.join()
        if not self._running:
            open_pools.discard(self)

    def __del__(self, free: Any = entry.free_pool) -> None:  # each thread holds a reference, so they have all ended
        if hasattr(self, "workers"):
            free(self.address)

    def service(self, kind: type[S]) -> S:
        """The pool's one instance of `kind`. Call only while a run is in flight, so that it is sure to be closed."""
        with self._starting_service:
            if kind not in self.services:
                self.services[kind] = kind()
            return self.services[kind]  # type: ignore[no-any-return]

    def register(self, execution: object) -> int:
        """Gives an execution the slot by which queued items refer to it."""
        try:
            slot = self._free_slots.pop()
        except IndexError:
            slot = next(self._new_slots)
            if slot >= MAX_RUNS:
                raise GraphError(f"a runtime has at most {MAX_RUNS:,} runs and continuations in flight") from None
        self.executions[slot] = execution
        return slot

    def unregister(self, slot: int, execution: object) -> None:
        """Does nothing the second time, when the slot may be another execution's."""
        if self.executions.get(slot) is execution:
            del self.executions[slot]
            self._free_slots.append(slot)

    @contextlib.contextmanager
    def stand_in(self, when_over: Callable[[Callable[..., None]], object] | None = None) -> Iterator[None]:
        """Adds a worker while one of ours is blocked, so that what it waits for can run.

        `when_over` takes a callback for the end of the wait. The stand-in is then retired before the blocked thread
        has woken. Otherwise it would start tasks that block in turn, and each new thread makes waking slower.
        """
        thread = self._new_thread()
        once = [thread]  # a second retirement could reach the next thread to use that worker

        def retire(*_: object) -> None:
            with contextlib.suppress(IndexError):
                self._retire(once.pop())

        if when_over is not None:
            when_over(retire)
        self._start(thread)
        try:
            yield
        finally:
            retire()

    def note_gil(self) -> None:
        """On a free-threaded build, before a run. Importing an extension may have switched the GIL on."""
        state.Lane.C.from_address(self._struct.lane).is_parallel = not sys._is_gil_enabled()  # type: ignore[attr-defined,unused-ignore]

    def limit_library_threads(self) -> None:
        """Call as a run starts while no other is in flight."""
        if self._library_threads is None:
            return
        thread_limits.refresh()
        if self._limited_libraries is not thread_limits.per_thread:
            loaded_since = thread_limits.per_thread.keys() - self._limited_libraries.keys()
            self._limited_libraries = thread_limits.per_thread
            if loaded_since:
                shielded(self._replace_workers)
        thread_limits.enter(self, self._library_threads)

    def restore_library_threads(self) -> None:
        """Call as the last run in flight ends."""
        if self._library_threads is not None:
            thread_limits.leave(self)

    def _replace_workers(self) -> None:
        """Only a thread can set its own limit, and a worker does so as it starts."""
        for index, thread in enumerate(self._permanent_threads):
            self._permanent_threads[index] = self._start(self._new_thread())
            self._retire(thread)

    def _retire(self, thread: threading.Thread) -> None:
        if (worker := self._running.get(thread)) is not None:
            entry.retire(worker)

    def _new_thread(self) -> threading.Thread:
        try:
            worker = self._unused_workers.pop()
            state.Worker.C.from_address(worker).retired = 0
        except IndexError:
            with self._adding_worker:
                worker = entry.add_worker(self.address, self._ring_size)
            if worker == 0:
                raise RuntimeError(
                    f"a runtime has at most {entry.MAX_WORKERS} threads, counting tasks that wait for other runs; "
                    "return a Task of a new graph instead of waiting"
                ) from None
            self.workers.append(worker)
        struct = state.Worker.C.from_address(worker)
        thread = threading.Thread(
            target=self._work, args=(struct,), name=f"taskgraph worker {struct.index}", daemon=True
        )
        self._running[thread] = worker
        return thread

    def _start(self, thread: threading.Thread) -> threading.Thread:
        try:
            thread.start()
        except RuntimeError:
            self._unused_workers.append(self._running.pop(thread))
            raise
        return thread

    def _work(self, worker: Any) -> None:
        this_thread.pool, this_thread.worker = self, worker
        if (cpus := self.host.affinity) and hasattr(os, "sched_setaffinity"):
            with contextlib.suppress(OSError):  # the process may have lost that CPU since
                os.sched_setaffinity(0, {cpus[worker.index % len(cpus)]})
        if self._library_threads is not None:
            thread_limits.limit_this_thread(self._library_threads)
        thread_key.set_worker(addressof(worker))
        entry.work(self.address, addressof(worker))
        this_thread.pool = this_thread.worker = None
        self._unused_workers.append(self._running.pop(threading.current_thread()))
        if not self._running:
            open_pools.discard(self)

    # The rest is for the coordinator. Its entry points are compiled only when a runtime has devices.

    @cached_property
    def doorbell(self) -> Doorbell:
        from taskgraph.core.doorbell import Doorbell

        doorbell = Doorbell()
        self._struct.doorbell = doorbell.address
        return doorbell

    @cached_property
    def _device_entry(self) -> Any:
        self.doorbell.ring()  # it must exist before a task is queued
        return import_module("taskgraph.core.device_entry")

    def idle_workers(self) -> int:
        idlers = Idlers.C.from_address(self._struct.idlers)
        return int(idlers.searching + idlers.sleeping)

    def new_queue(self) -> int:
        """Adds a device's queue, and returns its number, from 1. For one thread at a time."""
        if self._queues == entry.MAX_DEVICE_QUEUES:
            raise GraphError(f"a runtime has at most {entry.MAX_DEVICE_QUEUES - 1} devices")
        self._device_entry.add_queue(self.address, self._queues)
        self._queues += 1
        return self._queues

    @cached_property
    def _taken(self) -> tuple[array[int], int]:
        items = array("q", [0]) * _BATCH
        return items, items.buffer_info()[0]

    def take(self) -> list[tuple[Any, int]]:
        """Some of the oldest tasks in the devices' queues, with their executions; none only if all are empty."""
        items, address = self._taken
        count = self._device_entry.take_items(self.address, self._queues, address, _BATCH)
        return [(self.executions[item >> 32], item & state.ROOTS) for item in items[:count]] if count else []
