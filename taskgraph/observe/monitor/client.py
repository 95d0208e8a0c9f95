"""Asking another process for snapshots. This loads none of the runtime."""

import json
import socket
from typing import Any

from taskgraph.observe.monitor.discovery import socket_of

FORMAT, VERSION = "taskgraph-monitor", 1


class Client:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._received = b""
        self._asked = False
        path = socket_of(pid)
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.settimeout(5)
            self._socket.connect(str(path))
        except OSError:
            self._socket.close()
            raise

    def snapshot(self, timeout: float) -> dict[str, Any] | None:
        """None once the process has ended. After a `TimeoutError` the next call waits for the same answer."""
        self._socket.settimeout(timeout)
        try:
            if not self._asked:
                self._socket.sendall(b"?")
                self._asked = True
            while not self._received.endswith(b"\n"):
                if not (data := self._socket.recv(1 << 16)):
                    return None
                self._received += data
        except ConnectionError:
            return None
        line, self._received, self._asked = self._received, b"", False
        try:
            snapshot = json.loads(line)
        except ValueError:
            snapshot = None
        if not isinstance(snapshot, dict) or (snapshot.get("format"), snapshot.get("version")) != (FORMAT, VERSION):
            raise OSError(f"process {self._pid} runs another version of taskgraph; use that version's `top`")
        return snapshot

    def close(self) -> None:
        self._socket.close()
