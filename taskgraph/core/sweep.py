"""The loop of inference: one pass over the uses of data, which writes down edges. `inference.conflicts` has the rules.

It is plain Python on flat arrays, so one text serves twice. A small graph runs it as it stands, on an object with the
fields of `Sweep`, and loads nothing; a large one runs it compiled. Python allocates every array.
"""

import functools
from collections.abc import Callable

from taskgraph.core.structs import Array, Int32, Struct

FEW = 4  # this many edges are cheaper than a join
ACCUMULATE = 3  # as in Access
NEVER_ASKED = -2


class Sweep(Struct):
    # By row: the uses, sorted by node.
    rows: int
    nodes: Array[Int32]
    data: Array[Int32]  # -1 for none
    accesses: Array[Int32]
    locks: Array[Int32]  # a result: the first row of its series of accumulations, or -1 if it is in none

    # By datum. The first three are places in `lists`, where a list of groups ends at -1; the list at 0 is empty.
    lists: Array[Int32]
    watches: Array[Int32]
    member_of: Array[Int32]
    replaces: Array[Int32]
    last_write: Array[Int32]  # a row, or -1; for a series of accumulations, its first
    series_last: Array[Int32]  # the last row of the series that is open, or -1
    series_begin: Array[Int32]  # what the series waits for, as a stretch of `found`
    series_end: Array[Int32]

    # By log: one for each group's uses, then one for each group's writes.
    groups: int
    newest: Array[Int32]  # an entry, or 0
    summary: Array[Int32]  # a join, -1, or NEVER_ASKED
    summary_reach: Array[Int32]  # the last row that the join stands for

    # Each of the rest has `capacity` places, and those by node have one more for each task.
    capacity: int
    entry_row: Array[Int32]
    entry_before: Array[Int32]  # the next older entry of its log, or 0
    found: Array[Int32]  # a stack of nodes to wait for
    before: Array[Int32]
    after: Array[Int32]
    linked: Array[Int32]  # by node: the last task made to wait for it
    joined: Array[Int32]  # by node: the last join made to wait for it

    row: int
    own_rows: int  # rows from here on belong to the current task
    last_entry: int
    found_count: int
    edge_count: int
    node_count: int


def _link(s: Sweep, source: int, node: int) -> None:
    if source != node and s.linked[source] != node:
        s.linked[source] = node
        s.before[s.edge_count] = source
        s.after[s.edge_count] = node
        s.edge_count += 1


def _join(s: Sweep, begin: int, end: int) -> None:
    """Puts in `found[begin]` a new join that stands for `found[begin:end]`."""
    join = s.node_count
    s.node_count += 1
    for place in range(begin, end):
        source = s.found[place]
        if s.joined[source] != join:
            s.joined[source] = join
            s.before[s.edge_count] = source
            s.after[s.edge_count] = join
            s.edge_count += 1
    s.found[begin] = join


def _log(s: Sweep, log: int) -> None:
    """A task has one entry in a log, however many of its rows belong there."""
    newest = s.newest[log]
    if newest == 0 or s.entry_row[newest] < s.own_rows:
        s.last_entry += 1
        s.entry_before[s.last_entry] = newest
        s.newest[log] = newest = s.last_entry
    s.entry_row[newest] = s.row


def _find_entries(s: Sweep, entry: int, since: int, most: int) -> int:
    """Finds the nodes of the rows after `since`, from `entry` back. Returns how many, stopping at `most`."""
    count = 0
    while entry != 0 and s.entry_row[entry] > since and count < most:
        s.found[s.found_count + count] = s.nodes[s.entry_row[entry]]
        count += 1
        entry = s.entry_before[entry]
    return count


def _find_stretch(s: Sweep, log: int, since: int) -> None:
    """Finds a few nodes that stand for other tasks' rows in the log after `since`, and perhaps for earlier ones."""
    entry = s.newest[log]
    if s.entry_row[entry] >= s.own_rows:
        entry = s.entry_before[entry]
    begin, join = s.found_count, s.summary[log]
    count = _find_entries(s, entry, since, s.rows if join == NEVER_ASKED else FEW + 1)
    if count > FEW and join == NEVER_ASKED:
        s.summary[log] = s.summary_reach[log] = -1
    elif count > FEW:
        count = _find_entries(s, entry, s.summary_reach[log], s.rows)
        if join >= 0:
            s.found[begin + count] = join
            count += 1
        if count > 2:
            _join(s, begin, begin + count)
            s.summary[log], s.summary_reach[log], count = s.found[begin], s.entry_row[entry], 1
    s.found_count += count


