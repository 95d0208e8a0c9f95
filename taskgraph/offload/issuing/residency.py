"""How long replicas stay on their devices, and what `rt.fetch` and `rt.changed` do to them.

A replica may stay only while every write to its memory will be seen by the coordinator:

- while a run that uses it is in flight, through all the passes of a loop;
- under a `resident` block that its run was submitted in, since every such run is gated on those arrays. Only these may
  stay modified. A run that a task started leaves nothing under the arrays that the task writes;
- for the read-only arguments of a task that returned a graph, which nothing writes while that graph runs;
- under a continued task's arguments and value, when its graph ends, if all the CPU writers in its parent are gated.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.graph.regions import Region, address_of
from taskgraph.offload.issuing.batch import Batch
from taskgraph.offload.issuing.issuer import Issuer
from taskgraph.offload.issuing.write_back import READ, REPLACE, WRITE, Failures, Request, Use, WriteBack
from taskgraph.offload.memory.directory import Directory, Replica
from taskgraph.offload.memory.frames import Frame, Layout
from taskgraph.offload.memory.holds import Hold, Views
from taskgraph.offload.memory.ranges import intersect
from taskgraph.offload.run import RunState, device_error

Answer: TypeAlias = Callable[[BaseException | None], None]

PREFETCH_BYTES = 4096
_MOST_PREFETCHED = 8


class Residency:
    def __init__(self, directory: Directory, issuer: Issuer, write_back: WriteBack) -> None:
        self.kept: defaultdict[Hold, dict[Replica, None]] = defaultdict(dict)
        self.prefetched: tuple[Frame, ...] = ()  # small views that the host keeps fetching, which runs send it unasked
        self._fetched: dict[Layout, tuple[Frame, int, list[Replica]]] = {}  # with the replicas there, as of a version
        self._used: dict[RunState, dict[Replica, None]] = {}
        self._inherited: dict[RunState, Views] = {}  # what the task that a run continues only reads
        self._directory, self._issuer, self._write_back = directory, issuer, write_back

    def note(self, run: RunState, batch: Batch) -> None:
        """A run keeps the replicas that its batches use."""
        holds = run.execution.holds
        for replica, slot in batch.replicas.items():
            if not (replica.hold in holds and replica.hold.live) and (slot.mode or slot.whole or slot.borrowed):
                self._use(replica, run, slot.whole)
        used = self._used.get(run)
        if used is not None and len(used) > 64 + 2 * len(self._directory.listed):  # a loop's earlier values
            self._used[run] = {replica: None for replica in used if replica in self._directory.listed}

    def inherit(self, child: RunState, arrays: list[tuple[NDArray[Any], Access]]) -> None:
        """Lets a continuation reuse the device copies of its parent task's read-only arguments."""
        written = [Region.of(array) for array, access in arrays if access.writes]
        read = [array for array, _ in arrays if not any(map(Region.of(array).overlaps, written))]
        self._inherited[child] = views = Views(read)
        self._directory.reap()
        self._give((r for array in read for r in self._directory.overlapping(Region.of(array))), views, child)

    def bring_back(self, run: RunState, then: Callable[[], None]) -> None:
        """Brings home what a run leaves on devices, unless it is resident."""
        execution, holds = run.execution, run.execution.holds
        uses: list[Use] = []
        if run in self._used:
            self._directory.reap()
            downloading = self._issuer.downloading()
            for replica in self._used[run]:
                hold = next((hold for hold in holds if hold.live and hold.cover(replica.frame.region)), None)
                if hold is not None and replica.hold is None and replica.block is not None:
                    replica.hold, self.kept[hold][replica] = hold, None
                    self._prune(hold)
                elif hold is None and (replica.state[1] or replica in downloading):
                    uses.append((replica.frame, READ))
        if holds:
            # A task that started this run has passed its gate, so it will use the host's bytes afterwards.
            for task, array in execution.lent_arrays():
                if not any(hold.live and task in hold.openers and hold.cover(Region.of(array)) for hold in holds):
                    uses.append((array, WRITE))
            # The graph that gets a continuation's value can't tell that it is a resident array.
            if execution.wanted >= 0 and execution.parent is not None:
                uses += [(array, READ) for array in execution.wanted_arrays()]
        if uses:
            self._write_back.request(Request(uses, partial(self._written_back, run, then), run))
        else:
            then()

    def leave(self, run: RunState, parent: RunState | None) -> None:
        """Passes on the replicas that may stay, and drops the rest."""
        used = self._used.pop(run, ())
        self._inherited.pop(run, None)
        if not used:
            return
        for other, views in self._inherited.items():
            if other is parent or other.execution.parent is run.execution.parent:
                self._give(used, views, other)
        if parent is not None and parent.execution.routing.sees_all_writes:
            self._give(used, Views([*run.execution.continued_arrays(), *run.execution.wanted_arrays()]), parent)
        for replica in used:
            del replica.users[run]
            self._review(replica)

    def is_on_host(self, array: NDArray[Any]) -> bool:
        """Whether a view is known to need no fetch. It changes nothing that a Ctrl-C could leave half done."""
        known = self._fetched.get((address_of(array), array.shape, array.strides, array.dtype))
        if known is None or known[1] != self._directory.version or self._issuer.batches:
            return False
        return not [
            replica for replica in known[2] if replica.state[1] and intersect(replica.state[1], known[0].ranges)
        ]

    def fetch(self, array: NDArray[Any], answer: Answer) -> None:
        if array.nbytes <= PREFETCH_BYTES:
            self._note_fetch(Frame.of(array))
        self._write_back.request(Request([(array, READ)], lambda failures: answer(_error(failures))))

    def changed(self, array: NDArray[Any], answer: Answer) -> None:
        """The host has written a view, so the devices' copies are dropped. A download in flight, or one of a replica
        that travels whole, would overwrite the new values, so they are saved and put back."""
        self._directory.reap()
        frame = Frame.of(array)
        near = self._directory.overlapping(frame.region)
        at_risk = self._issuer.batches or any(other.state[1] and other.frame.layout != frame.layout for other in near)
        saved = array.copy() if near and at_risk else None

        def replaced(failures: Failures) -> None:
            error = _error(failures)
            self._lose(failures)
            try:
                if saved is not None:
                    array[...] = saved
            except ValueError as raised:  # a read-only view
                error = raised
            answer(error)

        self._write_back.request(Request([(array, REPLACE)], replaced))

    def release(self, hold: Hold, answer: Answer) -> None:
        """Ends a `resident` block. A task that opened it goes on to use the host's bytes with no gate, so in that case
        no replica of its arrays may stay."""
        hold.live, self.prefetched = False, ()
        self._fetched.clear()
        uses: list[Use] = [(array, WRITE if hold.openers else READ) for array in hold.arrays]

        def fetched(failures: Failures) -> None:
            error = _error(failures)
            self._lose(failures, [hold])
            for replica in self.kept.pop(hold, ()):
                replica.hold = None
                if replica.state[1] and replica in self._directory.listed and not replica.users:
                    self.kept[hold][replica] = None  # a run in flight has written it meanwhile
                else:
                    self._review(replica)
            if hold in self.kept:
                self.release(hold, lambda later: answer(error or later))
            else:
                answer(error)

        self._write_back.request(Request(uses, fetched))

    def _note_fetch(self, frame: Frame) -> None:
        """A residual or a probe that is fetched a second time is likely to be fetched after every run."""
        if frame.layout in self._fetched and frame not in self.prefetched and len(self.prefetched) < _MOST_PREFETCHED:
            self.prefetched += (frame,)
        if len(self._fetched) > 8 * _MOST_PREFETCHED:
            self._fetched.clear()
        self._fetched[frame.layout] = frame, self._directory.version, self._directory.overlapping(frame.region)

    def _use(self, replica: Replica, run: RunState, whole: bool) -> None:
        replica.users[run] = whole or replica.users.get(run, False)
        if run in self._used:
            self._used[run][replica] = None
        else:
            self._used[run] = {replica: None}

    def _give(self, replicas: Iterable[Replica], views: Views, run: RunState) -> None:
        for replica in replicas:
            if replica.block is not None and not replica.state[1] and views.cover(replica.frame.region):
                self._use(replica, run, True)

    def _review(self, replica: Replica) -> None:
        """A run or a block no longer keeps this replica. The host may now write the bytes that only that keeper used
        without the coordinator seeing it, so they stop being valid."""
        if replica.hold is not None or replica not in self._directory.listed:
            return
        if not any(replica.users.values()):
            self._directory.forget_shared(replica)
        if not (replica.users and replica.block):
            # Another run may be downloading from it, and that run's gates must still find it.
            batches = self._issuer.batches if replica.users else ()
            successor = next((batch for batch in batches if replica in batch.replicas), None)
            if successor is None:
                self._directory.remove(replica)
            else:
                successor.dropped.append(replica)

    def _prune(self, hold: Hold) -> None:
        if len(self.kept[hold]) > 64 + 2 * len(self._directory.listed):
            self.kept[hold] = {replica: None for replica in self.kept[hold] if replica in self._directory.listed}

    def _written_back(self, run: RunState, then: Callable[[], None], failures: Failures) -> None:
        for replica, error in failures.items():
            run.execution.report(device_error([f"{replica.loss_message}: {error}"], error))
        then()

    def _lose(self, failures: Failures, holds: Sequence[Hold] = ()) -> None:
        for replica, error in failures.items():
            for hold in {replica.hold, *holds} - {None}:
                hold.lost.append((replica.frame.region, f"{replica.loss_message}: {error}"))
            self._directory.remove(replica)


def _error(failures: Failures) -> BaseException | None:
    if not failures:
        return None
    messages = [f"{replica.loss_message}: {error}" for replica, error in failures.items()]
    return device_error(messages, next(iter(failures.values())))
