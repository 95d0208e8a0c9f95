"""Several tasks that go to a device as one launch. `chains` finds them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.device import DeviceArray, Executor, Unsupported
from taskgraph.graph.op import Op
from taskgraph.graph.regions import Region

if TYPE_CHECKING:
    from array import array


class Step(NamedTuple):
    op: Op
    arguments: tuple[Any, ...]  # an array's buffer is its position among the launch's arguments

    def identity(self) -> tuple[Any, ...]:
        """Tells apart values that are equal but act differently, as 1 and 1.0 do, or 0.0 and -0.0."""
        return self.op, *(x if type(x) is DeviceArray else (type(x), repr(x)) for x in self.arguments)


class Script:
    """What a chain does, whatever its arrays. It holds none of the user's data, so a device may keep it."""

    def __init__(
        self, steps: list[Step], output: DeviceArray, scratch: list[int], inputs: Sequence[NDArray[Any]]
    ) -> None:
        self.steps = steps
        self.output = output
        # Only their sizes matter. They take no memory on the host, and aren't contiguous, so no device borrows them.
        self.scratch = [np.broadcast_to(np.empty(1, np.uint8), max(nbytes, 2)) for nbytes in scratch]
        self.inputs = [(array.shape, array.dtype) for array in inputs]
        self.identity = (*map(Step.identity, steps), *self.inputs)

    def prepare(self, executor: Executor) -> Any:
        """For a builder's thread. Raises `Unsupported` if the device can't run these in one launch."""
        kernels: dict[tuple[Any, ...], Any] = {}
        launches = []
        for op, arguments in self.steps:
            outlines = tuple(x._replace(buffer=None) if type(x) is DeviceArray else x for x in arguments)
            key = Step(op, outlines).identity()
            if key not in kernels:
                kernels[key] = executor.prepare(op, outlines)
            launches.append((kernels[key], arguments))
        return executor._chain(launches)


class Chain(NamedTuple):
    script: Script
    tasks: array[int]
    from_tasks: list[int]  # the positions of the first task's arguments that are other tasks' values
    constants: list[NDArray[Any]]
    target: NDArray[Any] | None  # the last task's output, if the graph gave one

    def arrays(self, given: Sequence[Any]) -> list[tuple[NDArray[Any], Access | None]]:
        """The launch's arguments, from the first task's. Scratch has no access.

        Raises `Unsupported` if the arrays aren't like those that the chain was made for.
        """
        script, output = self.script, self.script.output
        target = np.empty(output.shape, output.dtype) if self.target is None else self.target
        inputs = [*map(given.__getitem__, self.from_tasks), *self.constants]
        for each, layout in zip((target, *inputs), (output[1:], *script.inputs), strict=True):
            if type(each) is not np.ndarray or (each.shape, each.dtype) != layout or each.dtype.hasobject:
                raise Unsupported("the chain's arrays have changed")
        if not target.flags.writeable or (self.target is not None and Region.of(target).nbytes < target.nbytes):
            raise Unsupported("the chain's output can't be written as a whole")
        return [(target, Access.WRITE), *((x, None) for x in script.scratch), *((x, Access.READ) for x in inputs)]
