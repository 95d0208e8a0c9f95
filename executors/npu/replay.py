"""Launches the built-in kernels, and replays them when the shapes repeat.

Running a kernel's Python, with its checks, costs far more than its NumPy calls do. A built-in kernel reads no data with
the scalar unit, and hands tiles over only through queues, so its instructions depend on shapes alone. So only a shape's
first launch is checked and timed. Its NumPy calls are kept on a *tape*, which later launches on the same device play on
their own arrays.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from executors.npu.chips import Chip
from executors.npu.language.memory import Array
from executors.npu.language.tensors import GlobalTensor, Tensor
from executors.npu.launch import Kernel, cache_timing, cached_timing
from executors.npu.timing import Timing, schedule

MAX_CALLS = 200_000  # kept by one device: some tens of megabytes


class _Window(NamedTuple):
    """Stands for a view of a global array among a call's operands."""

    operand: int
    argument: int
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]


class _Tape:
    def __init__(self, arguments: Sequence[Any]) -> None:
        self.calls: list[tuple[Callable[..., Any], Sequence[Any], _Window | None]] = []
        self._positions = {id(argument): position for position, argument in enumerate(arguments)}

    def record(self, target: Tensor, sources: Sequence[Tensor], action: Callable[..., Any], operands: Any) -> None:
        if len(self.calls) > MAX_CALLS:
            return
        outer, window = sources[0] if sources and type(target) is not GlobalTensor else target, None
        if type(outer) is GlobalTensor:
            view, argument = outer.array, self._positions[id(outer.memory.data)]
            window = _Window(int(outer is not target), argument, view.shape, outer.offset, view.strides)
            operands = [None if operand is view else operand for operand in operands]
        self.calls.append((action, operands, window))

    def play(self, arguments: Sequence[Any]) -> None:
        with np.errstate(all="ignore"):
            for action, operands, window in self.calls:
                if window is not None:
                    operand, argument, shape, offset, strides = window
                    array, operands = arguments[argument], list(operands)
                    operands[operand] = np.ndarray(shape, array.dtype, array, offset, strides)
                action(*operands)


class Launcher:
    """Belongs to one device, which runs one kernel at a time. `timings` gains an entry with each launch."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.timings: list[Timing] = []
        self._local: dict[str, Array] = {}  # the memory that the tapes' calls work in
        self._tapes: dict[Hashable, tuple[_Tape, Timing]] = {}  # the least lately used first
        self._calls = 0

    def __call__(self, kernel: Kernel, block_dim: int, *arguments: Any) -> None:
        key = kernel, block_dim, *[(a.shape, a.dtype) if isinstance(a, np.ndarray) else a for a in arguments]
        if known := self._tapes.pop(key, None):
            self._tapes[key] = tape, timing = known
            tape.play(arguments)
            self.timings.append(timing)
            return
        arguments = tuple(a.view() if isinstance(a, np.ndarray) else a for a in arguments)  # one may be given twice
        tape, cached = _Tape(arguments), cached_timing((self.chip, key))
        cores = kernel._run(self.chip, block_dim, arguments, cached is None, self._local, tape.record)
        timing = cached or cache_timing((self.chip, key), schedule(self.chip, [core.instructions for core in cores]))
        self.timings.append(timing)
        if len(tape.calls) <= MAX_CALLS:
            self._tapes[key] = tape, timing
            self._calls += len(tape.calls)
            while self._calls > MAX_CALLS:
                self._calls -= len(self._tapes.pop(next(iter(self._tapes)))[0].calls)