def _find_conflicts(s: Sweep, datum: int, access: int) -> None:
    begin, written, place = s.found_count, s.last_write[datum], s.watches[datum]
    while s.lists[place] >= 0:
        log = s.lists[place] + (0 if access else s.groups)
        if s.newest[log] != 0 and s.entry_row[s.newest[log]] > written:
            _find_stretch(s, log, written)
        place += 1
    # Whatever was found comes after the last write, unless both are in one series.
    if 0 <= written < s.own_rows and (s.found_count == begin or s.series_last[datum] >= 0):
        s.found[s.found_count] = s.nodes[written]
        s.found_count += 1


def _record(s: Sweep, datum: int, access: int) -> None:
    place = s.member_of[datum]
    while s.lists[place] >= 0:
        _log(s, s.lists[place])
        if access:
            _log(s, s.lists[place] + s.groups)
        place += 1


def _use(s: Sweep, datum: int, access: int) -> None:
    """Leaves on the stack what the use waited for."""
    begin = s.found_count
    _find_conflicts(s, datum, access)
    for place in range(begin, s.found_count):
        _link(s, s.found[place], s.nodes[s.row])
    if access:
        s.last_write[datum], s.series_last[datum] = s.row, -1
        place = s.replaces[datum]
        while s.lists[place] >= 0:
            log = s.lists[place]
            s.newest[log] = s.newest[log + s.groups] = 0
            s.summary[log] = s.summary[log + s.groups] = NEVER_ASKED
            place += 1
    _record(s, datum, access)


def _accumulate(s: Sweep, datum: int, access: int) -> None:
    """A series is the accumulations into one datum with no other use of its bytes in between."""
    latest, place = -1, s.watches[datum]
    while s.lists[place] >= 0:
        newest = s.newest[s.lists[place]]
        if newest != 0 and s.entry_row[newest] > latest:
            latest = s.entry_row[newest]
        place += 1
    if latest < 0 or latest != s.series_last[datum]:
        s.series_begin[datum] = s.found_count
        _use(s, datum, access)
        s.series_end[datum] = s.found_count
        if latest < s.own_rows:  # a task that also uses these bytes in another way commutes with nothing
            s.series_last[datum] = s.row
    elif latest < s.own_rows:
        begin = s.series_begin[datum]
        if s.series_end[datum] - begin > FEW:
            _join(s, begin, s.series_end[datum])
            s.series_end[datum] = begin + 1
        for place in range(begin, s.series_end[datum]):
            _link(s, s.found[place], s.nodes[s.row])
        s.locks[s.last_write[datum]] = s.locks[s.row] = s.last_write[datum]
        s.series_last[datum] = s.row
        _record(s, datum, access)


def _use_alone(s: Sweep, datum: int, access: int) -> None:
    """The usual case: the datum overlaps no other, so its log is just its readers since the last write."""
    node, written, reader = s.nodes[s.row], s.last_write[datum], s.newest[datum]
    if written >= 0 and (access == 0 or reader == 0):
        _link(s, s.nodes[written], node)
    if access == 0:
        _log(s, datum)
        return
    s.last_write[datum], s.newest[datum] = s.row, 0
    while reader != 0:
        _link(s, s.nodes[s.entry_row[reader]], node)
        reader = s.entry_before[reader]


def sweep(s: Sweep) -> bool:
    """Goes on from `s.row`. Returns False where it needs more capacity to go further."""
    while s.row < s.rows:
        row = s.row
        # One use finds each entry at most once, and adds two entries or edges for each group. A join has an edge.
        most_added = s.last_entry + 2 * s.groups + 2
        if s.last_entry + s.found_count + s.edge_count + most_added > s.capacity:
            return False
        if s.nodes[row] != s.nodes[s.own_rows]:
            s.own_rows = row
        datum, access, kept = s.data[row], s.accesses[row], s.found_count
        if datum < 0:
            pass
        elif s.watches[datum] == 0:
            _use_alone(s, datum, access)
        elif access == ACCUMULATE:
            _accumulate(s, datum, access)
        else:
            _use(s, datum, access)
            s.found_count = kept
        s.row = row + 1
    return True


@functools.cache
def compiled_sweep() -> Callable[[int], bool]:
    """Takes the address of a `Sweep`."""
    from numba.core.compiler_lock import global_compiler_lock

    from taskgraph.compiling import jit_callee
    from taskgraph.core.jit import entry

    callees = _link, _join, _log, _find_entries, _find_stretch, _find_conflicts, _record, _use, _accumulate, _use_alone
    with global_compiler_lock:  # several threads may be planning their first large graphs
        for callee in callees:
            jit_callee(callee)
        return entry(sweep)
