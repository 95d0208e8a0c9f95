"""`rt.astream`: a stream for `async for`. A reader fills the window while the consumer empties it."""

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from taskgraph.runtime.coroutines.closing import to_the_end
from taskgraph.runtime.progress import counting
from taskgraph.runtime.run import Run
from taskgraph.runtime.streaming.window import Inputs, Window

_END: Any = object()


def astream(
    window: Window, inputs: Iterable[Inputs] | AsyncIterable[Inputs], live: bool, label: str | None
) -> AsyncGenerator[Run, None]:
    """Not itself a generator, so that a source that can't be iterated is refused at once."""
    bar = counting(label, inputs)
    if isinstance(inputs, AsyncIterable):
        return _runs(window, aiter(inputs), bar)
    return _runs(window, (_read_aside if live else _read_here)(iter(inputs)), bar)


async def _runs(
    window: Window, source: AsyncIterator[Inputs], bar: contextlib.AbstractContextManager[Callable[[], None]]
) -> AsyncGenerator[Run, None]:
    loop, changed, places = asyncio.get_running_loop(), asyncio.Event(), asyncio.Semaphore(window.depth)

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(changed.set)

    async def read() -> Exception | None:
        """Returns the source's error, which must wait for the earlier results."""
        try:
            while await places.acquire() and (inputs := await anext(source, _END)) is not _END:
                window.submit(inputs, event_loop=loop)
        except Exception as error:
            return error
        return None

    async def wind_down() -> None:
        await asyncio.wait([reader])
        while not all(run.done() for run in window.runs):
            await changed.wait()
            changed.clear()
        if window.keeps_state:
            await asyncio.to_thread(window.close)
        else:
            window.close()

    window.open()
    window.wake = wake
    reader = loop.create_task(read(), name="taskgraph source")
    reader.add_done_callback(lambda _: changed.set())
    try:
        with bar as advance:
            while window.runs or not reader.done():
                if (run := window.take()) is None:
                    await changed.wait()
                    changed.clear()
                else:
                    advance()
                    yield run
                    places.release()
        if (error := reader.result()) is not None:
            raise error
    finally:
        reader.cancel()
        if window.cancel() or window.keeps_state or not reader.done():
            await to_the_end(wind_down(), window.cancel)
        else:
            window.close()


async def _read_here(source: Iterator[Inputs]) -> AsyncIterator[Inputs]:
    for inputs in source:
        yield inputs


async def _read_aside(source: Iterator[Inputs]) -> AsyncIterator[Inputs]:
    """Not `asyncio.to_thread`: the loop would join that thread as it ends, and nothing can interrupt a source."""
    requests: queue.SimpleQueue[Future[Inputs] | None] = queue.SimpleQueue()

    def serve() -> None:
        while (request := requests.get()) is not None and request.set_running_or_notify_cancel():
            try:
                request.set_result(next(source, _END))
            except BaseException as error:
                request.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(serve,), name="taskgraph source", daemon=True).start()
    try:
        while True:
            requests.put(request := Future[Inputs]())
            if (inputs := await asyncio.wrap_future(request)) is _END:
                return
            yield inputs
    finally:
        requests.put(None)
