"""Turns the tasks' uses of data into edges.

Two uses conflict when their data overlap and at least one writes. The later task then waits for the earlier, directly
or through others, and no task waits without such a reason. The exception is an unbroken series of accumulations into
the same data: they share a lock instead.

`neighbours` says in advance which groups of data each datum overlaps. Each group keeps a log of its uses and one of
its writes, as row numbers. A use waits for the entries in the logs it watches that are newer than the last write of
its own datum, since that write already waited for the older ones. When a second task needs the same long stretch of
a log, a *join* node, which does nothing, stands for the stretch: n writers and m readers take n + m edges, not n * m.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from taskgraph.access import Access
from taskgraph.planning.neighbours import Neighbours

_FEW = 4  # this many edges are cheaper than a join
_ACCUMULATE = int(Access.ACCUMULATE)


class Inferred(NamedTuple):
    before: "array[int]"
    after: "array[int]"
    joins: int  # how many join nodes the edges mention, numbered from `first_join`
    locks: dict[int, list[int]]  # for each node, in ascending order; locks are numbered from 0


def infer(nodes: Sequence[int], targets: Sequence[object], accesses: Sequence[int], first_join: int) -> Inferred:
    """The columns have a row for each use, sorted by node. Every node is below `first_join`.

    A target is an array, a `Part`, a byte buffer, or any other object, which counts by identity.
    """
    if not any(accesses):
        return Inferred(array("i"), array("i"), 0, {})
    return _Inference(nodes, Neighbours(targets, accesses), first_join).run(accesses)


class _Series:
    """Accumulations into one datum, with no other use of its bytes in between."""

    __slots__ = ("first", "last", "waits_for")

    def __init__(self, row: int, waits_for: list[int]) -> None:
        self.first = self.last = row
        self.waits_for = waits_for


class _Inference:
    def __init__(self, nodes: Sequence[int], neighbours: Neighbours, first_join: int) -> None:
        self.nodes, self.neighbours, self.first_join = nodes, neighbours, first_join
        self.before: list[int] = []
        self.after: list[int] = []
        self.linked = [-1] * first_join  # each node's latest successor, which filters out repeated edges
        # Logs are made on first use, and a group's writes come `groups` places after its uses.
        self.logs: list[list[int] | None] = [None] * (2 * neighbours.groups)
        self.summaries: dict[int, tuple[int, int]] = {}  # by log: a join (or -1), and the last row it stands for
        self.last_write = [-1] * neighbours.count  # for a series, its first row
        self.series: dict[int, _Series] = {}
        self.lock_of: dict[int, int] = {}
        self.locks: dict[int, list[int]] = {}

    def run(self, accesses: Sequence[int]) -> Inferred:
        nodes, neighbours, logs, last_write = self.nodes, self.neighbours, self.logs, self.last_write
        before, after, linked, watches = self.before, self.after, self.linked, neighbours.watches
        if _ACCUMULATE in accesses:
            for datum, access in zip(neighbours.data, accesses, strict=True):
                if access == _ACCUMULATE and datum >= 0 and not watches[datum]:
                    watches[datum] = neighbours.member_of[datum] = neighbours.replaces[datum] = (datum,)

        current = own_rows = -1
        for row, (node, datum, access) in enumerate(zip(nodes, neighbours.data, accesses, strict=True)):
            if node != current:
                current, own_rows = node, row
                linked[node] = node
            if datum < 0:
                continue
            if watches[datum]:
                if access == _ACCUMULATE:
                    self._accumulate(row, own_rows, datum)
                else:
                    self._link(self._conflicts(own_rows, datum, access), node)
                    self._record(row, datum, access, replace=access)
                continue

            # The usual case, inline: the datum overlaps no other, so its log is just its readers since the last write.
            written, readers = last_write[datum], logs[datum]
            if access:
                last_write[datum] = row
                if readers:
                    self._link([nodes[reader] for reader in readers], node)
                    readers.clear()
                    continue
            elif readers is None:
                logs[datum] = [row]
            else:
                readers.append(row)
            if written >= 0:
                writer = nodes[written]
                if linked[writer] != node:
                    linked[writer] = node
                    before.append(writer)
                    after.append(node)

        locks = {node: sorted(set(held)) for node, held in self.locks.items()}
        return Inferred(array("i", before), array("i", after), len(linked) - self.first_join, locks)

    def _link(self, sources: list[int], node: int) -> None:
        linked = self.linked
        for source in sources:
            if linked[source] != node and source != node:
                linked[source] = node
                self.before.append(source)
                self.after.append(node)

    def _join(self, sources: list[int]) -> int:
        join = len(self.linked)
        self.linked.append(-1)
        distinct = dict.fromkeys(sources)
        self.before += distinct
        self.after += [join] * len(distinct)
        return join

    def _conflicts(self, own_rows: int, datum: int, access: int) -> list[int]:
        """The nodes that a use must wait for. Rows from `own_rows` on are the same task's."""
        nodes, logs, written = self.nodes, self.logs, self.last_write[datum]
        offset = 0 if access else self.neighbours.groups
        found: list[int] = []
        for group in self.neighbours.watches[datum]:
            log = logs[group + offset]
            if log and (latest := log[-1]) > written:
                if latest < own_rows and (len(log) == 1 or log[-2] <= written):
                    found.append(nodes[latest])
                else:
                    found += self._stretch(group + offset, log, written, own_rows)
        # Whatever was found comes after the last write, unless both are in one series.
        if 0 <= written < own_rows and (not found or datum in self.series):
            found.append(nodes[written])
        return found

    def _stretch(self, key: int, log: list[int], since: int, until: int) -> list[int]:
        """A few nodes that stand for the log's rows between `since` and `until`, and perhaps for earlier ones."""
        nodes, begin, end = self.nodes, bisect_right(log, since), bisect_left(log, until)
        if end - begin <= _FEW:
            return [nodes[row] for row in log[begin:end]]
        if key not in self.summaries:
            self.summaries[key] = -1, -1
            return [nodes[row] for row in log[begin:end]]
        join, reach = self.summaries[key]
        sources = [nodes[row] for row in log[bisect_right(log, reach) : end]]
        if join >= 0:
            sources.append(join)
        if len(sources) > 2:
            sources = [self._join(sources)]
            self.summaries[key] = sources[0], log[end - 1]
        return sources

    def _record(self, row: int, datum: int, access: int, replace: int) -> None:
        neighbours, logs = self.neighbours, self.logs
        groups = neighbours.groups
        if replace:
            self.last_write[datum] = row
            if self.series:
                self.series.pop(datum, None)
            for group in neighbours.replaces[datum]:
                logs[group] = logs[group + groups] = None
                if self.summaries:
                    self.summaries.pop(group, None)
                    self.summaries.pop(group + groups, None)
        for group in neighbours.member_of[datum]:
            log = logs[group]
            if log is None:
                logs[group] = [row]
            else:
                log.append(row)
            if access:
                log = logs[group + groups]
                if log is None:
                    logs[group + groups] = [row]
                else:
                    log.append(row)

    def _accumulate(self, row: int, own_rows: int, datum: int) -> None:
        node, series = self.nodes[row], self.series.get(datum)
        latest = max((log[-1] for group in self.neighbours.watches[datum] if (log := self.logs[group])), default=-1)
        if series is None or latest != series.last:
            waits_for = self._conflicts(own_rows, datum, _ACCUMULATE)
            self._link(waits_for, node)
            self._record(row, datum, _ACCUMULATE, replace=True)
            if latest < own_rows:  # a task that also uses these bytes in another way commutes with nothing
                self.series[datum] = _Series(row, waits_for)
        elif latest < own_rows:
            lock = self.lock_of.setdefault(datum, len(self.lock_of))
            if series.last == series.first:
                self.locks.setdefault(self.nodes[series.first], []).append(lock)
                if len(series.waits_for) > _FEW:
                    series.waits_for = [self._join(series.waits_for)]
            self.locks.setdefault(node, []).append(lock)
            self._link(series.waits_for, node)
            self._record(row, datum, _ACCUMULATE, replace=False)
            series.last = row
