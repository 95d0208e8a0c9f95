"""Runs a program on the host, as one numba function that releases the GIL.

The function takes arrays and their strides as plain integers, so it is compiled once whatever the arrays' ranks, shapes
and flags. Numba keeps machine code only for a function with a source file, so the text is saved in the user's cache
folder, under its digest. What runs is always the text in memory.
"""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import platformdirs
from numpy.lib.array_utils import byte_bounds

from taskgraph.compiling import jit
from taskgraph.steps.backends import intrinsics, python
from taskgraph.steps.backends.vector_math import with_vector_math
from taskgraph.steps.programs import Array, Layouts, Program
from taskgraph.steps.scalar.expressions import DType, host_parts, part_dtypes

_MAX_WORK = 1000  # enough to tell tiles and interleaved views apart; a harder case counts as an overlap
_MOST_LAYOUTS = 64
_MOST_FILES = 4000  # beyond this, the oldest quarter goes
_compiling = threading.Lock()


class Compiled(NamedTuple):
    call: Callable[..., int]
    positions: Sequence[int]
    sizes: Any
    numbers: Sequence[tuple[Callable[[Sequence[Any]], Any], DType, int]]
    temporaries: Sequence[Array]


class HostRunner:
    def __init__(self, program: Program, written: Sequence[int], reference: Callable[..., Any]) -> None:
        self._program, self._reference = program, reference
        self._written = written
        self._others = [(w, p) for w in written for p in program.arrays if p not in written or p < w]
        self._compiled: dict[Any, Compiled] = {}

    def source(self) -> str:
        return python.source(with_vector_math(self._program.for_host(self._dense(), {}).function))

    def warm_up(self) -> None:
        compile_program(self._program, self._dense(), {})

    def _dense(self) -> Layouts:
        return {position: array.dense() for position, array in self._program.arrays.items()}

    def __call__(self, *arguments: Any) -> None:
        program, values = self._program, list(arguments)
        same: dict[int, int] = {}
        for position, (_, dtype) in program.arrays.items():
            array = values[position]
            if type(array) is not np.ndarray and type(array) is not np.memmap:  # a kernel would miss a mask or a unit
                return self._interpret(values)
            flags = array.flags
            if not flags.c_contiguous and position in self._written and _repeats(array):
                return self._interpret(values)
            if not flags.aligned or array.dtype != dtype or (position in program.dense and not flags.c_contiguous):
                values[position] = array.astype(dtype, order="C")
        for written, other in self._others:
            if np.may_share_memory(arguments[written], arguments[other], _MAX_WORK):  # type: ignore[call-arg,arg-type,unused-ignore]
                if other in self._written:
                    return self._interpret(list(arguments))
                if (other, written) in program.in_place and _is_same(values[written], values[other]):
                    same[other] = written
                else:
                    values[other] = values[other].copy()
        key = (*[values[position].strides for position in program.arrays], *same.items())
        if (compiled := self._compiled.get(key)) is None:
            if len(self._compiled) >= _MOST_LAYOUTS:
                self._compiled.clear()
            layouts = {position: (0, _strides_in_parts(values[position])) for position in program.arrays}
            compiled = self._compiled[key] = compile_program(program, layouts, same)
        values += [np.empty(*array) for array in compiled.temporaries]
        identities = [id(values[position]) for position in compiled.positions]
        numbers = [host_parts(formula(arguments), dtype)[part] for formula, dtype, part in compiled.numbers]
        fault = compiled.call(*identities, compiled.sizes, *numbers)
        for position in self._written:
            if values[position] is not arguments[position]:
                arguments[position][...] = values[position]
        if fault:
            raise IndexError(program.faults[fault - 1])

    def _interpret(self, values: list[Any]) -> None:
        """Runs the body itself, where only NumPy can say what the arguments mean."""
        for written, other in self._others:
            if other not in self._written and np.may_share_memory(values[written], values[other]):
                values[other] = values[other].copy()
        self._reference(*values)


def compile_program(program: Program, layouts: Layouts, same: Mapping[int, int]) -> Compiled:
    function, sizes, temporaries = program.for_host(layouts, same)
    function = with_vector_math(function)
    kinds = [numba.uintp] * len(function.arguments) + [numba.int64[::1]]
    kinds += [numba.from_dtype(each.dtype) for each in function.numbers]
    with _compiling:
        call = _compiled(python.source(function), function.name, tuple(kinds))
    positions = [pointer.position for pointer in function.arguments if pointer.position is not None]
    numbers = [(*each.value[0], each.value[1]) for each in function.numbers]
    return Compiled(call, positions, np.array([sizes[name] for name in function.sizes], np.int64), numbers, temporaries)


@lru_cache(maxsize=1024)
def _compiled(source: str, name: str, kinds: tuple[Any, ...]) -> Any:
    digest = hashlib.sha256(f"{source}{kinds}".encode()).hexdigest()[:32]
    path = platformdirs.user_cache_path("taskgraph") / "steps" / f"step_{digest}.py"
    with contextlib.suppress(OSError):  # then each process compiles
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            path.write_text(source, encoding="utf-8")
            _prune(path.parent)
    namespace: dict[str, Any] = {"__name__": intrinsics.__name__}  # numba imports this module to load cached code
    exec(compile(source, str(path), "exec"), namespace)
    namespace[name].__qualname__ = f"{name}_{digest}"  # symbols of cached functions must differ
    dispatcher = jit(namespace[name], [Path(intrinsics.__file__)], nogil=True, error_model="numpy")
    return dispatcher.compile(kinds)


def _prune(folder: Path) -> None:
    sources = list(folder.glob("step_*.py"))
    if len(sources) > _MOST_FILES:
        for source in sorted(sources, key=lambda path: path.stat().st_mtime_ns)[: _MOST_FILES // 4]:
            for path in source, *folder.glob(f"__pycache__/{source.stem}.*"):
                path.unlink(missing_ok=True)


def _strides_in_parts(array: Any) -> tuple[int, ...]:
    size = part_dtypes(array.dtype)[0].itemsize
    return tuple(stride // size for stride in array.strides)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (a.ctypes.data == b.ctypes.data and a.strides == b.strides)


def _repeats(array: Any) -> bool:
    """Whether some of its elements must share memory."""
    low, high = byte_bounds(array)
    still = any(length > 1 and not stride for length, stride in zip(array.shape, array.strides, strict=True))
    return bool(still or high - low < array.nbytes)
