import array
import graphlib
import itertools
import random
from unittest import mock

import numpy as np
import pytest

from taskgraph import inference
from taskgraph.access import Access
from taskgraph.graph.parts import Part
from taskgraph.graph.regions import Region
from taskgraph.inference.conflicts import infer
from tests.graph.views import random_base, random_key, random_view, touched

READ, WRITE, UPDATE, ACCUMULATE = Access


def inferred(tasks):
    """Each task is a list of (target, access)."""
    rows = [(node, target, access) for node, uses in enumerate(tasks) for target, access in uses]
    results = []
    for compiled_from in (len(rows) + 1, 0):  # as Python first, which checks every index
        with mock.patch.object(inference.conflicts, "COMPILED_FROM", compiled_from):
            results.append(infer(*zip(*rows, strict=True), len(tasks)))
    assert results[0] == results[1]
    return results[0]


def closure(count, edges):
    """For each of the first `count` nodes, a bit set of those among them that it waits for. Raises on a cycle."""
    sources = {node: [] for node in range(count)}
    for before, after in edges:
        sources.setdefault(after, []).append(before)
    waits = {}
    for node in graphlib.TopologicalSorter(sources).static_order():
        waits[node] = 0
        for source in sources[node]:
            waits[node] |= waits[source] | 1 << source
    return [waits[node] & ((1 << count) - 1) for node in range(count)]


def order(tasks):
    result = inferred(tasks)
    edges = list(zip(result.before, result.after, strict=True))
    assert len(set(edges)) == len(edges)
    assert {node for edge in edges for node in edge if node >= len(tasks)} == {
        len(tasks) + join for join in range(result.joins)
    }
    return closure(len(tasks), edges), result.locks


def ordered(first, second):
    return order([[(first, UPDATE)], [(second, UPDATE)]])[0][1] == 1


def conflicts(tasks, elements):
    """Pairs of tasks that conflict, and pairs that only accumulate into the same region."""
    rows = [(node, target, elements(target), access) for node, uses in enumerate(tasks) for target, access in uses]
    hard, soft = set(), set()
    for (a, x, a_set, a_access), (b, y, b_set, b_access) in itertools.combinations(rows, 2):
        if a != b and (a_access or b_access) and not a_set.isdisjoint(b_set):
            commute = a_access == b_access == ACCUMULATE and Region.of(x) == Region.of(y)
            (soft if commute else hard).add((a, b))
    return hard, soft


def random_tasks(rng, targets, accesses, count):
    return [
        [(rng.choice(targets), rng.choice(accesses)) for _ in range(rng.choice([1, 1, 2, 3]))] for _ in range(count)
    ]


@pytest.mark.parametrize("seed", range(150))
def test_exactly_the_conflicting_tasks_are_ordered(seed):
    rng = random.Random(seed)
    bases = [random_base(rng) for _ in range(rng.choice([1, 1, 2]))]
    views = [random_view(rng, rng.choice(bases), wild=seed % 3 == 0) for _ in range(rng.choice([2, 6, 18, 60, 200]))]
    accesses = [READ] * rng.choice([1, 4, 30]) + [WRITE, UPDATE] + [ACCUMULATE] * rng.choice([0, 0, 2, 30])
    tasks = random_tasks(rng, views, accesses, 120)
    hard, soft = conflicts(tasks, touched)
    waits, locks = order(tasks)
    assert waits == closure(len(tasks), hard)
    for a, b in soft:
        assert waits[b] >> a & 1 or set(locks[a]) & set(locks[b])


@pytest.mark.parametrize("seed", range(40))
def test_phases_of_regular_views_are_ordered_exactly(seed):
    rng, a, n = random.Random(seed), np.zeros((24, 24), np.uint8), 24
    families = [
        list(a),
        list(a.T),
        [a[:i] for i in range(n)],
        [a[i:, i:] for i in range(n)],
        [a[i, :i] for i in range(n)],
        [a[i : i + 4, j : j + 4] for i in range(0, n, 4) for j in range(0, n, 4)],
        [a] * 12,
    ]
    tasks = []
    for _ in range(7):
        access = rng.choice([READ, READ, UPDATE, ACCUMULATE])
        tasks += [[(view, access)] for view in rng.choice(families)]
    assert order(tasks)[0] == closure(len(tasks), conflicts(tasks, touched)[0])


