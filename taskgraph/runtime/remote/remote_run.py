"""One execution's tasks on the cluster.

The workers' own counters stay in charge of order. A chained task is submitted as soon as its predecessors have been,
but its results count only once it has also become ready here. Remote calls are pure, so until then they can be dropped.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import numpy as np

from taskgraph.core.state import DONE
from taskgraph.device import DeviceError, RemoteCall
from taskgraph.device.span import Span
from taskgraph.graph.table import function_name
from taskgraph.runtime.remote import worker
from taskgraph.runtime.remote.dataflow import Dataflow, TaskData, Version
from taskgraph.runtime.remote.driver import caused
from taskgraph.runtime.remote.packing import opened, pickled, resolved_operands, view_key

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution
    from taskgraph.runtime.remote.cluster_link import ClusterLink

DEVICE = "cluster:0"
_MOST_AHEAD = 2048  # submitted and unfinished: the cluster holds each one's results until it has finished here


@dataclass(slots=True)
class _Flight:
    results: Sequence[Version]
    call: RemoteCall | None = None
    receipt: RemoteCall | None = None  # small, so it also stands for the task where only order matters
    error: BaseException | None = None
    outcome: worker.Outcome | None = None
    ready: bool = False
    destinations: Sequence[Any] = ()  # an operator's outputs on the host; None for one that it makes


def _guarded(method: Callable[..., None]) -> Callable[..., None]:
    """For all that the driver calls: its thread must go on, and the run must end."""

    @wraps(method)
    def guarded(run: RemoteRun, *arguments: Any) -> None:
        try:
            method(run, *arguments)
        except BaseException as fault:
            run._give_up(fault)

    return guarded


class RemoteRun:
    """Belongs to the driver's thread."""

    def __init__(self, link: ClusterLink, execution: Execution) -> None:
        self._link, self.execution, self._plan = link, execution, execution.plan
        inputs = {task: execution.submission.inputs[name] for name, task in self._plan.inputs.items()}
        gated = () if execution.routing is None else execution.routing.queue_of.tolist()
        self.dataflow = Dataflow(self._plan, inputs, gated, execution.wanted if execution.wanted >= 0 else None)
        self._errstate = dict(execution.submission.context.copy().run(np.geterr))
        self._functions: dict[int, bytes] = {}
        self._flights: dict[int, _Flight] = {}
        self._joins: dict[int, RemoteCall] = {}
        self._unmet: dict[int, list[int]] = {}  # what each task waits for before it may be submitted
        self._unsaved: dict[Any, tuple[Version, RemoteCall]] = {}  # finished tasks' versions that aren't at home
        self._saving = 0
        self._owed: set[int] = set()  # tasks that have arrived, and that only this can end
        self._done: Callable[[], None] | None = None  # from `end`, until it is called
        self._fault: BaseException | None = None

    @_guarded
    def arrive(self, task: int, operands: Sequence[Any] | None) -> None:
        """The task is ready here. Unless it is chained, it comes with its operands."""
        self._owed.add(task)
        if self._fault is not None:
            self._give_up(self._fault)
            return
        if task not in self._flights:
            if operands is None:
                self._launch_chained(task, ())
                self._run_ahead(task)
            else:
                self._launch_unchained(task, operands)
        self._flights[task].ready = True
        self._settle(task)

    def _run_ahead(self, launched: int) -> None:
        plan, pending = self._plan, [launched]
        while pending and len(self._flights) < _MOST_AHEAD:
            for task in plan.successors(pending.pop()):
                step = self.dataflow.steps.get(task)
                if (step is not None or task >= plan.task_count) and self._may_go_early(task, step):
                    sources = set(plan.sources(task)) if step else ()
                    after = [self._stand_in(before) for before in set(plan.predecessors(task)).difference(sources)]
                    if step is None:
                        self._joins[task] = self._link.add(RemoteCall("join", worker.join, *filter(None, after)))
                    else:
                        self._launch_chained(task, list(filter(None, after)))
                    pending.append(task)

    def _may_go_early(self, task: int, step: TaskData | None) -> bool:
        progress = self.execution.progress
        if task in self._flights or task in self._joins or progress[task] < 0:
            return False
        unmet = self._unmet.get(task)
        if unmet is None:
            unmet = self._unmet[task] = list(self._plan.predecessors(task))
        while unmet and (progress[unmet[-1]] == DONE or self._stand_in(unmet[-1])):
            unmet.pop()
        if unmet or (step and any(progress[maker] != DONE for maker in step.awaits)):
            return False
        del self._unmet[task]
        return not self.execution.should_skip(task)

    def _stand_in(self, task: int) -> RemoteCall | None:
        """What a remote call can wait for, in the place of a task that hasn't finished here."""
        if task >= self._plan.task_count:
            return self._joins.get(task)
        flight = self._flights.get(task)
        return flight.receipt if flight and task in self.dataflow.steps else None

    def _launch_chained(self, task: int, after: Sequence[RemoteCall]) -> None:
        step = self.dataflow.steps[task]
        flight = self._flights[task] = _Flight(step.results)
        if task in self.dataflow.known:
            flight.destinations = [self.dataflow.known[task]]
        try:
            given: dict[RemoteCall, int] = {}
            operands = [(self._located(source, given), keys, access) for source, keys, access in step.operands]
            self._launch(task, flight, operands, [*given, *after])
        except Exception as error:
            flight.error = error
        for source, _, _ in step.operands:
            if type(source) is Version:
                source.readers -= 1
                if not source.readers:
                    source.call = None
        step.operands.clear()

    def _located(self, source: Any, given: dict[RemoteCall, int]) -> Any:
        if type(source) is not Version:
            return source
        if source.call is None:
            if source.maker is not None:
                raise DeviceError(f"task {self._plan.name(source.maker)!r}, which it needs, was never submitted")
            value = self.execution.value(source.value_of) if source.array is None else source.array
            source.call = self._link.add(RemoteCall("upload", worker.upload, pickled(value, "an argument")))
        return worker.Result(given.setdefault(source.call, len(given)), source.index)

    def _launch_unchained(self, task: int, packed: Sequence[Any]) -> None:
        operands, accesses = resolved_operands(self.execution, task)
        written = [operand for operand, access in zip(operands, accesses, strict=True) if access.writes]
        results = [Version(task, index, array, download=True) for index, array in enumerate([None, *written])]
        flight = self._flights[task] = _Flight(results)
        table = self._plan.table
        start = table.operand_bounds[self._plan.call_of[task]]
        flight.destinations = [None if at is None else operands[at - start] for at in table.aliases.get(task, ())]
        try:
            self._launch(task, flight, [(x, (), access) for x, access in zip(packed, accesses, strict=True)], ())
        except Exception as error:
            flight.error = error

    def _launch(self, task: int, flight: _Flight, operands: Sequence[Any], given: Sequence[RemoteCall]) -> None:
        plan, link = self._plan, self._link
        call = plan.call_of[task]
        function, first = plan.table.functions[call], plan.first_of_group[call]
        if id(function) not in self._functions:
            self._functions[id(function)] = pickled(function, "its function")
        makes_value = not flight.destinations or any(array is None for array in flight.destinations)
        index = (task - first,) if first >= 0 else ()
        job = pickled(
            worker.Job(operands, plan.table.layouts.get(call), index, makes_value, self._errstate), "an argument"
        )
        arguments = self._functions[id(function)], job, link.runtime_factory, plan.options(task).retries
        flight.call = link.add(RemoteCall(function_name(function), worker.perform, *arguments, *given))
        wanted = tuple(version.index for version in flight.results if version.download)
        flight.receipt = link.add(RemoteCall("receipt", worker.receipt, flight.call, wanted))
        link.fetch(flight.receipt, partial(self._answered, task))
        for version in flight.results:
            version.call = flight.call if version.readers else None

    @_guarded
    def _answered(self, task: int, outcome: Any, error: BaseException | None) -> None:
        if (flight := self._flights.get(task)) is not None:
            flight.outcome, flight.error = outcome, error
            self._settle(task)

    def _settle(self, task: int) -> None:
        flight, execution = self._flights[task], self.execution
        if not flight.ready or (flight.outcome is None and flight.error is None):
            return
        del self._flights[task]
        error = flight.error
        if error is None and flight.outcome is not None and flight.call is not None:
            try:
                self._commit(task, flight, flight.call, flight.outcome)
            except Exception as failure:
                error = failure
        self._owed.remove(task)
        if error is None:
            execution.finish(task)
        else:
            execution.fail(task, error.args[0] if isinstance(error, worker.Carrier) else error, DEVICE)

    def _commit(self, task: int, flight: _Flight, call: RemoteCall, outcome: worker.Outcome) -> None:
        execution = self.execution
        downloads = iter(outcome.results)
        value = opened(next(downloads)) if flight.results[0].download else None
        for version in flight.results[1:]:
            self._unsaved.pop(view_key(version.array), None)
            if version.download:
                np.copyto(version.array, next(downloads))
            else:
                self._unsaved[view_key(version.array)] = version, call
        if len(flight.destinations) == 1:
            value = flight.destinations[0]
        elif flight.destinations:
            value = tuple(value[i] if array is None else array for i, array in enumerate(flight.destinations))  # type: ignore[index]
        execution.set_value(task, value)
        if execution.pool.emitter is not None:
            execution.pool.emitter.finished(execution, task, DEVICE, outcome.end_ns - outcome.start_ns)
        if execution.tracing:
            shift = time.perf_counter_ns() - time.time_ns()
            place = DEVICE, outcome.lane, outcome.start_ns + shift, outcome.end_ns + shift
            execution.add_spans([Span(self._plan.name(task), "compute", *place, task=execution.first_task + task)])

    @_guarded
    def dismiss_if_stopped(self) -> None:
        """Nothing remote has changed anything here, so a stopped run needn't wait for it."""
        if self.execution.stopped:
            for task, flight in list(self._flights.items()):
                if flight.ready:
                    self._drop(task)
                    self._owed.remove(task)
                    self.execution.dismiss(task)

    def _drop(self, task: int) -> None:
        if (receipt := self._flights.pop(task).receipt) is not None:
            self._link.forget(receipt)

    @_guarded
    def end(self, done: Callable[[], None]) -> None:
        """After a failure or a cancel, fetches the versions that were to be overwritten before anyone looked."""
        self._done = done
        for task in list(self._flights):
            self._drop(task)
        self._joins.clear()
        self.dataflow.steps.clear()
        unsaved, self._unsaved = self._unsaved, {}
        self._saving = len(unsaved)
        for version, call in unsaved.values():
            request = self._link.add(RemoteCall("receipt", worker.receipt, call, (version.index,)))
            self._link.fetch(request, partial(self._saved, version))
        if not unsaved:
            self._leave()

    @_guarded
    def _saved(self, version: Version, outcome: Any, error: BaseException | None) -> None:
        if self._done is None:  # it has given up, and the array is the user's again
            return
        array = version.array
        if error is None:
            np.copyto(array, outcome.results[0])
        else:
            maker = self._plan.name(version.maker or 0)
            self.execution.report(
                DeviceError(
                    f"the {array.dtype} array of shape {array.shape} that task {maker!r} wrote "
                    f"could not be copied back from {DEVICE}: {error}"
                )
            )
        self._saving -= 1
        if not self._saving:
            self._leave()

    def _leave(self) -> None:
        done, self._done = self._done, None
        if done is not None:
            done()

    def _give_up(self, fault: BaseException) -> None:
        """What is known of the calls in flight can't be trusted, so this run sends no more."""
        self._fault = fault
        for task in list(self._flights):
            self._drop(task)
        while self._owed:
            self.execution.fail(self._owed.pop(), caused("the run's work on the cluster was abandoned", fault), DEVICE)
        if self._done is not None:
            self.execution.report(caused(f"arrays that were written on {DEVICE} could not be copied back", fault))
            self._leave()
