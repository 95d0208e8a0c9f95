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
class _SubmittedTask:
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
        self._submitted: dict[int, _SubmittedTask] = {}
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
        if task not in self._submitted:
            if operands is None:
                self._launch_chained(task, ())
                self._run_ahead(task)
            else:
                self._launch_unchained(task, operands)
        self._submitted[task].ready = True
        self._settle(task)

    def _run_ahead(self, launched: int) -> None:
        plan, pending = self._plan, [launched]
        while pending and len(self._submitted) < _MOST_AHEAD:
            for task in plan.successors(pending.pop()):
                chained = self.dataflow.chained.get(task)
                if (chained is not None or task >= plan.task_count) and self._may_go_early(task, chained):
                    sources = set(plan.sources(task)) if chained else ()
                    after = [self._proxy(before) for before in set(plan.predecessors(task)).difference(sources)]
                    if chained is None:
                        self._joins[task] = self._link.add(RemoteCall("join", worker.join, *filter(None, after)))
                    else:
                        self._launch_chained(task, list(filter(None, after)))
                    pending.append(task)

    def _may_go_early(self, task: int, chained: TaskData | None) -> bool:
        progress = self.execution.progress
        if task in self._submitted or task in self._joins or progress[task] < 0:
            return False
        unmet = self._unmet.get(task)
        if unmet is None:
            unmet = self._unmet[task] = list(self._plan.predecessors(task))
        while unmet and (progress[unmet[-1]] == DONE or self._proxy(unmet[-1])):
            unmet.pop()
        if unmet or (chained and any(progress[maker] != DONE for maker in chained.awaits)):
            return False
        del self._unmet[task]
        return not self.execution.should_skip(task)

    def _proxy(self, task: int) -> RemoteCall | None:
        """What a remote call can wait for, in the place of a task that hasn't finished here."""
        if task >= self._plan.task_count:
            return self._joins.get(task)
        submitted = self._submitted.get(task)
        return submitted.receipt if submitted and task in self.dataflow.chained else None

    def _launch_chained(self, task: int, after: Sequence[RemoteCall]) -> None:
        chained = self.dataflow.chained[task]
        submitted = self._submitted[task] = _SubmittedTask(chained.results)
        if task in self.dataflow.known:
            submitted.destinations = [self.dataflow.known[task]]
        try:
            given: dict[RemoteCall, int] = {}
            operands = [(self._located(source, given), keys, access) for source, keys, access in chained.operands]
            self._launch(task, submitted, operands, [*given, *after])
        except Exception as error:
            submitted.error = error
        for source, _, _ in chained.operands:
            if type(source) is Version:
                source.readers -= 1
                if not source.readers:
                    source.call = None
        chained.operands.clear()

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
        submitted = self._submitted[task] = _SubmittedTask(results)
        table = self._plan.table
        start = table.operand_bounds[self._plan.call_of[task]]
        submitted.destinations = [None if at is None else operands[at - start] for at in table.aliases.get(task, ())]
        try:
            self._launch(task, submitted, [(x, (), access) for x, access in zip(packed, accesses, strict=True)], ())
        except Exception as error:
            submitted.error = error

    def _launch(
        self, task: int, submitted: _SubmittedTask, operands: Sequence[Any], given: Sequence[RemoteCall]
    ) -> None:
        plan, link = self._plan, self._link
        call = plan.call_of[task]
        function, first = plan.table.functions[call], plan.first_of_group[call]
        if id(function) not in self._functions:
            self._functions[id(function)] = pickled(function, "its function")
        makes_value = not submitted.destinations or any(array is None for array in submitted.destinations)
        index = (task - first,) if first >= 0 else ()
        job = pickled(
            worker.Job(operands, plan.table.layouts.get(call), index, makes_value, self._errstate), "an argument"
        )
        arguments = self._functions[id(function)], job, link.runtime_factory, plan.options(task).retries
        submitted.call = link.add(RemoteCall(function_name(function), worker.perform, *arguments, *given))
        wanted = tuple(version.index for version in submitted.results if version.download)
        submitted.receipt = link.add(RemoteCall("receipt", worker.receipt, submitted.call, wanted))
        link.fetch(submitted.receipt, partial(self._answered, task))
        for version in submitted.results:
            version.call = submitted.call if version.readers else None

    @_guarded
    def _answered(self, task: int, outcome: Any, error: BaseException | None) -> None:
        if (submitted := self._submitted.get(task)) is not None:
            submitted.outcome, submitted.error = outcome, error
            self._settle(task)

    def _settle(self, task: int) -> None:
        submitted, execution = self._submitted[task], self.execution
        if not submitted.ready or (submitted.outcome is None and submitted.error is None):
            return
        del self._submitted[task]
        error = submitted.error
        if error is None and submitted.outcome is not None and submitted.call is not None:
            try:
                self._commit(task, submitted, submitted.call, submitted.outcome)
            except Exception as failure:
                error = failure
        self._owed.remove(task)
        if error is None:
            execution.finish(task)
        else:
            execution.fail(task, error.args[0] if isinstance(error, worker.Carrier) else error, DEVICE)

    def _commit(self, task: int, submitted: _SubmittedTask, call: RemoteCall, outcome: worker.Outcome) -> None:
        execution = self.execution
        downloads = iter(outcome.results)
        value = opened(next(downloads)) if submitted.results[0].download else None
        for version in submitted.results[1:]:
            self._unsaved.pop(view_key(version.array), None)
            if version.download:
                np.copyto(version.array, next(downloads))
            else:
                self._unsaved[view_key(version.array)] = version, call
        if len(submitted.destinations) == 1:
            value = submitted.destinations[0]
        elif submitted.destinations:
            value = tuple(value[i] if array is None else array for i, array in enumerate(submitted.destinations))  # type: ignore[index]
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
            for task, submitted in list(self._submitted.items()):
                if submitted.ready:
                    self._drop(task)
                    self._owed.remove(task)
                    self.execution.dismiss(task)

    def _drop(self, task: int) -> None:
        if (receipt := self._submitted.pop(task).receipt) is not None:
            self._link.forget(receipt)

    @_guarded
    def end(self, done: Callable[[], None]) -> None:
        """After a failure or a cancel, fetches the versions that were to be overwritten before anyone looked."""
        self._done = done
        for task in list(self._submitted):
            self._drop(task)
        self._joins.clear()
        self.dataflow.chained.clear()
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
        for task in list(self._submitted):
            self._drop(task)
        while self._owed:
            self.execution.fail(self._owed.pop(), caused("the run's work on the cluster was abandoned", fault), DEVICE)
        if self._done is not None:
            self.execution.report(caused(f"arrays that were written on {DEVICE} could not be copied back", fault))
            self._leave()
