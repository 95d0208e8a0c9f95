"""Compiling the core.

`compiled` functions call each other, and are linked into the `entry` points that Python calls. Only entry points are
cached, each until any file of the core changes.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

import taskgraph.core.atomics  # noqa: F401  (registers the methods of Atomic)
from taskgraph.compiling import jit_entry
from taskgraph.compiling.pipeline import Callee
from taskgraph.core.pointers import signature_of

F = TypeVar("F", bound=Callable[..., Any])

if sys.maxsize < 2**32:
    raise ImportError("taskgraph needs a 64-bit CPython")

_OPTIONS: dict[str, Any] = {"boundscheck": False, "no_rewrites": True}  # the rewrites are for arrays


class _Compiled(Callee):
    """Compiles once, for the annotated types."""

    def __init__(self, function: Callable[..., Any], **options: bool) -> None:
        super().__init__(function, **_OPTIONS, **options)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        if not self.overloads:
            self.compile(signature_of(self.py_func))
            self.disable_compile()
        return super().get_call_template(args, kws)


def compiled(function: F) -> F:
    """A function that only other compiled code calls."""
    return cast(F, _Compiled(function))


def inlined(function: F) -> F:
    """A `compiled` function on the path of every task."""
    return cast(F, _Compiled(function, forceinline=True))


def entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that Python calls, with addresses for its pointers. It keeps the GIL unless it releases it itself."""
    # The machine code itself, with no dispatch on types.
    return cast(Callable[..., Any], _compile(function, _OPTIONS).entry_point)


def c_callback(function: Callable[..., Any]) -> int:
    """The address of a function that C code may call, on any thread."""
    result = _compile(function, {**_OPTIONS, "no_cfunc_wrapper": False})
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name))


def _compile(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    with _jit_enabled():
        dispatcher = jit_entry(function, freestanding=True, **options)
        dispatcher.compile(signature_of(function))
    _dispatchers.append(dispatcher)
    (result,) = dispatcher.overloads.values()
    return result


_dispatchers: list[Any] = []  # they own the machine code


@contextlib.contextmanager
def _jit_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is for debugging the user's functions; the core can't run uncompiled."""
    with global_compiler_lock:
        disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
        try:
            yield
        finally:
            config.DISABLE_JIT = disabled
