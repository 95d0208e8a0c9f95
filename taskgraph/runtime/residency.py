"""`rt.resident`, `rt.fetch` and `rt.changed`, on the caller's thread.

Each takes its turn after the runs in flight that it could disturb. A block affects only the runs submitted while it is
open: their CPU tasks are gated on its arrays, and their replicas of those pass to the block when they end.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.device import DeviceError
from taskgraph.graph.regions import Region
from taskgraph.offload.memory.frames import has_gaps
from taskgraph.offload.memory.holds import Hold
from taskgraph.runtime.footprint import Footprint
from taskgraph.runtime.submission import current_tasks

if TYPE_CHECKING:
    from taskgraph.runtime.runtime import Runtime


@contextlib.contextmanager
def resident(runtime: Runtime, arrays: Sequence[NDArray[Any]]) -> Iterator[None]:
    hold, flights = Hold(_checked("resident", arrays), current_tasks()), runtime._flights
    if flights.refusal is not None and not current_tasks():
        raise RuntimeError(flights.refusal)
    devices = runtime._devices_on_demand()
    try:
        flights.change_holds(lambda holds: (*holds, hold))
        yield
    finally:
        try:
            _wait_for_runs(runtime, hold.arrays, writes=False)
        finally:
            try:
                devices.ask("release", hold)
            finally:  # only now, since a run that is not gated would read the stale host
                flights.change_holds(lambda holds: tuple(other for other in holds if other is not hold))
        if hold.lost:
            raise DeviceError("; ".join(message for _, message in hold.lost))


def fetch(runtime: Runtime, array: NDArray[Any]) -> None:
    _wait_for_runs(runtime, _checked("fetch", [array]), writes=False)
    for devices in runtime._devices[:1]:
        devices.ask("fetch", array)
    for hold in runtime._flights.holds:
        for region, message in hold.lost:
            if region.overlaps(Region.of(array)):
                raise DeviceError(message)


def changed(runtime: Runtime, array: NDArray[Any]) -> None:
    _wait_for_runs(runtime, _checked("changed", [array]), writes=True)
    for devices in runtime._devices[:1]:
        devices.ask("changed", array)
    if not has_gaps(array.dtype):
        for hold in runtime._flights.holds:
            hold.lost = [loss for loss in hold.lost if not Region.of(array).covers(loss[0])]


def _checked(method: str, arrays: Sequence[Any]) -> Sequence[NDArray[Any]]:
    for array in arrays:
        if not isinstance(array, np.ndarray):
            hint = f"; unpack it, as in {method}(*arrays)" if method == "resident" and type(array) is list else ""
            raise TypeError(f"rt.{method} takes NumPy arrays, not a {type(array).__name__}{hint}")
    return arrays


def _wait_for_runs(runtime: Runtime, arrays: Sequence[NDArray[Any]], writes: bool) -> None:
    if runtime._flights.has_any() and not current_tasks():  # a task can't wait for runs that may be waiting for it
        for submission in runtime._flights.using(Footprint((array, writes) for array in arrays)):
            submission.wait()
