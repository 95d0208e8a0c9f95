"""The steps of `workloads/steps.py` as hand-written kernels, and as `pyopencl.array` expressions.

Each method returns a function that runs a step several times and waits, and then returns one that fetches the result.
"""

import warnings
from collections.abc import Callable
from typing import Any

import pyopencl as cl
import pyopencl.array

from benchmarks.peers.pyopencl_by_hand import Program
from benchmarks.workloads.steps import OPENCL, PIECES, Case


class ByHand(Program):
    def __init__(self, device: Any) -> None:
        super().__init__(device, OPENCL)
        self._queue = cl.CommandQueue(self.context)
        self._pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(self._queue))

    def _upload(self, case: Case) -> list[Any]:
        return [cl.array.to_device(self._queue, array, self._pool) for array in case.arrays]

    def kernels(self, case: Case, passes: int) -> Callable[[], Any]:
        arrays = self._upload(case)
        memory = {at: array.data for at, array in enumerate(arrays)} | {"pieces": self._pool.allocate(4 * PIECES)}
        launches = [
            (self.kernel(name, *(memory[x] if type(x) in (int, str) else x for x in arguments)), grid, group)
            for name, grid, group, arguments in case.in_opencl
        ]

        def work(memory: Any = memory) -> Any:  # the kernels don't keep their buffers alive
            for _ in range(passes):
                for launch in launches:
                    cl.enqueue_nd_range_kernel(self._queue, *launch)
            self._queue.finish()
            return arrays[-1].get

        return work

    def arrays(self, case: Case, passes: int) -> Callable[[], Any]:
        arrays = self._upload(case)

        def work() -> Any:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                for _ in range(passes):
                    result = case.in_arrays(cl.array, *arrays[:-1])
            self._queue.finish()
            return result.get

        return work
