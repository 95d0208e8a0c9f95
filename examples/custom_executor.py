"""A new kind of device, "toy", from nothing but `taskgraph.device`.

Its memory is byte arrays, its kernels are Python functions, and one thread does its jobs in the order they came, which
satisfies every `after`. A real device would put its driver's calls where the NumPy calls are.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np

from taskgraph.device import DeviceArray, DeviceError, DeviceInfo, Executor, Job, Unsupported

MEMORY = 64 << 20


def contents(array):
    return np.ndarray(array.shape, array.dtype, array.buffer)


class ToyExecutor(Executor):
    def describe(self):
        return DeviceInfo(kind="toy", name="A toy device", memory=MEMORY, simulated=True)

    def start(self, doorbell, timed):
        self.doorbell = doorbell
        self.engine = ThreadPoolExecutor(max_workers=1)
        self.ended = SimpleQueue()
        self.allocated = 0

    def close(self):
        self.engine.shutdown()  # waits for the jobs in flight

    def implements(self, op):
        return op.builtin or bool(op.implementations("toy"))

    def prepare(self, op, arguments):
        """The place to compile: it is called on a thread that may block, and its result is reused."""
        if not self.implements(op):
            raise Unsupported(f"{op.name} has no kernel for the toy device")
        return next(iter(op.implementations("toy")), op.reference)

    def allocate(self, nbytes):
        if self.allocated + nbytes > MEMORY:
            raise MemoryError(f"the toy device has {MEMORY - self.allocated:,} bytes free, not {nbytes:,}")
        self.allocated += nbytes
        return np.empty(nbytes, np.uint8)

    def free(self, buffer):
        self.allocated -= buffer.nbytes

    def upload(self, source, target, after):
        return self.enqueue(after, np.copyto, contents(target), source)

    def download(self, source, target, after):
        return self.enqueue(after, np.copyto, target, contents(source))

    def launch(self, kernel, arguments, after):
        return self.enqueue(after, kernel, *[contents(x) if isinstance(x, DeviceArray) else x for x in arguments])

    def poll(self):
        return [self.ended.get() for _ in range(self.ended.qsize())]

    def enqueue(self, after, work, *arguments):
        job = Job(lane="engine")
        self.engine.submit(self.perform, job, tuple(after), work, arguments)
        return job

    def perform(self, job, after, work, arguments):
        job.start_ns = time.perf_counter_ns()
        try:
            if any(earlier.error is not None for earlier in after):
                raise DeviceError("a job that this one waited for failed")
            work(*arguments)
        except BaseException as error:
            job.error = error
        job.end_ns = time.perf_counter_ns()
        self.ended.put(job)
        self.doorbell.ring()  # last, so that the poll it causes finds the job


def main():
    import taskgraph as tg
    from taskgraph.testing import check_executor

    x = np.linspace(-1, 1, 5, dtype=np.float32)
    g = tg.Graph()
    y = g.add(tg.ops.relu, g.add(tg.ops.add, x, x, on="toy"), on="toy")
    with tg.Runtime(ToyExecutor(), trace=True) as rt:
        run = rt.run(g)
    np.testing.assert_array_equal(run[y], np.maximum(x + x, 0))
    print(run[y], [(span.device, span.kind) for span in run.trace.spans])

    for check, outcome in check_executor(ToyExecutor, failing=lambda a, b, out: 1 / 0).items():
        print(f"{check}: {outcome}")


if __name__ == "__main__":
    main()
