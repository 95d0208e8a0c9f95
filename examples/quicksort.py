"""Parallel quicksort. A task partitions its array, then continues as a graph that sorts both sides."""

import numpy as np

import taskgraph as tg

SMALL = 50_000  # below this, NumPy's own sort is one task


def quicksort(a):
    if a.size <= SMALL:
        a.sort()
        return None
    middle = a.size // 2
    a.partition(middle)
    g = tg.Graph()
    g.add(quicksort, tg.update(a[:middle]))  # the halves don't overlap, so they run in parallel
    return g.add(quicksort, tg.update(a[middle:]))  # this task ends when the whole of `g` does


data = np.random.default_rng(0).random(1_000_000)
expected = np.sort(data)

g = tg.Graph("quicksort")
g.add(quicksort, tg.update(data))
median = g.add(lambda a: a[a.size // 2], data)  # waits for every level of the recursion
run = tg.run(g)

np.testing.assert_array_equal(data, expected)
print(f"sorted {data.size:,} numbers; the median is {run[median]:.4f}")
