"""Takes ready tasks from their queues to their batches.

A segment waits until its first tasks have all come, then lines up at its device, and goes there a batch at a time. When
anything irregular happens to one of its tasks (a failure, a refusal, a cancel) the segment is *dissolved*: its
remaining tasks go one by one as they become ready, by the same way. So only a task that is alone is ever failed,
retried or moved to another device.
"""

import heapq
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from taskgraph.core import device_entry
from taskgraph.core.state import POISONED, RUNNING
from taskgraph.device import Doorbell
from taskgraph.offload.issuing.accounting import Accounting
from taskgraph.offload.issuing.batch import Batch
from taskgraph.offload.issuing.inline import Played, play_passes
from taskgraph.offload.issuing.issuer import Issuer, finish_tasks
from taskgraph.offload.issuing.residency import Residency
from taskgraph.offload.issuing.write_back import READ, Failures, Request, WriteBack
from taskgraph.offload.lowering.binding import contents_needed
from taskgraph.offload.memory.directory import Directory
from taskgraph.offload.memory.frames import Frame, root_of
from taskgraph.offload.replay.recording import Instance, TaskRecording
from taskgraph.offload.run import RunState, unshared
from taskgraph.offload.scheduling import gates
from taskgraph.offload.scheduling.batching import Batching, Full, Refused, Unbuilt, Unloaded
from taskgraph.offload.scheduling.builder import Builder, Post, Signature, Waiter
from taskgraph.offload.scheduling.cursor import Cursor
from taskgraph.offload.scheduling.locator import Locator
from taskgraph.offload.scheduling.reconfiguration import Reconfiguration
from taskgraph.offload.scheduling.throttle import Throttle
from taskgraph.offload.segments import Segment
from taskgraph.placement.placer import Placer
from taskgraph.placement.protocols import ReadyTask
from taskgraph.placement.sites import Candidates, Device, Host, Site


