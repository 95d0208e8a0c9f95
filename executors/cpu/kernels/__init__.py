"""The fastest kernel for each built-in operator.

A few have a module here, imported on first use, whose `run(reference, *arguments)` takes any valid call. The others run
the loop that is generated from their bodies, unless NumPy is as fast: it runs many calls at the speed of memory,
without the GIL, and with nothing to compile.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from inspect import unwrap
from typing import Any

from taskgraph.device import Operator, Step

WORTHWHILE = 4096  # elements; below this, NumPy has finished before the layout has been checked

_BY_HAND = ("conv2d", "denoise", "matmul", "softmax")  # the generated softmax works out each power twice
_SLOW_ONLY_IN_FLOAT16 = ("add", "cast", "dot", "multiply")


def fastest(op: Operator) -> Callable[..., Any]:
    """For plain arrays, so it skips the reference's outer layer, which is for subclasses."""
    step: Any = op.step
    return _fastest(op.name, op.reference, step)


@cache
def _fastest(name: str, reference: Callable[..., Any], step: Step | None) -> Callable[..., Any]:
    if step is None or name in _BY_HAND:
        return partial(import_module(f"{__name__}.{name}").run, unwrap(reference))
    return partial(_generated, unwrap(reference), step, "e" if name in _SLOW_ONLY_IN_FLOAT16 else "efdFD")


def _generated(reference: Callable[..., Any], step: Step, dtypes: str, *arguments: Any) -> None:
    first, out = arguments[0], arguments[-1]
    gains = max(first.size, out.size) >= WORTHWHILE and (first.dtype.char in dtypes or out.dtype.char in dtypes)
    (step.for_host(arguments) if gains else reference)(*arguments)
