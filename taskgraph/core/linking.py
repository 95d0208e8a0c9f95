"""The loops of planning: edges into successor lists, and tasks into routes. Python allocates every array."""

from taskgraph.core.jit import compiled, entry, inlined
from taskgraph.core.pointers import address_of
from taskgraph.core.state import LANE_JOIN, TO_LANE, TO_QUEUE, TO_WORKERS, Program
from taskgraph.core.structs import Array, Byte, Int32, Struct

_MOST_SORTED = 16  # successors


class Group(Struct):
    """The tasks of one `add_many`. Its edges are counted from its first task."""

    size: int
    entry: int  # the join that stands for the group, where it has Tasks for operands
    edge_count: int
    before: Array[Int32]
    after: Array[Int32]


class Links(Struct):
    size: int  # tasks and joins
    call_count: int
    operand_bounds: Array[Int32]
    operands: Array[Int32]
    groups: Array[Group]  # by call; null unless the call is an add_many
    edge_count: int
    before: Array[Int32]
    after: Array[Int32]

    # Results, zeroed beforehand.
    call_of: Array[Int32]
    first_of_group: Array[Int32]
    consumers: Array[Int32]
    in_degrees: Array[Int32]
    successor_bounds: Array[Int32]  # size + 1
    successors: Array[Int32]


@inlined
def _visit_edge(links: Links, before: int, after: int, counting: bool) -> None:
    if counting:
        links.successor_bounds[before] += 1
        links.in_degrees[after] += 1
    else:
        links.successor_bounds[before] -= 1
        links.successors[links.successor_bounds[before]] = after


@compiled
def _visit_listed_edges(
    links: Links, before: Array[Int32], after: Array[Int32], count: int, first: int, counting: bool
) -> bool:
    backward = False
    for edge in range(count - 1, -1, -1):
        _visit_edge(links, first + before[edge], first + after[edge], counting)
        backward |= before[edge] >= after[edge]
    return backward


@compiled
def _visit_edges(links: Links, task_count: int, counting: bool) -> bool:
    """Last first, since lists are filled from their ends. Returns whether any edge points back."""
    backward = _visit_listed_edges(links, links.before, links.after, links.edge_count, 0, counting)
    task = task_count
    for call in range(links.call_count - 1, -1, -1):
        group = links.groups[call]
        grouped = address_of(group) != 0
        size = group.size if grouped else 1
        task -= size
        if grouped:
            backward |= _visit_listed_edges(links, group.before, group.after, group.edge_count, task, counting)
        for position in range(links.operand_bounds[call], links.operand_bounds[call + 1]):
            source = links.operands[position]
            if source >= 0:
                _visit_edge(links, source, group.entry if grouped else task, counting)
                if counting:
                    links.consumers[source] += size
    return backward


@compiled
def _sort_successors(links: Links) -> None:
    """A worker goes on to a task's first successor. If that is the lowest-numbered one, the worker moves through every
    array in order: along the rows of a grid, where going down a column would miss the cache at each task."""
    successors = links.successors
    for task in range(links.size):
        first, end = links.successor_bounds[task], links.successor_bounds[task + 1]
        for position in range(first + 1, end if end - first <= _MOST_SORTED else 0):
            successor, place = successors[position], position
            while place > first and successors[place - 1] > successor:
                successors[place] = successors[place - 1]
                place -= 1
            successors[place] = successor


@entry
def link(links: Links) -> bool:
    """Returns whether there may be a cycle."""
    task = 0
    for call in range(links.call_count):
        size = links.groups[call].size if address_of(links.groups[call]) != 0 else 0
        links.first_of_group[call] = task if size > 0 else -1
        for _ in range(size if size > 0 else 1):
            links.call_of[task] = call
            task += 1
    _visit_edges(links, task, True)
    for position in range(links.size):
        links.successor_bounds[position + 1] += links.successor_bounds[position]
    may_be_cyclic = _visit_edges(links, task, False)
    if links.edge_count > 0 or task > links.call_count:  # the edges of operands alone are in order already
        _sort_successors(links)
    return may_be_cyclic


@entry
def sort_topologically(links: Links, waiting: Array[Int32], order: Array[Int32]) -> int:
    """Kahn's algorithm, on a copy of the in-degrees. Returns how many tasks are not on or behind a cycle."""
    count = 0
    for task in range(links.size):
        if waiting[task] == 0:
            order[count] = task
            count += 1
    done = 0
    while done < count:
        task = order[done]
        done += 1
        for position in range(links.successor_bounds[task], links.successor_bounds[task + 1]):
            successor = links.successors[position]
            waiting[successor] -= 1
            if waiting[successor] == 0:
                order[count] = successor
                count += 1
    return count


@compiled
def _list_roots(program: Program, links: Links, count: int, lowest_route: int, highest_route: int) -> int:
    for task in range(links.size):
        if links.in_degrees[task] == 0 and lowest_route <= program.routes[task] <= highest_route:
            program.roots[count] = task
            count += 1
    return count


@entry
def route(program: Program, links: Links, task_count: int, kind_of_call: Array[Byte]) -> None:
    """Fills in the tasks' kinds, routes and roots. `routes` comes in with each device queue's number from 1, or 0."""
    for task in range(links.size):
        if task < task_count:
            program.kinds[task] = kind_of_call[links.call_of[task]]
        if program.routes[task] != 0:
            program.routes[task] += TO_QUEUE - 1
        else:
            program.routes[task] = TO_LANE if program.ranked != 0 or program.kinds[task] >= LANE_JOIN else TO_WORKERS
    program.worker_roots_end = _list_roots(program, links, 0, TO_WORKERS, TO_WORKERS)
    program.lane_roots_end = _list_roots(program, links, program.worker_roots_end, TO_LANE, TO_LANE)
    program.roots_end = _list_roots(program, links, program.lane_roots_end, TO_QUEUE, 255)
