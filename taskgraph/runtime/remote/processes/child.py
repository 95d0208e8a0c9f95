"""A worker process. It runs the batches that the parent puts in its inbox, one at a time."""

import contextlib
import contextvars
import faulthandler
import os
import pickle
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np
from numpy.lib.array_utils import byte_bounds

from taskgraph.device import DeviceError
from taskgraph.device.processes import Segment
from taskgraph.graph.layout import Layout
from taskgraph.graph.regions import address_of
from taskgraph.graph.task import Item, Task
from taskgraph.runtime.remote.processes import board as b
from taskgraph.runtime.remote.processes import settings
from taskgraph.runtime.remote.processes.shipping import Arena, Packer, attached
from taskgraph.runtime.remote.processes.writes import changes, state_of
from taskgraph.runtime.remote.worker import run_here

BATCH_NS = 10_000_000  # after this, the tasks that haven't started go back to the parent
MOST_DESCRIPTORS = 200  # in one message; Linux allows 253
SPIN_NS = 100_000  # waking a sleeping process takes longer than a small task
STOP_SIGNAL = getattr(signal, "SIGVTALRM", 0)  # the worker writes its traceback, and dies

_LARGEST_WORD = (1 << 63) - 1
_DEFAULT_RUNTIME = pickle.dumps(None)


class Job(NamedTuple):
    """A call that takes more than passing its operands in order."""

    function: Callable[..., Any]
    operands: Sequence[Any]
    layout: Layout | None
    originals: Sequence[Any] = ()  # all that it may write, as `Writes` lists it
    objects: int = 0  # how many of those, from the first, aren't plain arrays
    dense: Sequence[int] = ()  # the positions of the arrays whose new views can be made at home
    opaque: Sequence[Any] = ()

    def __call__(self) -> Any:
        args, kwargs = (self.operands, {}) if self.layout is None else self.layout.assemble(self.operands)
        objects = self.originals[: self.objects]
        before, pickles = [*map(state_of, objects)], [*map(cloudpickle.dumps, self.opaque)]
        value = _resolved(self.function(*args, **kwargs))
        if not self.originals:
            return value
        replacements = {at: each for at, each in enumerate(self.opaque) if cloudpickle.dumps(each) != pickles[at]}
        return _Effects(value, self, ([*map(changes, objects, before)], replacements))


class _Effects(NamedTuple):
    value: Any
    job: Job
    changes: tuple[list[Any], dict[int, Any]]  # as `Writes.write_back` takes them


class _EffectsPacker(Packer):
    """Refers to what the task was given to write, and to new views of that, so that they aren't copies at home."""

    def __init__(self, arena: Arena, shared: Mapping[int, Segment], job: Job) -> None:
        super().__init__(arena, shared)
        self._positions = {id(original): at for at, original in enumerate(job.originals)}
        self._dense = [(*byte_bounds(job.originals[at]), at) for at in job.dense]

    def persistent_id(self, value: Any) -> Any:
        position = self._positions.get(id(value))
        if position is None and type(value) is np.ndarray and value.base is not None and value.flags.writeable:
            low, high = byte_bounds(value)
            for start, end, at in self._dense:
                if start <= low < high <= end:
                    return at, address_of(value) - start, value.shape, value.dtype, value.strides
        return position


def _resolved(value: Any) -> Any:
    return run_here(value, _DEFAULT_RUNTIME) if isinstance(value, Task | Item) else value


def main(channel_descriptor: int, board_descriptor: int) -> NoReturn:
    code = 1
    try:
        for descriptor in channel_descriptor, board_descriptor:
            os.set_inheritable(descriptor, False)
        board = b.Board(Segment(board_descriptor, -1))
        board.head[b.PID] = os.getpid()
        os.lseek(board_descriptor, b.SIZE, os.SEEK_SET)
        faulthandler.enable(board_descriptor, all_threads=False)
        faulthandler.register(STOP_SIGNAL, board_descriptor, all_threads=False, chain=True)
        if sys.stdout is not None:
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # so that a crash loses no line
        with contextlib.suppress(EOFError, ConnectionError):
            _serve(socket.socket(fileno=channel_descriptor), board)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _serve(channel: socket.socket, board: b.Board) -> None:
    channel.setblocking(True)
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    last = settings.UNKNOWN
    channel.send(b"!")
    while True:
        until = time.perf_counter_ns() + SPIN_NS
        while not poller.poll(0) and time.perf_counter_ns() < until:
            os.sched_yield()
        order = b.Order._make(pickle.loads(_receive(channel, int.from_bytes(_receive(channel, 4)))))
        for number in order.forget:
            del attached[number]
        if not order.used:
            continue
        board.head[b.PHASE] = b.LOADING
        if order.new:
            _attach(channel, order.new)
        if order.settings is not None:
            settings.adopt(order.settings, last)
            last = order.settings
        contextvars.copy_context().run(_Batch(board, order).run)
        for number in order.used:
            if not attached[number].is_users and attached[number].has_arrays:
                board.head[b.HAS_KEPT_ARRAYS] = True
        for stream in sys.stdout, sys.stderr:
            try:  # noqa: SIM105  (this is on every round trip)
                stream.flush()
            except (AttributeError, OSError, ValueError):
                pass
        channel.send(b"!")


