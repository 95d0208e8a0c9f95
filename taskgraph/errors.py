"""The exceptions that the library raises."""

from collections.abc import Sequence
from typing import Any


class GraphError(ValueError):
    """The graph can't run as written. Raised before any task starts."""


class CycleError(GraphError):
    """Some tasks wait for each other in a circle."""


class RaceError(RuntimeError):
    """Data is shared in a way that could make the result depend on timing."""


class Cancelled(Exception):
    """The run was cancelled before it finished."""


class WorkerLost(RuntimeError):
    """A task's process died. `exitcode` is its exit code, or minus the signal that killed it, or None if unknown."""

    def __init__(self, message: str, exitcode: int | None = None) -> None:
        super().__init__(message)
        self.exitcode = exitcode


class RunError(ExceptionGroup[Exception]):
    """The exceptions of a run's failed tasks. `run` is that run."""

    run: Any = None

    def derive(self, excs: Sequence[Exception], /) -> "RunError":  # type: ignore[override]
        """Keeps `run` on the parts when `except*` splits the group."""
        part = RunError(self.message, excs)
        part.run = self.run
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        """A run belongs to its process, so a pickled error travels without it."""
        return RunError, (self.message, self.exceptions), {k: v for k, v in vars(self).items() if k != "run"}
