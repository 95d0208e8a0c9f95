"""The directory of valid copies.

Every listed replica holds the current value of its view, or will once the job that fills it ends. The host is up to
date everywhere except under dirty replicas, and those never overlap each other. So a reader with no replica of its own
is made from the dirty ones under it, or waits for them to come home;
and a writer removes all the others that it overlaps.

Replicas have owners, which are runs and `resident` blocks. One stays until its last owner leaves, it is evicted, or
its host array dies.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Reversible
from typing import Any

from numpy.typing import NDArray

from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.regions import Region
from taskgraph.memory.pool import Pool
from taskgraph.memory.replica import Layout, Replica, Watch


class Directory:
    def __init__(self) -> None:
        self._on: defaultdict[Pool, OrderedDict[Layout, Replica]] = defaultdict(OrderedDict)  # least lately used first
        self._owned: defaultdict[object, dict[Replica, None]] = defaultdict(dict)
        self._dirty: set[Replica] = set()
        self._watched: dict[int, Replica] = {}  # by the id of its watch
        self._deaths: deque[Watch] = deque()  # appended to by any thread
        self._index = RegionIndex()
        self._at: dict[Region, list[Replica]] = {}
        self._unindexed: dict[Replica, None] = {}  # most intermediate values die before anyone asks what they overlap

    def __len__(self) -> int:
        return len(self._watched)

    def reap(self) -> None:
        """Drops the replicas of dead arrays. Call it between getting an array and asking about it, since the array may
        lie where a dead one did."""
        while self._deaths:
            replica = self._watched.get(id(self._deaths.popleft()))
            if replica is not None:
                self.remove(replica)

    def find(self, pool: Pool, layout: Layout) -> Replica | None:
        replicas = self._on[pool]
        replica = replicas.get(layout)
        if replica is not None:
            replicas.move_to_end(layout)
        return replica

    def on(self, pool: Pool) -> Reversible[Replica]:
        """A device's replicas, the least lately used first."""
        return self._on[pool].values()

    @property
    def dirty(self) -> list[Replica]:
        return list(self._dirty)

    def overlapping(self, region: Region) -> list[Replica]:
        for replica in self._unindexed:
            if replica.region not in self._at:
                self._index.add(replica.region)
            self._at.setdefault(replica.region, []).append(replica)
        self._unindexed.clear()
        return [replica for found in self._index.overlapping(region) for replica in self._at[found]]

    def newer_than_host(self, region: Region) -> list[Replica]:
        """The replicas that must be downloaded before the host's bytes in `region` are valid."""
        if not self._dirty:
            return []
        return [replica for replica in self.overlapping(region) if replica.dirty]

    def add(self, replica: Replica, view: NDArray[Any], dirty: bool) -> None:
        """Lists a replica, which holds its block from now on."""
        replica.attach(view, dirty, self._deaths.append)
        self._list(replica)

    def restore(self, replica: Replica, owner: object) -> None:
        """Lists again a replica that was removed for a write which then didn't happen."""
        if replica.watch() is not None:
            replica.owners = {owner}  # the others may have left meanwhile
            self._list(replica)

    def remove(self, replica: Replica) -> None:
        if not replica.listed:
            return
        replica.listed = False
        del self._on[replica.block.pool][replica.layout]
        del self._watched[id(replica.watch)]
        self._dirty.discard(replica)
        for owner in replica.owners:
            del self._owned[owner][replica]
        if replica in self._unindexed:
            del self._unindexed[replica]
        else:
            self._at[replica.region].remove(replica)
            if not self._at[replica.region]:
                del self._at[replica.region]
                self._index.remove(replica.region)
        replica.block.let_go()

    def mark_dirty(self, replica: Replica, view: NDArray[Any]) -> None:
        del self._watched[id(replica.watch)]
        replica.attach(view, True, self._deaths.append)
        self._watched[id(replica.watch)] = replica
        self._dirty.add(replica)

    def mark_clean(self, replica: Replica) -> None:
        replica.mark_clean()
        self._dirty.discard(replica)

    def own(self, replica: Replica, owner: object) -> None:
        replica.owners.add(owner)
        self._owned[owner][replica] = None

    def owned_by(self, owner: object) -> list[Replica]:
        return list(self._owned.get(owner, ()))

    def disown(self, owner: object) -> None:
        """Drops the replicas that have no other owner, dirty or not."""
        for replica in self._owned.pop(owner, ()):
            replica.owners.remove(owner)
            if not replica.owners:
                self.remove(replica)

    def _list(self, replica: Replica) -> None:
        replica.listed = True
        replica.block.hold()
        self._on[replica.block.pool][replica.layout] = replica
        self._watched[id(replica.watch)] = replica
        self._unindexed[replica] = None
        for owner in replica.owners:
            self._owned[owner][replica] = None
        if replica.dirty:
            self._dirty.add(replica)