def _receive(channel: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := channel.recv(size - len(data))):
            raise EOFError
        data += more
    return data


def _attach(channel: socket.socket, segments: Sequence[tuple[int, bool]]) -> None:
    for first in range(0, len(segments), MOST_DESCRIPTORS):
        descriptors = socket.recv_fds(channel, 1, MOST_DESCRIPTORS)[1]
        for (number, is_users), descriptor in zip(segments[first : first + MOST_DESCRIPTORS], descriptors, strict=True):
            os.set_inheritable(descriptor, False)
            attached[number] = Segment(descriptor, number)
            attached[number].is_users = is_users


class _Batch:
    def __init__(self, board: b.Board, order: b.Order) -> None:
        self._board, self._order = board, order
        self._outbox = Arena(attached[order.used[1]])
        self._packer: Packer | None = None

    def run(self) -> None:
        board, order = self._board, self._order
        try:
            functions, arguments, staying = pickle.loads(
                attached[order.used[0]].reach(order.end)[order.start : order.end]
            )
        except BaseException as cause:
            error = DeviceError(
                f"its function or an argument can't be unpickled in a worker process: {_summary(cause)}"
            )
            error.__cause__ = cause
            self._put_error(0, error)
            board.head[b.PHASE] = b.UNREADABLE
            return
        head, words, kinds, times, clock = board.head, board.words, board.kinds, board.times, time.perf_counter_ns
        times[0] = now = clock()
        head[b.DEADLINE] = deadline = now + BATCH_NS
        head[b.PHASE] = b.RUNNING
        for index, (function, args) in enumerate(zip(functions, arguments, strict=True)):
            try:
                value = function(*args)
                if type(value) is int and -_LARGEST_WORD <= value <= _LARGEST_WORD:
                    words[index] = value
                elif value is None:
                    kinds[index] = b.NONE
                elif type(value) is float:
                    kinds[index], board.floats[index] = b.FLOAT, value
                else:
                    self._put_value(index, value, staying)
            except BaseException as error:
                if os.getpid() != head[b.PID]:
                    _end_fork(error)
                self._put_error(index, error)
                deadline = 0  # a failure may stop the run
            times[index + 1] = clock()
            # The count comes before the clock, so a parent that reads them the other way round knows what won't start.
            head[b.DONE] = index + 1
            if clock() > deadline:
                break
        head[b.PHASE] = b.OVER

    def _put_value(self, index: int, value: Any, staying: Container[int]) -> None:
        outbox, shared = self._outbox, {number: attached[number] for number in self._order.used}
        arrays = outbox.arrays
        value, job, changed = value if type(value) is _Effects else (_resolved(value), None, ())
        try:
            if job is not None:
                kind, data = b.EFFECTS, _EffectsPacker(outbox, shared, job).pack((value, *changed))
            else:
                self._packer = self._packer or Packer(outbox, shared)
                data = self._packer.pack(value)
                kind = b.PLAIN if self._packer.is_plain else b.PICKLED
                if index in staying:
                    kind = b.PARCEL if outbox.arrays == arrays else b.PARCEL_WITH_ARRAYS
            self._put(index, kind, data)
        except Exception as cause:
            what = f"its result (a {type(value).__qualname__})"
            if job is not None and job.objects:
                what += ", or an object that it wrote,"
            raise DeviceError(f"{what} can't be pickled to come back from its process: {_summary(cause)}") from cause

    def _put_error(self, index: int, error: BaseException) -> None:
        """The exception has a pickle of its own, so that its text arrives even if it can't."""
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        try:
            data: bytes | str = Packer(self._outbox, {}).pack(error)
        except Exception as cause:
            data = _summary(cause)
        self._put(index, b.ERROR, pickle.dumps((data, _summary(error), text)))

    def _put(self, index: int, kind: int, data: bytes) -> None:
        board = self._board
        board.words[index] = self._outbox.put(data)
        board.ends[index], board.kinds[index] = self._outbox.end, kind


def _end_fork(error: BaseException) -> NoReturn:
    """A child that a task forked shares the worker's board, and must not answer for the task."""
    code = error.code or 0 if isinstance(error, SystemExit) else error
    if not isinstance(code, int):
        traceback.print_exception(error)
    os._exit(code if isinstance(code, int) else 1)


def _summary(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()
