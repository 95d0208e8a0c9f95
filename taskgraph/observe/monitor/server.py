"""Serving snapshots to `taskgraph top`. Each byte that a client sends asks for one line of JSON; it can do no more."""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import os
import socket
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from taskgraph.observe.monitor.discovery import socket_of
from taskgraph.observe.monitor.watch import Watch, make_watchable

if TYPE_CHECKING:
    from taskgraph.runtime.runtime import Runtime

_starting = threading.Lock()
_path: Path | None = None
_sockets: set[socket.socket] = set()


def publish(runtime: Runtime) -> None:
    """Lets `taskgraph top` see the runtime. If that can't be done it is logged, and the program goes on."""
    global _path
    make_watchable(runtime)
    with _starting:
        if _path is None:
            try:
                _path = _listen()
            except OSError as error:
                logging.getLogger("taskgraph.monitor").warning("taskgraph top can't see this process: %s", error)


def _listen() -> Path:
    path = socket_of(os.getpid())
    early = path.with_suffix(".new")  # `listening` deletes any *.sock that isn't listening yet
    early.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.settimeout(None)  # whatever default the program has set
        listener.bind(str(early))
        listener.listen()
        early.replace(path)
    except OSError:
        listener.close()
        raise
    _sockets.add(listener)
    threading.Thread(target=_accept, args=(listener,), name="taskgraph monitor", daemon=True).start()
    return path


def _accept(listener: socket.socket) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # the process is ending
        while True:
            client, _ = listener.accept()
            _sockets.add(client)
            threading.Thread(target=_serve, args=(client,), name="taskgraph monitor client", daemon=True).start()


def _serve(client: socket.socket) -> None:
    with client, contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(_sockets.discard, client)
        client.settimeout(None)
        watch = None
        while client.recv(1):
            watch = watch or stack.enter_context(contextlib.closing(Watch()))
            client.sendall(json.dumps(watch.snapshot()).encode() + b"\n")


def _close_sockets() -> None:
    global _path, _starting
    _path, _starting = None, threading.Lock()
    while _sockets:
        _sockets.pop().close()


@atexit.register
def _withdraw() -> None:
    if _path is not None:
        _path.unlink(missing_ok=True)
    _close_sockets()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_sockets)
