"""A machine as a scheduling policy sees it: devices, each with its own memory, and the links between them."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

MAX_DEVICES = 4096
_KIND = re.compile(r"[A-Za-z_][\w-]*")


class Node(NamedTuple):
    """One device. Its link carries one copy at a time each way, if the machine has contention."""

    kind: str
    index: int  # type: ignore[assignment]
    bandwidth_in: float
    bandwidth_out: float
    latency: float
    lanes: int = 1  # tasks at once
    serial: bool = False  # its copies and its tasks take turns
    overhead: float = 0  # seconds that a task's result takes to be noticed on another device
    identity: str | None = None  # the key of its learned costs
    implements: Callable[[Any], bool] | None = None  # for a device of a runtime, which runs only some operators

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.index}"


class Machine:
    """`devices` gives the count of each kind. Each has its own memory, and runs one task at a time.

    A copy takes `latency + nbytes / bandwidth` seconds, by the slower of the two links that it crosses; either may be a
    dict by kind. With `contention`, a device sends one copy at a time, and receives one at a time.
    """

    _live = False  # True for `rt.machine`, where the CPU's threads share one memory and all copies go through it

    def __init__(
        self,
        devices: Mapping[str, int],
        bandwidth: float | Mapping[str, float] = 1e9,
        latency: float | Mapping[str, float] = 0,
        contention: bool = True,
    ) -> None:
        counts = _counts(devices)
        bandwidths, latencies = _by_kind("bandwidth", bandwidth, counts), _by_kind("latency", latency, counts)
        if not all(value > 0 for value in bandwidths.values()):
            raise ValueError(f"bandwidth must be above 0 bytes a second, not {bandwidth!r}")
        if not all(0 <= value < math.inf for value in latencies.values()):
            raise ValueError(f"latency must be a finite number of seconds, 0 or more, not {latency!r}")
        self._contention = bool(contention)
        self._nodes = tuple(
            Node(kind, index, bandwidths[kind], bandwidths[kind], latencies[kind])
            for kind, count in counts.items()
            for index in range(count)
        )

    @classmethod
    def _of_runtime(cls, nodes: Sequence[Node]) -> "Machine":
        machine = cls.__new__(cls)
        machine._nodes, machine._contention, machine._live = tuple(nodes), True, True
        return machine

    @property
    def devices(self) -> dict[str, int]:
        """The count of each kind. For a runtime's CPU, that is its threads."""
        counts: dict[str, int] = {}
        for node in self._nodes:
            counts[node.kind] = counts.get(node.kind, 0) + (node.lanes if node.kind == "cpu" else 1)
        return counts

    @property
    def contention(self) -> bool:
        return self._contention

    def with_devices(self, devices: Mapping[str, int]) -> "Machine":
        """The same machine with other counts of some of its kinds, as in `rt.machine.with_devices({"gpu": 2})`."""
        present = self.devices
        counts = _counts({**present, **devices} if isinstance(devices, Mapping) else devices)
        if unknown := [kind for kind in counts if kind not in present]:
            raise ValueError(f"this machine has no {unknown[0]!r} to take as a model; it has {', '.join(present)}")
        if self._live and not counts["cpu"]:
            raise ValueError("a runtime always has the CPU")
        nodes: list[Node] = []
        for kind, count in counts.items():
            models = [node for node in self._nodes if node.kind == kind]
            if kind == "cpu" and self._live:
                nodes.append(models[0]._replace(lanes=count))
            else:
                nodes += (models[min(index, len(models) - 1)]._replace(index=index) for index in range(count))
        machine = copy.copy(self)
        machine._nodes = tuple(nodes)
        return machine

    def __repr__(self) -> str:
        links = {node.kind: node for node in self._nodes}
        bandwidth = _common({kind: node.bandwidth_in for kind, node in links.items()})
        latency = _common({kind: node.latency for kind, node in links.items()})
        return f"Machine({self.devices}, bandwidth={bandwidth}, latency={latency}, contention={self._contention})"


def _counts(devices: Any) -> dict[str, int]:
    if not isinstance(devices, Mapping):
        raise TypeError(f"devices must be a dict of counts by kind, such as {{'cpu': 4, 'gpu': 1}}, not {devices!r}")
    for kind, count in devices.items():
        if not isinstance(kind, str) or not _KIND.fullmatch(kind):
            raise ValueError(f"a kind of device is a word, such as 'gpu', not {kind!r}")
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 0:
            raise ValueError(f"the count of {kind!r} must be a whole number, 0 or more, not {count!r}")
    if not 1 <= sum(devices.values()) <= MAX_DEVICES:
        raise ValueError(f"a machine has from 1 to {MAX_DEVICES:,} devices, not {sum(devices.values()):,}")
    return {kind: int(count) for kind, count in devices.items()}


def _by_kind(what: str, given: Any, kinds: Mapping[str, int]) -> dict[str, float]:
    values = dict(given) if isinstance(given, Mapping) else dict.fromkeys(kinds, given)
    if values.keys() != kinds.keys():
        raise ValueError(f"{what} must name exactly the machine's kinds ({', '.join(kinds)}), not {given!r}")
    if any(isinstance(value, bool) or not isinstance(value, Real) for value in values.values()):
        raise TypeError(f"{what} must be a number, or a dict of numbers by kind, not {given!r}")
    return {kind: float(value) for kind, value in values.items()}


def _common(values: dict[str, float]) -> str:
    if len(set(values.values())) == 1:
        return f"{next(iter(values.values())):g}"
    return "{" + ", ".join(f"{kind!r}: {value:g}" for kind, value in values.items()) + "}"
