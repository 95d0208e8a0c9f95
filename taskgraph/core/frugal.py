"""An order of a graph's tasks that keeps few values alive. `planning.memory_order` decides whether a run follows it.

The order is grown one task at a time, by three rules:

1. A task that has just become ready goes at once if it makes no value that anything takes, or does its share towards
   freeing one: all of a last use, or a third each of three values that have three uses left.
2. Otherwise, work towards freeing the live value that is cheapest to free: take one of its consumers, walk down through
   what that still waits for, and run the ready task at the bottom. The walk tries the deepest predecessor first, so
   that nothing is loaded only to wait for a long chain.
3. With nothing alive, walk down from the task with no successor that has least beneath it: a corner, in a grid.

A value's cost is the number of tasks beneath its consumers, counted along every path, times the number of its
consumers. That product puts last a value that many tasks share: freeing it would gain one place, at the price of all
that they make. For `sum(dot(a0, b0), dot(a1, b1))`, rule 3 finds a0, rule 2 finds b0, and rule 1 runs their dot before
a1 is loaded.

Tiles with halos do better if every cost is 0. Then the oldest value goes first, and the live ones form a thin front
that crosses the grid, where the cheapest would run round its whole border first.

The aim is that of Dask's `order`. Python allocates every array, zeroed.
"""

from taskgraph.core.jit import compiled, entry, inlined
from taskgraph.core.linking import Links
from taskgraph.core.structs import Array, Int32, Struct

LEVELS = 64  # live values are also counted by their depth in the graph, modulo this
_MOST_WORK = 1e100  # paths can double at every level
_STEPS_PER_EDGE = 16  # of all the walks together, which keeps the time linear
_ENOUGH_FREED = 0.6  # under the share of a corner tile, and over that of one of two consumers
_TAKEN = -1


class Trial(Struct):
    """One pass over a graph with no cycle, as if on one worker. Arrays are by node unless they say otherwise."""

    links: Links
    task_count: int
    depths: Array[Int32]  # from `follow_usual_order`
    waiting: Array[Int32]  # a copy of the in-degrees
    uses: Array[Int32]  # a copy of the consumers
    stack: Array[Int32]
    live: Array[Int32]  # by level, and then for all levels together
    peaks: Array[Int32]  # likewise
    gathered: Array[Int32]  # likewise: the most that one task freed, which no order could have kept apart

    # The rest is for `survey` and `find_order`.
    oldest_first: int
    sinks: Array[Int32]  # the nodes with no successor, the cheapest first
    sequence: Array[Int32]  # the nodes, as `follow_usual_order` took them
    places: Array[Int32]  # the result
    costs: Array[float]  # the tasks beneath a node; once it is taken, the cost of freeing it
    deepest: Array[Int32]  # a predecessor
    predecessors: Array[Int32]  # by edge
    next_predecessor: Array[Int32]  # those before this place in `predecessors` are taken
    successors_taken: Array[Int32]
    heap: Array[Int32]  # taken nodes that may have a successor left, the cheapest first
    heap_size: int
    taken: int


@inlined
def _count(trial: Trial, task: int, change: int) -> None:
    level = trial.depths[task] & (LEVELS - 1)
    trial.live[level] += change
    trial.live[LEVELS] += change
    if trial.live[level] > trial.peaks[level]:
        trial.peaks[level] = trial.live[level]
    if trial.live[LEVELS] > trial.peaks[LEVELS]:
        trial.peaks[LEVELS] = trial.live[LEVELS]


@inlined
def _run(trial: Trial, node: int) -> None:
    links = trial.links
    if node >= trial.task_count:
        return
    if links.consumers[node] > 0:
        _count(trial, node, 1)
    call, freed, level = links.call_of[node], 0, 0
    for position in range(links.operand_bounds[call], links.operand_bounds[call + 1]):
        source = links.operands[position]
        if source >= 0:
            trial.uses[source] -= 1
            if trial.uses[source] == 0:
                _count(trial, source, -1)
                freed, level = freed + 1, trial.depths[source] & (LEVELS - 1)
    if freed > trial.gathered[level]:  # the last value's level stands for them all
        trial.gathered[level] = freed
    if freed > trial.gathered[LEVELS]:
        trial.gathered[LEVELS] = freed


@entry
def follow_usual_order(trial: Trial) -> int:
    """The lane's: the newest ready task first, and then the next root. Returns the most values that were alive at any
    one level, beyond those that had to be."""
    links, taken = trial.links, 0
    for root in range(links.size):
        height = 0
        if links.in_degrees[root] == 0:
            trial.stack[0], height = root, 1
        while height > 0:
            height -= 1
            node = trial.stack[height]
            trial.sequence[taken] = node
            taken += 1
            _run(trial, node)
            for position in range(links.successor_bounds[node + 1] - 1, links.successor_bounds[node] - 1, -1):
                successor = links.successors[position]
                if trial.depths[successor] <= trial.depths[node]:
                    trial.depths[successor] = trial.depths[node] + 1
                trial.waiting[successor] -= 1
                if trial.waiting[successor] == 0:
                    trial.stack[height] = successor
                    height += 1
    most = 0
    for level in range(LEVELS):
        if trial.peaks[level] - trial.gathered[level] > most:
            most = trial.peaks[level] - trial.gathered[level]
    return most


