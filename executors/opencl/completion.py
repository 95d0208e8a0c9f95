"""Ringing the doorbell when an OpenCL event ends.

The driver calls the doorbell's native function itself, with no thread of ours and no GIL. Where the entry point can't
be found, or the driver works faster for it, a thread for each queue waits instead. pyopencl's own callbacks would
start a thread for every event.
"""

import ctypes
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import pyopencl as cl

from executors.opencl.loader import entry_point
from taskgraph.device import Doorbell

_COMPLETE = 0
# PYFUNCTYPE keeps the GIL: the call is short, and getting the GIL back from a busy thread takes milliseconds.
_SetEventCallback = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


class NativeWatcher:
    def __init__(self, doorbell: Doorbell, set_event_callback: Any) -> None:
        self._function, self._data = doorbell.callback
        self._set_event_callback = set_event_callback

    def watch(self, event: Any) -> bool:
        """False if the driver refused."""
        return not self._set_event_callback(event.int_ptr, _COMPLETE, self._function, self._data)

    def close(self) -> None:
        """A late callback needs no waiting for: a doorbell's function is safe to call at any time."""


class ThreadWatcher:
    def __init__(self, doorbell: Doorbell) -> None:
        self._doorbell = doorbell
        self._events: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=self._wait_for_each, name="taskgraph-opencl-watcher", daemon=True)
        self._thread.start()

    def watch(self, event: Any) -> bool:
        # A second handle: pyopencl's own, for a copy, holds the user's array, which must go when the job ends.
        self._events.put(cl.Event.from_int_ptr(event.int_ptr))
        return True

    def close(self) -> None:
        self._events.put(None)
        self._thread.join(timeout=1)  # it stays behind only on an event that the driver has abandoned

    def _wait_for_each(self) -> None:
        while (event := self._events.get()) is not None:
            with suppress(cl.Error):  # polling reports the failure
                cl.wait_for_events([event])
            del event
            self._doorbell.ring()


def make_watcher(doorbell: Doorbell, wants_waiter: bool) -> NativeWatcher | ThreadWatcher:
    address = None if wants_waiter else entry_point("clSetEventCallback")
    return ThreadWatcher(doorbell) if address is None else NativeWatcher(doorbell, _SetEventCallback(address))
