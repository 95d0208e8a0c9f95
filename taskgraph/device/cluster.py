"""What the runtime needs of a cluster: pure calls whose results stay where they were made. Not a public contract."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from taskgraph.device.processes import prefers_process

NAMES = ("cluster", "cluster:0")


def prefers_cluster(on: Sequence[str] | None) -> bool:
    return on is None or (any(name in NAMES for name in on) and not prefers_process(on))


class RemoteCall:
    """An argument that is a `RemoteCall` stands for its result. A result is kept for as long as its call is."""

    __slots__ = ("arguments", "function", "handle", "label")

    def __init__(self, label: str, function: Callable[..., Any], *arguments: Any) -> None:
        self.label = label
        self.function = function
        self.arguments = arguments  # until it is submitted
        self.handle: Any = None  # the cluster's own


class Cluster(ABC):
    """No method waits for the network."""

    runtime: Callable[[], Any] | None = None  # makes the Runtime that a worker uses for operators and continuations

    @abstractmethod
    def submit(self, calls: Sequence[RemoteCall]) -> None:
        """Each call comes after those in its arguments. One that raises makes its dependents raise too."""

    @abstractmethod
    def fetch(self, call: RemoteCall) -> Future[Any]: ...

    @abstractmethod
    def outage(self) -> str | None:
        """Why nothing that is in flight will finish, if that is so."""
