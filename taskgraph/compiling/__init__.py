"""Compiles the project's own code with numba: the core, the planner, the CPU's kernels and generated steps.

`cache` keeps machine code on disk, and `pipeline` shortens the first start. Both import numba, so they are imported
only once something is compiled: a program that only builds a graph does without it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_callees: dict[Callable[..., Any], Any] = {}  # by function; numba refers to them only weakly
_listeners: list[Callable[[], object]] = []


def jit(
    function: Callable[..., Any], sources: Sequence[Path] | None = None, freestanding: bool = False, **options: Any
) -> Any:
    """`numba.njit(function, **options)`, cached until one of `sources` changes.

    `sources` must cover all that the function calls, and defaults to the Python files in the function's own folder.
    A `freestanding` function uses only numbers and pointers, so it loads without numba's runtime being set up.
    """
    import numba

    from taskgraph.compiling.cache import Cache

    dispatcher = numba.jit(function, **{"nopython": True, **options})
    if dispatcher is not function:  # as it is under NUMBA_DISABLE_JIT
        files = sources_beside(function.__code__.co_filename) if sources is None else tuple(sources)
        with contextlib.suppress(RuntimeError, OSError):  # nowhere to write, so each process compiles
            dispatcher._cache = Cache(function, files and files + sources_beside(__file__), freestanding, _report_miss)
    return dispatcher


def jit_entry(function: Callable[..., Any], **options: Any) -> Any:
    """As `jit`, but quicker to compile.

    The function must not allocate, define closures, or use `with` or `raise`. Its branches must give a variable one
    type, since `isinstance` prunes none of them. Division by zero gives what it gives in NumPy.
    """
    from taskgraph.compiling.pipeline import OPTIONS, EntryCompiler

    return jit(function, pipeline_class=EntryCompiler, **OPTIONS | options)


def jit_callee(function: F, **options: Any) -> F:
    """Lets compiled code call `function`, within the limits of `jit_entry`. To Python it stays a plain function."""
    from numba.core import types
    from numba.core.typing.templates import infer_global

    from taskgraph.compiling.pipeline import Callee

    if function not in _callees:  # declared twice, it would fail numba's next compile, even of the user's code
        callee = _callees[function] = Callee(function, **options)
        infer_global(function, types.Dispatcher(callee))
    return function


@contextlib.contextmanager
def on_first_compile(listener: Callable[[], object]) -> Iterator[None]:
    """Calls `listener` before the first function within the block is compiled, and never if all come from the cache."""
    _listeners.append(listener)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            _listeners.remove(listener)


def _report_miss() -> None:
    while _listeners:  # numba's lock keeps other threads out
        _listeners.pop(0)()


@functools.cache
def sources_beside(file: str) -> tuple[Path, ...]:
    return tuple(sorted(Path(file).parent.glob("*.py"))) if Path(file).is_file() else ()
