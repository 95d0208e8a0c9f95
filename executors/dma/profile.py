"""The facts that tell one simulated device from another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from taskgraph.device import DeviceArray


class Workload(NamedTuple):
    """The size of one kernel launch."""

    elements: int  # in its largest array
    itemsize: int  # of that array
    nbytes: int  # of all its arrays

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> "Workload":
        arrays = [argument for argument in arguments if isinstance(argument, DeviceArray)]
        elements, itemsize = max(((array.size, array.dtype.itemsize) for array in arrays), default=(0, 1))
        return cls(elements, itemsize, sum(array.nbytes for array in arrays))


@dataclass(frozen=True, kw_only=True)
class Profile:
    kind: str
    name: str
    memory: int  # bytes; they are taken from the host, so this is less than the real device has
    upload_bandwidth: float  # bytes a second
    download_bandwidth: float
    duplex_bandwidth: float | None = None  # both ways together, where that is less than their sum
    latency: float  # seconds a copy
    channels: int  # the most DMA engines in each direction
    compute_units: int  # the most kernels that run at once
    kernel_seconds: Callable[[Workload], float]
