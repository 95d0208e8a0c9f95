"""Waking the coordinator: from Python, from a worker, or from a driver's thread."""

from taskgraph.core import device_entry
from taskgraph.core.system import FOREVER

# A driver may call back after its runtime has gone, so a parker is reused but never freed. A stray ring is harmless.
_unused_parkers: list[int] = []


class Doorbell:
    """Any thread may ring; one may wait. A ring with nobody waiting ends the next wait at once."""

    def __init__(self) -> None:
        try:
            self.address = _unused_parkers.pop()
        except IndexError:
            self.address = device_entry.new_parker()
        self._recycle = _unused_parkers.append

    def ring(self) -> None:
        device_entry.unpark(self.address)

    def wait(self, timeout: float | None = None) -> bool:
        """May return early. False if the time ran out."""
        microseconds = FOREVER if timeout is None else max(0, int(timeout * 1e6))
        return device_entry.park(self.address, microseconds)  # type: ignore[no-any-return]

    @property
    def callback(self) -> tuple[int, int]:
        return device_entry.unpark_callback, self.address

    def __del__(self) -> None:
        self._recycle(self.address)
