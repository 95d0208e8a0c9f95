"""The programs of `workloads/opencl_solvers.py` as ordinary pyopencl loops, which yield the same values.

Each has one in-order queue, and waits only when the host needs a value. The queue and the kernels are made once, and
the types of scalar arguments are declared, without which pyopencl is several times slower to launch.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import pyopencl as cl

from benchmarks.harness.opencl import Setup
from benchmarks.peers.pyopencl_by_hand import Program
from benchmarks.workloads import opencl_solvers as solvers
from benchmarks.workloads import opencl_stages as stages
from benchmarks.workloads.opencl_solvers import Array


class _Loop(Program):
    source = solvers.SOURCE
    scalar_types: ClassVar[dict[str, list[Any]]] = {}

    def __init__(self, setup: Setup, problem: Any) -> None:
        super().__init__(setup.device, self.source)
        self.problem, self.in_place, self.queue = problem, setup.in_place, cl.CommandQueue(self.context)
        self.kernels = {kernel.function_name: kernel for kernel in self.program.all_kernels()}
        for name, types in self.scalar_types.items():
            self.kernels[name].set_scalar_arg_dtypes(types)

    def share(self, array: Array) -> Any:
        """A buffer that holds the array's values: a copy, or in place the array itself."""
        how = cl.mem_flags.USE_HOST_PTR if self.in_place else cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | how, hostbuf=array)

    def collect(self, buffer: Any, array: Array) -> Array:
        """Waits until the array that the buffer was made from has the buffer's values."""
        if self.in_place:
            mapped, _ = cl.enqueue_map_buffer(self.queue, buffer, cl.map_flags.READ, 0, (array.nbytes,), np.uint8)
            mapped.base.release(self.queue)
        else:
            cl.enqueue_copy(self.queue, array, buffer)
        return array

    def probe(self, buffer: Any) -> Any:
        (i, j), width, value = self.problem.probe, self.problem.start[0].shape[1], np.empty(1, np.float32)
        cl.enqueue_copy(self.queue, value, buffer, src_offset=4 * (i * width + j))
        return value[0]


class FDTD(_Loop):
    def __call__(self) -> Iterator[Any]:
        problem, queue = self.problem, self.queue
        fields = [field.copy() for field in problem.start]
        (ez, hx, hy), width = map(self.share, fields), fields[0].shape[1]

        def rows(buffer: Any, start: int, stop: int) -> Any:
            return buffer.get_sub_region(4 * width * start, 4 * width * (stop - start))

        step_h, step_e, cuts = self.kernels["step_h"], self.kernels["step_e"], problem.cuts
        launches = [(step_h, (width, b - a), rows(ez, a, b + 1), rows(hx, a, b), rows(hy, a, b)) for a, b in cuts]
        launches += [(step_e, (width, b - a), rows(hx, a, b), rows(hy, a - 1, b), rows(ez, a, b)) for a, b in cuts]
        for _ in range(problem.laps):
            for _ in range(problem.steps):
                for kernel, grid, first, second, third in launches:
                    kernel(queue, grid, None, first, second, third)
            yield self.probe(ez)
        yield self.collect(ez, fields[0])


class Wave(_Loop):
    """The column is set by giving the kernel a stride, so it costs one launch and no copy."""

    scalar_types: ClassVar = {"fill": [np.float32, np.int32, None]}

    def __call__(self) -> Iterator[Any]:
        queue, leapfrog, fill = self.queue, self.kernels["leapfrog"], self.kernels["fill"]
        fields = [field.copy() for field in self.problem.start]
        (now, other), (height, width) = map(self.share, fields), fields[0].shape
        for _ in range(self.problem.laps):
            for level in self.problem.drive:
                leapfrog(queue, (width, height), None, now, other)
                fill(queue, (width,), None, level, 1, other)
                fill(queue, (height,), None, -level, width, other)
                now, other = other, now
            yield self.probe(now)
        yield self.collect(now, fields[0])


