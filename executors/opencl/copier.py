"""Threads for the large copies between host arrays and staging blocks. NumPy makes them without the GIL."""

import threading
from collections import deque
from queue import SimpleQueue
from typing import Any

from numpy.typing import NDArray

from executors.opencl.commands import Command
from taskgraph.device import Doorbell

_THREADS = 2  # one for each direction of the link


class Copier:
    def __init__(self, doorbell: Doorbell) -> None:
        self._doorbell = doorbell
        self._requests: SimpleQueue[tuple[Command, NDArray[Any], NDArray[Any]] | None] = SimpleQueue()
        self._finished: deque[tuple[Command, Exception | None]] = deque()
        # Not a ThreadPoolExecutor: it refuses work at interpreter exit, when the last results are still coming back.
        self._threads = [
            threading.Thread(target=self._work, name="taskgraph-opencl-copier", daemon=True) for _ in range(_THREADS)
        ]
        for thread in self._threads:
            thread.start()

    def copy(self, command: Command, target: NDArray[Any], source: NDArray[Any]) -> None:
        self._requests.put((command, target, source))

    def finished(self) -> list[tuple[Command, Exception | None]]:
        return [self._finished.popleft() for _ in range(len(self._finished))] if self._finished else []

    def close(self) -> None:
        for _ in self._threads:
            self._requests.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while (request := self._requests.get()) is not None:
            command, target, source = request
            failure = None
            try:
                target[...] = source
            except Exception as error:
                failure = error
            del request, target, source
            self._finished.append((command, failure))
            self._doorbell.ring()
