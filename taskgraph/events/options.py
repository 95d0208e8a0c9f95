"""The settings of a runtime's events."""

import operator
import os
from collections.abc import Collection
from dataclasses import dataclass


def positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return operator.index(value)


@dataclass(frozen=True, kw_only=True)
class EventOptions:
    """For `Runtime(events=...)`."""

    ring_size: int = 8192  # slots of 64 bytes, for each worker
    batch_size: int = 256  # the most events that a handler gets in one turn
    handler_threads: int = 2
    affinity: Collection[int] | None = None  # the CPUs that handlers may run on

    def __post_init__(self) -> None:
        for name in ("ring_size", "batch_size", "handler_threads"):
            object.__setattr__(self, name, positive(name, getattr(self, name)))
        if self.ring_size & (self.ring_size - 1) or self.ring_size > 1 << 24:
            raise ValueError(f"ring_size must be a power of two, at most 2**24, not {self.ring_size}")
        if self.affinity is None:
            return
        if not isinstance(self.affinity, Collection) or isinstance(self.affinity, str):
            raise TypeError(f"affinity must be a list of CPU numbers, not {self.affinity!r}")
        if not hasattr(os, "sched_getaffinity"):
            raise ValueError("this system can't pin threads to CPUs, so leave affinity out")
        cpus, usable = frozenset(self.affinity), os.sched_getaffinity(0)
        if not cpus or not cpus <= usable:
            raise ValueError(f"affinity must name some of the CPUs {sorted(usable)}, not {self.affinity!r}")
        object.__setattr__(self, "affinity", cpus)
