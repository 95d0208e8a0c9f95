"""Compiling the core.

`compiled` functions call each other, and are linked into the `entry` points that Python calls. Only entry points are
cached, each until any file of the core changes.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from numba.core import config
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

import taskgraph.core.atomics  # noqa: F401  (registers the methods of Atomic)
from taskgraph.compiling import jit
from taskgraph.core.pointers import signature_of

F = TypeVar("F", bound=Callable[..., Any])

if sys.maxsize < 2**32:
    raise ImportError("taskgraph needs a 64-bit CPython")

_OPTIONS: dict[str, Any] = {
    "nopython": True,
    "_nrt": False,
    "boundscheck": False,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}
_OPTIONS["no_rewrites"] = True  # they are for arrays


class _ForLinking(JITCodeLibrary):
    """Stays LLVM IR. Optimising and assembling each callee on its own too would double the first start."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> Any:
        """Once it is finalised numba would store a pointer in its machine code, of which there is none."""
        return SimpleNamespace(set_env=lambda name, environment: None) if self._finalized else self._codegen


class _CalleeCompiler(Compiler):
    def __init__(self, typingctx: Any, targetctx: Any, library: Any, *rest: Any) -> None:
        super().__init__(typingctx, targetctx, _ForLinking(targetctx.codegen(), "taskgraph"), *rest)


class _Compiled(CPUDispatcher):
    """Compiles once, for the annotated types, rather than again for each constant that a caller passes."""

    def __init__(self, function: Callable[..., Any], **options: bool) -> None:
        options = {**_OPTIONS, "no_cpython_wrapper": True, **options}
        super().__init__(function, targetoptions=options, pipeline_class=_CalleeCompiler)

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
        dispatcher = jit(function, **options)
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
