"""The coordinator's records of a run, and of one task in it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.device import DeviceError, Job
from taskgraph.device.use import DeviceUse
from taskgraph.graph.regions import Region
from taskgraph.memory.pool import Block
from taskgraph.memory.replica import Replica, has_gaps, layout_of

if TYPE_CHECKING:
    from taskgraph.memory.views import Hold, Views
    from taskgraph.runtime.coordination.carrying import SetAside
    from taskgraph.runtime.coordination.foresight import Foresight
    from taskgraph.runtime.coordination.recipes import Recipe
    from taskgraph.runtime.coordination.routing import Route, Routing
    from taskgraph.runtime.coordination.sites import Device, Site
    from taskgraph.runtime.execution import Execution
    from taskgraph.runtime.submission import Callers


class Leaders:
    """A task's predecessors that are launched but not finished."""

    __slots__ = ("edges", "works")

    def __init__(self) -> None:
        self.works: dict[Work, None] = {}
        self.edges = 0  # from them to the task; when it waits on no more than this, it waits only for them


class RunState:
    """It is also the owner, in the directory, of the replicas that the run uses."""

    def __init__(self, execution: Execution, number: int) -> None:
        self.execution = execution
        self.routing: Routing = execution.routing
        self.number = number
        self.early: dict[int, Work] = {}  # tasks taken up before they were ready
        self.leaders: dict[int, Leaders] = {}  # by the task that they precede
        self.jobs = 0  # in flight
        self.when_idle: Callable[[], None] | None = None
        self.done: Callable[[], None] | None = None  # set once all its tasks have ended
        self.in_hand: set[int] = set()  # tasks that came out of a queue, and that nothing else will end
        self.lost: BaseException | None = None  # why its replicas are gone
        self.over = False  # it has left the directory
        self.tracing = execution.tracing
        self.holds: tuple[Hold, ...] = execution.submission.holds  # the `resident` blocks that it was submitted in
        self._lent = _written_by(execution.submission.callers) if self.holds else []
        self.inherited: Views | None = None  # what the task that it continues only reads
        self.giver: RunState | None = None  # that task's run, while it lasts
        self.heirs: dict[RunState, None] = {}  # the graphs that its own tasks continue as
        self.set_aside: list[SetAside] = []  # copies of what its last task may write, for the graph that follows
        self.foresight: dict[Device, Foresight] = {}
        self.loading: list[int] = []  # loaders that the throttle let go, and that may not have ended
        self._use = execution.submission.device_use

    def use(self, device: Device) -> DeviceUse:
        use = self._use.get(device.name)
        if use is None:
            use = self._use[device.name] = DeviceUse(device.pool.limit)
        return use

    def note_memory(self, device: Device) -> None:
        use, used = self.use(device), device.pool.used
        if used > use.peak:
            use.peak = used
        if self.tracing and not (use.samples and use.samples[-1][1] == used):
            use.samples.append((time.perf_counter_ns(), used))

    def keeps_resident(self, replica: Replica) -> bool:
        return any(hold.live and hold.cover(replica) and self.may_leave(replica, hold) for hold in self.holds)

    def may_leave(self, replica: Replica, hold: Hold) -> bool:
        """Not under what a task that started this run may write. It has passed its gate, so it will use the host's
        bytes afterwards, unless the block is its own."""
        return not any(task not in hold.openers and region.overlaps(replica.region) for task, region in self._lent)

    def route(self, task: int) -> Route | None:
        """None for a CPU task."""
        return self.execution.chains.get(task) or self.routing.routes.get(task)

    def finish(self, work: Work) -> None:
        self.in_hand.remove(work.task)
        if work.route.chain is not None:
            self.execution.finish_all_but_last(work.route.chain.tasks)
        self.execution.finish(work.last_task)

    def fail(self, task: int, error: BaseException, site: str) -> None:
        self.in_hand.remove(task)
        self.execution.fail(task, error, site)

    def release(self, task: int) -> None:
        """Hands a task to the CPU workers, to run or to skip."""
        self.in_hand.remove(task)
        self.execution.release(task)

    def acquire(self, task: int) -> bool:
        """Takes the task's resources and turns. If it can't, the task will come out of its queue again."""
        acquired = self.execution.acquire(task)
        if not acquired:
            self.in_hand.remove(task)
        return acquired


