"""The numbers that stand for event types and devices in a record."""

import enum
import threading
from collections.abc import Hashable

from taskgraph.events.event import AnyType, EventType

MAX_TYPES = 1 << 16


class Codebook:
    """Its tables only grow, so readers take no lock."""

    def __init__(self) -> None:
        self.types: list[AnyType] = list(EventType)  # by code
        self.devices: list[str | None] = [
            None,
            "cpu:0",
        ]  # by `~source`; a record's source is negative, or else a worker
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
