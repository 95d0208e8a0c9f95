"""How the host learns that a job has ended. Either class sits between the engines and the runtime's doorbell."""

import threading
import time

from executors.fpga.transfers import Counters
from taskgraph.device import Doorbell

_POLL_SECONDS = 20e-6


class Interrupts:
    """The card tells the host."""

    def __init__(self, doorbell: Doorbell, counters: Counters) -> None:
        self._doorbell = doorbell
        self._counters = counters
        self._changed = threading.Condition()

    @property
    def callback(self) -> tuple[int, int]:
        return self._doorbell.callback

    def expect(self) -> None:
        """A job is about to be submitted."""

    def ring(self) -> None:
        with self._changed:
            self._counters.interrupts += 1
        self._doorbell.ring()

    def close(self) -> None:
        pass


class Polling(Interrupts):
    """The card only counts the jobs that have ended. A host thread watches the count while any is in flight."""

    def __init__(self, doorbell: Doorbell, counters: Counters) -> None:
        super().__init__(doorbell, counters)
        self._submitted = self._ended = 0
        self._closed = False
        self._thread = threading.Thread(target=self._watch, name="taskgraph fpga poller", daemon=True)
        self._thread.start()

    def expect(self) -> None:
        with self._changed:
            self._submitted += 1
            self._changed.notify()

    def ring(self) -> None:
        with self._changed:
            self._ended += 1

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _watch(self) -> None:
        seen = 0
        while True:
            with self._changed:
                while self._submitted == seen and not self._closed:
                    self._changed.wait()
                if self._closed:
                    return
                ended = self._ended
            self._counters.polls += 1
            if ended == seen:
                time.sleep(_POLL_SECONDS)  # a real driver spins, but here that would starve the card of the GIL
            else:
                seen = ended
                self._doorbell.ring()
