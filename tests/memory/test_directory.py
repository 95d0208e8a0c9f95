import numpy as np
import pytest

from executors import NPUExecutor
from taskgraph.graph.regions import Region
from taskgraph.memory.directory import Directory
from taskgraph.memory.eviction import NEVER, victims
from taskgraph.memory.pool import Pool
from taskgraph.memory.replica import Replica, layout_of


@pytest.fixture
def pool():
    return Pool(NPUExecutor(memory=1000), 1000)


def listed(directory, pool, view, dirty=False):
    (block,) = pool.take([view.nbytes])
    replica = Replica(layout_of(view), Region.of(view), block)
    directory.add(replica, view, dirty)
    block.let_go()
    return replica


def test_a_pool_reuses_blocks_and_frees_spares_to_make_room(pool):
    (first,) = pool.take([600])
    first.let_go()
    assert pool.take([600]) == [first]
    first.let_go()
    pool.take([1000])
    assert (pool.used, pool.peak) == (1000, 1000)


def test_a_pool_gives_all_or_nothing(pool):
    with pytest.raises(MemoryError):
        pool.take([600, 600])
    assert pool.used == 0


def test_a_transpose_is_another_replica_of_the_same_bytes(pool):
    directory, a = Directory(), np.zeros((4, 4))
    replica = listed(directory, pool, a[:, :2], dirty=True)
    assert directory.find(pool, layout_of(a[:, :2])) is replica
    assert directory.find(pool, layout_of(a[:, :2].T)) is None
    assert directory.newer_than_host(Region.of(a.T[1])) == [replica]
    assert directory.newer_than_host(Region.of(a.T[2])) == []


def test_a_replica_goes_with_its_array(pool):
    directory, a = Directory(), np.zeros(10)
    replica = listed(directory, pool, a[8:2:-2], dirty=True)
    directory.reap()
    assert layout_of(replica.host_view()) == layout_of(a[8:2:-2])
    del a
    directory.reap()
    assert (len(directory), pool.used) == (0, 0)


def test_foreign_memory_is_remembered_until_it_is_written(pool):
    directory, memory = Directory(), bytearray(16)
    replica = listed(directory, pool, np.frombuffer(memory, np.uint8), dirty=True)
    directory.reap()
    replica.host_view()[3] = 9
    assert memory[3] == 9
    directory.mark_clean(replica)
    directory.reap()
    assert len(directory) == 0


def test_a_replica_stays_until_its_last_owner_leaves(pool):
    directory, a = Directory(), np.zeros(10)
    replica = listed(directory, pool, a)
    directory.own(replica, "first")
    directory.own(replica, "second")
    directory.disown("first")
    assert replica.listed
    directory.disown("second")
    assert (replica.listed, pool.used) == (False, 0)


def test_eviction_prefers_clean_then_old_and_spares_the_busy(pool):
    directory, rows = Directory(), np.zeros((5, 10))
    dirty, reused, old, busy, wanted = (listed(directory, pool, row, dirty=i == 0) for i, row in enumerate(rows))
    directory.find(pool, reused.layout)
    busy.block.hold()
    assert victims(directory.on(pool), 1, [wanted], lambda _: NEVER) == [old]
    assert victims(directory.on(pool), 999, [wanted], lambda _: NEVER) == [old, reused, dirty]
