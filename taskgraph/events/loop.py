"""The event loop of `async def` handlers. While one of them waits, it holds no thread."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopped = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop's own references are weak

    def run(self) -> None:
        """Until `stop`. Tasks that handlers left behind are then cancelled."""
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopped.wait())

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._loop.call_soon_threadsafe(self._start, coroutine)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopped.set)

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
