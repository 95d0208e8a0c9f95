"""Events for a thread of the user's own, in batches."""

import math
import time

from taskgraph.events.backlog import Backlog, Lossless
from taskgraph.events.batch import Batch
from taskgraph.events.filters import Filter
from taskgraph.events.hub import Hub
from taskgraph.events.options import positive
from taskgraph.events.subscriber import Subscriber

# A long spin comes back to Python now and then: code that has dropped out of the caches is several times slower.
LONG_SPIN_SECONDS = 100e-6
LAP_SECONDS = 25e-6


class Reader(Subscriber):
    """From `rt.events.reader`. Any thread may poll; each event goes to one of them."""

    def __init__(self, hub: Hub, wanted: Filter, backlog: Backlog, spin: float) -> None:
        super().__init__(hub, wanted, backlog)
        self._spin = spin

    def poll(self, max_events: int = 1024, timeout: float | None = None) -> Batch:
        """The oldest events, as soon as there is one. Empty after `timeout` seconds, or once closed and read out."""
        max_events = positive("max_events", max_events)
        if timeout is not None and math.isnan(timeout):
            raise ValueError("timeout must be a number of seconds or None, not nan")
        self._hub.check_process()
        hub, backlog = self._hub, self._backlog
        began = time.monotonic()
        deadline = math.inf if timeout is None else began + timeout
        may_bypass_backlog = type(backlog) is Lossless  # or drops would depend on who else reads
        while True:
            with hub.lock:
                if may_bypass_backlog and not backlog.count and (chunk := hub.collect_for(self, max_events)):
                    batch = Batch([chunk], count := chunk.count, hub.codebook)
                    backlog.queued += count
                    self._delivered += count
                    if count:
                        return batch
                if backlog.count < max_events:
                    hub.collect()
                stirs = hub.native.stirs
                if backlog.count or self._closed or (now := time.monotonic()) >= deadline:
                    chunks, count = backlog.take(max_events)
                    self._delivered += count
                    if hub.congested:
                        hub.update_congestion()
                    return Batch(chunks, count, hub.codebook)
            spin = max(began + self._spin - now, 0)
            hub.wait(stirs, spin, min(deadline - now, LAP_SECONDS if spin > LONG_SPIN_SECONDS else math.inf))

    def close(self) -> None:
        """It gets no more events. Those that it has can still be polled."""
        self._hub.check_process()
        with self._hub.lock:
            self._hub.remove(self)
            self._closed = True
