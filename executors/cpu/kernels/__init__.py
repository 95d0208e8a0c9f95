"""Compiled kernels for the built-in operators, each imported on first use.

A module's `run(reference, *arguments)` takes any valid call, and hands `reference` those it can't speed up: NumPy and
BLAS already run many at the speed of memory, without the GIL.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from inspect import unwrap
from typing import Any

_SHARED_MODULES = {"add": "binary", "multiply": "binary"}  # any other operator's is named after it


@cache
def fastest(name: str, reference: Callable[..., Any]) -> Callable[..., Any]:
    """For plain arrays, so it skips the reference's outer layer, which is for subclasses."""
    return partial(import_module(f"{__name__}.{_SHARED_MODULES.get(name, name)}").run, unwrap(reference))