@pytest.mark.parametrize("seed", range(40))
def test_parts_that_conflict_in_an_array_are_ordered(seed):
    rng, value = random.Random(seed), np.arange(8**3).reshape(8, 8, 8)

    def key():
        return rng.choice(
            [random_key(rng, 8, [1, 1, 2, 3, -1])] * 6 + [-1, slice(-3, None), slice(2, -1), [0, 5], None]
        )

    def elements(part):
        piece = value
        for key in part.keys:
            piece = piece[key]
        return set(np.ravel(piece).tolist())

    parts = []
    while len(parts) < (10, 80)[seed % 2]:
        keys = rng.choice([(key(),), ((key(), key()),), (key(), key()), ((..., key()),), ((key(), ..., key()),)])
        try:
            elements(Part(0, keys))
        except IndexError:
            continue
        parts.append(Part(0, keys))
    tasks = random_tasks(rng, parts, [READ, READ, READ, UPDATE], 80)
    waits, _ = order(tasks)
    assert all(waits[b] >> a & 1 for a, b in conflicts(tasks, elements)[0])


S = np.s_


@pytest.mark.parametrize(
    ("first", "second", "overlap"),
    [
        ([S[:512]], [S[512:]], False),
        ([S[0:4, 4:8]], [S[0:4, 0:4]], False),
        ([S[0:4]], [S[4:8, 0]], False),
        ([0], [np.int64(1)], False),
        (["a"], ["b"], False),
        (["a", S[:4]], ["a", S[4:]], False),
        ([S[::2]], [S[1::2]], False),
        ([S[..., 0]], [S[..., 1]], False),
        ([], [0], True),
        ([S[:513]], [S[512:]], True),
        ([0], [-1], True),
        ([0], ["a"], True),
        ([0], [S[1:]], True),
        ([True], [False], True),
        ([[0]], [[1]], True),
        ([S[1:], 0], [S[:], 1], True),
        ([S["a":"b"]], [S["b":"c"]], True),
        ([S[..., 0]], [S[1, ...]], True),
        ([10**30], [S[10**30 :]], True),
    ],
)
def test_parts_overlap_unless_their_keys_prove_otherwise(first, second, overlap):
    assert ordered(Part(3, tuple(first)), Part(3, tuple(second))) == overlap
    assert not ordered(Part(3, tuple(first)), Part(4, tuple(second)))


def test_other_objects_count_by_identity():
    a, b = [], []
    assert ordered(a, a) and not ordered(a, b)


def test_byte_buffers_count_by_address():
    raw, numbers, empty = bytearray(16), array.array("i", range(4)), bytearray()
    assert ordered(raw, np.frombuffer(raw)) and ordered(numbers, memoryview(numbers)[1:]) and ordered(empty, empty)
    assert not ordered(memoryview(raw)[:8], memoryview(raw)[8:])
    raw.extend(b"no export is left to stop a resize")


def test_accumulations_share_a_lock_until_another_use():
    a = np.zeros(4)
    accesses = [WRITE, ACCUMULATE, ACCUMULATE, READ, ACCUMULATE]
    waits, locks = order([[(a[:], access)] for access in accesses])
    assert waits == [0, 0b1, 0b1, 0b111, 0b1111]
    assert locks == {1: [0], 2: [0]}


def tiles(a, n, halo=0):
    side = range(0, 2 * int(n**0.5), 2)
    return [a[np.s_[max(i - halo, 0) : i + 2 + halo, max(j - halo, 0) : j + 2 + halo]] for i in side for j in side]


def each(views, access):
    return [[(view, access)] for view in views]


class Value:
    def __getitem__(self, key):
        return Part(0, (key,))


PATTERNS = {
    "halos": lambda a, n: (each(tiles(a, n), WRITE) + each(tiles(a, n, 1), READ)) * 3,
    "rows then columns": lambda a, n: (each(a, UPDATE) + each(a.T, UPDATE)) * 2,
    "inner rows then columns": lambda a, n: each([a[0, 7:9], *a[1:, 1:-1]], UPDATE) + each(a[2:].T, READ),
    "written prefixes": lambda a, n: each([a[0, :i] for i in range(n)], UPDATE),
    "prefixes and a stride": lambda a, n: each([a[0, ::7]] + [a[0, :i] for i in range(n)], UPDATE),
    "read prefixes": lambda a, n: [[(a[:i], READ), (a[i], WRITE)] for i in range(n)] * 2,
    "triangles": lambda a, n: each([a[i, :i] for i in range(n)], WRITE) + each([a[i:, i] for i in range(n)], READ),
    "whole and pieces": lambda a, n: [task for row in a for task in ([(row, UPDATE)], [(a, READ)])],
    "accumulate": lambda a, n: each([a] * n, READ) + each([a] * n, ACCUMULATE) + each([a] * n, READ),
    "parts": lambda a, n: each(tiles(Value(), n), WRITE) + each([Part(0, ())] * n, READ),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_edges_grow_about_linearly(pattern):
    tasks = PATTERNS[pattern](np.empty((1024, 1024), np.uint8), 1024)
    assert 1000 < len(inferred(tasks).before) < 30 * len(tasks)  # a pair for each conflict would be hundreds a task
