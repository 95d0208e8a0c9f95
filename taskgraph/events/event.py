"""An event, as users see it."""

import enum
from typing import NamedTuple, TypeAlias


class EventType(enum.Enum):
    """The built-in types. The values are those of `core.ring`."""

    COMPUTE_FINISHED = 0
    COPY_DONE = 1
    TASK_READY = 2
    TASK_STARTED = 3
    ERROR = 4
    RUN_STARTED = 5
    RUN_FINISHED = 6


AnyType: TypeAlias = enum.Enum | str | int


class Event(NamedTuple):
    type: AnyType
    device: str | None  # as "gpu:0"
    task: str | None
    time_ns: int  # when the host recorded it, on the clock of time.perf_counter_ns
    payload: bytes
    run: int | None  # the same as `Run.id`
    duration_ns: int  # of a task or a copy
    nbytes: int  # of a copy
    occurrences: int  # more than 1 if it stands for events that were merged
