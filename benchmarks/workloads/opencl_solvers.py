"""Device programs as a user would write them with taskgraph. `peers/pyopencl_loops.py` has each one by hand.

A program is made once, off the clock, and may be called many times. A call starts from the same state, and yields what
the host reads after each lap: a run, or a stream's item. A solver then yields its final state.
"""

from collections.abc import Iterator
from itertools import count, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

import taskgraph as tg
from benchmarks.workloads import opencl_stages as stages
from executors import opencl

Array = NDArray[Any]

# Apart from the other kernels, since a device without doubles can't build these.
CG_SOURCE = """
#define IN __global const double *
#define OUT __global double *
__kernel void spmv(__global const int *starts, __global const int *columns, IN values, IN p, OUT q) {
    int i = get_global_id(0);
    double sum = 0;
    for (int k = starts[i]; k < starts[i + 1]; k++) sum += values[k] * p[columns[k]];
    q[i] = sum;
}
__kernel void inner(IN a, IN b, int n, OUT out) {
    __local double parts[64];
    int lane = get_local_id(0);
    double sum = 0;
    for (int i = lane; i < n; i += 64) sum += a[i] * b[i];
    parts[lane] = sum;
    for (int step = 32; step; step /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (lane < step) parts[lane] += parts[lane + step];
    }
    if (lane == 0) *out = parts[0];
}
__kernel void descend(IN rr, IN pq, IN p, IN q, OUT x, OUT r) {
    int i = get_global_id(0);
    double alpha = *rr / *pq;
    x[i] += alpha * p[i];
    r[i] -= alpha * q[i];
}
__kernel void turn(IN fresh, IN old, IN r, OUT p) {
    int i = get_global_id(0);
    p[i] = r[i] + *fresh / *old * p[i];
}
__kernel void settle(IN fresh, double limit, OUT old, __global uchar *done) {
    *old = *fresh;
    *done = *fresh < limit;
}
"""

SOURCE = """
#define IN __global const float *
#define OUT __global float *
__kernel void step_h(IN ez, OUT hx, OUT hy) {  // ez has a halo row below
    int j = get_global_id(0), w = get_global_size(0), p = get_global_id(1) * w + j;
    if (j < w - 1) hx[p] -= 0.5f * (ez[p + 1] - ez[p]);
    hy[p] += 0.5f * (ez[p + w] - ez[p]);
}
__kernel void step_e(IN hx, IN hy, OUT ez) {  // hy has a halo row above
    int j = get_global_id(0), w = get_global_size(0), p = get_global_id(1) * w + j;
    if (j > 0) ez[p] += 0.5f * (hy[p + w] - hy[p] - hx[p] + hx[p - 1]);
}
__kernel void leapfrog(IN now, OUT other) {
    long j = get_global_id(0), i = get_global_id(1), w = get_global_size(0), h = get_global_size(1), p = i * w + j;
    if (i > 0 && i < h - 1 && j > 0 && j < w - 1)
        other[p] = now[p] - other[p] + 0.25f * (now[p - 1] + now[p + 1] + now[p - w] + now[p + w]);
}
__kernel void fill(float value, int stride, OUT out) { out[get_global_id(0) * stride] = value; }
__kernel void dense(IN x, IN weights, int depth, OUT out) {
    long j = get_global_id(0), i = get_global_id(1), w = get_global_size(0);
    float sum = 0;
    for (long k = 0; k < depth; k++) sum += x[i * depth + k] * weights[k * w + j];
    out[i * w + j] = fmax(sum, 0.1f * sum);
}
__kernel void gate(IN a, IN b, OUT out) { out[get_global_id(0)] = a[get_global_id(0)] * b[get_global_id(0)]; }
"""


@tg.op
def spmv(starts: tg.In, columns: tg.In, values: tg.In, p: tg.In, q: tg.Out) -> None:
    q[...] = np.add.reduceat(values * p[columns], starts[:-1])


@tg.op
def inner(a: tg.In, b: tg.In, out: tg.Out) -> None:
    out[...] = a @ b


@tg.op
def descend(rr: tg.In, pq: tg.In, p: tg.In, q: tg.In, x: tg.InOut, r: tg.InOut) -> None:
    x += rr / pq * p
    r -= rr / pq * q


@tg.op
def turn(fresh: tg.In, old: tg.In, r: tg.In, p: tg.InOut) -> None:
    p[...] = r + fresh / old * p


@tg.op(out=lambda fresh, limit, old: ((), np.bool_))
def settle(fresh: tg.In, limit: float, old: tg.InOut, done: tg.Out) -> None:
    old[...] = fresh
    done[...] = fresh[0] < limit


@tg.op
def step_h(ez: tg.In, hx: tg.InOut, hy: tg.InOut) -> None:
    hx[:, :-1] -= 0.5 * (ez[:-1, 1:] - ez[:-1, :-1])
    hy += 0.5 * (ez[1:] - ez[:-1])


