"""An operator that is called while a step is being traced. Its body is traced too, after what `Op.bind` would do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from taskgraph.access import Access
from taskgraph.graph.op import Op
from taskgraph.steps.fusing.functions import as_traced
from taskgraph.steps.fusing.results import Placeholder
from taskgraph.steps.fusing.traced import Traced, supported
from taskgraph.steps.numbers import NUMBERS, concrete, derive, sample_of


def call_traced(op: Op, body: Callable[..., Any] | None, count: int, arguments: Sequence[Any]) -> Any:
    """`body` takes the first `count` arguments. If there are others, they are outputs for what it returns.

    A kernel has no body to trace.
    """
    bound = list(arguments)
    arrays = [value for value in bound if type(value) is Traced]
    if any(type(value) is Placeholder for value in bound):
        return value_of([Placeholder() for _ in op.value_positions])
    if not arrays:
        return op(*concrete(bound))
    tape = arrays[0].tape
    if body is None:
        tape.refuse(f"{op.name} is made of loops, so it can't be fused; make it a task of its own")
    written = [value for value, access in zip(bound, op.accesses, strict=True) if access and type(value) is Traced]
    inputs = [value for value, access in zip(bound, op.accesses, strict=True) if access is Access.READ]
    dtypes = [sample_of(value).dtype for value in inputs if isinstance(value, np.ndarray | np.generic)]
    for position, (value, access) in enumerate(zip(arguments, op.accesses, strict=True)):
        if type(value) is Traced:
            if access is Access.READ and any(np.may_share_memory(value, other) for other in written):
                bound[position] = value.copy()
        elif access is Access.READ and op.builtin:
            weak = isinstance(value, NUMBERS) and not isinstance(value, np.generic)
            bound[position] = as_traced(tape, value, np.result_type(sample_of(value), *dtypes) if weak else None)
    for position, convert in op.converters:
        if convert is not None and type(bound[position]) is not Traced:
            bound[position] = derive(convert, bound[position])
    if count < len(bound):
        returned = body(*bound[:count])
        results = [as_traced(tape, each) for each in as_list(returned, len(bound) - count)]
        for position, result in enumerate([each.copy()[...] for each in results], count):
            if bound[position] is None:
                bound[position] = result
            else:
                bound[position][...] = result
    else:
        op.fit_outputs(bound, lambda shape, dtype: Traced.blank(tape, shape, supported(tape, dtype)))
        body(*bound)
    return value_of([bound[position] for position in op.value_positions])


def value_of(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays) or None


def as_list(returned: Any, count: int) -> list[Any]:
    return list(returned) if count and isinstance(returned, tuple | list) else [returned][:count]
