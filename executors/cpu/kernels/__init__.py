"""Chooses the CPU kernel for a built-in operator, from three sources.

- A hand-written kernel. It is a module here, listed in `_HAND_WRITTEN` and imported on first use, whose
  `run(reference, *arguments)` takes any valid call.
- The numba loop generated from the operator's NumPy body.
- The NumPy body itself, where that is as fast: NumPy runs many calls at the speed of memory, without the GIL, and has
  nothing to compile.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from inspect import unwrap
from typing import Any

from taskgraph.device import Operator, Step

MIN_COMPILED_SIZE = 4096  # elements; below this, NumPy has finished before the layout has been checked

_HAND_WRITTEN = ("conv2d", "denoise", "matmul", "softmax")  # the generated softmax computes each exponential twice
_SLOW_ONLY_IN_FLOAT16 = ("add", "cast", "dot", "multiply")


def fastest(op: Operator) -> Callable[..., Any]:
    """The kernel takes plain arrays only, so it skips the reference's wrapper for subclasses."""
    step: Any = op.step
    return _fastest(op.name, op.reference, step)


@cache
def _fastest(name: str, reference: Callable[..., Any], step: Step | None) -> Callable[..., Any]:
    if step is None or name in _HAND_WRITTEN:
        return partial(import_module(f"{__name__}.{name}").run, unwrap(reference))
    return partial(_generated, unwrap(reference), step, "e" if name in _SLOW_ONLY_IN_FLOAT16 else "efdFD")


def _generated(reference: Callable[..., Any], step: Step, dtypes: str, *arguments: Any) -> None:
    first, out = arguments[0], arguments[-1]
    gains = max(first.size, out.size) >= MIN_COMPILED_SIZE and (first.dtype.char in dtypes or out.dtype.char in dtypes)
    (step.for_host(arguments) if gains else reference)(*arguments)
