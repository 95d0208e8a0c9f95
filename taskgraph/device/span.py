"""One piece of work in a trace."""

from typing import NamedTuple


class Span(NamedTuple):
    name: str  # the task's name; for a copy, the task it was made for
    kind: str  # "compute", "h2d", "d2h", "d2d", or "pipe" for a unit inside a device during a kernel
    device: str  # as "gpu:0"
    lane: str  # the worker, queue or DMA engine, unique within the device
    start_ns: int  # on the clock of time.perf_counter_ns
    end_ns: int
    nbytes: int = 0
    simulated: bool = False
    task: int = -1  # its place in the graph; the tasks of continuations are numbered on from there
    fused: tuple[str, ...] = ()  # the tasks that ran as one kernel with it, itself included. The last has the time
