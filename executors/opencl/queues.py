"""Getting commands into a device's queues, and out again in order.

A command is enqueued as soon as those before it are, tied to them by events. One that must wait for the host (for a
staging block, or a copy into it) is held here with its followers, never behind a user event: drivers disagree on those.

Queues run in order, so only the oldest command of each is polled and has a callback. Queues are flushed when they were
idle, before another waits on them, and at each poll.

Failures are passed on here, not by the driver. After a command fails on the device, drivers variously run, fail,
pretend to finish or forget the ones behind it, so all that were in flight fail, and fresh queues take over.
"""

import ctypes
from collections import deque
from contextlib import suppress
from time import perf_counter_ns, sleep
from typing import Any

import pyopencl as cl

from executors.opencl.clock import Clock
from executors.opencl.commands import Command
from executors.opencl.device import Device
from executors.opencl.lane import Lane
from executors.opencl.staging import Block, Staging
from executors.opencl.threads import Finished, Threads
from taskgraph.device import Doorbell

_RUNNING = cl.command_execution_status.RUNNING
_PATIENCE_NS = 1_000_000_000  # for a command to start or end, after another has failed

# What a failure touched is never released: that blocks if the driver has abandoned it, and can crash PoCL.
_forgotten: list[Any] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_forgotten))  # not even at exit

forget = _forgotten.append


