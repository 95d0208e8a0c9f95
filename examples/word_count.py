"""Plain functions as tasks. A Task passed as an argument is an edge, and stands for its value."""

from collections import Counter

import taskgraph as tg

PAGES = ["one fish two fish", "red fish blue fish", "this one has a little star"]


def count(page):
    return Counter(page.split())


def merge(counts):
    return sum(counts, Counter())


g = tg.Graph("word count")
total = g.add(merge, [g.add(count, page) for page in PAGES])  # the counts may run at once; merge waits for all

commonest = tg.run(g)[total].most_common(2)
assert commonest == [("fish", 4), ("one", 2)]
print(commonest)
