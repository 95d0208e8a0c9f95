"""The time that copies take.

All engines of one direction share its wire and take turns on it, so more engines hide latency but add no bandwidth.
"""

import math
import threading


class Link:
    def __init__(self, upload: float, download: float, duplex: float | None, latency: float) -> None:
        self._bandwidth = {"upload": upload, "download": download}
        self._duplex = duplex or math.inf
        self._latency_ns = math.ceil(latency * 1e9)
        self._free_ns = {"upload": 0, "download": 0, "both": 0}
        self._lock = threading.Lock()

    def book(self, direction: str, nbytes: int, start_ns: int) -> int:
        """Reserves the wire for a copy that starts at `start_ns`, and returns when it ends."""
        earliest = start_ns + self._latency_ns
        with self._lock:
            return max(
                self._take_turn(direction, earliest, nbytes / self._bandwidth[direction]),
                self._take_turn("both", earliest, nbytes / self._duplex) if self._duplex < math.inf else 0,
            )

    def _take_turn(self, wire: str, earliest_ns: int, seconds: float) -> int:
        self._free_ns[wire] = max(earliest_ns, self._free_ns[wire]) + math.ceil(seconds * 1e9)
        return self._free_ns[wire]
