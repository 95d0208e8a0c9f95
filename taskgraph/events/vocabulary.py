"""The numbers that stand for types and devices in the rings, and the filters that are written in them."""

import enum
import re
import threading
from collections.abc import Hashable, Iterable
from ctypes import addressof, c_uint8
from typing import Any

from taskgraph.core import entry
from taskgraph.core.event_entry import Filter as NativeFilter
from taskgraph.core.ring import FIRST_USER_TYPE, USER_EVENTS
from taskgraph.device import registry
from taskgraph.events.event import AnyType, EventType

MAX_TYPES = 1 << 16
_MAX_SOURCES = entry.MAX_DEVICE_QUEUES + 2


class Vocabulary:
    """It only grows, so it is read without a lock."""

    def __init__(self) -> None:
        self.types: list[AnyType] = list(EventType)  # by code
        self.devices: list[str | None] = [None, "cpu:0"]  # by ~source
        self.codes: dict[Hashable, int] = {}  # of the types that users record
        self._lock = threading.Lock()

    def code_of(self, kind: AnyType) -> int:
        if not isinstance(kind, enum.Enum | str | int) or isinstance(kind, bool):
            raise TypeError(f"an event's type is a string, an integer or a member of an Enum, not {kind!r}")
        # Members of two IntEnums are equal if their numbers are, and both usually count from 1.
        key = (type(kind), kind) if isinstance(kind, enum.Enum) and not isinstance(kind, str) else kind
        with self._lock:
            if key not in self.codes:
                if len(self.types) == MAX_TYPES:
                    raise ValueError(f"a runtime has at most {MAX_TYPES:,} types of event; put details in the payload")
                self.types.append(kind)
                self.codes[key] = len(self.types) - 1
            return self.codes[key]


class Filter:
    """Which events a subscription gets."""

    def __init__(self, vocabulary: Vocabulary, types: Any, device: Any, kinds: Iterable[str]) -> None:
        self._names = None if device is None else [_device(name, kinds) for name in _listed("device", device)]
        codes: set[int] = set()
        for kind in () if types is None else _listed("types", types):
            codes.add(vocabulary.code_of(kind))  # users may record a built-in type too, under a code of its own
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
