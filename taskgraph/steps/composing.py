"""One operator that does the work of several calls, each of which may take the outputs of those before it.

Its body just calls theirs in turn, so tracing it fuses them, as if the user had written them as one step.
"""

import inspect
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from taskgraph.access import Access
from taskgraph.graph.op import In, InOut, Op, Out
from taskgraph.steps.operators import fused

_ANNOTATIONS = {None: In, Access.READ: In, Access.WRITE: Out, Access.UPDATE: InOut}
_LONGEST_NAME = 60

Source = int | tuple[int, int] | None  # a parameter; an earlier call and one of its outputs; or an output to make


class Composed(NamedTuple):
    op: Op
    arguments: list[Any]
    origins: list[tuple[int, int]]  # for each argument: a call, and its position there


def compose(calls: Sequence[tuple[Op, Sequence[Any]]]) -> Composed | None:
    """The calls are bound. All but the last write only outputs that nothing else looks at, and those stay unwritten.

    None if a call takes a view of such an output, or updates one.
    """
    made: dict[int, tuple[int, int]] = {}
    shared: dict[int, int] = {}
    composed: list[tuple[Any, Access | None, tuple[int, int]]] = []
    structure = []
    for index, (op, arguments) in enumerate(calls):
        sources: list[Source] = []
        for position, (argument, access) in enumerate(zip(arguments, op.accesses, strict=True)):
            is_array = isinstance(argument, np.ndarray)
            if is_array and (id(argument.base) in made or (access and id(argument) in made)):
                return None
            if id(argument) in made:
                sources.append(made[id(argument)])
            elif access and index < len(calls) - 1:
                sources.append(None)
                made[id(argument)] = index, op.value_positions.index(position)
            elif is_array and not access and id(argument) in shared:
                sources.append(shared[id(argument)])
            else:
                if is_array and not access:
                    shared[id(argument)] = len(composed)
                sources.append(len(composed))
                composed.append((argument, access, (index, position)))
        structure.append((op, tuple(sources)))
    revisions = tuple(op.revision for op, _ in calls)
    arguments, accesses, origins = zip(*composed, strict=True)
    return Composed(_operator(tuple(structure), accesses, revisions), list(arguments), list(origins))


@lru_cache(maxsize=256)
def _operator(
    structure: tuple[tuple[Op, tuple[Source, ...]], ...], accesses: tuple[Access | None, ...], revisions: object
) -> Op:
    """`revisions` is only part of the cache's key."""

    def body(*arguments: Any) -> None:
        results: list[Any] = []
        for op, sources in structure:
            value = op(
                *(x if x is None else arguments[x] if isinstance(x, int) else results[x[0]][x[1]] for x in sources)
            )
            results.append(value if type(value) is tuple else (value,))

    body.__name__ = body.__qualname__ = "+".join(op.name for op, _ in structure)[:_LONGEST_NAME]
    declared = [
        inspect.Parameter(f"x{position}", inspect.Parameter.POSITIONAL_ONLY, annotation=_ANNOTATIONS[access])
        for position, access in enumerate(accesses)
    ]
    return fused(body, declared, 0, listed=False)
