"""Which replicas outlast the execution that made them, and what `rt.fetch` and `rt.changed` do to them.

A replica may stay only where every write to its memory will be seen by the coordinator:

- under a `resident` block that its run was submitted in, since every such run is gated on those arrays. Only these may
  stay dirty. A run that a task started leaves nothing under the arrays that the task writes;
- under what a continued task only reads, which nothing writes while its graph runs;
- under what a continued task may write but left unchanged, if all the CPU writers in its graph are gated;
- under a continued task's arguments and value, when its graph ends, if all the CPU writers in its parent are gated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.device import DeviceError
from taskgraph.graph.arguments import contents
from taskgraph.graph.regions import Region
from taskgraph.memory.directory import Directory
from taskgraph.memory.replica import Replica
from taskgraph.memory.views import Hold, Views
from taskgraph.runtime.coordination.carrying import take_back
from taskgraph.runtime.coordination.traffic import Traffic
from taskgraph.runtime.coordination.work import RunState

if TYPE_CHECKING:
    from taskgraph.runtime.execution import Execution

Answer: TypeAlias = Callable[[BaseException | None], None]


class Keeper:
    def __init__(self, directory: Directory, traffic: Traffic) -> None:
        self.holds: dict[Hold, None] = {}  # those that own something
        self._directory = directory
        self._traffic = traffic

    def inherit(self, heir: RunState, giver: RunState | None, arrays: list[tuple[NDArray[Any], Access]]) -> None:
        """`heir` is the graph that a task of `giver` continues as, and `arrays` are that task's."""
        written = [Region.of(array) for array, access in arrays if access.writes]
        heir.inherited = Views(
            array for array, _ in arrays if array.nbytes and not any(map(Region.of(array).overlaps, written))
        )
        self._directory.reap()
        for region in heir.inherited.regions:
            self._give(self._directory.overlapping(region), heir.inherited, heir)
        if giver is not None:
            giver.heirs[heir], heir.giver = None, giver
            for aside in giver.set_aside if heir.routing.sees_all_writes else ():
                if any(region.covers(Region.of(aside.view)) for region in written):
                    take_back(self._directory, aside, heir)

    def leave(self, run: RunState, parent: RunState | None) -> None:
        """Passes on the replicas that may stay, and drops the rest."""
        directory, execution = self._directory, run.execution
        directory.reap()
        if owned := directory.owned_by(run):
            for hold in run.holds:
                if hold.live:
                    self.holds[hold] = None
                    self._give((replica for replica in owned if run.may_leave(replica, hold)), hold, hold)
            owned = [replica for replica in owned if not replica.dirty]
            for heir in (*run.heirs, parent):
                if heir is not None and heir.inherited is not None:
                    self._give(owned, heir.inherited, heir)
            if parent is not None and parent.routing.sees_all_writes and execution.continuation is not None:
                arguments = [array for array, _ in parent.execution.arrays(execution.continuation.task)]
                self._give(owned, Views([*arguments, *result_arrays(execution)]), parent)
        directory.disown(run)
        for heir in run.heirs:
            heir.giver = None
        if run.giver is not None:
            del run.giver.heirs[run]
        run.over, run.inherited, run.giver = True, None, None
        run.heirs.clear()
        run.set_aside.clear()
        run.foresight.clear()

    def fetch(self, views: Views, answer: Answer) -> None:
        self._bring_home(self._dirty_under(views), answer)

    def release(self, hold: Hold, answer: Answer) -> None:
        def fetched(error: BaseException | None) -> None:
            for replica in self._directory.owned_by(hold):
                if replica.dirty and error is not None:
                    self.note_loss(replica, f"{loss_of(replica)}: {error}")
            self._directory.disown(hold)
            self.holds.pop(hold, None)
            answer(error)

        # A run that is ending may have counted on the block to bring these home, so they must outlive that run.
        hold.live, dirty = False, self._dirty_under(hold)
        self._give(dirty, hold, hold)
        self._bring_home(dirty, fetched)

    def changed(self, views: Views, answer: Answer) -> None:
        """The host's bytes win under `views`. A dirty replica that reaches beyond them still has news for the rest."""
        straddling = [r for r in self._dirty_under(views) if r.waiters is not None or not views.cover(r)]
        saved = [(array, array.copy()) for array in views.arrays] if straddling else []

        def fetched(error: BaseException | None) -> None:
            for replica in straddling:
                if replica.dirty and replica.listed:
                    self.note_loss(replica, f"{loss_of(replica)}: {error}")
            for region in views.regions:
                for replica in self._directory.overlapping(region):
                    self._directory.remove(replica)
            try:
                for array, copy in saved:
                    array[...] = copy
            except ValueError as raised:  # a read-only view
                error = raised
            answer(error)

        self._bring_home(straddling, fetched)

    def note_loss(self, replica: Replica, message: str) -> None:
        for owner in replica.owners:
            if isinstance(owner, Hold):
                owner.lost.append((replica.region, message))

    def _give(self, replicas: Iterable[Replica], views: Views, owner: object) -> None:
        for replica in replicas:
            if owner not in replica.owners and views.cover(replica):
                self._directory.own(replica, owner)

    def _dirty_under(self, views: Views) -> list[Replica]:
        self._directory.reap()
        return list({r: None for region in views.regions for r in self._directory.newer_than_host(region)})

    def _bring_home(self, replicas: list[Replica], answer: Answer) -> None:
        """One that fails doesn't stop the others."""
        left, failures = len(replicas) + 1, []

        def arrived(replica: Replica | None, error: BaseException | None) -> None:
            nonlocal left
            if replica is not None and error is not None:
                failures.append((f"{loss_of(replica)}: {error}", error))
            left -= 1
            if not left:
                failure = DeviceError("; ".join(message for message, _ in failures)) if failures else None
                if failure is not None:
                    failure.__cause__ = failures[0][1]
                answer(failure)

        for replica in replicas:
            try:
                self._traffic.download(replica, partial(arrived, replica))
            except Exception as error:
                arrived(replica, error)
        arrived(None, None)


def loss_of(replica: Replica) -> str:
    array = replica.array
    return (
        f"the {array.dtype} array of shape {array.shape} that task {replica.author.name!r} wrote "
        f"could not be copied back from {replica.block.pool.site.name}"
    )


def result_arrays(execution: Execution) -> list[NDArray[Any]]:
    """Those in the value that a continuation's graph hands back."""
    if execution.result is None:
        return []
    return [held for held in contents(execution.value(execution.result[0])) if isinstance(held, np.ndarray)]