@entry
def survey(trial: Trial) -> None:
    """Fills in `costs` and what the walks need."""
    links, end = trial.links, 0
    for node in range(links.size):
        end += links.in_degrees[node]
        trial.next_predecessor[node] = end
    for node in range(links.size - 1, -1, -1):
        for position in range(links.successor_bounds[node], links.successor_bounds[node + 1]):
            successor = links.successors[position]
            trial.next_predecessor[successor] -= 1
            trial.predecessors[trial.next_predecessor[successor]] = node
            if trial.depths[node] + 1 == trial.depths[successor]:
                trial.deepest[successor] = node
    for place in range(links.size):
        node = trial.sequence[place]
        work = trial.costs[node] + 1.0
        trial.costs[node] = work = work if work < _MOST_WORK else _MOST_WORK
        for position in range(links.successor_bounds[node], links.successor_bounds[node + 1]):
            trial.costs[links.successors[position]] += work
        if node < trial.task_count:  # of equally deep operands, the first: it doesn't depend on the order of adding
            call = links.call_of[node]
            for position in range(links.operand_bounds[call + 1] - 1, links.operand_bounds[call] - 1, -1):
                source = links.operands[position]
                if source >= 0 and trial.depths[source] + 1 == trial.depths[node]:
                    trial.deepest[node] = source


@inlined
def _is_cheaper(trial: Trial, a: int, b: int) -> bool:
    return trial.costs[a] < trial.costs[b] or (trial.costs[a] == trial.costs[b] and trial.places[a] < trial.places[b])


@inlined
def _push(trial: Trial, node: int) -> None:
    child = trial.heap_size
    trial.heap_size += 1
    while child > 0 and _is_cheaper(trial, node, trial.heap[(child - 1) >> 1]):
        trial.heap[child] = trial.heap[(child - 1) >> 1]
        child = (child - 1) >> 1
    trial.heap[child] = node


@inlined
def _pop(trial: Trial) -> None:
    trial.heap_size -= 1
    node, parent, child = trial.heap[trial.heap_size], 0, 1
    while child < trial.heap_size:
        if child + 1 < trial.heap_size and _is_cheaper(trial, trial.heap[child + 1], trial.heap[child]):
            child += 1
        if not _is_cheaper(trial, trial.heap[child], node):
            break
        trial.heap[parent] = trial.heap[child]
        parent, child = child, 2 * child + 1
    trial.heap[parent] = node


@inlined
def _adds_no_value(trial: Trial, node: int) -> bool:
    links = trial.links
    if node >= trial.task_count:
        return True
    call, freed = links.call_of[node], 0.0
    for position in range(links.operand_bounds[call], links.operand_bounds[call + 1]):
        if links.operands[position] >= 0:
            freed += 1.0 / trial.uses[links.operands[position]]
    return freed > _ENOUGH_FREED or links.consumers[node] == 0


@compiled
def _take(trial: Trial, first: int) -> None:
    """Runs a ready node, and all that rule 1 then allows."""
    links = trial.links
    trial.stack[0], height = first, 1
    while height > 0:
        height -= 1
        node = trial.stack[height]
        trial.waiting[node], trial.places[node] = _TAKEN, trial.taken
        trial.taken += 1
        _run(trial, node)
        begin, end, work, left = links.successor_bounds[node], links.successor_bounds[node + 1], 0.0, 0
        for position in range(end - 1, begin - 1, -1):
            successor = links.successors[position]
            work += trial.costs[successor]
            trial.waiting[successor] -= 1
            if trial.waiting[successor] == 0 and _adds_no_value(trial, successor):
                trial.stack[height] = successor
                height += 1
            else:
                left += 1
        if left > 0:
            trial.costs[node] = 0.0 if trial.oldest_first != 0 else work * (end - begin)
            _push(trial, node)


@inlined
def _goal(trial: Trial) -> int:
    """A consumer of the cheapest live value, or -1."""
    links = trial.links
    while trial.heap_size > 0:
        node = trial.heap[0]
        position = links.successor_bounds[node] + trial.successors_taken[node]
        if position == links.successor_bounds[node + 1]:
            _pop(trial)
        elif trial.waiting[links.successors[position]] == _TAKEN:
            trial.successors_taken[node] += 1
        else:
            return links.successors[position]
    return -1


@inlined
def _awaited(trial: Trial, node: int) -> int:
    if trial.waiting[trial.deepest[node]] != _TAKEN:
        return trial.deepest[node]
    while trial.waiting[trial.predecessors[trial.next_predecessor[node]]] == _TAKEN:
        trial.next_predecessor[node] += 1
    return trial.predecessors[trial.next_predecessor[node]]


@entry
def find_order(trial: Trial) -> bool:
    """Returns False if it gave up, because the walks had grown too long."""
    links, sink = trial.links, 0
    steps = _STEPS_PER_EDGE * links.successor_bounds[links.size]
    while trial.taken < links.size:
        node = _goal(trial)
        if node < 0:
            while trial.waiting[trial.sinks[sink]] == _TAKEN:
                sink += 1
            node = trial.sinks[sink]
        while trial.waiting[node] > 0:
            node = _awaited(trial, node)
            steps -= 1
        if steps < 0:
            return False
        _take(trial, node)
    return True
