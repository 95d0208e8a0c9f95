"""The parent's end of its worker processes: their sockets, boards and segments. It knows nothing of tasks."""

import contextlib
import itertools
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from taskgraph.device.processes import Processes, Segment
from taskgraph.runtime.remote.processes import board as b
from taskgraph.runtime.remote.processes import child, supervisor
from taskgraph.runtime.remote.processes.settings import Settings

_FIRST_SIZE = 1 << 16  # of a pooled segment
_MOST_LENT = 64  # segments, each of which takes two descriptors
_MOST_SPARE = 8
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)


class Worker:
    batch: Any = None  # the dispatcher's
    has_started = False
    is_reachable = True  # its socket is open, and it hasn't been told to die
    settings: Settings | None = None
    inbox: Segment | None = None
    outbox: Segment | None = None

    def __init__(self, number: int, slot: int, channel: socket.socket, board: b.Board) -> None:
        self.number, self.channel, self.board = number, channel, board
        self.slot = slot  # which its replacement takes over
        self._attached: dict[int, weakref.ref[Segment]] = {}

    @property
    def is_available(self) -> bool:
        return self.has_started and self.is_reachable

    def send(self, segments: Sequence[Segment], start: int, end: int, settings: Settings | None) -> None:
        """With no segments, there is no batch, and the worker lets go of all that it has."""
        attached = self._attached
        forget = [number for number, segment in attached.items() if not segments or segment() is None]
        new = [segment for segment in segments if segment.number not in attached]
        described = [(segment.number, segment.is_users) for segment in new]
        changed = None if settings is self.settings else settings
        order = pickle.dumps((forget, described, changed, [segment.number for segment in segments], start, end))
        self.settings = settings or self.settings
        for number in forget:
            del attached[number]
        for segment in new:
            attached[segment.number] = weakref.ref(segment)
        try:
            self.channel.sendall(len(order).to_bytes(4) + order, _QUIETLY)
            for first in range(0, len(new), child.MOST_DESCRIPTORS):
                descriptors = [segment.descriptor for segment in new[first : first + child.MOST_DESCRIPTORS]]
                socket.send_fds(self.channel, [b"!"], descriptors)
        except ConnectionError:
            pass  # the supervisor will report its death


