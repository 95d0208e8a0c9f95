"""Simulated annealing over the order of tasks and their devices.

A step changes a little, schedules again, and keeps the result if it is better, or by chance if it is slightly worse.
Most changes leave the makespan as it was, so the score also counts how late the other lanes end.
"""

import math
from typing import Any

from taskgraph.scheduling.loops.jit import callee, loop
from taskgraph.scheduling.loops.list_scheduler import schedule

DICE = 6  # random numbers for each step
_ROUNDS = 4  # each cools from the best so far


@callee
def _change(model: Any, slots: Any, ranks: Any, given: Any, dice: Any, last_device: int) -> None:
    """One random move: a task to another device, two tasks swapped, a task reordered, or a suffix placed afresh."""
    _, _, _, devices, costs, _ = model
    count = len(given)
    kind, task, other = dice[0], int(dice[1] * count), int(dice[2] * count)
    if dice[3] < 0.5:  # half of the changes are to the device that ends last
        for _ in range(count):
            if given[task] == last_device:
                break
            task = (task + 1) % count
    if kind < 0.25:
        device = int(dice[4] * len(devices))
        if costs[task, device] < math.inf:
            given[task] = device
    elif kind < 0.5:
        if costs[task, given[other]] < math.inf and costs[other, given[task]] < math.inf:
            given[task], given[other] = given[other], given[task]
            if dice[4] < 0.5:
                ranks[task], ranks[other] = ranks[other], ranks[task]
    elif kind < 0.65:
        ranks[task] = ranks[other] + 0.5
    else:  # a change, after which the later tasks choose their devices afresh
        turn = slots[task]["turn"]
        for later in range(count):
            if slots[later]["turn"] > turn or (kind < 0.85 and slots[later]["turn"] >= slots[other]["turn"]):
                given[later] = -1
        if kind < 0.85:
            ranks[task], given[task] = ranks[other] + 0.5, -1
        elif costs[task, int(dice[4] * len(devices))] < math.inf:
            given[task] = int(dice[4] * len(devices))


@callee
def _assign(source: Any, target: Any) -> None:
    for task in range(len(source)):
        target[task]["turn"], target[task]["device"] = source[task]["turn"], source[task]["device"]


@loop
def anneal(model: Any, state: Any, scratch: Any, best: Any, makespan: float, bound: float, dice: Any) -> None:
    """`best` holds the slots of a schedule with this makespan, and is left with the turns and devices of the best."""
    slots, _, _, _, _, lane_ends = state
    current, ranks, given, penalties = scratch
    count, steps = len(best), max(len(dice) // _ROUNDS, 1)
    score, last_device, eager = math.inf, count - count, count < 0  # a literal 0 or False would compile callees twice
    for step in range(len(dice)):
        if step % steps == 0:
            _assign(best, current)
            score = math.inf
        for task in range(count):
            ranks[task], given[task] = -current[task]["turn"], current[task]["device"]
        if step % steps:
            _change(model, current, ranks, given, dice[step], last_device)
        length = schedule(model, state, ranks, penalties, given, eager)
        if length < makespan:
            makespan = length
            _assign(slots, best)
            if makespan <= bound:
                return

        for lane in range(len(lane_ends)):
            lane_ends[lane] = 0.0
        last = last_device
        for task in range(count):
            lane, end = slots[task]["lane"], slots[task]["end"]
            if model[0][task]["real"]:
                lane_ends[lane] = max(lane_ends[lane], end)
                if end == length:
                    last = slots[task]["device"]
        lateness = 0.0
        for lane in range(len(lane_ends)):
            lateness += lane_ends[lane] ** 2
        new_score = length + 0.2 * math.sqrt(lateness / len(lane_ends))
        # A change moves about one task's share of the makespan, and the temperature starts at a fraction of that.
        temperature = min(0.5 * makespan / count, makespan - bound) * 0.01 ** (step % steps / steps)
        if new_score <= score - temperature * math.log(1.0 - dice[step, 5]):
            score, last_device = new_score, last
            _assign(slots, current)
