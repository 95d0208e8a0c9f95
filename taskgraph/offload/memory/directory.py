"""What the devices hold: the directory of replicas, as it will be once the batches in flight have ended.

A replica is a device's copy of a frame. Each of its bytes is in one of three states, as in the MSI protocol:

    invalid   not in `valid`: the buffer holds nothing of use there
    shared    in `valid`: the current value, which the host or one modified replica has too
    modified  in `dirty` as well: the host's byte is stale, and this replica must bring it home

A replica doesn't keep its host array alive. When the last reference to the array goes, as an intermediate value's does
after its last use, nobody can see the data any more, so the replica is dropped without a download. The exception is
modified memory that NumPy doesn't own, which may be seen by other means.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from numpy.typing import NDArray

from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.regions import Region
from taskgraph.offload.memory.allocator import Allocator, Block, release
from taskgraph.offload.memory.frames import Frame, Layout
from taskgraph.offload.memory.ranges import Ranges
from taskgraph.placement.sites import Device

T = TypeVar("T")
State: TypeAlias = tuple[Ranges, Ranges]  # valid, dirty
EMPTY: State = (), ()


class LastWriter(NamedTuple):
    """The task that last wrote a replica, and the view that it wrote, for messages and traces."""

    names: dict[int, str]  # of its batch's authors. A replica mustn't keep their graph alive
    task: int
    layout: Layout


class Replica:
    __slots__ = ("author", "block", "device", "frame", "hold", "keep_alive", "root", "state", "users")
    root: "weakref.ref[NDArray[Any]]"

    def __init__(self, device: Device, frame: Frame) -> None:
        self.device = device
        self.frame = frame
        self.block: Block | None = None  # None once it is dropped
        self.state = EMPTY
        self.author: LastWriter | None = None
        self.keep_alive: NDArray[Any] | None = None  # the root, if it must be kept alive
        # These two belong to `residency`.
        self.users: dict[Any, bool] = {}  # the runs that it is kept for, and whether each uses all of it
        self.hold: Any = None  # the `resident` block that it is kept for

    @property
    def loss_message(self) -> str:
        assert self.author is not None
        names, task, (_, shape, _, dtype) = self.author
        array = f"the {dtype} array of shape {shape} that task {names[task]!r} wrote"
        return f"{array} could not be copied back from {self.device.name}"


class RegionMap(Generic[T]):
    """Things filed under regions, to be found by overlap. Most maps only ever hold one region, and make no index."""

    def __init__(self) -> None:
        self.filed: dict[Region, list[T]] = {}
        self._index: RegionIndex | None = None

    def add(self, region: Region, thing: T) -> None:
        if region in self.filed:
            self.filed[region].append(thing)
            return
        if self._index is None and self.filed:
            self._index = RegionIndex()
            self._index.add(*self.filed)
        self.filed[region] = [thing]
        if self._index is not None:
            self._index.add(region)

    def remove(self, region: Region, thing: T) -> None:
        self.filed[region].remove(thing)
        if not self.filed[region]:
            del self.filed[region]
            if self._index is not None:
                self._index.remove(region)

    def overlapping(self, region: Region) -> list[T]:
        filed = self.filed
        if self._index is not None:
            return [thing for found in self._index.overlapping(region) for thing in filed[found]]
        for only in filed:
            if only.overlaps(region):
                return filed[only][:]
        return []


class Directory:
    def __init__(self) -> None:
        self.version = 0  # changes when a replica is listed or removed
        self.listed: set[Replica] = set()
        self.on: defaultdict[Device, dict[Replica, None]] = defaultdict(dict)  # those with blocks, the oldest first
        self.allocators: dict[Device, Allocator] = {}
        self._bytes: defaultdict[Device, int] = defaultdict(int)
        self._loans = RegionIndex()
        self._replicas: RegionMap[Replica] = RegionMap()
        self._dead: deque[Replica] = deque()  # appended to by any thread
        self.overlapping = self._replicas.overlapping

    def open(self, device: Device) -> None:
        self.allocators[device] = Allocator(device.executor, device.info.memory, self._loans)

    def add(self, replica: Replica, root: NDArray[Any]) -> None:
        dead = self._dead
        replica.root = weakref.ref(root, lambda _: dead.append(replica))
        self.listed.add(replica)
        self._replicas.add(replica.frame.region, replica)
        self.version += 1

    def give_block(self, replica: Replica, block: Block) -> None:
        replica.block = block
        block.refcount += 1
        self.on[replica.device][replica] = None
        self._bytes[replica.device] += 0 if block.loan else block.nbytes

    def set_state(self, replica: Replica, state: State, author: LastWriter | None) -> None:
        """A replica with no valid byte loses its block. It stays listed until `remove`, so that a download from it
        that is still in flight can be found."""
        replica.state, replica.author = state, author
        if state[1]:
            root = replica.root()
            replica.keep_alive = None if root is None or root.flags.owndata else root
            return
        replica.keep_alive = None
        if not state[0] and (block := replica.block) is not None:
            replica.block = None
            del self.on[replica.device][replica]
            self._bytes[replica.device] -= 0 if block.loan else block.nbytes
            release([block])

    def remove(self, replica: Replica) -> None:
        if replica in self.listed:
            self.set_state(replica, EMPTY, None)
            self.listed.remove(replica)
            self._replicas.remove(replica.frame.region, replica)
            self.version += 1
            del replica.root  # its callback refers to the replica

    def forget_shared(self, replica: Replica) -> None:
        """Keeps only what the host lacks. A replica that travels whole stays whole while any of it is modified."""
        valid, dirty = replica.state
        whole = dirty and (replica.block is None or replica.block.loan is not None)
        self.set_state(replica, (valid if whole else dirty, dirty), replica.author)

    def reap(self) -> None:
        """Call after getting an array and before looking it up: its address may have been a dead array's."""
        while self._dead:
            self.remove(self._dead.popleft())

    def in_flight_bytes(self, device: Device) -> int:
        """The memory that only batches in flight hold, which is free once they end."""
        return self.allocators[device].used - self._bytes[device]

    def modified(self) -> Iterator[Replica]:
        return (replica for replica in self.listed if replica.state[1])
