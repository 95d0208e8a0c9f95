"""Consecutive commands as one job: a table of instructions, worked out once, that `player` enqueues in one queue.

A tape takes kernels, copies within the device, and the transfers that gain nothing from a queue of their own. Larger
transfers stay separate jobs, so that they overlap with kernels and, on a card, go through pinned memory.
"""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from executors.opencl import player
from executors.opencl.clock import Clock
from executors.opencl.commands import Command, OnDevice
from executors.opencl.device import Device
from executors.opencl.faults import FaultWord
from executors.opencl.launch import Entry, Launch
from executors.opencl.layout import is_dense, place
from executors.opencl.queues import Queues, forget
from taskgraph.device import Job, commands

CARD_BYTES = 64 << 10  # a transfer this small is mostly latency
SHARED_BYTES = 4 << 20  # where the device's memory is the host's, a transfer competes with kernels instead
BURST_COMMANDS = 64  # of a loop, between waits. Waking a thread takes as long as ten small kernels do

_ZERO = array("q", [0])


class Tape:
    def __init__(self, recorded: Sequence[commands.Command]) -> None:
        self.length = len(recorded)
        self.fault_word: FaultWord | None = None  # if a kernel may write to it
        self.entries: dict[Entry, dict[int, object]] = {}  # each kernel's arguments, as the rows so far leave them
        self._constants: dict[Any, array[int]] = {}  # the memory that rows point to
        self._words: list[int] = []
        for number, command in enumerate(recorded):
            if type(command) is commands.Launch:
                self._add_launch(number, *command)
            else:
                row = self._row_of(command)
                self._words += row[0], number, *row[1:], *[0] * (player.ROW - 1 - len(row))
        if self.fault_word is not None:
            self._words += player.READ_FAULT, self.length, self.fault_word.buffer.int_ptr, 0, 0, 0, 0, 0
            self.length += 1
        self._rows = array("q", self._words)
        self.address, self.rows = self._rows.buffer_info()[0], len(self._rows) // player.ROW
        del self._words
        burst = max(BURST_COMMANDS // self.length, 1)
        self._states = [_ZERO * (player.EVENTS + burst * (self.length + 1)) for _ in range(2)]
        self.control = array("q", [*[state.buffer_info()[0] for state in self._states], burst, self.length, 0, 0, 0, 0])
        self.control_address = self.control.buffer_info()[0]

    def _add_launch(self, number: int, launch: Launch, arguments: Sequence[Any]) -> None:
        binding, grid, group = launch.fitted(arguments)
        if 0 in grid:  # an error before OpenCL 2.1
            self._words += player.MARKER, number, 0, 0, 0, 0, 0, 0
            return
        self.fault_word = self.fault_word or launch.fault_word
        kernel, held = launch.entry.handle.int_ptr, self.entries.setdefault(launch.entry, {})
        for index, position in binding.buffers:
            buffer = arguments[position].buffer
            self._words += player.SET_BUFFER, number, kernel, index, buffer, 0, 0, 0
        scalars = [(index, launch.packed(index, pack, arguments[at])) for index, at, pack in binding.scalars]
        for index, data in binding.constants + scalars:
            if index not in held or held[index] != data:
                held[index] = data
                self._words += player.SET_BYTES, number, kernel, index, len(data), self._address_of(data), 0, 0
        for index, memory in binding.scratch:
            self._words += player.SET_BYTES, number, kernel, index, memory.size, 0, 0, 0
        sizes = self._address_of(grid), self._address_of(group) if group else 0
        self._words += player.KERNEL, number, kernel, len(grid), *sizes, 0, 0

    def _row_of(self, command: commands.Command) -> tuple[int, ...]:
        match command:
            case commands.Upload(host, target, offset):
                return player.WRITE, target.buffer, offset, target.nbytes, host.anchor, host.address
            case commands.Download(source, offset, host):
                return player.READ, source.buffer, offset, source.nbytes, host.anchor, host.address
            case commands.Publish(source, _):
                return player.PUBLISH, source.buffer, source.nbytes
            case commands.Copy(source, target, box) if is_dense(source, box) and is_dense(target, box):
                return player.COPY, source.buffer, target.buffer, source.offset, target.offset, math.prod(box)
            case commands.Copy(source, target, box):
                (source_origin, source_pitches), (target_origin, target_pitches) = (
                    place(source, box),
                    place(target, box),
                )
                words = *source_origin, *target_origin, *box, *source_pitches, *target_pitches
                return player.COPY_BOX, source.buffer, target.buffer, self._address_of(words)
        raise TypeError(f"a tape can't hold {command!r}")

    def _address_of(self, data: bytes | tuple[int, ...]) -> int:
        if data not in self._constants:
            self._constants[data] = array("q", data + bytes(-len(data) % 8) if isinstance(data, bytes) else data)
        return self._constants[data].buffer_info()[0]


class Playback(OnDevice, commands.Playback):
    """A refusal is reported only once the commands before it have ended, as they use the buffers."""

    __slots__ = ("_shifts", "_state", "_table", "_tape", "completed", "recorder", "times")
    is_awaitable = True

    def __init__(
        self, recorder: "TapeRecorder", tape: Tape, table: Any, shifts: Any, after: Sequence[Job], timed: bool
    ) -> None:
        Command.__init__(self, after)
        self.recorder, self._tape, self._table, self._shifts = recorder, tape, table, shifts
        self._state = _ZERO * (player.EVENTS + tape.length + 1)
        self.times = np.zeros((tape.length, 2), np.int64) if timed else None
        self.completed = 0

    def enqueue(self, queue: Any, wait_for: list[Any] | None) -> Any:
        tape, state = self._tape, self._state
        for entry in tape.entries:
            entry.binding = None
        waits = array("q", [event.int_ptr for event in wait_for]) if wait_for else None
        address, size = state.buffer_info()
        error = player.enqueue(
            *(self.recorder.entry_points, queue.int_ptr, tape.address, tape.rows),
            *(self._table.buffer_info()[0], self._shifts.buffer_info()[0]),
            *(waits.buffer_info() if waits else (0, 0)),
            *(address, address + 8 * (size - 1)),
        )
        enqueued = state[player.ENQUEUED]
        if error:
            self.failure = self.recorder.device.failure(error, cl.status_code.to_string(error, "status %d"))
            if not enqueued:
                raise self.failure
        return cl.Event.from_int_ptr(state[player.EVENTS + enqueued - 1])

    def status(self) -> int:
        times = 0 if self.times is None else self.times.ctypes.data
        return player.collect(self.recorder.entry_points, self._state.buffer_info()[0], times)  # type: ignore[no-any-return]

    def afterwards(self, queues: Queues) -> bool:
        self.error = self.failure
        self.check(self._state[-1])
        return True

    def check(self, fault: int) -> None:
        """Takes the fault word's value. After a refusal it wasn't read, so the kernels that ran can't be trusted."""
        word = self._tape.fault_word
        if word is not None and (fault or self.error is not None):
            self.error, self._is_fault = self.error or word.error(fault), True

    def waiter(self) -> Any:
        return self.event

    def time(self, clock: Clock, not_before_ns: int) -> None:
        self.completed = self._state[player.COLLECTED]
        if self.times is None:
            self.end_ns = not_before_ns
            return
        end_ns = clock.span(self.event, self.event, self.start_ns)[1]
        ticks = self.times[: self.completed].reshape(-1)
        np.maximum.accumulate(ticks, out=ticks)  # some drivers don't time markers
        behind = (ticks[-1] - ticks) * self.recorder.device.tick_ns
        np.maximum(end_ns - behind.astype(np.int64), max(not_before_ns, self.start_ns), out=ticks)
        self.start_ns, self.end_ns = int(ticks[0]), int(ticks[-1])


class TapeRecorder:
    def __init__(self, device: Device, queues: Queues, borrows: bool, entry_points: int) -> None:
        self.device, self.entry_points = device, entry_points
        self._queues, self._borrows = queues, borrows
        self._queue = cl.CommandQueue(device.context, device.handle)  # for `run`, which reads no times
        self._queue_address = self._queue.int_ptr
        self._most_bytes = SHARED_BYTES if device.shares_memory else CARD_BYTES

    @staticmethod
    def of(device: Device, queues: Queues, borrows: bool) -> "TapeRecorder | None":
        """None where the compiled loops can't be had. Each command is then a job of its own."""
        table = player.entry_points()
        if table is None or not player.compile_loops():
            return None
        return TapeRecorder(device, queues, borrows, table.buffer_info()[0])

    @property
    def attended(self) -> bool:
        return self._queues.attended

    @attended.setter
    def attended(self, attended: bool) -> None:
        self._queues.attended = attended

    def takes(self, command: commands.Command) -> bool:
        if type(command) is commands.Launch:
            # A borrowed array may have to be realigned for the kernel, which takes several commands.
            return isinstance(command.kernel, Launch) and not (self._borrows and command.kernel.needs_alignment)
        if type(command) is commands.Upload:
            return command.source.is_contiguous and command.target.nbytes <= self._most_bytes
        if type(command) is commands.Download:
            return command.target.is_contiguous and command.source.nbytes <= self._most_bytes
        return type(command) in (commands.Copy, commands.Publish)

    def record(self, recorded: Sequence[commands.Command]) -> Tape:
        return Tape(recorded)

    def table(self, buffers: Sequence[Any]) -> "array[int]":
        return array("q", [0 if buffer is None else buffer.int_ptr for buffer in buffers])

    def play(self, tape: Tape, table: Any, shifts: Any, after: Sequence[Job], timed: bool) -> Playback:
        playback = Playback(self, tape, table, shifts, after, timed)
        self._queues.submit(playback)
        return playback

    def run(self, tape: Tape, table: Any, shifts: Any, loop: Any) -> tuple[int, Job | None]:
        for entry in tape.entries:
            entry.binding = None
        passes = player.run(
            *(self.entry_points, self._queue_address, tape.address, tape.rows),
            *(table.buffer_info()[0], shifts.buffer_info()[0], tape.control_address, loop.buffer_info()[0]),
        )
        refusal, status, fault, enqueued = tape.control[player.REFUSAL :]
        if not (refusal or status or fault):
            return passes, None
        job = Playback(self, tape, table, shifts, (), False)
        if code := status or refusal:
            job.error = self.device.failure(code, cl.status_code.to_string(code, "status %d"))
        job.completed, job._is_fault = enqueued, bool(status)
        job.check(fault)
        if status:
            forget((self._queue, tape))  # the driver may yet read a fault word into the tape's memory
        return passes, job
