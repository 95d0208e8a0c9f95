"""Kernels, and their launch on the cores, one core after another.

A user's kernel is checked on every launch, since its data, scalars or closures may send it another way. Its time is
worked out once for each sequence of instructions, which for most kernels means once for each shape.
"""

import functools
import inspect
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import DTypeLike

from executors.npu import chips
from executors.npu.chips import Chip
from executors.npu.language.core import Core, running
from executors.npu.language.core_races import CoreAccesses, overlapping
from executors.npu.language.memory import GLOBAL, Array, Memory
from executors.npu.language.tensors import DTYPES, GlobalTensor, Lease
from executors.npu.timing import Timing, schedule
from taskgraph.device import DeviceArray, signature

_MAX_TIMINGS = 256
_timings: dict[Hashable, Timing] = {}
_timings_lock = threading.Lock()


class Kernel:
    """A function in the kernel language, for `op.register("npu", ...)`. It takes the operator's arguments.

    `block_dim` is how many cores run it: a number, a function of the arguments, or None for all the vector cores.
    `dtypes` are those that its arrays may have; by default, all that the chip has.
    """

    def __init__(
        self,
        function: Callable[..., object],
        block_dim: int | Callable[..., int] | None = 1,
        dtypes: Iterable[DTypeLike] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"a kernel is made from a function, not {type(function).__name__}")
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError("a kernel is a plain function: one with `yield` or `async` would never run its body")
        if block_dim is not None and not callable(block_dim):
            _cores(block_dim)
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.block_dim = block_dim
        self.dtypes = DTYPES if dtypes is None else frozenset(np.dtype(dtype) for dtype in dtypes)
        self._names = list(signature(function).parameters)

    def __repr__(self) -> str:
        return f"<NPU kernel {self.name}>"

    def _refusal(self, arguments: Sequence[Any]) -> str | None:
        """Why it can't take these arguments, if it can't."""
        for argument in arguments:
            if isinstance(argument, np.ndarray | DeviceArray) and argument.dtype not in self.dtypes:
                return f"{self.name} takes arrays of {', '.join(sorted(map(str, self.dtypes)))}, not {argument.dtype}"
        return None

    def simulate(self, *arguments: Any, chip: str | Chip = chips.DEFAULT, block_dim: int | None = None) -> Timing:
        """Runs it now, on host arrays, which stand for global memory. Raises `KernelError` for a fault."""
        chip = chips.find(chip)
        if refusal := self._refusal(arguments):
            raise TypeError(refusal)
        for argument in arguments:
            if isinstance(argument, np.ndarray) and not argument.flags.c_contiguous:
                raise ValueError(f"{self.name}: global memory is dense; pass np.ascontiguousarray of a strided array")
        if block_dim is None:
            wanted = self.block_dim(*arguments) if callable(self.block_dim) else self.block_dim
            block_dim = chip.vector_cores if wanted is None else wanted
        if _cores(block_dim) > chip.vector_cores:
            raise ValueError(
                f"{self.name}: block_dim is {block_dim}, and the {chip.name} has {chip.vector_cores} cores"
            )
        instructions = [core.instructions for core in self._run(chip, block_dim, arguments, True, {})]
        key = chip, tuple(hash(tuple(map(tuple, own))) for own in instructions)
        return cached_timing(key) or cache_timing(key, schedule(chip, instructions))

    def _run(
        self,
        chip: Chip,
        block_dim: int,
        arguments: Sequence[Any],
        checking: bool,
        local: dict[str, Array],
        record: Callable[..., None] | None = None,
    ) -> list[Core]:
        """Runs the function once for each core. `checking`, `local` and `record` are as for a `Core`."""
        arrays = {id(value): (i, value) for i, value in enumerate(arguments) if isinstance(value, np.ndarray)}
        names = {
            key: repr(self._names[i]) if i < len(self._names) else f"argument {i}" for key, (i, _) in arrays.items()
        }
        groups = [
            (group, CoreAccesses() if checking and block_dim > 1 and any(a.flags.writeable for a in group) else None)
            for group in overlapping(array for _, array in arrays.values())
        ]
        cores = [Core(chip, index, block_dim, checking, local, record) for index in range(block_dim)]
        with np.errstate(all="ignore"):  # hardware doesn't warn of an overflow
            for core in cores:
                tensors = _tensors(core, groups, names)
                token = running.set(core)
                try:
                    self.function(*[tensors.get(id(value), value) for value in arguments])
                    core.finish()
                except Exception as error:
                    error.add_note(f"in the NPU kernel {self.name}, on core {core.index} of {block_dim}")
                    raise
                finally:
                    running.reset(token)
        for _, core_accesses in groups:
            if core_accesses is not None:
                core_accesses.check()
        return cores


@overload
def kernel(function: Callable[..., object], /) -> Kernel: ...
@overload
def kernel(
    *, block_dim: int | Callable[..., int] | None = 1, dtypes: Iterable[DTypeLike] | None = None
) -> Callable[[Callable[..., object]], Kernel]: ...
def kernel(function: Callable[..., object] | None = None, /, **options: Any) -> Any:
    """`Kernel`, as a decorator, bare or with options."""
    return functools.partial(Kernel, **options) if function is None else Kernel(function, **options)


def cached_timing(key: Hashable) -> Timing | None:
    return _timings.get(key)


def cache_timing(key: Hashable, timing: Timing) -> Timing:
    with _timings_lock:
        if len(_timings) >= _MAX_TIMINGS:
            del _timings[next(iter(_timings))]
        _timings[key] = timing
    return timing


def _tensors(
    core: Core, groups: Sequence[tuple[list[Array], CoreAccesses | None]], names: dict[int, str]
) -> dict[int, GlobalTensor]:
    """One core's tensor for each array. Like `names`, it is keyed by the array's id."""
    tensors = {}
    for group, core_accesses in groups:
        for array in group:
            memory = Memory(names[id(array)], GLOBAL, array, core_accesses)
            tensors[id(array)] = GlobalTensor(core, memory, Lease(), array)
            if array is not group[0]:
                memory.join(tensors[id(group[0])].memory)
    return tensors


def _cores(block_dim: Any) -> int:
    if not isinstance(block_dim, int | np.integer) or block_dim < 1:
        raise ValueError(f"block_dim must be a whole number of cores, at least 1, not {block_dim!r}")
    return operator.index(block_dim)