class ProcessPool:
    """For the thread that drives, except `ring`. `on_reply` and `on_death` are called from `wait`."""

    def __init__(
        self, settings: Processes, on_reply: Callable[[Worker], None], on_death: Callable[[Worker, int | None], None]
    ) -> None:
        self.size = settings.workers
        self.workers: dict[int, Worker] = {}  # by number
        self._on_reply, self._on_death = on_reply, on_death
        self._library_threads = max(1, settings.cores // settings.workers)
        self._numbers = itertools.count()
        self._supervisor: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._poller = select.poll()
        self._by_descriptor: dict[int, Worker] = {}
        self._wake_reader, self._wake_writer = _socket_pair()
        self._wake_writer.setblocking(False)
        self._poller.register(self._wake_reader, select.POLLIN)
        self._spare: deque[Segment] = deque(maxlen=_MOST_SPARE)
        self._loans: weakref.WeakSet[Loan] = weakref.WeakSet()

    # Processes.

    def start_worker(self) -> None:
        """Asks for one more worker. It is of use once it `has_started`."""
        control = (self._supervisor or self._start_supervisor())[1]
        board = b.Board(Segment.new(b.SIZE))
        ours, theirs = _socket_pair()
        slot = min(set(range(self.size)).difference(worker.slot for worker in self.workers.values()))
        worker = Worker(next(self._numbers), slot, ours, board)
        self.workers[worker.number] = self._by_descriptor[ours.fileno()] = worker
        self._poller.register(ours, select.POLLIN)
        with theirs, contextlib.suppress(ConnectionError):  # `wait` finds that the supervisor is gone
            request = supervisor.MESSAGE.pack(worker.number, supervisor.START)
            socket.send_fds(control, [request], [theirs.fileno(), board.segment.descriptor])

    def kill(self, worker: Worker, number: int) -> None:
        worker.is_reachable = False
        if self._supervisor is not None:
            with contextlib.suppress(ConnectionError):
                self._supervisor[1].sendall(supervisor.MESSAGE.pack(worker.number, number), _QUIETLY)

    def _start_supervisor(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        multiprocessing = sys.modules.get("multiprocessing")
        spawns = sys.platform != "linux" or (multiprocessing and multiprocessing.get_start_method(True) == "spawn")
        ours, theirs = _socket_pair()
        with theirs, contextlib.ExitStack() as unless_started:
            unless_started.enter_context(ours)
            process = subprocess.Popen(
                supervisor.command(supervisor.__name__, theirs.fileno(), os.getpid(), int(bool(spawns))),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=dict.fromkeys(_THREAD_LIMITS, str(self._library_threads)) | dict(os.environ),
                start_new_session=True,
            )
            unless_started.pop_all()
        self._supervisor = process, ours
        self._poller.register(ours, select.POLLIN)
        return self._supervisor

    def stop_all(self) -> list[Worker]:
        """Ends every process, and returns the workers that there were."""
        if self._supervisor is not None:
            (process, control), self._supervisor = self._supervisor, None
            self._poller.unregister(control)
            with control, contextlib.suppress(OSError):
                control.shutdown(socket.SHUT_RDWR)
            if not any(worker.board.head[b.PID] for worker in self.workers.values()):
                process.kill()  # it may still be importing
            if process.wait():
                for worker in self.workers.values():
                    if pid := worker.board.head[b.PID]:
                        supervisor.kill_group(pid)
        self._spare.clear()
        return [self._remove(worker) for worker in list(self.workers.values())]

    def close(self) -> None:
        self.stop_all()
        self._wake_reader.close()
        self._wake_writer.close()

    def _remove(self, worker: Worker) -> Worker:
        self._hang_up(worker)
        return self.workers.pop(worker.number)

    def _hang_up(self, worker: Worker) -> None:
        worker.is_reachable = False
        if self._by_descriptor.pop(worker.channel.fileno(), None) is not None:
            self._poller.unregister(worker.channel)
            worker.channel.close()

    # Waiting.

    def ring(self) -> None:
        """Ends a `wait`, from any thread."""
        with contextlib.suppress(OSError):  # it is full, so it has been rung; or closed
            self._wake_writer.send(b"!")

    def wait(self, seconds: float, spins: bool = False) -> None:
        ready = self._poller.poll(0 if spins else 1000 * seconds)
        if spins and not ready:
            until = time.perf_counter_ns() + child.SPIN_NS
            while not (ready := self._poller.poll(0)) and time.perf_counter_ns() < until:
                os.sched_yield()
            ready = ready or self._poller.poll(1000 * seconds)
        has_report = False
        for descriptor, _ in ready:
            if (worker := self._by_descriptor.get(descriptor)) is not None:
                self._hear(worker)
            elif descriptor == self._wake_reader.fileno():
                self._wake_reader.recv(4096)
            else:
                has_report = True
        if has_report:
            self._hear_supervisor()

    def _hear(self, worker: Worker) -> None:
        if not _receive(worker.channel, 1):
            self._hang_up(worker)
            self.kill(worker, signal.SIGKILL)  # its task may only have closed the socket
        elif worker.has_started:
            self._on_reply(worker)
        else:
            worker.has_started = True

    def _hear_supervisor(self) -> None:
        assert self._supervisor is not None
        if report := _receive(self._supervisor[1], supervisor.MESSAGE.size):
            number, code = supervisor.MESSAGE.unpack(report)
            self._on_death(self._remove(self.workers[number]), code)
        else:
            for worker in self.stop_all():
                self._on_death(worker, None)

    # Pooled segments. A new one costs five times a used one, in page faults.

    def segments_for(self, worker: Worker) -> tuple[Segment, Segment]:
        worker.inbox = worker.inbox or self._segment()
        worker.outbox = worker.outbox or self._segment()
        return worker.inbox, worker.outbox

    def _segment(self) -> Segment:
        return self._spare.pop() if self._spare else Segment.new(_FIRST_SIZE)

    @property
    def can_lend(self) -> bool:
        return len(self._loans) < _MOST_LENT

    def lend_outbox(self, worker: Worker) -> "Loan":
        """For results that stay where they are."""
        assert worker.outbox is not None
        loan, worker.outbox = Loan(worker.outbox, self._spare), None
        self._loans.add(loan)
        return loan

    def stop_reusing(self, worker: Worker, segments: Mapping[int, Segment]) -> None:
        """A task has kept an array that lies in one of these, so none may be written again."""
        worker.inbox = worker.outbox = None
        for loan in self._loans:
            loan.is_returned &= loan.segment.number not in segments

    def release_memory(self) -> None:
        """Gives the pooled memory back, and makes idle workers let go of the user's."""
        self._spare.clear()
        for worker in self.workers.values():
            worker.inbox = worker.outbox = None
            if worker.is_available:
                worker.send((), 0, 0, None)


class Loan:
    """A pooled segment, which returns to the pool when this is dropped."""

    is_returned = True

    def __init__(self, segment: Segment, pool: deque[Segment]) -> None:
        self.segment, self._pool = segment, pool

    def __del__(self) -> None:
        if self.is_returned:
            self._pool.append(self.segment)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for each in pair:
        each.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return pair


def _receive(channel: socket.socket, size: int) -> bytes:
    try:
        return channel.recv(size, socket.MSG_WAITALL)
    except ConnectionError:
        return b""
