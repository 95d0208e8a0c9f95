"""What the device path needs of a running graph, and its own record of one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.device import DeviceError
from taskgraph.device.counters import DeviceCounters
from taskgraph.offload.memory.holds import Hold
from taskgraph.offload.segments import Segment
from taskgraph.placement.protocols import Run


class Execution(Run, Protocol):
    """`runtime.execution.Execution` has the details."""

    address: int
    pool_address: int
    routing: Any
    program: Any
    values: list[Any]
    uses: Any
    first_task: int
    holds: tuple[Hold, ...]
    tracing: bool
    device_use: dict[str, DeviceCounters]
    wanted: int  # the task whose value the runtime will look at as the graph ends, or -1
    is_attended: bool  # a caller will come back for its jobs, so the coordinator's thread needn't
    repeats: bool  # another pass may follow, so arrays should stay on their devices

    @property
    def stopped(self) -> bool: ...
    @property
    def parent(self) -> "Execution | None": ...
    @property
    def is_watched(self) -> bool: ...
    @property
    def passes_left(self) -> float: ...
    @property
    def stop_address(self) -> int: ...
    def count_passes(self, count: int) -> None: ...
    def until_array(self) -> NDArray[Any] | None: ...
    def start(self, manner: int) -> None: ...
    def end_as_done(self) -> None: ...
    def arguments(self, task: int) -> list[Any]: ...
    def arrays(self, task: int) -> list[tuple[NDArray[Any], Access]]: ...
    def indexed_arrays(self, task: int) -> list[NDArray[Any]]: ...
    def wanted_arrays(self) -> list[NDArray[Any]]: ...
    def continued_arrays(self) -> list[NDArray[Any]]: ...
    def lent_arrays(self) -> list[tuple[object, NDArray[Any]]]: ...
    def should_skip(self, task: int) -> bool: ...
    def acquire(self, task: int) -> bool: ...
    def may_retry(self, task: int, error: BaseException) -> bool: ...
    def release(self, task: int) -> None: ...
    def release_resources(self, task: int) -> None: ...
    def fail(self, task: int, error: BaseException, device: str) -> None: ...
    def report(self, error: Exception) -> None: ...
    def note_spoiled(self, message: str) -> None: ...
    def note_fused(self, groups: Iterable[tuple[int, ...]]) -> None: ...
    def unwrap_scalars(self, tasks: Iterable[int], valid: Sequence[NDArray[Any]] | None = None) -> None: ...
    def add_spans(self, spans: Any) -> None: ...
    def observers(self, device: str) -> tuple[int, bool, bool]: ...
    def copy_ended(self, task: int, device: str, kind: str, ns: int, nbytes: int) -> None: ...
    def end(self) -> None: ...


class RunState:
    """The scheduler's record of one execution."""

    def __init__(self, execution: Execution, number: int) -> None:
        self.execution = execution
        self.number = number
        self.owned: set[int] = set()  # tasks that came out of a queue, and that nothing else will end
        self.no_peer_copy: set[int] = set()  # tasks for which a copy between devices has failed
        self.batches = 0  # in flight
        self.when_idle: Callable[[], None] | None = None
        self.done: Callable[[], None] | None = None  # set while it is ending
        self.lost: BaseException | None = None  # why its replicas are gone
        self.begin_pass()

    def begin_pass(self) -> None:
        self.arrivals: dict[int, int] = {}  # by segment: how many of its first tasks have come
        self.begun: list[Segment] = []
        self.cpu_values: list[tuple[Any, Any]] = []  # in a loop: those on devices, each as a weak root and a frame
        self.errors: dict[Any, BaseException] = {}  # by task, or by device and kernel, until a task fails with them
        self.dissolved: set[int] = set()  # segments whose tasks go one by one
        self.has_losses = False  # each task must be checked against resident results that were lost
        for hold in self.execution.holds:
            if hold.lost:
                self.has_losses = True
                self.dissolved.update(range(len(self.execution.routing.segments.segments)))


def copy_of(error: BaseException) -> DeviceError:
    """The same failure, for another task. Each task's exception gets a note of its own, so they can't share one."""
    repeated = DeviceError(describe(error, str) or describe(error))
    repeated.__cause__ = error
    return repeated


def unshared(error: BaseException) -> BaseException:
    """An exception that no other task has failed with, as one has if both waited for the same build."""
    return copy_of(error) if any(str(note).startswith("in task") for note in getattr(error, "__notes__", ())) else error


def describe(error: BaseException, form: Callable[[object], str] = repr) -> str:
    """Never raises, though an exception's own methods may."""
    try:
        return form(error)
    except Exception:
        return type(error).__name__


def device_error(messages: Sequence[str], cause: BaseException) -> DeviceError:
    error = DeviceError("; ".join(messages))
    error.__cause__ = cause
    return error
