"""What runs on a cluster's workers. A call changes nothing that it is given, so the cluster may repeat it."""

import functools
import os
import pickle
import pkgutil
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np

from taskgraph.access import Access
from taskgraph.errors import RunError
from taskgraph.graph.arguments import pick
from taskgraph.graph.graph import Graph
from taskgraph.graph.layout import Layout
from taskgraph.graph.op import Op
from taskgraph.graph.task import Item, Task
from taskgraph.runtime.remote.packing import opened, sealed


class Result(NamedTuple):
    """In a job's place for an operand: one of the results of one of the calls that it is given."""

    call: int
    position: int


class Job(NamedTuple):
    operands: Sequence[tuple[Any, tuple[Any, ...], Access]]
    layout: Layout | None
    place: tuple[int, ...]  # in its group, if it has one
    returns_value: bool  # an operator's destination is sent back as an array that it wrote
    errstate: dict[str, Any]


class Outcome(NamedTuple):
    results: Sequence[Any]
    lane: str = ""
    start_ns: int = 0  # by the wall clock
    end_ns: int = 0


class Carrier(Exception):
    """Holds an exception that would end the worker, such as SystemExit, or that asyncio would take for its own."""


def upload(pickled: bytes) -> Outcome:
    return Outcome([sealed(pickle.loads(pickled))])


def join(*predecessors: Any) -> None:
    pass


def receipt(outcome: Outcome, wanted: Sequence[int]) -> Outcome:
    return outcome._replace(results=[outcome.results[index] for index in wanted])


def perform(function: bytes, job: bytes, runtime: bytes, retries: int, *given: Any) -> Outcome:
    start_ns = time.time_ns()
    while True:
        try:
            results = _attempt(_loaded(function), pickle.loads(job), runtime, given)
            break
        except BaseException as error:
            if retries and isinstance(error, Exception):
                retries -= 1
            elif isinstance(error, StopIteration | CancelledError) or not isinstance(error, Exception):
                raise Carrier(error) from None
            else:
                raise
    lane = f"{socket.gethostname()} {os.getpid()} {threading.current_thread().name}"
    return Outcome([*map(sealed, results)], lane, start_ns, time.time_ns())


_loaded = functools.lru_cache(maxsize=256)(pickle.loads)  # so that an @njit function compiles once
_DEFAULT_FACTORY = "taskgraph.runtime.lifecycle:default_runtime"  # by name, as in a pickle: it loads numba
_runtimes: dict[bytes, Any] = {}
_starting = threading.Lock()


def _attempt(function: Any, job: Job, runtime: bytes, given: Sequence[Any]) -> list[Any]:
    operands, written = [], []
    result = functools.cache(lambda place: opened(given[place.call].results[place.position]))
    for operand, keys, access in job.operands:
        if type(operand) is Result:
            operand = pick(result(operand), keys)
            if access.writes:
                operand = operand.copy("K")  # LAPACK works in place only on Fortran's order
        elif access.writes and type(operand) is tuple:
            operand = np.empty(*operand)
        operands.append(operand)
        if access.writes:
            written.append(operand)
    args, kwargs = (operands, {}) if job.layout is None else job.layout.assemble(operands)
    with np.errstate(**job.errstate):
        value = Graph().add(function, *args) if type(function) is Op else function(*job.place, *args, **kwargs)
        if isinstance(value, Task | Item):
            value = run_here(value, runtime)
    return [value if job.returns_value else None, *written]


def run_here(result: Task | Item, factory: bytes) -> Any:
    with _starting:
        if factory not in _runtimes:
            _runtimes[factory] = (pickle.loads(factory) or pkgutil.resolve_name(_DEFAULT_FACTORY))()
    graph = Graph()
    task = graph.add(lambda: result)
    try:
        return _runtimes[factory].run(graph)[task]
    except RunError as failure:
        error = failure.exceptions[0] if len(failure.exceptions) == 1 else failure
    raise error