class Operand:
    """An array that an operator's task takes."""

    __slots__ = ("array", "fresh", "layout", "position", "private", "reads", "recipe", "region", "replica", "writes")

    def __init__(self, position: int, array: NDArray[Any], access: Access | None, fresh: bool) -> None:
        """With no access it is scratch: only a block on the device, whose contents mean nothing before or after."""
        self.position = position
        self.array = array
        self.layout = layout_of(array)
        self.region = Region.of(array)
        self.reads = access is not None and (access is not Access.WRITE or (not fresh and has_gaps(array.dtype)))
        self.writes = access is not None and access is not Access.READ
        self.fresh = fresh  # allocated for this task, so nothing overlaps it
        self.private = False  # an input that is also updated: it needs a second copy, which stays as it was
        self.replica: Replica | None = None
        self.recipe: Recipe | None = None  # how to make the replica on the device

    def covers(self, replica: Replica) -> bool:
        """Whether writing this leaves nothing of the replica's value."""
        if has_gaps(self.array.dtype):
            return replica.layout == self.layout
        return self.region.covers(replica.region)


class Work:
    """One attempt at an operator's task, or at a chain that starts with it."""

    __slots__ = (
        "arguments",
        "by_host",
        "candidates",
        "device",
        "doomed",
        "ended",
        "error",
        "followers",
        "has_recipes",
        "held",
        "job",
        "kernel",
        "leaders",
        "operands",
        "rank",
        "ready",
        "ready_ns",
        "relayed",
        "route",
        "run",
        "serial",
        "signature",
        "superseded",
        "task",
        "value",
    )

    def __init__(self, run: RunState, task: int, route: Route, ready: bool) -> None:
        self.run = run
        self.task = task
        self.route = route
        self.ready = ready  # it has come out of its queue; until then the execution must hear nothing of it
        self.rank = (-route.priority, run.number, route.is_root, task)
        self.candidates: tuple[Site, ...] = route.candidates
        self.device: Device | None = None
        self.leaders: list[Work] = []  # the launches that it runs ahead of the end of
        self.followers: list[Work] = []
        self.arguments: list[Any] | None = None
        self.value: Any = None
        self.operands: list[Operand] = []
        self.signature: tuple[Any, ...] = ()
        self.kernel: Any = None
        self.job: Job | None = None
        self.serial = 0  # its place in the order of launches
        self.held: list[Block] = []  # blocks, until the launch ends
        self.superseded: list[Replica] = []  # dirty ones under its outputs, which are needed again if it fails
        self.by_host = False  # its operands are not to be made on the device
        self.has_recipes = False
        self.relayed = False  # parts of them have been sent for, from other devices
        self.ready_ns = time.perf_counter_ns() if run.tracing else 0
        self.ended = False
        self.doomed = False  # a leader failed, so it didn't really run
        self.error: BaseException | None = None

    def __lt__(self, other: Work) -> bool:
        return self.rank < other.rank

    @property
    def name(self) -> str:
        return self.run.execution.plan.name(self.task)

    @property
    def last_task(self) -> int:
        """The one that takes its value."""
        return self.task if self.route.chain is None else self.route.chain.tasks[-1]

    def forget(self) -> None:
        """Lets go of the arrays, so that they die with their last use, and of the chain of earlier launches."""
        self.arguments = self.value = self.error = None
        self.operands, self.leaders, self.followers, self.superseded = [], [], [], []


def _written_by(tasks: Callers) -> list[tuple[object, Region]]:
    found = ((task, array, access) for task in tasks for array, access in task[0].arrays(task[1]))
    return [(task, Region.of(array)) for task, array, access in found if access.writes]


def echo(error: BaseException) -> DeviceError:
    """The same failure for another task. Each task's exception gets a note of its own, so they can't share one."""
    repeated = DeviceError(describe(error, str) or describe(error))
    repeated.__cause__ = error
    return repeated


def describe(error: BaseException, form: Callable[[object], str] = repr) -> str:
    """Never raises, though an exception's own methods may."""
    try:
        return form(error)
    except Exception:
        return type(error).__name__
