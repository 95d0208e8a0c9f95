"""Opens a device and builds its kernels, on a thread of its own, because both can take seconds.

Calls that need the same kernel share one build. A kernel, or the fact that none fits, is remembered; a failure to open
or to build is not, so a later task tries again. A build that nobody wants any more is dropped, so a cancel or a close
waits for one build at most.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeAlias

from taskgraph.device import Doorbell, Unsupported
from taskgraph.offload.lowering.binding import Call
from taskgraph.offload.run import Execution, describe
from taskgraph.placement.sites import Device

MAX_KERNELS = 4096  # more than one batch can need

Signature: TypeAlias = tuple[Any, ...]
Post: TypeAlias = Callable[[Callable[[], None]], None]  # has the coordinator call a function


class Waiter(NamedTuple):
    execution: Execution | None  # the build is dropped if that has stopped
    then: Callable[[BaseException | None], None]


class Builder:
    def __init__(self, device: Device, doorbell: Doorbell, post: Post) -> None:
        self.opened = False
        self._closing = False
        self._executor, self._doorbell, self._post = device.executor, doorbell, post
        self._kernels: OrderedDict[Signature, tuple[Any, str | None]] = OrderedDict()  # a kernel, or why there is none
        self._waiting: dict[Signature, list[Waiter]] = {}
        self._prebuilt: set[Signature] = set()
        self._requests: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"taskgraph {device.name} builder", daemon=True)
        self._thread.start()

    def lookup(self, call: Call) -> Signature | None:
        """Sets `call.kernel`, or returns the key to `build` it under. Raises `Unsupported` if no kernel fits."""
        key = call.signature
        known = self._kernels.get(key)
        if known is not None and known[1] is not None and (numbers := call.numbers()):
            self._kernels.move_to_end(key)
            key += numbers  # the refusal may have been for another call's values, as for too large a group
            known = self._kernels.get(key)
        if known is None:
            return key
        self._kernels.move_to_end(key)
        call.kernel, refusal = known
        if refusal is not None:
            raise Unsupported(refusal)
        return None

    def build(self, key: Signature, outlines: list[Any], waiter: Waiter) -> None:
        if key not in self._waiting:
            self._waiting[key] = [waiter]
            self._requests.put(partial(self._build, key, outlines, self._waiting[key]))
        else:
            self._waiting[key].append(waiter)

    def prebuild(self, call: Call, then: Callable[[BaseException | None], None]) -> bool:
        """Starts a build, once, with no task waiting for it. Returns whether that is over, well or badly."""
        key = call.signature
        if key not in self._kernels and key not in self._prebuilt:
            if len(self._prebuilt) >= MAX_KERNELS:
                self._prebuilt.clear()
            self._prebuilt.add(key)
            self.build(key, call.outlines(), Waiter(None, then))
        return key not in self._waiting

    def close(self) -> None:
        self._closing = True
        self._requests.put(None)
        self._thread.join()
        self._waiting.clear()

    def _serve(self) -> None:
        while (request := self._requests.get()) is not None and not self._closing:
            request()
            del request  # it holds tasks, and so their runs

    def _build(self, key: Signature, outlines: list[Any], waiting: list[Waiter]) -> None:
        kernel, error = None, None
        try:
            if all(execution is not None and execution.stopped for execution, _ in waiting[:]):
                self._post(partial(self._resume, key, None))
                return
            if not self.opened:
                self._executor.start(self._doorbell, True)  # timed, for the learned costs
                self.opened = True
            kernel = self._executor.prepare(key[0], outlines)
        except BaseException as raised:
            error = raised
        self._post(partial(self._built, key, kernel, error))

    def _built(self, key: Signature, kernel: Any, error: BaseException | None) -> None:
        if error is None or isinstance(error, Unsupported):
            self._kernels[key] = kernel, None if error is None else describe(error, str)
            if len(self._kernels) > MAX_KERNELS:
                self._kernels.popitem(last=False)
            error = None
        self._resume(key, error)

    def _resume(self, key: Signature, error: BaseException | None) -> None:
        for waiter in self._waiting.pop(key, ()):
            waiter.then(error)
