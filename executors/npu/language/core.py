"""One core, running a kernel.

The kernel's Python is the scalar unit: it issues instructions to the pipes. An instruction does its work at once,
unless its pipe is waiting for a signal that hasn't been sent, in which case it joins that pipe's backlog. So a wait may
come before its set, as on hardware, and a backlog that never drains is a deadlock.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from executors.npu.chips import Chip
from executors.npu.language.faults import SourceLine, fault, here, where
from executors.npu.language.memory import Array
from executors.npu.language.pipes import NAMES, SCALAR, START, Clock, Instruction

if TYPE_CHECKING:
    from executors.npu.language.tensors import Tensor

_ISSUE_CYCLES = 2

running: ContextVar["Core"] = ContextVar("the NPU core that is running a kernel")


def current() -> "Core":
    core = running.get(None)
    if core is None:
        raise RuntimeError("this works only inside an NPU kernel; run one with op.register or kernel.simulate")
    return core


class Signal:
    """A flag's bit, or a queue's hand-over of a buffer."""

    __slots__ = ("clock", "name", "site", "source")

    def __init__(self, name: str, source: int) -> None:
        self.name = name
        self.source = source
        self.clock: Clock | None = None  # what the source knew when it was sent; None while clear
        self.site: SourceLine | None = None


class Core:
    def __init__(
        self,
        chip: Chip,
        index: int,
        count: int,
        checking: bool,
        local: dict[str, Array],
        record: Callable[..., None] | None,
    ) -> None:
        """Without `checking` it only computes, which is right for a launch known to have no race and no backlog.

        `local` holds the local memories, which cores can share as they take turns. `record` is shown each instruction.
        """
        self.local = local
        self.record = record
        self.chip = chip
        self.index = index
        self.count = count
        self.checking = checking
        self.instructions: list[list[Instruction]] = [[] for _ in NAMES]
        self.scalar_cycles = 0  # of the stretch of scalar work that is under way
        self.used: dict[str, int] = {}  # bytes of each local memory
        self.flags: dict[tuple[int, int, int], Signal] = {}
        self.queues: list[deque[tuple[Any, Signal]]] = []  # for each TQue: enqueued and not yet dequeued
        self._clocks = [START] * len(NAMES)
        self._stalled: dict[int, tuple[Signal, SourceLine]] = {}
        self._backlogs: dict[int, deque[tuple[Callable[..., None], tuple[Any, ...]]]] = {}

    def issue(
        self,
        pipe: int,
        cost: tuple[int, int, int],
        target: "Tensor",
        sources: Sequence["Tensor"],
        action: Callable[..., Any],
        *operands: Any,
    ) -> None:
        """The work is `action(*operands)`, and `cost` is the first three fields of an `Instruction`."""
        if self.record is not None:
            self.record(target, sources, action, operands)
        if not self.checking:
            action(*operands)
            return
        self.scalar_cycles += _ISSUE_CYCLES
        issued = len(self.instructions[SCALAR]), self.scalar_cycles
        self._on(pipe, self._execute, cost, issued, target, sources, action, operands, here())

    def access(self, element: "Tensor", writing: bool, cycles: int) -> None:
        """A scalar load or store. A load is over before anything later is issued; a store needs a flag."""
        if self.checking:
            self.scalar_cycles += cycles
            self._touch(SCALAR, element, writing, here(), 0, remember=writing or bool(self._stalled))
            if self._stalled and not writing:  # it may race with a backlog, so what is issued later must be told apart
                self._end_stretch()

    def send(self, signal: Signal) -> None:
        if self.checking:
            self.scalar_cycles += 1
            self._on(signal.source, self._send, signal, here())

    def wait(self, pipe: int, signal: Signal) -> None:
        if not self.checking:
            return
        self.scalar_cycles += 1
        if pipe != SCALAR:
            self._on(pipe, self._wait, signal, here() if signal.clock is None or self._stalled else None)
            return
        if signal.clock is None:
            self._stalled = {SCALAR: (signal, here()), **self._stalled}
            raise self._deadlock()
        clock, signal.clock = signal.clock, None
        self._end_stretch()
        for other in range(len(NAMES)):  # whatever is issued from now on comes after it
            self._on(other, self._learn, clock)

    def drain(self, pipe: int) -> None:
        """The pipe's next instruction waits until its earlier ones have completed."""
        if self.checking and pipe != SCALAR:
            self._on(pipe, lambda pipe: self._learn(pipe, self._completed(pipe)))

    def finish(self) -> None:
        if self._stalled:
            raise self._deadlock()
        for flag in self.flags.values():
            if flag.clock is not None:
                raise fault("flag left set", f"nothing waits for {flag.name}, so the next kernel would", flag.site)
        for queue in self.queues:
            for _, filled in queue:
                message = f"no deque takes this from {filled.name}, so the next kernel would get its flag"
                raise fault("flag left set", message, filled.site)
        self._end_stretch()

    def _on(self, pipe: int, method: Callable[..., None], *arguments: Any) -> None:
        if pipe in self._stalled:
            self._backlogs[pipe].append((method, arguments))
        else:
            method(pipe, *arguments)

    def _execute(
        self,
        pipe: int,
        cost: tuple[int, int, int],
        issued: tuple[int, int],
        target: "Tensor",
        sources: Sequence["Tensor"],
        action: Callable[..., Any],
        operands: tuple[Any, ...],
        site: SourceLine,
    ) -> None:
        producer = 0
        for source in sources:
            if source is not target:
                producer = max(producer, self._touch(pipe, source, False, site, 0))
        overwritten = self._touch(pipe, target, True, site, issued[0])
        if target in sources:
            producer = max(producer, overwritten)
        clock = self._clocks[pipe]
        if producer > clock[pipe]:
            clock = self._clocks[pipe] = (*clock[:pipe], producer, *clock[pipe + 1 :])
        self.instructions[pipe].append((*cost, clock, *issued))
        action(*operands)

    def _touch(
        self, pipe: int, tensor: "Tensor", writing: bool, site: SourceLine, issued: int, remember: bool = True
    ) -> int:
        memory, view = tensor.memory, tensor.array
        producer = memory.check(pipe, self._clocks[pipe], view, writing, site, issued)
        if memory.core_accesses is not None:
            memory.core_accesses.accesses.append(
                (self.index, writing, view, memory.start + tensor.offset, site, memory)
            )
        if remember:
            touches = (memory.writes if writing else memory.reads).setdefault(pipe, [])
            if touches and touches[-1][1] is view:
                touches.pop()
            touches.append((len(self.instructions[pipe]) + 1, view, site))
        return producer

    def _send(self, pipe: int, signal: Signal, site: SourceLine) -> None:
        if signal.clock is not None and signal.site is not None:
            raise fault("flag set twice", f"{signal.name} is still set from {where(signal.site)}", site)
        if pipe == SCALAR:
            self._end_stretch()
        signal.clock, signal.site = self._completed(pipe), site
        if self._stalled:
            self._wake(signal)

    def _wake(self, signal: Signal) -> None:
        for pipe, (awaited, _) in self._stalled.items():
            if awaited is signal:
                del self._stalled[pipe]
                self._wait(pipe, signal, None)
                backlog = self._backlogs[pipe]
                while backlog and pipe not in self._stalled:
                    method, arguments = backlog.popleft()
                    method(pipe, *arguments)
                return

    def _wait(self, pipe: int, signal: Signal, site: SourceLine | None) -> None:
        if signal.clock is None:
            self._stalled[pipe] = signal, site or here()
            self._backlogs.setdefault(pipe, deque())
        else:
            self._learn(pipe, signal.clock)
            signal.clock = None

    def _learn(self, pipe: int, clock: Clock) -> None:
        self._clocks[pipe] = tuple(map(max, self._clocks[pipe], clock))

    def _completed(self, pipe: int) -> Clock:
        clock = self._clocks[pipe]
        return (*clock[:pipe], len(self.instructions[pipe]), *clock[pipe + 1 :])

    def _end_stretch(self) -> None:
        self.instructions[SCALAR].append((self.scalar_cycles, 0, 0, self._clocks[SCALAR], -1, 0))
        self.scalar_cycles = 0

    def _deadlock(self) -> Exception:
        waits = [
            f"{NAMES[pipe]} waits at {where(site)} for {signal.name}, "
            + (f"but {NAMES[signal.source]} is stalled" if signal.source in self._stalled else "which is not set")
            for pipe, (signal, site) in self._stalled.items()
        ]
        return fault("deadlock", "; ".join(waits), next(iter(self._stalled.values()))[1])