class Queues:
    def __init__(self, device: Device, streams: int, doorbell: Doorbell, timed: bool) -> None:
        self.shares_memory = device.shares_memory
        self.attended = False  # a thread waits for the commands that are awaitable, so those need no callback
        self.device = device
        self._doorbell = doorbell
        self._clock = Clock(device.tick_ns) if timed else None
        names = ["queue 0"] if streams == 1 else ["upload 0", *(f"compute {i}" for i in range(streams)), "download 0"]
        self._lanes = [Lane(name, device, timed, doorbell) for name in names]
        self.upload_lane, self.download_lane = self._lanes[0], self._lanes[-1]
        self.compute_lanes = self._lanes[1:-1] or self._lanes[:]
        self._peer_lanes: dict[Device, Lane] = {}
        self._staging = Staging(None if device.shares_memory else cl.CommandQueue(device.context, device.handle))
        self._back_from_threads: Finished = deque()
        self.copiers = Threads("copier", 2, self._back_from_threads, doorbell)  # one for each direction of the link
        self.routines = Threads("routines", 1, self._back_from_threads, doorbell)  # kernel objects aren't thread-safe
        self._starved: deque[Command] = deque()  # waiting for a staging block
        self._retries: deque[Command] = deque()
        self._refused: deque[Command] = deque()  # failed without reaching the device
        self._ended: list[Command] = []
        self._unfinished = 0
        self._progress = 0  # commands that have ended, internal ones included
        self._give_up_ns = 0

    def submit(self, command: Command) -> Command:
        self._unfinished += 1
        self._advance(command)
        return command

    def poll(self) -> list[Command]:
        while self._unfinished:
            while self._back_from_threads:
                command, error = self._back_from_threads.popleft()
                command.error = command.error or error
                if command.queue_lane is None:
                    self._retries.append(command)
                else:
                    self._end(command)
            while self._retries:
                self._advance(self._retries.popleft())
            count = self._progress
            while self._refused and all(earlier.ended for earlier in self._refused[0].after):
                self._end(self._refused.popleft())
            blocked = bool(self._refused)
            for lane in self._lanes:
                if lane.commands:
                    blocked |= self._collect(lane)
            if not self._retries and not (blocked and self._progress > count):
                break
        for lane in self._lanes:
            if lane.unflushed:
                lane.flush()
        ended, self._ended = self._ended, []
        return ended

    def close(self) -> None:
        while self._unfinished:
            if not self.poll():
                sleep(0.0005)  # not clFinish, which may never return after a failure
        self.copiers.close()
        self.routines.close()
        self._staging.close()
        for lane in self._lanes:
            lane.watcher.close()

    def hold(self, command: Command, earlier: Command) -> None:
        """Tries `command` again when `earlier` is enqueued or ends."""
        if earlier.followers is None:
            earlier.followers = []
        earlier.followers.append(command)

    def take_block(self, command: Command, nbytes: int) -> Block | None:
        """Every holder has its predecessors enqueued already, so blocks always come back."""
        block = self._staging.take(nbytes)
        if block is None:
            self._starved.append(command)
        return block

    def lane_on(self, peer: Device) -> Lane:
        """A queue of our own on another device, for reading its buffers."""
        if peer not in self._peer_lanes:
            self._peer_lanes[peer] = Lane("peer", peer, False, self._doorbell)
            self._lanes.append(self._peer_lanes[peer])
        return self._peer_lanes[peer]

    def _advance(self, command: Command) -> None:
        """Enqueues the command, unless it has failed or has something to wait for."""
        lane = command.choose_lane(self)
        crosses = False
        for earlier in command.after:
            if earlier.queue_lane is not lane:
                if earlier.queue_lane is None:
                    return self.hold(command, earlier)
                crosses = True
            if earlier.error is not None or earlier.failure is not None:
                command.error = earlier.error or earlier.failure
        if command.error is None or command.begun:
            try:
                if self._clock and not command.begun:
                    command.start_ns = perf_counter_ns()
                if not command.before(self):
                    return None
                command.event = command.enqueue(lane.queue, self.wait_list(command, lane) if crosses else None)
            except cl.Error as error:
                command.error = self.device.failure(error.code, str(error))
            except Exception as error:  # from a kernel's `args` or `grid`, or a host array
                command.error = error
        command.lane, command.queue_lane = lane.name, lane
        if command.event is None:
            self._refused.append(command)
            self._doorbell.ring()
        elif lane.commands:
            lane.commands.append(command)
            lane.unflushed = not command.is_awaitable  # a tape flushes its queue itself
        else:
            lane.commands.append(command)
            if not command.is_awaitable:
                lane.flush()
            if not (self.attended and command.is_awaitable):
                lane.watch(command)
        if command.followers:
            self._retries += command.followers
            command.followers = None
        return None

    def wait_list(self, command: Command, lane: Lane) -> list[Any] | None:
        """The events in other queues that the command waits for. Flushes those queues, or it might wait for ever."""
        wait_for = []
        for earlier in command.after:
            other = earlier.queue_lane
            if other is not lane and other is not None and earlier.event is not None:
                if other.unflushed:
                    other.flush()
                wait_for.append(earlier.event)
        return wait_for or None

    def _collect(self, lane: Lane) -> bool:
        """Takes finished commands off the lane. True if it stopped at one whose predecessor has yet to be taken."""
        commands = lane.commands
        while commands:
            command = commands[0]
            for earlier in command.after:
                if not earlier.ended:
                    return True
                if earlier.error is not None:
                    command.error = earlier.error
            try:
                status = command.status()
            except cl.Error as error:
                status = error.code
            if status > 0:
                if command.error is None or status == _RUNNING or not 0 < self._give_up_ns < perf_counter_ns():
                    if not (self.attended and command.is_awaitable):
                        lane.watch(command)
                    return False
                self._write_off(command, lane)
            elif command.error is None:
                if status < 0:
                    self._fail_all(self.device.failure(status, cl.status_code.to_string(status, "status %d")))
                elif self._clock and not command.internal:
                    # Calibration moves by microseconds, which mustn't show as work out of order.
                    command.time(self._clock, max([lane.free_ns, *[earlier.end_ns for earlier in command.after]]))
                    lane.free_ns = command.end_ns
            commands.popleft()
            command.event = command.leading = lane.watched = None
            try:
                if command.error is None and not command.afterwards(self):
                    continue
            except Exception as error:
                command.error = error
            self._end(command)
        return False

    def _end(self, command: Command) -> None:
        if command.error is not None and self._clock:
            command.start_ns = command.end_ns = perf_counter_ns()
        command.ended = True
        command.after = ()
        command.forget()
        if command.block is not None:
            self._staging.give_back(command.block)
            command.block = None
            if self._starved:
                self._feed_starved()
        if command.followers:
            self._retries += command.followers
            command.followers = None
        self._unfinished -= 1
        self._progress += 1
        if not command.internal:
            self._ended.append(command)

    def _feed_starved(self) -> None:
        """In order, until one still finds no block; that one keeps its place."""
        while waiting := len(self._starved):
            self._advance(self._starved.popleft())
            if len(self._starved) == waiting:
                self._starved.rotate()
                return

    def _fail_all(self, error: Exception) -> None:
        self._give_up_ns = perf_counter_ns() + _PATIENCE_NS
        for lane in self._lanes:
            lane.flush()
            for command in lane.commands:
                command.error, command._is_fault = command.error or error, True
                _forgotten.append((command.event, command.leading))
            _forgotten.append(lane.queue)
            with suppress(cl.Error):  # the context is lost too, and so every later command fails
                lane.renew_queue()

    def _write_off(self, command: Command, lane: Lane) -> None:
        _forgotten.append((command.block, getattr(command, "dense", None)))  # the driver may yet use them
        if lane.watched is command:
            lane.renew_watcher()
        if command.block is not None:
            self._staging.write_off(command.block)
            command.block = None
            self._feed_starved()
