"""What one run did with one device's memory and link. The coordinator keeps it up whether or not the run is traced."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial


@dataclass(slots=True)
class DeviceCounters:
    """Kinds of copy are "h2d", "d2h", "d2d" (counted on the device that receives it), and "local" (within the device,
    where tiles and halos meet). Only copies that ended well are counted. Times are those of `time.perf_counter_ns`."""

    limit: int  # bytes that the runtime may allocate
    peak: int = 0  # the most bytes in use as this run's commands were issued, other runs' and resident arrays included
    copies: dict[str, int] = field(default_factory=partial(defaultdict, int))  # by kind
    copied_bytes: dict[str, int] = field(default_factory=partial(defaultdict, int))  # by kind
    evictions: int = 0  # arrays that left the device to make room for this run's tasks
    spills: int = 0  # those of them that had to be downloaded first
    samples: list[tuple[int, int]] = field(default_factory=list)  # (time, bytes in use), in order; only when tracing
