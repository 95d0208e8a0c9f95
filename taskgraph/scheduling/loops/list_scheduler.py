"""List scheduling with insertion, the last step of every policy.

Among the tasks whose predecessors are placed, the highest by (priority, rank) goes next. It takes the gap, on any lane,
where its end plus its penalty on that device is least. Its copies are booked on the links as early as they fit.

With `eager`, ranks and costs play no part: tasks go in the order that they become ready, to whichever lane is free
first, and their copies start only then.
"""

import math
from typing import Any

from taskgraph.scheduling.loops.jit import inlined, loop
from taskgraph.scheduling.loops.timeline import clear, first_fit, occupy


@inlined
def _copy_seconds(devices: Any, source: int, target: int, nbytes: float) -> float:
    a, b = devices[source], devices[target]
    return max(a["latency"], b["latency"]) + nbytes * max(a["per_byte_out"], b["per_byte_in"])  # type: ignore[no-any-return]


@inlined
def _arrival(model: Any, state: Any, index: int, target: int, earliest: float, book: bool) -> float:
    """When an edge's data can be on `target`, if a new copy starts no sooner than `earliest`."""
    _, edges, _, devices, _, _ = model
    slots, copies, latest_copy, gaps, _, _ = state
    edge = edges[index]
    source, time = slots[edge["before"]]["device"], slots[edge["before"]]["end"]
    hub = devices[target]["hub"]
    copy = latest_copy[edge["item"]]
    while copy:
        if copies[copy]["target"] == target:
            return copies[copy]["end"]  # type: ignore[no-any-return]
        if copies[copy]["target"] == hub:
            source, time = hub, copies[copy]["end"]
        copy = copies[copy]["earlier"]

    time = max(time, earliest)
    while source != target:
        stop = hub if hub >= 0 and source != hub else target
        seconds = _copy_seconds(devices, source, stop, edge["nbytes"])
        out, into = devices[source]["link_out"], devices[stop]["link_in"]
        out_row = in_row = 0
        tried = -1.0
        while tried < time:  # until both links are free at once
            if out >= 0:
                out_row = first_fit(gaps, out, time, seconds)
                time = max(time, gaps[out_row]["start"])
            tried = time
            if into >= 0:
                in_row = first_fit(gaps, into, time, seconds)
                time = max(time, gaps[in_row]["start"])
        end = min(time + seconds, min(gaps[out_row]["end"], gaps[in_row]["end"]))  # rounding must not overlap the next
        if book:
            if out >= 0:
                occupy(gaps, out, out_row, time, end)
            if into >= 0:
                occupy(gaps, into, in_row, time, end)
            copy = copies[0]["earlier"] = copies[0]["earlier"] + 1
            made = copies[copy]
            made["start"], made["end"], made["edge"], made["source"], made["target"] = time, end, index, source, stop
            made["earlier"], latest_copy[edge["item"]] = latest_copy[edge["item"]], copy
        source, time = stop, end
    return time


@inlined
def _data_ready(model: Any, state: Any, task: int, device: int, earliest: float, book: bool) -> float:
    """When all of a task's inputs can be on `device`. With `book`, the copies also take their time on the links."""
    tasks, edges, _, devices, _, _ = model
    slots, _, latest_copy, _, _, _ = state
    ready, link_free = max(earliest, slots[task]["ready"]), earliest
    contended = devices[device]["link_in"] >= 0 or devices[device]["hub"] >= 0
    for index in range(tasks[task]["first_in"], tasks[task]["end_in"]):
        edge = edges[index]
        before = slots[edge["before"]]
        source = before["device"]
        if source == device:
            continue
        if edge["item"] < 0:
            arrival = before["end"]
        elif book or contended or latest_copy[edge["item"]] or devices[source]["link_out"] >= 0:
            arrival = _arrival(model, state, index, device, earliest, book)
            if contended and not book and not latest_copy[edge["item"]]:
                # Nothing is booked yet, but the task's own copies will take turns too.
                arrival = link_free = max(arrival, link_free + _copy_seconds(devices, source, device, edge["nbytes"]))
        else:
            arrival = max(before["end"], earliest) + _copy_seconds(devices, source, device, edge["nbytes"])
        ready = max(ready, arrival + max(devices[source]["overhead"], devices[device]["overhead"]))
    return ready


@inlined
def _precedes(tasks: Any, slots: Any, ranks: Any, eager: bool, a: int, b: int) -> bool:
    if tasks[a]["real"] != tasks[b]["real"]:
        return tasks[b]["real"] > 0  # type: ignore[no-any-return]
    if tasks[a]["priority"] != tasks[b]["priority"]:
        return tasks[a]["priority"] > tasks[b]["priority"]  # type: ignore[no-any-return]
    if eager and slots[a]["ready"] != slots[b]["ready"]:
        return slots[a]["ready"] < slots[b]["ready"]  # type: ignore[no-any-return]
    return ranks[a] > ranks[b] or (ranks[a] == ranks[b] and a < b)


