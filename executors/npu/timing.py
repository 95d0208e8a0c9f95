"""Turns the instructions that the cores issued into time.

An instruction starts when it has been issued, its pipe is free, and all that it waits for has completed. It occupies
the pipe for its cycles, and completes a latency later. Global memory serves the copies of all cores one at a time, in
order of their start, and a copy occupies its pipe until it has been served.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from executors.npu.chips import Chip
from executors.npu.language.pipes import NAMES, SCALAR, Instruction

Interval: TypeAlias = tuple[float, float]

MAX_INTERVALS = 128  # for each pipe in a launch


@dataclass(frozen=True)
class Timing:
    """A kernel's simulated time. Pipes are those of the core that finished last."""

    seconds: float
    memory_seconds: float  # for which global memory was busy, with any core
    intervals: Mapping[str, Sequence[Interval]] = field(repr=False)  # when each pipe was busy, in seconds

    @property
    def utilisation(self) -> dict[str, float]:
        """The share of the time for which each pipe in use was busy."""
        seconds = self.seconds or 1
        return {pipe: sum(end - start for start, end in busy) / seconds for pipe, busy in self.intervals.items()}

    @property
    def limit(self) -> str:
        """The busiest pipe, or "global memory" if that is busier still."""
        shares = {"global memory": self.memory_seconds / (self.seconds or 1), **self.utilisation}
        return max(shares, key=shares.__getitem__)

    def __str__(self) -> str:
        shares = ", ".join(f"{pipe} {share:.0%}" for pipe, share in self.utilisation.items())
        return f"{self.seconds * 1e6:,.1f} us (simulated), limited by {self.limit}: {shares}"


def in_turn(timings: Iterable[Timing]) -> Timing:
    """The timing of several launches, one after another."""
    seconds = memory_seconds = 0.0
    intervals: dict[str, list[Interval]] = {}
    for timing in timings:
        for pipe, busy in timing.intervals.items():
            intervals.setdefault(pipe, []).extend((seconds + start, seconds + end) for start, end in busy)
        seconds += timing.seconds
        memory_seconds += timing.memory_seconds
    return Timing(seconds, memory_seconds, intervals)


class _Progress:
    """How far one core has got."""

    def __init__(self, number: int, instructions: Sequence[Sequence[Instruction]]) -> None:
        self.number = number
        self.instructions = instructions
        self.busy: list[list[Interval]] = [[] for _ in instructions]
        self.completed: list[list[float]] = [[0.0] for _ in instructions]  # by instruction, counted from 1
        self.movable = [pipe for pipe, own in enumerate(instructions) if own]  # neither finished nor waiting for memory

    def advance(self, requests: list[tuple[float, int, int]]) -> None:
        """Times all that can be timed without global memory."""
        moved = True
        while moved:
            moved = False
            for pipe in self.movable[:]:
                moved |= self._advance_pipe(pipe, requests)

    def _advance_pipe(self, pipe: int, requests: list[tuple[float, int, int]]) -> bool:
        instructions, busy, issuing = self.instructions[pipe], self.busy[pipe], self.busy[SCALAR]
        before = len(busy)
        for number in range(before, len(instructions)):
            cycles, _, traffic, clock, stretch, offset = instructions[number]
            try:
                start = max(map(list.__getitem__, self.completed, clock))
                if stretch >= 0:
                    start = max(start, issuing[stretch][0] + offset)
            except IndexError:  # it waits for something that has no time yet
                return number > before
            if busy:
                start = max(start, busy[-1][1])
            if traffic:
                heapq.heappush(requests, (start, self.number, pipe))
                break
            self.occupy(pipe, start, start + cycles)
        self.movable.remove(pipe)
        return len(busy) > before

    def occupy(self, pipe: int, start: float, end: float) -> None:
        busy, completed = self.busy[pipe], self.completed[pipe]
        completed.append(max(completed[-1], end + self.instructions[pipe][len(busy)][1]))
        busy.append((start, end))

    @property
    def end(self) -> float:
        return max(completed[-1] for completed in self.completed)


def schedule(chip: Chip, instructions_by_core: Sequence[Sequence[Sequence[Instruction]]]) -> Timing:
    cores = [_Progress(number, instructions) for number, instructions in enumerate(instructions_by_core)]
    requests: list[tuple[float, int, int]] = []
    for core in cores:
        core.advance(requests)
    cycles_per_byte = chip.clock / chip.memory_bandwidth
    memory_free = memory_busy = 0.0
    while requests:
        start, number, pipe = heapq.heappop(requests)
        core = cores[number]
        cycles, _, traffic, *_ = core.instructions[pipe][len(core.busy[pipe])]
        memory_busy += traffic * cycles_per_byte
        memory_free = max(memory_free, start) + traffic * cycles_per_byte
        core.occupy(pipe, start, max(start + cycles, memory_free))
        core.movable.append(pipe)
        core.advance(requests)
    assert not any(core.movable for core in cores), "the checks let a deadlock through"

    last = max(cores, key=lambda core: core.end)
    launch = chip.launch_seconds
    intervals = {
        name: [(launch + start / chip.clock, launch + end / chip.clock) for start, end in _thinned(busy)]
        for name, busy in zip(NAMES, last.busy, strict=True)
        if busy
    }
    return Timing(launch + last.end / chip.clock, memory_busy / chip.clock, intervals)


def _thinned(busy: list[Interval]) -> list[Interval]:
    """Joins intervals that touch. If there are still too many, closes gaps in groups, which keeps the busy time."""
    joined: list[Interval] = []
    for start, end in busy:
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], end
        elif end > start:
            joined.append((start, end))
    size = -(-len(joined) // MAX_INTERVALS) or 1
    groups = (joined[first : first + size] for first in range(0, len(joined), size))
    return [(group[0][0], group[0][0] + sum(end - start for start, end in group)) for group in groups]
