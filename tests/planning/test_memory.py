"""The order that saves memory, against Dask's threaded scheduler on the same graphs."""

import random
import weakref

import dask
import numpy as np
import pytest

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from taskgraph.planning.memory_order import frugal_places
from taskgraph.planning.plan import plan_of
from tests.helpers import cpu, nothing

N = 64


class Meter:
    """Counts the large values that are alive."""

    class Chunk:
        pass

    def __init__(self):
        self.live, self.peak = weakref.WeakSet(), 0

    def large(self, *_):
        self.live.add(chunk := self.Chunk())
        self.peak = max(self.peak, len(self.live))
        return chunk

    def small(self, *_):
        return 0


# A shape is a dict from each task's key to its kind of value and the keys that it takes.


def leaves(shape, name, *shared):
    shape |= {(name, i): ("large", shared) for i in range(N)}
    return [(name, i) for i in range(N)]


def mapped(shape, name, kind, operands):
    shape |= {(name, i): (kind, tuple(each)) for i, each in enumerate(operands)}
    return [(name, i) for i in range(len(operands))]


def reduced(shape, name, level, ways=2):
    while len(level) > 1:
        level = mapped(shape, (name, len(level)), "large", [level[i : i + ways] for i in range(0, len(level), ways)])


def folded(shape, items):
    total = items[0]
    for i, item in enumerate(items[1:]):
        shape["fold", i], total = ("large", (total, item)), ("fold", i)


def halos(items):
    return [items[max(i - 1, 0) : i + 2] for i in range(len(items))]


def pairs_then_sum(s):
    mapped(s, "sum", "small", [mapped(s, "dot", "small", list(zip(leaves(s, "a"), leaves(s, "b"), strict=True)))])


def pairs_stored(s):
    mapped(s, "store", "small", list(zip(leaves(s, "a"), leaves(s, "b"), strict=True)))


def pairs_behind_listings(s):
    s["first"] = s["second"] = "small", ()
    joined = mapped(s, "add", "large", list(zip(leaves(s, "a", "first"), leaves(s, "b", "second"), strict=True)))
    reduced(s, "tree", joined)


def two_readers_zipped(s):
    for name in "ab":
        s |= {(name, i): ("large", ((name, i - 1),) if i else ()) for i in range(N)}
    mapped(s, "store", "small", [[("a", i), ("b", i)] for i in range(N)])


def tree(s):
    reduced(s, "tree", leaves(s, "a"))


def two_trees_on_one_load(s):
    loads = leaves(s, "a")
    for name in "min", "max":
        reduced(s, name, mapped(s, name, "large", [[load] for load in loads]), ways=4)


def shared_input_and_tree(s):
    s["weights"] = "large", ()
    reduced(s, "tree", mapped(s, "apply", "large", [("weights", load) for load in leaves(s, "a")]))


def shared_input_and_fold(s):
    s["weights"] = "large", ()
    folded(s, mapped(s, "apply", "large", [(load, "weights") for load in leaves(s, "a")]))


def halos_stored(s):
    mapped(s, "store", "small", halos(leaves(s, "a")))


def two_halo_steps_and_tree(s):
    reduced(s, "tree", mapped(s, "second", "large", halos(mapped(s, "first", "large", halos(leaves(s, "a"))))))


def halos_and_fold(s):
    folded(s, mapped(s, "blur", "large", halos(leaves(s, "a"))))


def square_halos(s):
    side = range(12)
    s |= {("a", i, j): ("large", ()) for i in side for j in side}
    near = [[("a", i + a, j + b) for a in (-1, 0, 1) for b in (-1, 0, 1)] for i in side for j in side]
    mapped(s, "store", "small", [[key for key in keys if key in s] for keys in near])


SHAPES = [
    pairs_then_sum,
    pairs_stored,
    pairs_behind_listings,
    two_readers_zipped,
    tree,
    two_trees_on_one_load,
    shared_input_and_tree,
    shared_input_and_fold,
    halos_stored,
    two_halo_steps_and_tree,
    halos_and_fold,
    square_halos,
]


