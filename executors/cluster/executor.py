"""Turns the runtime's pure calls into Dask tasks, a whole batch to one message."""

import asyncio
import itertools
import traceback
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from taskgraph.device import Cluster, DeviceError, RemoteCall


class ClusterExecutor(Cluster):
    """Runs tasks on the workers of a `dask.distributed` client, which stays the caller's to close.

    Each worker runs operators and continuations on a Runtime of its own: the default one, or what `runtime()` makes.
    """

    def __init__(self, client: Any, runtime: Callable[[], Any] | None = None) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise ImportError("ClusterExecutor needs Dask: install taskgraph with its `dask` extra") from error
        if not isinstance(client, Client):
            raise TypeError(f"ClusterExecutor takes a dask.distributed.Client, not a {type(client).__name__}")
        if not (runtime is None or callable(runtime)):
            raise TypeError(f"runtime must be a function that makes a Runtime, not a {type(runtime).__name__}")
        self.runtime = runtime
        self._client = client
        self._token = uuid.uuid4().hex
        self._numbers = itertools.count()

    def submit(self, calls: Sequence[RemoteCall]) -> None:
        from dask.task_spec import Task, TaskRef

        keys = {call: (f"{call.label}-{self._token}", next(self._numbers)) for call in calls}
        graph = {}
        for call, key in keys.items():
            arguments = [
                TaskRef(keys.get(argument) or argument.handle.key) if isinstance(argument, RemoteCall) else argument
                for argument in call.arguments
            ]
            graph[key] = Task(key, call.function, *arguments)
        for call, future in zip(keys, self._client.get(graph, list(graph), sync=False), strict=True):
            call.handle, call.arguments = future, ()

    def fetch(self, call: RemoteCall) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(_result(call.handle), self._client.loop.asyncio_loop)

    def outage(self) -> str | None:
        status = self._client.status
        if status == "running":
            return None
        return "the Dask client has lost its scheduler" if status == "connecting" else f"the Dask client is {status}"

    def __repr__(self) -> str:
        return f"ClusterExecutor({self._client!r})"


async def _result(future: Any) -> Any:
    from distributed.client import FutureCancelledError

    try:
        return await future
    except FutureCancelledError as error:
        raise DeviceError(f"the cluster dropped this task: {error}") from error
    except Exception as error:
        # The client keeps the error while the future lives, so its frames mustn't keep the future.
        del future
        traceback.clear_frames(error.__traceback__)
        raise
