"""`rt.resident`, `rt.fetch` and `rt.changed`, on the caller's thread.

Each first waits for the runs in flight that it could disturb. A block affects only the runs submitted while it is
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
from taskgraph.runtime.admission.footprint import Footprint
from taskgraph.runtime.submission import current_tasks

if TYPE_CHECKING:
    from taskgraph.runtime.runtime import Runtime


@contextlib.contextmanager
def resident(runtime: Runtime, arrays: Sequence[NDArray[Any]]) -> Iterator[None]:
    hold, active_runs = Hold(_checked("resident", arrays), current_tasks()), runtime._active_runs
    if active_runs.refusal is not None and not current_tasks():
        raise RuntimeError(active_runs.refusal)
    devices = runtime._devices_on_demand()
    try:
        active_runs.change_holds(lambda holds: (*holds, hold))
        yield
    finally:
        try:
            _wait_for_runs(runtime, hold.arrays, writes=False)
        finally:
            try:
                devices.ask("release", hold)
            finally:  # only now, since a run that is not gated would read the stale host
                active_runs.change_holds(lambda holds: tuple(other for other in holds if other is not hold))
        if hold.lost:
            raise DeviceError("; ".join(message for _, message in hold.lost))


def fetch(runtime: Runtime, array: NDArray[Any]) -> None:
    _wait_for_runs(runtime, _checked("fetch", [array]), writes=False)
    for devices in runtime._devices[:1]:
        devices.ask("fetch", array)
    for hold in runtime._active_runs.holds:
        for region, message in hold.lost:
            if region.overlaps(Region.of(array)):
                raise DeviceError(message)


def changed(runtime: Runtime, array: NDArray[Any]) -> None:
    _wait_for_runs(runtime, _checked("changed", [array]), writes=True)
    for devices in runtime._devices[:1]:
        devices.ask("changed", array)
    if not has_gaps(array.dtype):
        for hold in runtime._active_runs.holds:
            hold.lost = [loss for loss in hold.lost if not Region.of(array).covers(loss[0])]


def _checked(method: str, arrays: Sequence[Any]) -> Sequence[NDArray[Any]]:
    for array in arrays:
        if not isinstance(array, np.ndarray):
            hint = f"; unpack it, as in {method}(*arrays)" if method == "resident" and type(array) is list else ""
            raise TypeError(f"rt.{method} takes NumPy arrays, not a {type(array).__name__}{hint}")
    return arrays


def _wait_for_runs(runtime: Runtime, arrays: Sequence[NDArray[Any]], writes: bool) -> None:
    if runtime._active_runs.has_any() and not current_tasks():  # a task can't wait for runs that may be waiting for it
        for submission in runtime._active_runs.using(Footprint((array, writes) for array in arrays)):
            submission.wait()
