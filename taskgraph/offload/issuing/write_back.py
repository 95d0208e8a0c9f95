"""Where the host takes over from the devices: before a CPU task, at the end of a run, and for `rt.fetch`.

Each is a request for some views to be valid on the host, and perhaps for the devices' copies to be dropped. It is
lowered and recorded like any other work. A replica stays modified until its download has ended well, so a failed
download loses nothing, and doesn't stop the request's other downloads.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from numpy.typing import NDArray

from taskgraph.graph.regions import Region, address_of
from taskgraph.offload.issuing.batch import Batch
from taskgraph.offload.issuing.issuer import Issuer
from taskgraph.offload.lowering.coherence import Coherence
from taskgraph.offload.lowering.draft import READS
from taskgraph.offload.memory.directory import Directory, Replica
from taskgraph.offload.memory.frames import Frame
from taskgraph.offload.replay.recording import Instance, Recording, Recordings
from taskgraph.offload.run import RunState

READ, WRITE, REPLACE = range(3)  # what the host will do with a view. To REPLACE it needs none of the old bytes
Use: TypeAlias = tuple[NDArray[Any] | Frame, int]
Failures: TypeAlias = dict[Replica, BaseException]

MOST_BATCHES = 64  # in flight, since each new one is compared with the rest
_MOST_RECORDED = 64
_FIRST = (-float("inf"),)


class Request:
    def __init__(
        self, uses: Sequence[Use], then: Callable[[Failures], None], run: RunState | None = None, task: int = -1
    ) -> None:
        self.uses, self.then, self.run, self.task = uses, then, run, task
        self.failures: Failures = {}


class WriteBack:
    def __init__(self, directory: Directory, issuer: Issuer) -> None:
        self.waiting: deque[Request] = deque()
        self._directory, self._issuer = directory, issuer
        self._recorded: dict[Any, Recordings] = {}

    def request(self, request: Request) -> None:
        """`then` may be called before this returns."""
        if not self._directory.listed or all(map(self._is_met, request.uses)):
            request.then(request.failures)
        elif len(self._issuer.batches) >= MOST_BATCHES:
            self.waiting.append(request)
        else:
            self._start(request)

    def advance(self) -> None:
        while self.waiting and len(self._issuer.batches) < MOST_BATCHES:
            self._start(self.waiting.popleft())

    def _is_met(self, use: Use) -> bool:
        """Whether the host may read a view at once, as it usually may after a batch has downloaded it early."""
        view, purpose = use
        if purpose != READ:
            return False
        for replica in self._directory.overlapping(view.region if isinstance(view, Frame) else Region.of(view)):
            if replica.state[1] or any(batch.is_downloading(replica) for batch in self._issuer.batches):
                return False
        return True

    def _start(self, request: Request) -> None:
        key = None if request.failures or len(request.uses) > 4 else _key(request.uses)
        recordings = self._recorded.get(key)
        found = recordings.find(self._directory) if recordings is not None else None
        recording, instance = found or self._lower(request, key)
        if not recording.live_in:
            request.then(request.failures)
            return
        batch = Batch(recording, instance, request.run, _FIRST, partial(self._ended, request))
        batch.task, batch.stoppable = request.task, False
        if request.run is not None:
            batch.authors = {slot.number: replica.author for replica, slot in batch.replicas.items()}
        self._issuer.start(batch)

    def _lower(self, request: Request, key: Any) -> tuple[Recording, Instance]:
        self._directory.reap()
        coherence = Coherence(self._directory)
        coherence.undownloadable = request.failures
        for view, use in request.uses:
            frame = view if isinstance(view, Frame) else Frame.of(view)
            if use != REPLACE:
                coherence.write_back(frame)
            for slot in coherence.prepare_write(frame, 0, None) if use != READ else ():
                if use == REPLACE and slot.dirty:
                    slot.mode = slot.mode or READS
                coherence.invalidate(slot, frame)
        recording = Recording(coherence)
        if key is not None and recording.live_in and recording.repeatable:
            if len(self._recorded) >= _MOST_RECORDED:
                del self._recorded[next(iter(self._recorded))]
            self._recorded.setdefault(key, Recordings()).add(recording)
        return recording, recording.first_instance()

    def _ended(self, request: Request, batch: Batch) -> None:
        if not (batch.halted or batch.revoked):
            request.then(request.failures)
            return
        replicas = {slot.number: replica for replica, slot in batch.replicas.items()}
        for number, error in batch.failures.items():
            request.failures[replicas[batch.recording.nodes[number].slot]] = error
        self.waiting.appendleft(request)


def _key(uses: Sequence[Use]) -> Any:
    return tuple(
        [
            (use, *(x.layout if isinstance(x, Frame) else (address_of(x), x.shape, x.strides, x.dtype)))
            for x, use in uses
        ]
    )
