"""Drives an executor as the runtime would, and holds every job to the rules that are common to all of them.

After the poll that follows a batch of jobs, it polls again only when the doorbell rings, so a lost ring is found.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph import ops
from taskgraph.core.doorbell import Doorbell
from taskgraph.device import DeviceArray, Executor, Job
from taskgraph.graph.op import In, Op, Out

_TIMER_SECONDS = 0.02


class Inapplicable(Exception):
    """The executor lacks the optional feature that a check is about."""


def require(condition: object, complaint: str) -> None:
    """Not `assert`, which `python -O` removes."""
    if not condition:
        raise AssertionError(complaint)


def require_equal(actual: NDArray[Any], expected: NDArray[Any], complaint: str) -> None:
    if not np.array_equal(actual, expected):
        first = tuple(map(int, np.argwhere(np.atleast_1d(actual != expected))[0]))
        got, wanted = np.atleast_1d(actual)[first], np.atleast_1d(expected)[first]
        raise AssertionError(f"{complaint}: element {first} is {got}, not {wanted}")


def adding(kind: str, implementation: Any) -> Op:
    """A new operator that adds, with this implementation, if any, and no other."""

    def suite_add(a: In, b: In, out: Out) -> None:
        np.add(a, b, out=out)

    op = Op(suite_add, out=lambda a, b: a)
    if implementation is not None:
        op.register(kind, implementation)
    return op


class Subject:
    """What one check is given: a source of new executors. Those that it starts are closed afterwards."""

    def __init__(self, make: Callable[[], Executor], add: Any, failing: Any, timeout: float) -> None:
        self.failing = failing
        self.timeout = timeout
        self.steps = 0  # counts progress, so that `suite` can tell a slow check from a hung one
        self._make = make
        self._add = add
        self._harnesses: list[Harness] = []

    def make(self) -> Executor:
        executor = self._make()
        require(isinstance(executor, Executor), f"{executor!r} is not a taskgraph.device.Executor")
        self.steps += 1
        return executor

    def start(self, executor: Executor | None = None, timed: bool = False) -> "Harness":
        self._harnesses.append(Harness(self, executor or self.make(), timed))
        return self._harnesses[-1]

    def add(self, executor: Executor) -> Op:
        op = ops.add if self._add is None else adding(executor.describe().kind, self._add)
        hint = "; give check_executor a kernel as add=" if self._add is None else ", though a kernel is registered"
        require(executor.implements(op), f"implements() denies {op.name}{hint}")
        return op

    def close(self) -> None:
        for harness in reversed(self._harnesses):
            harness.close()


class Harness:
    """One started executor, and the jobs that it has been given."""

    def __init__(self, subject: Subject, executor: Executor, timed: bool) -> None:
        self.executor = executor
        self.after: dict[Job, tuple[Job, ...]] = {}  # every job so far
        self._ended: set[Job] = set()
        self._arrays: list[NDArray[Any]] = []  # as the runtime does, keep what a job uses alive
        self._subject = subject
        self._doorbell = Doorbell()
        executor.start(self._doorbell, timed)
        self._open = True

    def close(self) -> None:
        if self._open:
            self._open = False
            self.executor.close()

    def like(self, array: NDArray[Any]) -> DeviceArray:
        return DeviceArray(self.executor.allocate(max(array.nbytes, 1)), array.shape, array.dtype)

    def put(self, array: NDArray[Any]) -> DeviceArray:
        placed = self.like(array)
        self.finish(self.upload(array, placed))
        return placed

    def get(self, placed: DeviceArray, *after: Job) -> NDArray[Any]:
        array = np.zeros(placed.shape, placed.dtype)
        self.finish(self.download(placed, array, *after))
        return array

    def prepare(self, array: NDArray[Any], op: Op | None = None) -> Any:
        """The kernel that adds two arrays like this one."""
        outline = DeviceArray(None, array.shape, array.dtype)
        return self.executor.prepare(op or self._subject.add(self.executor), [outline] * 3)

    def upload(self, source: NDArray[Any], target: DeviceArray, *after: Job) -> Job:
        self._arrays.append(source)
        return self.track(self.executor.upload(source, target, after), after)

    def download(self, source: DeviceArray, target: NDArray[Any], *after: Job) -> Job:
        self._arrays.append(target)
        return self.track(self.executor.download(source, target, after), after)

    def launch(self, kernel: Any, arguments: Sequence[DeviceArray], *after: Job) -> Job:
        return self.track(self.executor.launch(kernel, list(arguments), after), after)

    def track(self, job: Job, after: Sequence[Job]) -> Job:
        require(isinstance(job, Job) and job not in self.after, f"expected a new Job, not {job!r}")
        self.after[job] = tuple(after)
        return job

    def poll(self) -> None:
        for job in self.executor.poll():
            require(job in self.after, "poll() returned a job that the executor was never given")
            require(job not in self._ended, "poll() returned a job twice")
            require(self._ended.issuperset(self.after[job]), "poll() returned a job before one in its `after`")
            self._ended.add(job)
            self._subject.steps += 1

    def wait(self, *jobs: Job, on_timer: bool = False) -> None:
        """`on_timer` also polls unasked, as the runtime does: a device needn't ring after a failure."""
        timeout = self._subject.timeout
        deadline = time.monotonic() + timeout
        self.poll()
        while not self._ended.issuperset(jobs):
            self._doorbell.wait(_TIMER_SECONDS if on_timer else max(deadline - time.monotonic(), 0) + _TIMER_SECONDS)
            late, count = time.monotonic() > deadline, len(self._ended)
            self.poll()
            if len(self._ended) > count:
                require(not late, "a job ended, but the doorbell didn't ring")
                deadline = time.monotonic() + timeout
            else:
                require(not late, f"a job didn't come out of poll() within {timeout:g} s")

    def finish(self, *jobs: Job) -> None:
        """Waits for jobs that should succeed, and raises the error of any that didn't."""
        self.wait(*jobs)
        for job in jobs:
            if job.error is not None:
                raise job.error
