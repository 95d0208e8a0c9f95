"""Local buffers, and the queues that pass them from one pipe to the next.

A queue's position says which memory its buffers lie in, which pipe fills them, and which uses them. `enque` and `deque`
are a flag from the first pipe to the second; `free_tensor` and `alloc_tensor` are a flag back.
"""

from collections import deque
from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from executors.dma.buffer import POISON
from executors.npu.language.core import Core, Signal, current
from executors.npu.language.faults import fault, here, whole
from executors.npu.language.memory import Memory
from executors.npu.language.pipes import CUBE, MTE1, MTE2, MTE3, VECTOR
from executors.npu.language.tensors import Lease, LocalTensor, on_chip, padded

UB, L1, L0A, L0B, L0C = "the unified buffer", "L1", "L0A", "L0B", "L0C"

_CAPACITY = {UB: "unified_buffer", L1: "l1", L0A: "l0a", L0B: "l0b", L0C: "l0c"}


class Position(Enum):
    VECIN = "VECIN"
    VECOUT = "VECOUT"
    VECCALC = "VECCALC"
    A1 = "A1"
    B1 = "B1"
    A2 = "A2"
    B2 = "B2"
    CO1 = "CO1"


class _Route(NamedTuple):
    space: str
    producer: int
    consumer: int


_ROUTES = {
    Position.VECIN: _Route(UB, MTE2, VECTOR),
    Position.VECOUT: _Route(UB, VECTOR, MTE3),
    Position.VECCALC: _Route(UB, VECTOR, VECTOR),
    Position.A1: _Route(L1, MTE2, MTE1),
    Position.B1: _Route(L1, MTE2, MTE1),
    Position.A2: _Route(L0A, MTE1, CUBE),
    Position.B2: _Route(L0B, MTE1, CUBE),
    Position.CO1: _Route(L0C, CUBE, MTE3),
}


def _route(position: Position) -> _Route:
    if not isinstance(position, Position):
        raise fault("bad operand", f"expected a position, such as Position.VECIN, not {position!r}")
    return _ROUTES[position]


def _reserve(core: Core, position: Position, space: str, nbytes: int) -> Memory:
    nbytes = padded(whole("a buffer's size", nbytes, least=1), 1)
    used, capacity = core.used.get(space, 0), getattr(core.chip, _CAPACITY[space])
    if used + nbytes > capacity:
        raise fault(
            "local memory overflow",
            f"{nbytes:,} more bytes don't fit in {space}: {used:,} of the {core.chip.name}'s {capacity:,} are taken",
        )
    if space not in (UB, L1) and core.index >= core.chip.cube_cores:
        raise fault("bad operand", f"block_dim is {core.count}, and only {core.chip.cube_cores} cores have a cube")
    core.used[space] = used + nbytes
    if space not in core.local:
        core.local[space] = np.empty(capacity, np.uint8)
    data = core.local[space][used : used + nbytes]
    data.fill(POISON)
    return Memory(f"the {position.value} buffer at byte {used:,} of {space}", space, data)


def _whole_of(core: Core, memory: Memory, dtype: DTypeLike) -> LocalTensor:
    return LocalTensor(core, memory, Lease(), memory.data.view(on_chip(dtype)))


class TBuf:
    """One buffer, with no synchronisation of its own."""

    def __init__(self, position: Position, nbytes: int) -> None:
        self._core = current()
        self._memory = _reserve(self._core, position, _route(position).space, nbytes)

    def get(self, dtype: DTypeLike) -> LocalTensor:
        return _whole_of(self._core, self._memory, dtype)


class TQue:
    """`buffers` buffers of `nbytes` each: 2 is double buffering. Each goes alloc, enque, deque, free, in turn."""

    def __init__(self, position: Position, buffers: int, nbytes: int) -> None:
        self._core = current()
        space, self._producer, self._consumer = _route(position)
        self._name = f"a {position.value} queue"
        self._free: deque[tuple[Memory, Signal | None]] = deque(
            (_reserve(self._core, position, space, nbytes), None) for _ in range(whole("buffers", buffers, 1, 2))
        )
        self._queued: deque[tuple[LocalTensor, Signal]] = deque()
        self._held: set[Lease] = set()
        if self._producer != self._consumer:  # otherwise it takes no flag
            self._core.queues.append(self._queued)

    def alloc_tensor(self, dtype: DTypeLike) -> LocalTensor:
        if not self._free:
            raise fault("deadlock", f"every buffer of {self._name} is in use; free_tensor must come first")
        memory, freed = self._free.popleft()
        if freed is not None:
            self._core.wait(self._producer, freed)
        tensor = _whole_of(self._core, memory, dtype)
        self._held.add(tensor.lease)
        return tensor

    def enque(self, tensor: LocalTensor) -> None:
        self._take_back(tensor)
        filled = Signal(self._name, self._producer)
        self._core.send(filled)
        self._queued.append((tensor, filled))

    def deque(self) -> LocalTensor:
        """The oldest tensor in the queue, as it was given to `enque`."""
        if not self._queued:
            raise fault("empty queue", f"{self._name} holds nothing; enque must come first")
        tensor, filled = self._queued.popleft()
        self._core.wait(self._consumer, filled)
        self._held.add(tensor.lease)
        return tensor

    def free_tensor(self, tensor: LocalTensor) -> None:
        self._take_back(tensor)
        tensor.lease.freed = here()
        freed = Signal(self._name, self._consumer)
        self._core.send(freed)
        self._free.append((tensor.memory, freed))

    def _take_back(self, tensor: LocalTensor) -> None:
        if type(tensor) is not LocalTensor:
            raise fault("bad operand", f"a queue holds local tensors, not {type(tensor).__name__}")
        if tensor.lease not in self._held:
            tensor.check_usable()
            raise fault("bad operand", f"{tensor!r} is still in the queue, or belongs to another")
        self._held.remove(tensor.lease)