def in_order(shape, how):
    keys = list(shape)
    if how == "reversed":
        keys.reverse()
    elif how != "as written":
        random.Random(how).shuffle(keys)
    done = {}
    while len(done) < len(keys):  # a layer at a time
        done |= dict.fromkeys([key for key in keys if key not in done and all(k in done for k in shape[key][1])])
    return list(done)


def peak_of_ours(shape, order, rt):
    meter, g, tasks = Meter(), tg.Graph(), {}
    for key in order:
        kind, operands = shape[key]
        tasks[key] = g.add(getattr(meter, kind), *[tasks[operand] for operand in operands])
    rt.run(g)
    return meter.peak


def peak_of_dask(shape):
    meter, names = Meter(), {key: f"task-{number:04}" for number, key in enumerate(shape)}
    graph = {names[key]: (getattr(meter, kind), *map(names.get, keys)) for key, (kind, keys) in shape.items()}
    taken = {key for _, keys in shape.values() for key in keys}
    dask.get(graph, [names[key] for key in shape if key not in taken])
    return meter.peak


@pytest.mark.parametrize("make", SHAPES, ids=lambda make: make.__name__)
def test_peak_live_values_are_within_twice_dasks_in_any_order_of_adding(make):
    make(shape := {})
    with cpu(1) as rt:
        peaks = [peak_of_ours(shape, in_order(shape, how), rt) for how in ("as written", "reversed", 1, 2, 3)]
    assert max(peaks) <= 2 * peak_of_dask(shape)
    assert max(peaks) < N  # Dask itself keeps a whole list in two of the shapes


def pairwise(load, join, **options):
    g = tg.Graph()
    firsts = [g.add(load, i, **options) for i in range(N)]
    seconds = [g.add(load, N + i) for i in range(N)]
    for pair in zip(firsts, seconds, strict=True):
        g.add(join, *pair)
    return g


def test_priority_wins():
    started = []
    with cpu(1) as rt:
        rt.run(pairwise(started.append, nothing, priority=1))
        assert started == list(range(2 * N))
        started.clear()
        g = pairwise(started.append, nothing)
        g.add(started.append, "urgent", priority=1)
        rt.run(g, repeat=2)
    assert started == ["urgent", *(i + half for i in range(N) for half in (0, N))] * 2


def test_a_frugal_graph_keeps_the_order_it_was_added_in():
    g = tg.Graph()
    g.add(nothing, *[g.add(nothing, g.add(nothing, i)) for i in range(N)])
    assert frugal_places(plan_of(g)) is None


def test_loads_for_a_device_come_in_pairs():
    live, counts = set(), []

    def load(i):
        live.add(i)
        counts.append(len(live))
        weakref.finalize(array := np.full(16, i, np.float32), live.discard, i)
        return array

    g = tg.Graph()
    firsts, seconds = ([g.add(load, half + i) for i in range(N)] for half in (0, N))
    sums = [g.add(tg.ops.add, *pair, on="npu") for pair in zip(firsts, seconds, strict=True)]
    with tg.Runtime(CPUExecutor(1), NPUExecutor()) as rt:
        assert rt.run(g)[sums[-1]][0] == 3 * N - 2
    assert max(counts) < N // 2


@pytest.mark.parametrize("seed", range(30))
def test_the_order_is_topological_for_any_graph(seed):
    rng, g, a = random.Random(seed), tg.Graph(), np.zeros(40)
    loads = [g.add(nothing) for _ in range(80)]
    tasks = [g.add(nothing, *pair) for pair in zip(loads[:40], loads[40:], strict=True)]
    for _ in range(rng.randrange(30)):
        start = rng.randrange(40)
        mark = rng.choice([tg.read, tg.update])(a[start : start + rng.choice([1, 40])])
        operands = rng.choices(tasks[-5:], k=rng.randrange(3))
        if rng.random() < 0.2:
            tasks += g.add_many(nothing, 3, mark, *operands)
        else:
            tasks.append(g.add(nothing, mark, *operands, after=rng.choices(tasks, k=rng.randrange(2))))
    plan = plan_of(g)
    places, (before, after) = np.array(frugal_places(plan)), plan.edges()
    assert sorted(places) == list(range(plan.size))
    assert (places[before] < places[after]).all()
