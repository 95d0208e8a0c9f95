"""Compiled kernels for the built-in operators: a module for each, named after it and imported on first use.

A module's `run(reference, *arguments)` takes any valid call, and hands `reference` those it can't speed up. An operator
with no module here is one that NumPy already runs at the speed of memory, without the GIL.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

_COMPILED = frozenset({"denoise", "enhance", "relu"})


@cache
def fastest(name: str, reference: Callable[..., Any]) -> Callable[..., Any]:
    if name not in _COMPILED:
        return reference
    return partial(import_module(f"{__name__}.{name}").run, reference)
