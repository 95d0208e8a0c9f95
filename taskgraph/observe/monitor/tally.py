"""Running totals of a runtime's events. They are added up in bulk, so a busy runtime makes no object for each."""

from collections import Counter, deque

import numpy as np

from taskgraph.core.ring import COMPUTE_FINISHED, COPY_DONE, ERROR, RUN_FINISHED, THE_CPU
from taskgraph.events.chunk import Chunk
from taskgraph.events.event import EventType
from taskgraph.events.filters import Filter
from taskgraph.events.hub import Hub
from taskgraph.events.timings import EVENT

_TYPES = (EventType.COMPUTE_FINISHED, EventType.COPY_DONE, EventType.ERROR, EventType.RUN_FINISHED)
_MOST_EVENTS, _MOST_CHUNKS = 4096, 64  # that wait to be added up
_ERRORS_KEPT, _LONGEST_ERROR = 3, 200


class Tally:
    """A sink of the hub, whose lock guards it."""

    def __init__(self, hub: Hub) -> None:
        self.tasks: Counter[str | None] = Counter()  # these three are by device
        self.busy_ns: Counter[str | None] = Counter()
        self.copied: Counter[str | None] = Counter()
        self.runs = self.errors = 0
        self.last_errors: deque[str] = deque(maxlen=_ERRORS_KEPT)
        self._codebook = hub.codebook
        self._filter = Filter(hub.codebook, _TYPES, None, ())
        self._chunks: list[Chunk] = []
        self._waiting = self._serial = 0

    def _offer(self, chunk: Chunk, serial: int) -> None:
        if serial == self._serial:
            return
        self._serial = serial
        self._chunks.append(chunk)
        self._waiting += chunk.count
        if self._waiting >= _MOST_EVENTS or len(self._chunks) >= _MOST_CHUNKS:
            self.add_up()

    def _holds_up_writers(self) -> bool:
        return False

    def add_up(self) -> None:
        chunks, self._chunks, self._waiting = self._chunks, [], 0
        records = np.frombuffer(b"".join(chunk.data for chunk in chunks), EVENT)
        types, sources = records["type"], records["source"]
        devices = ~np.where(sources >= 0, THE_CPU, sources)
        finished, copied = types == COMPUTE_FINISHED, types == COPY_DONE
        for totals, weights in (
            (self.tasks, finished),
            (self.busy_ns, (records["time_ns"] - records["start_ns"]) * finished),
            (self.copied, records["payload_0"] * copied),
        ):
            for device, total in zip(self._codebook.devices, np.bincount(devices, weights).tolist(), strict=False):
                totals[device] += int(total)
        self.runs += int(np.count_nonzero(types == RUN_FINISHED))
        if errors := int(np.count_nonzero(types == ERROR)):
            self.errors += errors
            for chunk in chunks:
                for index in np.flatnonzero(chunk.records["type"] == ERROR)[-_ERRORS_KEPT:].tolist():
                    (event,) = chunk.pick(slice(index, index + 1)).decode(self._codebook)
                    text = event.payload.decode(errors="replace").partition("\n")[0]
                    self.last_errors.append(f"{event.task or 'a device'}: {text}"[:_LONGEST_ERROR])
