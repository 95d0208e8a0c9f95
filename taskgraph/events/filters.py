"""A subscriber's choice of types and devices, as tables that compiled code can test a record against."""

import enum
import re
from collections.abc import Iterable
from ctypes import addressof, c_uint8
from typing import Any

from taskgraph.core import entry
from taskgraph.core.event_entry import Filter as NativeFilter
from taskgraph.core.ring import FIRST_USER_TYPE, USER_EVENTS
from taskgraph.device import registry
from taskgraph.events.codes import Codebook
from taskgraph.events.event import EventType

_MAX_SOURCES = entry.MAX_DEVICE_QUEUES + 2


class Filter:
    """Which events a subscription gets."""

    def __init__(self, codebook: Codebook, types: Any, device: Any, kinds: Iterable[str]) -> None:
        self._names = None if device is None else [_device(name, kinds) for name in _listed("device", device)]
        codes: set[int] = set()
        for kind in () if types is None else _listed("types", types):
            codes.add(codebook.code_of(kind))  # users may record a built-in type too, under a code of its own
            if isinstance(kind, EventType):
                codes.add(kind.value)
        self.bits = sum({1 << min(code, FIRST_USER_TYPE) for code in codes}) or 2 * USER_EVENTS - 1
        self._types = (c_uint8 * (max(codes, default=-1) + 1))()
        for code in codes:
            self._types[code] = True
        self._devices = (c_uint8 * _MAX_SOURCES)()
        self._struct = NativeFilter.C(addressof(self._types), len(self._types), not codes, addressof(self._devices))
        self.address = addressof(self._struct)

    def learn(self, devices: list[str | None]) -> None:
        """Fills in the table of devices. The hub calls this again whenever a device has its first event."""
        for index, name in enumerate(devices):
            self._devices[index] = self._names is None or (
                name is not None and (name in self._names or name.partition(":")[0] in self._names)
            )


def _listed(what: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes | enum.Enum) or not isinstance(value, Iterable):
        return [value]
    if not (items := list(value)):
        raise ValueError(f"{what} is empty, so no event would pass; leave it out to get them all")
    return items


def _device(name: Any, kinds: Iterable[str]) -> str:
    if not isinstance(name, str):
        raise TypeError(f"device must be a kind or a name, such as 'gpu' or 'gpu:1', not {name!r}")
    parts = re.fullmatch(r"([^:]+)(:(0|[1-9][0-9]*))?", name)
    if parts is None or not (parts[1] in kinds or registry.knows(parts[1])):
        known = ", ".join(dict.fromkeys([*registry.kinds(), *kinds]))
        raise ValueError(f"{name!r} is not a device, such as 'gpu' or 'gpu:1'; the kinds are {known}")
    return name