@tg.op
def step_e(hx: tg.In, hy: tg.In, ez: tg.InOut) -> None:
    ez[:, 1:] += 0.5 * (hy[1:, 1:] - hy[:-1, 1:] - hx[:, 1:] + hx[:, :-1])


@tg.op
def leapfrog(now: tg.In, other: tg.InOut) -> None:
    """Turns the step before `now` into the step after it."""
    around = now[1:-1, :-2] + now[1:-1, 2:] + now[:-2, 1:-1] + now[2:, 1:-1]
    other[1:-1, 1:-1] = now[1:-1, 1:-1] - other[1:-1, 1:-1] + 0.25 * around


@tg.op
def fill(value: float, out: tg.Out) -> None:
    out[...] = value


@tg.op(out=lambda x, weights: ((x.shape[0], weights.shape[1]), x.dtype))
def dense(x: tg.In, weights: tg.In, out: tg.Out) -> None:
    total = x @ weights
    out[...] = np.maximum(total, 0.1 * total)


@tg.op(out=lambda a, b: a)
def gate(a: tg.In, b: tg.In, out: tg.Out) -> None:
    out[...] = a * b


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


for _op in spmv, descend, turn, settle:
    _op.register("gpu", opencl.Kernel(CG_SOURCE))
inner.register("gpu", opencl.Kernel(CG_SOURCE, grid=(64,), group=(64,), args=lambda a, b, out: (a, b, a.size, out)))
step_h.register("gpu", opencl.Kernel(SOURCE, grid=lambda ez, hx, hy: hx.shape[::-1]))
step_e.register("gpu", opencl.Kernel(SOURCE, grid=lambda hx, hy, ez: ez.shape[::-1]))
leapfrog.register("gpu", opencl.Kernel(SOURCE, grid=lambda now, other: now.shape[::-1]))
fill.register("gpu", opencl.Kernel(SOURCE, args=lambda value, out: (value, 1, out)))
dense.register(
    "gpu",
    opencl.Kernel(SOURCE, grid=lambda x, w, out: out.shape[::-1], args=lambda x, w, out: (x, w, x.shape[1], out)),
)
gate.register("gpu", opencl.Kernel(SOURCE))


def _restore(arrays: list[Array], start: list[Array]) -> None:
    for array, values in zip(arrays, start, strict=True):
        array[...] = values


class _Fields:
    """Resident fields, which a graph advances by several steps. The host reads one cell of the first after each lap."""

    def __init__(self, start: list[Array], laps: int, probe: tuple[int, int]) -> None:
        self.start, self.laps, self.probe = start, laps, probe
        self._fields = [field.copy() for field in start]
        self.graph = tg.Graph(type(self).__name__)

    def __call__(self, rt: tg.Runtime) -> Iterator[Any]:
        _restore(self._fields, self.start)
        first, (i, j) = self._fields[0], self.probe
        with rt.resident(*self._fields):
            for _ in range(self.laps):
                rt.run(self.graph)
                yield rt.fetch(first[i, j : j + 1])[0]
        yield first


