"""Keeps an operator from overwriting an input that it has yet to read, as `add(x[1:], x[:-1], x[1:])` would.

On a device, outputs get buffers of their own. On the host, any input that overlaps a written array is copied first.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from taskgraph.access import Access
from taskgraph.device.operator import Operator

_MAX_WORK = 1000  # enough to tell tiles and interleaved views apart; a harder case counts as an overlap


def unaliased(op: Operator, arguments: Sequence[Any]) -> Sequence[Any]:
    """Host `arguments` with a copy of each input that a written array overlaps; the same object if there is none."""
    result = arguments
    parameters = op.parameters
    for written, (_, access) in zip(arguments, parameters, strict=True):
        if not access:  # not an array, or only read
            continue
        for position, (_, other) in enumerate(parameters):
            is_input = other is Access.READ and isinstance(result[position], np.ndarray)  # a step's may be a number
            if is_input and np.may_share_memory(result[position], written, _MAX_WORK):  # type: ignore[call-arg,arg-type,unused-ignore]
                result = [*result[:position], result[position].copy(), *result[position + 1 :]]
    return result
