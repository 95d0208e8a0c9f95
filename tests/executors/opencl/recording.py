"""Records what is enqueued and flushed, at the boundary with pyopencl.

A card starts nothing until its queue is flushed, so it hangs on the faults that this lists. CPU drivers start work
unasked, and hide them.
"""

import itertools
from collections import Counter

import pyopencl as cl

from executors.opencl.executor import OpenCLExecutor
from executors.opencl.tape import TapeRecorder

_PUBLIC = ("enqueue_barrier", "enqueue_map_buffer", "enqueue_marker", "enqueue_nd_range_kernel")
_PRIVATE = [f"_enqueue_{verb}_buffer{form}" for verb in ("read", "write", "copy") for form in ("", "_rect")]


class Recording:
    def __init__(self, monkeypatch):
        self.calls = Counter()
        self.waits_across_queues = 0
        self.faults = set()
        monkeypatch.setattr(TapeRecorder, "of", lambda *arguments: None)  # tapes would pass pyopencl by
        self._unflushed = {}  # the events of each queue since its last flush
        for owner, names in ((cl, _PUBLIC), (cl._cl, _PRIVATE)):
            for name in names:
                monkeypatch.setattr(owner, name, self._recorded(name.lstrip("_"), getattr(owner, name)))
        flush, unmap, poll = cl.CommandQueue.flush, cl.MemoryMap.release, OpenCLExecutor.poll

        def recorded_flush(queue):
            self._unflushed.pop(queue, None)
            flush(queue)

        def recorded_unmap(mapping, queue):
            return self._recorded("unmap", lambda queue: unmap(mapping, queue))(queue)

        def recorded_poll(executor):
            ended = poll(executor)  # the coordinator may now sleep until the device rings
            lanes = executor._queues._lanes if hasattr(executor, "_queues") else ()
            if any(self._unflushed.get(lane.queue) and lane.commands for lane in lanes):
                self.faults.add("the host may wait for an unflushed queue")
            return ended

        monkeypatch.setattr(cl.CommandQueue, "flush", recorded_flush)
        monkeypatch.setattr(cl.MemoryMap, "release", recorded_unmap)
        monkeypatch.setattr(OpenCLExecutor, "poll", recorded_poll)

    def _recorded(self, name, enqueue):
        def recorded(queue, *arguments, **keywords):
            self.calls[name.removeprefix("enqueue_")] += 1
            lists = [argument for argument in (*arguments, *keywords.values()) if isinstance(argument, list)]
            for event in itertools.chain(*lists):
                if (other := event.command_queue) != queue:
                    self.waits_across_queues += 1
                    if event in self._unflushed.get(other, ()):
                        self.faults.add("a queue waits for an unflushed one")
            result = enqueue(queue, *arguments, **keywords)
            self._unflushed.setdefault(queue, []).append(result[1] if isinstance(result, tuple) else result)
            return result

        return recorded