class FDTD(_Fields):
    """Maxwell's equations in two dimensions, in strips with halos. The first and last rows are walls."""

    def __init__(self, side: int, strips: int, steps: int, laps: int, on: str = "gpu") -> None:
        start = [np.zeros((side + 2, side), np.float32) for _ in range(3)]
        i, j = np.ogrid[1 : side + 1, :side]
        start[0][1:-1] = np.exp(-((i - side / 2) ** 2 + (j - side / 2) ** 2) / 30)
        super().__init__(start, laps, probe=(side // 2 - 2, side // 2 - 2))
        self.steps, self.cuts = steps, list(pairwise(np.linspace(1, side + 1, strips + 1, dtype=int).tolist()))
        ez, hx, hy = self._fields
        for _ in range(steps):
            for a, b in self.cuts:
                self.graph.add(step_h, ez[a : b + 1], hx[a:b], hy[a:b], on=on)
            for a, b in self.cuts:
                self.graph.add(step_e, hx[a:b], hy[a - 1 : b], ez[a:b], on=on)


class Wave(_Fields):
    """The wave equation in two buffers that change places, driven at the top row and the left column."""

    def __init__(self, side: int, steps: int, laps: int, on: str = "gpu") -> None:
        super().__init__([np.zeros((side, side), np.float32) for _ in range(2)], laps, probe=(2, 3))
        self.drive = np.sin(np.linspace(0, 2 * np.pi, steps, endpoint=False) + 1).tolist()  # an even number of steps
        now, other = self._fields
        for level in self.drive:
            self.graph.add(leapfrog, now, other, on=on)
            self.graph.add(fill, level, other[0], on=on)
            self.graph.add(fill, -level, other[:, 0], on=on)
            now, other = other, now


class ConjugateGradients:
    """Poisson's equation, with a CSR matrix. The host reads the squared residual after each iteration, to stop."""

    limit = 1e-16

    def __init__(self, side: int, on: str = "gpu") -> None:
        cells = np.pad(np.arange(side * side, dtype=np.int32).reshape(side, side), 1, constant_values=-1)
        stencil = cells[:-2, 1:-1], cells[1:-1, :-2], cells[1:-1, 1:-1], cells[1:-1, 2:], cells[2:, 1:-1]
        columns = np.stack(stencil, axis=-1).reshape(-1, 5)
        inside = columns >= 0
        starts = np.concatenate([[0], inside.sum(axis=1).cumsum()]).astype(np.int32)
        self.matrix = [starts, columns[inside], np.broadcast_to([-1.0, -1, 4, -1, -1], columns.shape)[inside]]
        b = np.random.default_rng(0).normal(size=side * side)
        # x, r, p, q, p.q, and r.r of this iteration and of the next
        self.start = [np.zeros_like(b), b, b, np.zeros_like(b), np.zeros(1), np.array([b @ b]), np.zeros(1)]
        self._state = [array.copy() for array in self.start]
        old, fresh = self._state[-2:]
        self._even_and_odd = [(self._iteration(old, fresh, on), fresh), (self._iteration(fresh, old, on), old)]
        self._step = self._iteration(old, fresh, on)
        self._converged = self._step.add(settle, fresh, self.limit, old, on=on)

    def _iteration(self, old: Array, fresh: Array, on: str) -> tg.Graph:
        (x, r, p, q, pq), g = self._state[:5], tg.Graph("conjugate gradients")
        g.add(spmv, *self.matrix, p, q, on=on)
        g.add(inner, p, q, pq, on=on)
        g.add(descend, old, pq, p, q, x, r, on=on)
        g.add(inner, r, r, fresh, on=on)
        g.add(turn, fresh, old, r, p, on=on)
        return g

    def __call__(self, rt: tg.Runtime) -> Iterator[Any]:
        _restore(self._state, self.start)
        with rt.resident(*self.matrix, *self._state):
            for iteration in count():
                graph, fresh = self._even_and_odd[iteration % 2]
                rt.run(graph)
                yield (residual := rt.fetch(fresh)[0])
                if not residual >= self.limit:
                    break
        yield self._state[0]

    def until(self, rt: tg.Runtime) -> Iterator[Any]:
        """The whole solve as one lap, which gives the number of iterations. A sixth kernel decides when to stop."""
        _restore(self._state, self.start)
        yield rt.run(self._step, repeat=len(self._state[0]), until=self._converged).passes
        yield self._state[0]


class Network:
    """Batches go through a diamond of dense layers. One branch has a softmax on the CPU; the weights are resident."""

    def __init__(self, rows: int, width: int, laps: int, on: str = "gpu") -> None:
        random = np.random.default_rng(0)
        self.batches = list(random.standard_normal((laps, rows, width), np.float32))
        self.weights = [random.standard_normal((width, width), np.float32) / width**0.5 for _ in range(4)]
        self.graph = g = tg.Graph("network")
        first, left, right, last = self.weights
        hidden = g.add(dense, g.input("batch"), first, on=on)
        shares = g.add(softmax, g.add(dense, hidden, left, on=on))
        gated = g.add(gate, shares, g.add(dense, hidden, right, on=on), on=on)
        self._scores = g.add(dense, gated, last, on=on)

    def __call__(self, rt: tg.Runtime) -> Iterator[Any]:
        with rt.resident(*self.weights):
            for batch in self.batches:
                yield rt.run(self.graph, {"batch": batch})[self._scores]


class Chain:
    """Small kernels, each of which takes the value of the one before. A lap starts and ends on the host."""

    def __init__(self, length: int, laps: int, on: str = "gpu") -> None:
        self.length, self.laps = length, laps
        self.start = np.arange(1024, dtype=np.float32)
        self.graph = tg.Graph("chain")
        self._last: Any = self.start
        for _ in range(length):
            self._last = self.graph.add(stages.step, self._last, on=on)

    def __call__(self, rt: tg.Runtime) -> Iterator[Any]:
        for _ in range(self.laps):
            yield rt.run(self.graph)[self._last]


class Frames:
    """One stream of frames, through a blur and a tone curve, each into a new array."""

    def __init__(self, side: int, frames: int, on: str = "gpu") -> None:
        self.frames = list(np.random.default_rng(0).random((frames, side, side), np.float32))
        self.graph = g = tg.Graph("frames")
        self._toned = g.add(stages.tone, g.add(stages.blur, g.input("frame"), on=on), on=on)

    def __call__(self, rt: tg.Runtime) -> Iterator[Any]:
        for run in rt.stream(self.graph, ({"frame": frame} for frame in self.frames)):
            yield run[self._toned]
