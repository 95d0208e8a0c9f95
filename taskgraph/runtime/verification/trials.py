"""Runs one implementation of an operator on one device.

A runtime would choose the newest implementation, and wouldn't upload an output. So devices are driven directly: every
array goes up, outputs too, and every array comes back, inputs too.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from taskgraph.core.doorbell import Doorbell
from taskgraph.device import DeviceArray, DeviceError, Executor, Job, Parameter, Unsupported, registry
from taskgraph.device.refusal import no_implementation
from taskgraph.graph.op import Op

_POLL_SECONDS = 0.05  # some drivers never ring for a job that failed


class Trial(NamedTuple):
    kind: str
    label: str
    run: Callable[[list[Any]], object]  # on dense arguments, in place; raises `Unsupported` if it can't


@dataclass(frozen=True, eq=False)
class _Narrowed:
    """An operator as an executor sees it, with one implementation: a registered, built-in or generated one."""

    name: str
    parameters: Sequence[Parameter]
    reference: Callable[..., Any]
    builtin: bool
    registered: tuple[Any, ...]
    step: Any = None

    def implementations(self, kind: str) -> Sequence[Any]:
        return self.registered


def trials(op: Op, executors: Sequence[Executor] | None) -> Iterator[Trial]:
    for executor in executors or ():
        if not isinstance(executor, Executor):
            raise TypeError(f"executors= takes devices, such as NPUExecutor(), not {executor!r}")
    for label, narrowed in _implementations(op, "cpu"):
        yield Trial("cpu", f"{label} on cpu", partial(_on_host, narrowed))
    known = registry.kinds() if executors is None else [executor.describe().kind for executor in executors]
    for kind in dict.fromkeys([*known, *op.kinds]):
        if kind == "cpu" or not (op.builtin or op.step is not None or kind in op.kinds):
            continue
        try:
            devices = _find(kind) if executors is None else [e for e in executors if e.describe().kind == kind]
        except Unsupported as reason:
            yield Trial(kind, kind, partial(_refuse, reason))
            continue
        for index, executor in enumerate(devices):
            device = f"{kind}:{index}{' (simulated)' * executor.describe().simulated}"
            for label, narrowed in _implementations(op, kind):
                yield Trial(kind, f"{label} on {device}", partial(_on_device, executor, narrowed))


def _implementations(op: Op, kind: str) -> Iterator[tuple[str, _Narrowed]]:
    """Oldest first."""
    narrow = partial(_Narrowed, op.name, op.parameters, op.reference)
    if op.builtin:
        yield "the built-in kernel", narrow(True, (), op.step)
    elif op.step is not None:
        yield "the generated kernel", narrow(False, (), op.step)
    for number, implementation in enumerate(reversed(op.implementations(kind)), 1):
        name = getattr(implementation, "__name__", None) or getattr(implementation, "name", None)
        yield f"implementation {number}{f' ({name})' if name else ''}", narrow(False, (implementation,))


def _find(kind: str) -> Sequence[Executor]:
    if kind == "gpu":
        opencl = registry.package(kind)
        found: Sequence[Executor] = opencl.discover()
        if not found:
            raise Unsupported(f"no OpenCL device works. {opencl.INSTALL_HINT}")
        return found
    try:
        executor = registry.load(kind)()
    except (LookupError, TypeError, ImportError, DeviceError) as error:
        raise Unsupported(f"{error}; pass an executor in executors=") from None
    if not isinstance(executor, Executor):
        raise Unsupported("it has no kernels of its own")
    return [executor]


def _refuse(reason: Unsupported, arguments: list[Any]) -> None:
    raise reason


def _on_host(op: _Narrowed, arguments: list[Any]) -> None:
    registry.load("cpu")(threads=1).kernel(op, arguments)(*arguments)


def _on_device(executor: Executor, op: _Narrowed, arguments: list[Any]) -> None:
    if not executor.implements(op):
        raise Unsupported(no_implementation(op, [executor]) if op.registered else f"it has no kernel for {op.name}")
    arrays = {i: argument for i, argument in enumerate(arguments) if isinstance(argument, np.ndarray)}
    if any(array.dtype.hasobject or type(array) is not np.ndarray for array in arrays.values()):
        raise Unsupported("a device takes only plain arrays, without Python objects")
    placed = list(arguments)
    for i, array in arrays.items():
        placed[i] = DeviceArray(None, array.shape, array.dtype)
    doorbell = Doorbell()
    executor.start(doorbell, False)
    with contextlib.closing(executor):
        kernel = executor.prepare(op, list(placed))
        for i, array in arrays.items():
            placed[i] = placed[i]._replace(buffer=executor.allocate(max(array.nbytes, 1)))
        uploads = [executor.upload(array, placed[i], ()) for i, array in arrays.items()]
        for shape, dtype in getattr(kernel, "temporaries", ()):
            placed.append(DeviceArray(executor.allocate(math.prod(shape) * dtype.itemsize), shape, dtype))
        jobs = list(uploads)
        for stage, positions in getattr(kernel, "stages", [(kernel, range(len(placed)))]):
            jobs.append(executor.launch(stage, [placed[position] for position in positions], list(jobs)))
        downloads = [executor.download(placed[i], array, jobs) for i, array in arrays.items()]
        _finish(executor, doorbell, [*jobs, *downloads])


def _finish(executor: Executor, doorbell: Doorbell, jobs: Sequence[Job]) -> None:
    waiting = set(jobs)
    while waiting := waiting.difference(executor.poll()):
        doorbell.wait(_POLL_SECONDS)
    for job in jobs:
        if job.error is not None:
            raise job.error
