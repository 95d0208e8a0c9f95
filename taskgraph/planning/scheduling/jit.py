"""Compiles planning's loops. They allocate nothing, so they count no references, and they release the GIL."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def callee(function: F) -> F:
    return cast(F, register_jitable(**_OPTIONS)(function))


def inlined(function: F) -> F:
    """A small callee on the path of every task."""
    return cast(F, register_jitable(forceinline=True, **_OPTIONS)(function))


def loop(function: F) -> F:
    """A function that Python calls."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError, AttributeError):  # nowhere to write, or NUMBA_DISABLE_JIT
        dispatcher.enable_caching()
        dispatcher._cache._cache_file._source_stamp = _sources_digest()  # numba would miss a change to a callee
    return cast(F, dispatcher)


@functools.cache
def _sources_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
