"""Opens a device and builds its kernels, on a thread of its own, because both can take seconds.

Tasks that need the same kernel share one build. A kernel, or the fact that none fits, is remembered; a failure to open
or to build is not, so a later task tries again. A build that nobody wants any more is dropped, so a cancel or a close
waits for one build at most.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

from taskgraph.device import Doorbell, Executor, Unsupported
from taskgraph.runtime.coordination.binding import outlines, scalar_values
from taskgraph.runtime.coordination.chain import Script
from taskgraph.runtime.coordination.work import Work, describe, echo

MAX_KERNELS = 1024

Resume: TypeAlias = Callable[[Work, BaseException | None], None]


class Builder:
    def __init__(
        self,
        executor: Executor,
        name: str,
        doorbell: Doorbell,
        post: Callable[[Callable[[], None]], None],
        resume: Resume,
    ) -> None:
        """`post` has the coordinator call a function; `resume` is called there for each task that waited."""
        self.opened = False
        self._closing = False
        self._executor = executor
        self._doorbell = doorbell
        self._post = post
        self._resume = resume
        self._kernels: OrderedDict[tuple[Any, ...], tuple[Any, str | None]] = OrderedDict()  # kernel, or why not
        self._waiting: dict[tuple[Any, ...], list[Work]] = {}
        self._foreseen: set[tuple[Any, ...]] = set()
        self._requests: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"taskgraph {name} builder", daemon=True)
        self._thread.start()

    def supply(self, work: Work) -> bool:
        """Sets `work.kernel`, or returns False and resumes the task later. Raises `Unsupported` if none fits."""
        signature = work.signature
        known = self._kernels.get(signature)
        if known is not None and known[1] is not None and (numbers := scalar_values(work)):
            self._kernels.move_to_end(signature)
            signature += numbers  # the refusal may have been for another call's values, as for too large a group
            known = self._kernels.get(signature)
        if known is not None:
            self._kernels.move_to_end(signature)
            work.kernel, refusal = known
            if refusal is not None:
                raise Unsupported(refusal)
            return True
        if signature in self._waiting:
            self._waiting[signature].append(work)
        else:
            self._request(signature, outlines(work), [work])
        return False

    def foresee(self, work: Work) -> bool:
        """Starts the task's build, with nothing waiting for it. Returns whether that is over, well or badly."""
        signature = work.signature
        if signature not in self._kernels and signature not in self._waiting and signature not in self._foreseen:
            if len(self._foreseen) >= MAX_KERNELS:
                self._foreseen.clear()
            self._foreseen.add(signature)
            self._request(signature, outlines(work), [])
        return signature not in self._waiting

    def close(self) -> None:
        self._closing = True
        self._requests.put(None)
        self._thread.join()
        self._waiting.clear()

    def _request(self, signature: tuple[Any, ...], arguments: list[Any], waiting: list[Work]) -> None:
        self._waiting[signature] = waiting
        self._requests.put(partial(self._build, signature, arguments, waiting))

    def _serve(self) -> None:
        while (request := self._requests.get()) is not None and not self._closing:
            request()
            del request  # it holds tasks, and so their runs

    def _build(self, signature: tuple[Any, ...], arguments: list[Any], waiting: list[Work]) -> None:
        kernel, error = None, None
        try:
            if waiting and all(work.run.execution.stopped for work in waiting[:]):
                self._post(partial(self._resume_all, signature, None))
                return
            if not self.opened:
                self._executor.start(self._doorbell, True)  # timed, for the learned costs
                self.opened = True
            what = signature[0]
            kernel = what.prepare(self._executor) if type(what) is Script else self._executor.prepare(what, arguments)
        except BaseException as raised:
            error = raised
        self._post(partial(self._built, signature, kernel, error))

    def _built(self, signature: tuple[Any, ...], kernel: Any, error: BaseException | None) -> None:
        if error is None or isinstance(error, Unsupported):
            self._kernels[signature] = kernel, None if error is None else describe(error, str)
            if len(self._kernels) > MAX_KERNELS:
                self._kernels.popitem(last=False)
            error = None
        self._resume_all(signature, error)

    def _resume_all(self, signature: tuple[Any, ...], error: BaseException | None) -> None:
        for count, work in enumerate(self._waiting.pop(signature, ())):
            self._resume(work, echo(error) if count and error is not None else error)
