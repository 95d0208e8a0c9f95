"""Threads for what would hold up the coordinator: large copies on the host, which NumPy makes without the GIL, and
users' routines, which may compile. Each kind is started when it is first needed."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeAlias

from executors.opencl.commands import Command
from taskgraph.device import Doorbell

Finished: TypeAlias = deque[tuple[Command, Exception | None]]


class Threads:
    def __init__(self, name: str, count: int, finished: Finished, doorbell: Doorbell) -> None:
        self._name = name
        self._count = count
        self._finished = finished
        self._doorbell = doorbell
        self._requests: SimpleQueue[tuple[Command, Callable[[], None]] | None] = SimpleQueue()
        # Not a ThreadPoolExecutor: it refuses work at interpreter exit, when the last results are still coming back.
        self._threads: list[threading.Thread] = []

    def call(self, command: Command, function: Callable[[], None]) -> None:
        """Puts the command in `finished` once the function has returned."""
        if len(self._threads) < self._count:
            thread = threading.Thread(target=self._work, name=f"taskgraph-opencl-{self._name}", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # from Python 3.12, no thread starts at interpreter exit
                if not self._threads:
                    return self._finish(command, _failure_of(function))
            else:
                self._threads.append(thread)
        return self._requests.put((command, function))

    def close(self) -> None:
        for _ in self._threads:
            self._requests.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while (request := self._requests.get()) is not None:
            command, failure = request[0], _failure_of(request[1])
            del request  # the user's arrays must be let go before the job is seen to end
            self._finish(command, failure)

    def _finish(self, command: Command, failure: Exception | None) -> None:
        self._finished.append((command, failure))
        self._doorbell.ring()


def _failure_of(function: Callable[[], None]) -> Exception | None:
    try:
        function()
    except Exception as error:
        return error
    return None