class Scheduler:
    def __init__(self, host: Host, placer: Placer, doorbell: Doorbell, post: Post) -> None:
        self.directory = directory = Directory()
        self.issuer = Issuer(directory, Accounting(directory, placer))
        self.write_back = WriteBack(directory, self.issuer)
        self.residency = Residency(directory, self.issuer, self.write_back)
        self.throttle = Throttle(host, partial(gates.admit, self.write_back))
        self.builders: dict[Device, Builder] = {}
        self._host, self._placer, self._doorbell, self._post = host, placer, doorbell, post
        self.batching = Batching(directory, self.residency, placer.learner)
        self._reconfiguration = Reconfiguration(directory, self.issuer, self._queue)
        self._locator = Locator(directory, self._builder, placer.learner)
        self._gathered: list[tuple[RunState, Segment]] = []  # segments whose first tasks are ready
        self._undecided: dict[Candidates, list[Cursor]] = {}  # tasks to be placed: a heap for each set of candidates
        self._ready: dict[Device, list[Cursor]] = {}  # each device's ready segments, as a heap
        self._batches: defaultdict[Device, int] = defaultdict(int)  # in flight
        self._has_new_work = False  # while the lines were served, a cursor lined up or a task was queued
        self._full: dict[Device, int] = {}  # by device: `issuer.retired` as it filled up. It waits for that to change

    @property
    def needs_timer(self) -> bool:
        """Whether the scheduler waits for the CPU workers' progress, which doesn't ring the doorbell."""
        return bool(self._gathered or self._undecided or self._placer.held or self.throttle.needs_polling)

    def arrive(self, run: RunState, task: int) -> None:
        """A task has come out of its queue."""
        execution = run.execution
        routing = execution.routing
        number = routing.segments.number_of[task]
        if number >= 0 and number not in run.dissolved:
            segment = routing.segments.segments[number]
            run.arrivals[number] = count = run.arrivals.get(number, 0) + 1
            if count == segment.heads:
                self._gathered.append((run, segment))
        elif task in routing.sites:
            self._schedule_singly(run, task)
        elif task in routing.inputs and not execution.should_skip(task):
            run.owned.remove(task)
            finish_tasks(run, routing.segments.alone(task).roster, 0, 1, 0, 0, 0)
        elif task in routing.loaders:
            self.throttle.defer(run, task)
        else:
            gates.admit(self.write_back, run, task)

    def take_failed(self, run: RunState, played: Played) -> None:
        """Takes over a run that failed as it was played inline. None of its tasks is in a queue."""
        execution, segment = run.execution, run.execution.routing.segments.segments[0]
        for task in execution.routing.inputs:
            alone = execution.routing.segments.before(segment, task)
            finish_tasks(run, alone.roster, 0, 1, 0, 0, 0)
        run.begun.append(segment)
        cursor = self._cursor(run, segment, segment.tasks[0])
        cursor.device = played.recording.device
        cursor.device.load += len(segment.tasks)
        played.recording.set_values(execution, played.instance.arrays)
        self._start_batch(cursor, played.recording, played.instance, played)

    def advance(self) -> bool:
        """Starts all the batches that it can. Returns whether it should be called again."""
        if self._gathered:
            self._gathered = [gathered for gathered in self._gathered if not self._begin(*gathered)]
        if self._undecided or self._placer.held:
            self._place()
        self._has_new_work = False
        for device, line in list(self._ready.items()):
            if self._full.get(device) == self.issuer.retired or self._reconfiguration.is_closed(device):
                continue
            self._full.pop(device, None)
            while line and self._batches[device] < device.window and self._start(heapq.heappop(line)):
                pass
            if not line:
                del self._ready[device]
        if self._reconfiguration.switches:
            self._reconfiguration.advance()
        if self.write_back.waiting:
            self.write_back.advance()
        if self.throttle.deferred:
            self.throttle.advance()
        return self.issuer.issue() or self._has_new_work

    def close(self) -> None:
        """Closes every device that was opened, even if one of them raises."""
        with ExitStack() as stack:
            stack.callback(self._host.reset)
            for device, builder in self.builders.items():
                builder.close()
                stack.callback(device.reset)
                if builder.opened:
                    stack.callback(device.executor.close)
                    stack.callback(self.directory.allocators[device].trim, 0)

    def _begin(self, run: RunState, segment: Segment) -> bool:
        """False while some later task of the segment still waits for one outside it."""
        execution, first = run.execution, segment.tasks[0]
        readiness = device_entry.is_ready(execution.address, segment.roster)
        if readiness:
            cursor = self._cursor(run, segment, first)
            run.begun.append(segment)
            if readiness > 0:
                self._assign(cursor, cursor.candidates[0])
            else:
                self._dissolve(cursor)
        return bool(readiness)

    def _cursor(self, run: RunState, segment: Segment, task: int) -> Cursor:
        routing = run.execution.routing
        priority, *order = routing.ranks[task]
        # Later stages go first, so that values don't pile up.
        is_root = not any(other in routing.sites for other in routing.segments.predecessors[task])
        return Cursor(run, segment, routing.sites[task], (priority, run.number, is_root, *order))

    def _schedule_singly(self, run: RunState, task: int) -> None:
        execution = run.execution
        cursor = self._cursor(run, execution.routing.segments.alone(task), task)
        if execution.should_skip(task):
            self._end_attempt(cursor, None)
        elif not execution.plan.contends(task) or self._acquire(cursor):
            self._choose_site(cursor)

    def _acquire(self, cursor: Cursor) -> bool:
        """Takes a task's resources before it joins a device's line. Tasks that waited for one in the line could fill
        the device's window, and keep out the task that holds it."""
        try:
            if cursor.run.execution.acquire(cursor.task):
                return True
            cursor.run.owned.remove(cursor.task)  # it will come out of its queue again
        except Exception as error:
            self._end_attempt(cursor, error)
        return False

    def _choose_site(self, cursor: Cursor) -> None:
        if len(cursor.candidates) > 1:
            heapq.heappush(self._undecided.setdefault(cursor.candidates, []), cursor)
        else:
            self._assign(cursor, cursor.candidates[0])

    def _assign(self, cursor: Cursor, site: Site) -> None:
        if isinstance(site, Host):
            site.gated += 1
            gates.admit(
                self.write_back, cursor.run, cursor.task, partial(site.left_gate, cursor.run.execution, cursor.task)
            )
        else:
            cursor.device = site
            site.load += len(cursor.segment.tasks)
            self._queue(cursor)

    def _queue(self, cursor: Cursor) -> None:
        self._has_new_work = True
        heapq.heappush(self._ready.setdefault(cursor.device, []), cursor)

    def _place(self) -> None:
        while self._undecided or self._placer.held:
            self._host.refresh()
            for candidates, line in list(self._undecided.items()):
                while line and self._place_first(line):
                    pass
                if not line:
                    del self._undecided[candidates]
            decided = False
            for ready, site in self._placer.decisions(self._locator):
                self._assign(ready.work, site)
                decided = True
            if not (decided and self._undecided):
                break

    def _place_first(self, line: list[Cursor]) -> bool:
        cursor = heapq.heappop(line)
        execution, task = cursor.run.execution, cursor.task
        try:
            if execution.should_skip(task) or task in cursor.run.errors:
                self._end_attempt(cursor, cursor.run.errors.pop(task, None))
            elif self._has_contents(cursor, self._choose_site):
                op = execution.plan.op_tasks[task]
                try:
                    bound = op.bind(execution.arguments(task))
                except Exception:
                    if op.plain is None or self._host not in cursor.candidates:
                        raise
                    self._assign(cursor, self._host)  # where one of NumPy's functions takes any arguments
                    return True
                ready = ReadyTask(
                    execution, execution.routing.choices, task, op, *bound, cursor.candidates, cursor.rank, cursor
                )
                site = self._placer.choose(ready, self._locator)
                if site is None:
                    heapq.heappush(line, cursor)
                    return False
                if site != "held":
                    self._assign(cursor, site)
        except Exception as error:
            self._end_attempt(cursor, error)
        return True

    def _has_contents(self, cursor: Cursor, resume: Callable[[Cursor], None]) -> bool:
        """Whether the arrays that its next task's arguments are made from are valid on the host."""
        if cursor.fetched or not (arrays := contents_needed(cursor.run.execution, cursor.task)):
            return True

        def fetched(failures: Failures) -> None:
            cursor.fetched = True
            if failures:
                cursor.run.errors[cursor.task] = next(iter(failures.values()))
            resume(cursor)

        self.write_back.request(Request([(array, READ) for array in arrays], fetched, cursor.run, cursor.task))
        return False

    def _start(self, cursor: Cursor, minimal_memory: bool = False) -> bool:
        """Starts the cursor's next batch, or parks or ends the cursor. False if its device is full."""
        run, device, task = cursor.run, cursor.device, cursor.task
        execution = run.execution
        if execution.stopped or task in run.errors:
            self._leave_device(cursor, run.errors.pop(task, None))
            return True
        if task >= execution.plan.task_count:  # a join, whose predecessors have all finished
            finish_tasks(run, cursor.segment.roster, cursor.position, cursor.position + 1, 0, 0, 0)
            self._has_new_work = True
            self._advance_cursor(cursor, 1)
            return True
        try:
            if not self._has_contents(cursor, self._queue):
                return True
            from_host = minimal_memory or task in run.no_peer_copy
            recording, instance = self.batching.next_batch(cursor, self._builder(device), from_host)
        except Full as full:
            return self._make_room(cursor, full, minimal_memory)
        except BaseException as obstacle:
            self._deal_with(cursor, obstacle)
            return True
        recording.set_values(execution, instance.arrays)
        may_loop_inline = execution.repeats and not self.issuer.batches and not execution.routing.has_cpu_tasks
        played = play_passes(recording, instance, execution) if may_loop_inline else None
        self._start_batch(cursor, recording, instance, played)
        return True

    def _deal_with(self, cursor: Cursor, obstacle: BaseException) -> None:
        """The cursor's next batch couldn't be made. `batching` has the kinds of obstacle."""
        if isinstance(obstacle, Unbuilt):
            cursor.builds = len(obstacle.kernels)
            for key, outlines in obstacle.kernels.items():
                waiter = Waiter(cursor.run.execution, partial(self._built, cursor, key))
                self._builder(cursor.device).build(key, outlines, waiter)
        elif not cursor.is_alone:  # the task meets it again by itself
            self._leave_device(cursor, None)
        elif isinstance(obstacle, Unloaded):
            self._reconfiguration.defer(cursor, obstacle.kernel)
        elif isinstance(obstacle, Refused):
            self._try_next_device(cursor, obstacle.reason)
        else:
            self._leave_device(cursor, obstacle)

    def _start_batch(self, cursor: Cursor, recording: TaskRecording, instance: Instance, played: Played | None) -> None:
        run, device = cursor.run, cursor.device
        batch = Batch(recording, instance, run, cursor.rank, partial(self._ended, cursor))
        batch.segment, batch.position = cursor.segment, cursor.position
        batch.was_chosen = len(run.execution.routing.sites[cursor.task]) > 1 or bool(cursor.refusers)
        self._batches[device] += 1
        device.running += len(recording.tasks)
        self.issuer.start(batch)
        self.residency.note(run, batch)
        if run.execution.repeats and run.execution.routing.has_cpu_tasks:
            run.cpu_values += _cpu_values(run, recording, instance)
        if played is not None:
            batch.passes, batch.timed, batch.measured = played.passes + (played.failure is not None), False, False
            if batch.passes > 1:  # a run that is not a loop has no passes to count
                run.execution.count_passes(batch.passes - 1)
            self.issuer.take_played(batch, played.failure)
            self._has_new_work = True

    def _make_room(self, cursor: Cursor, full: Full, was_minimal: bool) -> bool:
        """A task fails for memory only if it doesn't fit in the empty device, with a buffer for each of its views."""
        device, directory = cursor.device, self.directory
        allocator, is_busy = directory.allocators[device], self.issuer.is_busy(device)
        lacking = full.nbytes - allocator.available - directory.in_flight_bytes(device)
        has_replicas = allocator.used > directory.in_flight_bytes(device)
        if has_replicas and (lacking > 0 or not is_busy):
            made = self.batching.eviction(device, lacking if lacking > 0 else full.nbytes, full.next_use)
            batch = Batch(*made, cursor.run, cursor.rank, partial(self._evicted, cursor))
            batch.task = cursor.task
            self.issuer.start(batch)
        elif not is_busy:
            if not was_minimal:
                return self._start(cursor, minimal_memory=True)
            free = f"which has {allocator.available:,} free"
            self._leave_device(cursor, MemoryError(f"{full.nbytes:,} more bytes are needed on {device.name}, {free}"))
            return True
        self._full[device] = self.issuer.retired
        heapq.heappush(self._ready[device], cursor)
        return False

    def _evicted(self, cursor: Cursor, batch: Batch) -> None:
        if batch.failures and not cursor.run.execution.has_ended(batch.task):
            cursor.run.errors[batch.task] = next(iter(batch.failures.values()))

    def _builder(self, device: Device) -> Builder:
        if device not in self.builders:
            self.directory.open(device)
            self.builders[device] = Builder(device, self._doorbell, self._post)
        return self.builders[device]

    def _built(self, cursor: Cursor, key: Signature, error: BaseException | None) -> None:
        if error is not None:
            cursor.run.errors[cursor.device, key] = error
        cursor.builds -= 1
        if not cursor.builds:
            self._queue(cursor)

    def _ended(self, cursor: Cursor, batch: Batch) -> None:
        run, recording, device = cursor.run, batch.recording, cursor.device
        self._batches[device] -= 1
        device.running -= len(recording.tasks)
        if batch.revoked:
            self._queue(cursor)
        elif not batch.halted:
            self._advance_cursor(cursor, len(recording.tasks))
        else:
            self.residency.note(run, batch)
            for number, error in batch.failures.items():
                node = recording.nodes[number]
                if node.kind == "d2d":
                    run.no_peer_copy.add(node.task)
                elif node.needed and not run.execution.has_ended(node.task):
                    run.errors.setdefault(node.task, error)
            if cursor.is_alone and run.execution.has_ended(cursor.task):
                self._advance_cursor(cursor, 1)
            else:
                self._leave_device(cursor, run.errors.pop(cursor.task, None))

    def _advance_cursor(self, cursor: Cursor, count: int) -> None:
        cursor.position += count
        cursor.device.load -= count
        if cursor.position < len(cursor.segment.tasks):
            cursor.fetched = False
            self._queue(cursor)

    def _leave_device(self, cursor: Cursor, error: BaseException | None) -> None:
        """The cursor leaves its device, with the error of its next task, if there is one."""
        cursor.device.load -= len(cursor.segment.tasks) - cursor.position
        if cursor.is_alone:
            self._end_attempt(cursor, error, cursor.device)
            return
        if error is not None:
            cursor.run.errors[cursor.task] = error
        self._dissolve(cursor)

    def _dissolve(self, cursor: Cursor) -> None:
        run = cursor.run
        for task in dissolve(run, cursor.segment):
            if task < run.execution.plan.task_count:
                self._schedule_singly(run, task)
            else:
                run.owned.remove(task)
                run.execution.release(task)

    def _try_next_device(self, cursor: Cursor, refusal: BaseException) -> None:
        """The task's device can't run it."""
        execution, device, task = cursor.run.execution, cursor.device, cursor.task
        cursor.refusers += (device,)
        others = tuple(site for site in execution.routing.choices.candidates[task] if site not in cursor.refusers)
        self._placer.refused(execution, execution.routing.choices, task, device, others)
        if others:
            device.load -= 1
            cursor.candidates = others
            self._choose_site(cursor)
        else:
            self._leave_device(cursor, refusal)

    def _end_attempt(self, cursor: Cursor, error: BaseException | None, site: Site | None = None) -> None:
        """Ends one attempt at a task that is alone: the task is skipped, queued again, or failed with `error`."""
        run, task = cursor.run, cursor.task
        execution = run.execution
        if execution.progress[task] == RUNNING:
            execution.progress[task] = 0
        if execution.should_skip(task):
            if error is None or site is None or execution.progress[task] >= POISONED:
                run.owned.remove(task)
                execution.release(task)
                return
        elif error is None or (isinstance(error, Exception) and self._may_retry(run, task, error)):
            self._schedule_singly(run, task)
            return
        assert error is not None
        run.owned.remove(task)
        execution.fail(task, unshared(error), (site or self._host).name)

    def _may_retry(self, run: RunState, task: int, error: Exception) -> bool:
        if not (run.execution.plan.options(task).retries and run.execution.may_retry(task, error)):
            return False
        run.errors = {key: known for key, known in run.errors.items() if known is not error}  # build it again
        return True


def _cpu_values(run: RunState, recording: TaskRecording, instance: Instance) -> Iterator[tuple[Any, Frame]]:
    routing = run.execution.routing
    for anchor in recording.guards.run_anchors:
        if not (anchor.resident or anchor.task in routing.inputs or anchor.task in routing.sites):
            array = instance.arrays[anchor.number]
            yield weakref.ref(root_of(array)), Frame.of(array)


def dissolve(run: RunState, segment: Segment) -> list[int]:
    """Returns the segment's ready tasks, which the scheduler now owns. The rest will come through their queues."""
    run.dissolved.add(segment.number)
    progress = run.execution.progress
    ready = [task for task in segment.tasks if progress[task] in (0, RUNNING, POISONED)]
    for task in ready:
        progress[task] = max(progress[task], 0)
    run.owned.update(ready)
    return ready
