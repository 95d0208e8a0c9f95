"""Memory, locks and the clock. They come from CPython, which has them on every system, and none needs the GIL."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from taskgraph.core.foreign import c_function
from taskgraph.core.jit import compiled
from taskgraph.core.pointers import BYTES, WORD, ArrayPointer
from taskgraph.core.structs import Array, Int32

FOREVER = -1  # as a timeout


@c_function("PyMem_RawCalloc")
def _calloc(count: int, size: int) -> int: ...


@c_function("PyMem_RawRealloc")
def _realloc(address: int, nbytes: int) -> int: ...


@c_function("PyMem_RawFree")
def free(address: int) -> None: ...


@c_function("PyThread_allocate_lock")
def new_lock() -> int: ...


@c_function("PyThread_free_lock")
def free_lock(lock: int) -> None: ...


@c_function("PyThread_acquire_lock_timed")
def acquire_lock(lock: int, microseconds: int, interruptible: Int32) -> Int32: ...


@c_function("PyThread_release_lock")
def release_lock(lock: int) -> None: ...


if sys.platform == "win32":
    _yield = c_function("SwitchToThread", ctypes.windll.kernel32)
else:
    _yield = c_function("sched_yield", ctypes.CDLL(None))


@_yield
def yield_processor() -> Int32: ...


@intrinsic
def _abort(typingctx: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        context.get_python_api(builder).fatal_error("taskgraph: no memory left for the scheduler")
        return context.get_dummy_value()

    return types.void(), emit


abort_for_memory: Callable[[], None] = _abort


@compiled
def allocate(nbytes: int) -> int:
    """Zeroed memory. Dropping a ready task would hang its run, so having none ends the process."""
    address = _calloc(1, nbytes)
    if address == 0:
        abort_for_memory()
    return address


@compiled
def reallocate(address: int, nbytes: int) -> int:
    """Keeps the contents; the rest is undefined."""
    moved = _realloc(address, nbytes)
    if moved == 0:
        abort_for_memory()
    return moved


@intrinsic(prefer_literal=True)
def _stack_words(typingctx: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once(builder, WORD, size=count.literal_value), BYTES)

    return (ArrayPointer(int, False)(count), emit) if isinstance(count, types.IntegerLiteral) else None


stack_words: Callable[[int], Array[int]] = _stack_words  # uninitialised, and gone when the caller returns


@intrinsic
def _ticks(typingctx: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not builder.module.triple.startswith("x86_64"):  # elsewhere the counter may be privileged
            return WORD(0)
        return builder.call(
            builder.module.declare_intrinsic("llvm.readcyclecounter", (), ir.FunctionType(WORD, ())), ()
        )

    return types.int64(), emit


ticks: Callable[[], int] = _ticks  # the processor's cycle counter, or always 0

# Both are the clock of time.perf_counter_ns.
if sys.version_info >= (3, 13):

    @c_function("PyTime_PerfCounterRaw")
    def _read_clock(result: Array[int]) -> Int32: ...

    @compiled
    def now_ns() -> int:
        result = stack_words(1)
        _read_clock(result)
        return result[0]

else:

    @c_function("_PyTime_GetPerfCounter")
    def now_ns() -> int: ...
