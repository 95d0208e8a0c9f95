"""Waiting, in a coroutine, for something that must end even if that coroutine is cancelled."""

import asyncio
from collections.abc import Awaitable, Callable


async def close(close_runtime: Callable[[bool], None], cancel_runs: Callable[[], None], cancel: bool) -> None:
    """The runs may need this loop in order to end, so another thread waits for them."""
    await to_the_end(asyncio.to_thread(close_runtime, cancel), cancel_runs)


async def to_the_end(work: Awaitable[object], hurry: Callable[[], object]) -> None:
    """As with Ctrl-C, a first cancel calls `hurry` and still waits, and a second stops waiting."""
    future = asyncio.ensure_future(work)
    try:
        await asyncio.shield(future)
    except asyncio.CancelledError:
        hurry()
        await future
        raise