@inlined
def _push(tasks: Any, slots: Any, ranks: Any, eager: bool, heap: Any, size: int, task: int) -> None:
    while size and _precedes(tasks, slots, ranks, eager, task, heap[(size - 1) >> 1]):
        heap[size] = heap[(size - 1) >> 1]
        size = (size - 1) >> 1
    heap[size] = task


@inlined
def _sift(tasks: Any, slots: Any, ranks: Any, eager: bool, heap: Any, size: int) -> None:
    """Replaces the top with the entry just past the end."""
    task, hole, child = heap[size], 0, 1
    while child < size:
        if child + 1 < size and _precedes(tasks, slots, ranks, eager, heap[child + 1], heap[child]):
            child += 1
        if not _precedes(tasks, slots, ranks, eager, heap[child], task):
            break
        heap[hole] = heap[child]
        hole, child = child, 2 * child + 1
    heap[hole] = task


@inlined
def _place(model: Any, state: Any, task: int, penalties: Any, given: int, eager: bool) -> None:
    """Tries the task on every lane of its candidates, and then books the best lane and the copies."""
    tasks, _, _, devices, costs, _ = model
    slots, _, _, gaps, _, lane_free = state
    slot, real = slots[task], tasks[task]["real"] > 0
    best = best_ready = math.inf
    device, lane = -1, -1
    for candidate in range(max(given, 0), len(devices) if given < 0 else given + 1):
        cost = costs[task, candidate]
        penalty = penalties[task, candidate] if len(penalties) else 0.0
        lanes = range(devices[candidate]["first_lane"], devices[candidate]["end_lane"])
        if cost + penalty == math.inf or (not eager and slot["ready"] + cost + penalty >= best):
            continue
        alone = given >= 0 and len(lanes) == 1  # no choice, so no estimate is needed
        ready = 0.0 if alone else _data_ready(model, state, task, candidate, 0.0, alone)
        if not eager and ready + cost + penalty >= best:
            continue
        for tried in lanes:
            if alone or not real:
                score = ready + penalty
            elif eager:
                score = max(lane_free[tried], slot["ready"])
            else:
                score = max(ready, gaps[first_fit(gaps, tried, ready, cost)]["start"]) + cost + penalty
            if score < best or device < 0 or (eager and score == best and ready < best_ready):
                best, best_ready, device, lane = score, ready, candidate, tried

    start = _data_ready(model, state, task, device, best if eager and real else 0.0, device >= 0)
    end = start
    if real:
        row = first_fit(gaps, lane, start, costs[task, device])
        start = max(start, gaps[row]["start"])
        end = lane_free[lane] = min(start + costs[task, device], gaps[row]["end"])
        occupy(gaps, lane, row, start, end)
    slot["start"], slot["end"], slot["device"], slot["lane"] = start, end, device, lane


@loop
def schedule(model: Any, state: Any, ranks: Any, penalties: Any, given: Any, eager: bool) -> float:
    """Fills in `state`, and returns the makespan. `given` is each task's device, or -1; `penalties` may be empty."""
    tasks, _, successors, _, _, resources = model
    slots, copies, latest_copy, gaps, heap, lane_free = state
    clear(gaps, resources)
    copies[0]["earlier"] = 0  # counts the copies
    for item in range(len(latest_copy)):
        latest_copy[item] = 0
    for lane in range(len(lane_free)):
        lane_free[lane] = 0.0
    size = 0
    for task in range(len(tasks)):
        slots[task]["ready"], slots[task]["waiting"] = 0.0, tasks[task]["end_in"] - tasks[task]["first_in"]
        if not slots[task]["waiting"]:
            _push(tasks, slots, ranks, eager, heap, size, task)
            size += 1

    makespan = 0.0
    for turn in range(len(tasks)):
        task = heap[0]
        size -= 1
        _sift(tasks, slots, ranks, eager, heap, size)
        _place(model, state, task, penalties, given[task], eager)
        slots[task]["turn"] = turn
        end = slots[task]["end"]
        makespan = max(makespan, end)
        for position in range(tasks[task]["first_out"], tasks[task]["end_out"]):
            after = slots[successors[position]]
            after["ready"] = max(after["ready"], end)
            after["waiting"] -= 1
            if not after["waiting"]:
                _push(tasks, slots, ranks, eager, heap, size, successors[position])
                size += 1
    return makespan
