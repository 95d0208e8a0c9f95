"""Drives an executor as the coordinator would."""

import time

import numpy as np

from taskgraph.core.doorbell import Doorbell
from taskgraph.device import DeviceArray

PATIENCE = 30


class Rig:
    def __init__(self, executor, timed=False):
        self.executor = executor
        self.doorbell = Doorbell()
        self.ended = []
        executor.start(self.doorbell, timed)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.executor.close()

    def like(self, array):
        return DeviceArray(self.executor.allocate(max(array.nbytes, 1)), array.shape, array.dtype)

    def prepare(self, op, *arguments):
        outlines = [
            DeviceArray(None, x.shape, x.dtype) if isinstance(x, np.ndarray | DeviceArray) else x for x in arguments
        ]
        return self.executor.prepare(op, outlines)

    def wait(self, *jobs, on_timer=False):
        """Unless `on_timer`, polls again only when the doorbell rings, so a lost ring fails the test."""
        deadline = time.monotonic() + PATIENCE
        waiting = set(jobs).difference(self.ended)
        while True:
            ended = self.executor.poll()
            self.ended += ended
            waiting.difference_update(ended)
            if not waiting:
                return
            self.doorbell.wait(0.01 if on_timer else PATIENCE)
            assert time.monotonic() < deadline, "the doorbell didn't ring, or a job never ended"

    def call(self, op, *args, kernel=None):
        """The operator's value, computed on the device."""
        arguments, value = op.bind(op.arrange(args))
        kernel = kernel or self.prepare(op, *arguments)
        placed = [self.like(x) if isinstance(x, np.ndarray) else x for x in arguments]
        arrays = [(p.access, x, on) for p, x, on in zip(op.parameters, arguments, placed, strict=True) if x is not on]
        uploads = [self.executor.upload(x, on, ()) for access, x, on in arrays if access.reads]
        placed += [self.like(np.empty(*each)) for each in getattr(kernel, "temporaries", ())]
        jobs = list(uploads)
        for stage, positions in getattr(kernel, "stages", [(kernel, range(len(placed)))]):
            jobs.append(self.executor.launch(stage, [placed[position] for position in positions], list(jobs)))
        jobs += [self.executor.download(on, x, list(jobs)) for access, x, on in arrays if access.writes]
        self.wait(*jobs)
        for on in placed:
            if isinstance(on, DeviceArray):
                self.executor.free(on.buffer)
        for job in jobs:
            if job.error is not None:
                raise job.error
        return value