class ConjugateGradients(_Loop):
    source = solvers.CG_SOURCE
    scalar_types: ClassVar = {"inner": [None, None, np.int32, None], "settle": [None, np.float64, None, None]}

    def _iterate(self, n: int, buffers: list[Any], old: Any, fresh: Any) -> None:
        queue, kernels, (starts, columns, values, x, r, p, q, pq) = self.queue, self.kernels, buffers
        kernels["spmv"](queue, (n,), None, starts, columns, values, p, q)
        kernels["inner"](queue, (64,), (64,), p, q, n, pq)
        kernels["descend"](queue, (n,), None, old, pq, p, q, x, r)
        kernels["inner"](queue, (64,), (64,), r, r, n, fresh)
        kernels["turn"](queue, (n,), None, fresh, old, r, p)

    def __call__(self) -> Iterator[Any]:
        state, residual = [array.copy() for array in self.problem.start], np.ones(1)
        *buffers, old, fresh = map(self.share, self.problem.matrix + state)
        while residual[0] >= self.problem.limit:
            self._iterate(len(state[0]), buffers, old, fresh)
            cl.enqueue_copy(self.queue, residual, fresh)
            old, fresh = fresh, old
            yield residual[0]
        yield self.collect(buffers[3], state[0])

    def until(self) -> Iterator[Any]:
        state, done, iterations = [array.copy() for array in self.problem.start], np.zeros(1, np.uint8), 0
        (*buffers, old, fresh), flag = map(self.share, self.problem.matrix + state), self.buffer(done)
        while not done[0] and iterations < len(state[0]):
            self._iterate(len(state[0]), buffers, old, fresh)
            self.kernels["settle"](self.queue, (1,), None, fresh, self.problem.limit, old, flag)
            cl.enqueue_copy(self.queue, done, flag)
            iterations += 1
        solution = self.collect(buffers[3], state[0])
        yield iterations
        yield solution


class Network(_Loop):
    """The device computes the right branch while the host does the softmax. Only the weights are ever used in place:
    the other arrays are so small that a copy costs less than making a buffer of them."""

    scalar_types: ClassVar = {"dense": [None, None, np.int32, None]}

    def __call__(self) -> Iterator[Any]:
        queue, dense, batches = self.queue, self.kernels["dense"], self.problem.batches
        first, left, right, last = map(self.share, self.problem.weights)
        x, hidden, logits, values, shares, gated, scores = (self.buffer(batches[0]) for _ in range(7))
        grid, depth = batches[0].shape[::-1], batches[0].shape[1]
        for batch in batches:
            on_host, result = np.empty_like(batch), np.empty_like(batch)
            uploads = [cl.enqueue_copy(queue, x, batch, is_blocking=False)]  # dropping a copy's event would block
            dense(queue, grid, None, x, first, depth, hidden)
            dense(queue, grid, None, hidden, left, depth, logits)
            download = cl.enqueue_copy(queue, on_host, logits, is_blocking=False)
            dense(queue, grid, None, hidden, right, depth, values)
            download.wait()
            uploads.append(cl.enqueue_copy(queue, shares, solvers.softmax(on_host), is_blocking=False))
            self.kernels["gate"](queue, (batch.size,), None, shares, values, gated)
            dense(queue, grid, None, gated, last, depth, scores)
            cl.enqueue_copy(queue, result, scores)
            yield result


class Chain(_Loop):
    """Two buffers change places at each launch. The 4 KiB at each end are always copied."""

    source = stages.SOURCE

    def __call__(self) -> Iterator[Any]:
        queue, advance, start = self.queue, self.kernels["advance"], self.problem.start
        here, there, grid = self.buffer(start), self.buffer(start), start.shape
        for _ in range(self.problem.laps):
            upload, end = cl.enqueue_copy(queue, here, start, is_blocking=False), np.empty_like(start)
            for _ in range(self.problem.length):
                advance(queue, grid, None, here, there)
                here, there = there, here
            cl.enqueue_copy(queue, end, here)
            upload.wait()
            yield end


class Frames(_Loop):
    source = stages.SOURCE

    def __call__(self) -> Iterator[Any]:
        queue, blur, tone, frames = self.queue, self.kernels["blur"], self.kernels["tone"], self.problem.frames
        source, middle, target = (self.buffer(frames[0]) for _ in range(3))
        for frame in frames:
            result = np.empty_like(frame)
            if self.in_place:
                source, target = self.share(frame), self.share(result)
            else:
                _upload = cl.enqueue_copy(queue, source, frame, is_blocking=False)  # dropping the event would block
            blur(queue, frame.shape[::-1], None, source, middle)
            tone(queue, (frame.size,), None, middle, target)
            yield self.collect(target, result)
        queue.finish()
