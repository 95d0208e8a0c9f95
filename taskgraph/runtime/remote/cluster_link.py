"""The driver's back end for a cluster. The calls that one round of messages makes are submitted as one batch."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from taskgraph.device import Cluster, DeviceError, RemoteCall
from taskgraph.device.cluster import NAMES, prefers_cluster
from taskgraph.errors import GraphError
from taskgraph.graph.inclusion import bound_input
from taskgraph.placement.choices import Decision
from taskgraph.runtime.remote.driver import Driver, caused
from taskgraph.runtime.remote.packing import pickled, resolved_operands, with_overlaps_kept
from taskgraph.runtime.remote.remote_run import DEVICE, RemoteRun

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution

_POLL_SECONDS = 0.05  # for cancels and outages
Reply = Callable[[Any, BaseException | None], None]


class ClusterLink:
    is_busy = False  # its answers come as messages

    def __init__(self, driver: Driver, cluster: Cluster) -> None:
        self._post, self._cluster = driver.post, cluster
        self.runtime_factory = pickled(cluster.runtime, "the cluster's runtime=")
        self._runs: dict[Execution, RemoteRun] = {}
        self._planning = threading.Lock()
        self._batch: list[RemoteCall] = []
        self._asked: dict[RemoteCall, Reply] = {}  # not yet sent
        self._awaited: dict[RemoteCall, tuple[Reply, Future[Any]]] = {}
        driver.add(self)

    # For any thread.

    def takes(self, execution: Execution, task: int) -> bool:
        """Whether a ready task goes to the cluster, which will then finish it."""
        plan = execution.plan
        on, packed = plan.options(task).on, None
        if not prefers_cluster(on) or plan.table.function(task) is bound_input or plan.stays_in_process(task):
            return False
        with self._planning:  # here, so that an error in it fails a task
            run = self._runs[execution] = self._runs.get(execution) or RemoteRun(self, execution)
        if task not in run.dataflow.chained:
            operands, accesses = resolved_operands(execution, task)
            # A group's tasks share what they write, and each would get a copy.
            is_shared = plan.first_of_group[plan.call_of[task]] >= 0 and any(access.writes for access in accesses)
            packed = None if is_shared else with_overlaps_kept(operands, accesses)
            if packed is None:
                if on is not None and all(name in NAMES for name in on):
                    raise GraphError(
                        "this task can't run on the cluster: it writes to something other than a plain array of "
                        "its own, which can't be copied back; allow 'cpu' in on="
                    )
                return False
        reason = "tasks with no on= prefer the cluster" if on is None else f"its on= is {', '.join(map(repr, on))}"
        vars(execution).setdefault("decisions", {})[task] = Decision(DEVICE, reason, ())
        if execution.pool.emitter is not None:
            execution.pool.emitter.started(execution, task, DEVICE)
        self._post(partial(run.arrive, task, packed))
        return True

    def ends(self, execution: Execution, done: Callable[[], None]) -> bool:
        """Brings home what the execution left on the cluster, and calls `done`. False if there is nothing to do."""
        run = self._runs.pop(execution, None)
        if run is not None:
            self._post(partial(run.end, done))
        return run is not None

    def ring(self) -> None:
        pass

    # For the thread that drives.

    def add(self, call: RemoteCall) -> RemoteCall:
        self._batch.append(call)
        return call

    def fetch(self, call: RemoteCall, reply: Reply) -> None:
        self._asked[call] = reply

    def forget(self, call: RemoteCall) -> None:
        self._asked.pop(call, None)
        if (awaited := self._awaited.pop(call, None)) is not None:
            with contextlib.suppress(RuntimeError):  # the client's loop has closed
                awaited[1].cancel()

    def step(self) -> float | None:
        for run in list(self._runs.values()):
            run.dismiss_if_stopped()
        while self._batch or self._asked:
            self._send()
        if self._awaited and (outage := self._outage()) is not None:
            self._fail_awaited(partial(DeviceError, outage))
        return 0 if self._batch or self._asked else _POLL_SECONDS if self._awaited else None

    def wait(self, seconds: float, spins: bool) -> None:
        pass

    def give_up(self, fault: BaseException) -> None:
        self._fail_awaited(partial(caused, "the work on the cluster was abandoned", fault))

    def close(self) -> None:
        """The client is the user's to close."""

    def _fail_awaited(self, make_error: Callable[[], Exception]) -> None:
        for call in list(self._awaited):
            if (awaited := self._awaited.get(call)) is not None:
                self.forget(call)
                awaited[0](None, make_error())

    def _outage(self) -> str | None:
        try:
            return self._cluster.outage()
        except Exception as error:
            return f"the cluster doesn't answer: {error!r}"

    def _send(self) -> None:
        batch, self._batch = self._batch, []
        asked, self._asked = self._asked, {}
        try:
            if (outage := self._outage()) is not None:
                raise DeviceError(outage)
            self._cluster.submit(batch)
            for call, reply in list(asked.items()):
                answer = self._cluster.fetch(call)
                self._awaited[call] = reply, answer
                del asked[call]
                answer.add_done_callback(partial(self._post_answer, call))
        except BaseException as cause:
            for reply in asked.values():
                reply(None, caused("it could not be submitted to the cluster", cause))

    def _post_answer(self, call: RemoteCall, answer: Future[Any]) -> None:
        self._post(partial(self._answer, call))

    def _answer(self, call: RemoteCall) -> None:
        if (awaited := self._awaited.pop(call, None)) is None:
            return
        reply, answer = awaited
        error = DeviceError(self._outage() or "the cluster dropped it") if answer.cancelled() else answer.exception()
        reply(answer.result() if error is None else None, error)
