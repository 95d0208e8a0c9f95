"""NumPy's own functions as operators, for a task whose `on=` names a device.

An operator has a fixed list of parameters, so there is one for each way in which a function is called. Its step traces
that call. On the CPU the runtime makes the call itself, through `op.plain`, whatever the arguments.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from taskgraph.access import Access
from taskgraph.graph.marks import Mark
from taskgraph.graph.op import In, InOut, Op, Out
from taskgraph.steps.operators import fused
from taskgraph.steps.scalar import ufuncs
from taskgraph.steps.scalar.reducers import FOLDING

_REDUCTIONS = "all amax amin any count_nonzero max mean min prod std sum var"
# Functions that return views are left out, since a device's result is always an array of its own.
_FUNCTIONS = frozenset(
    [getattr(np, name) for name in f"{_REDUCTIONS} angle around clip dot matmul round vdot where".split()]
    + [np.linalg.norm, *(ufunc.reduce for ufunc in FOLDING)]
)


def as_operator(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Op, list[Any]] | None:
    """The operator for this call, and its arguments. None if the function can't be traced."""
    if not (ufuncs.knows(function) or function in _FUNCTIONS):
        return None
    kwargs = dict(kwargs)
    if isinstance(function, np.ufunc) and len(args) == function.nin and type(kwargs.get("out")) is tuple:
        args = (*args, *kwargs.pop("out"))
    elif type(kwargs.get("out")) is tuple and len(kwargs["out"]) == 1:
        kwargs["out"] = kwargs["out"][0]
    values, outputs = [*args, *kwargs.values()], _output_names(function, len(args))
    annotations = []
    for position, name in enumerate([*range(len(args)), *kwargs]):
        value = values[position]
        if name not in outputs or value is None:
            values[position] = value.target if isinstance(value, Mark) else value
            annotations.append(In)
        else:
            keeps_some = "where" in kwargs or (isinstance(value, Mark) and value.access is not Access.WRITE)
            annotations.append(InOut if keeps_some else Out)
    return _operator(function, tuple(kwargs), tuple(annotations)), values


def _output_names(function: Any, count: int) -> list[int | str]:
    """The positions and the keyword by which the function may be given its outputs."""
    if isinstance(function, np.ufunc):
        return [*range(function.nin, count), "out"]
    names = ["array", "axis", "dtype", "out"] if inspect.isbuiltin(function) else _parameter_names(function)
    return [names.index("out"), "out"] if "out" in names else []


def _parameter_names(function: Any) -> list[str]:
    written_in_c = {np.dot: ["a", "b", "out"], np.vdot: [], np.where: []}  # before NumPy 2.4 they have no signature
    return written_in_c[function] if function in written_in_c else list(inspect.signature(function).parameters)


@lru_cache(maxsize=1024)
def _operator(function: Any, keywords: tuple[str, ...], annotations: tuple[Any, ...]) -> Op:
    count = len(annotations) - len(keywords)

    def call(*values: Any) -> Any:
        return function(*values[:count], **dict(zip(keywords, values[count : len(annotations)], strict=True)))

    call.__name__ = call.__qualname__ = function.__name__
    names = [*(f"x{position}" for position in range(count)), *(f"{keyword}_" for keyword in keywords)]
    declared = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY, annotation=annotation)
        for name, annotation in zip(names, annotations, strict=True)
    ]
    returns = getattr(function, "nout", 1) if all(annotation is In for annotation in annotations) else 0
    op = fused(call, declared, returns, listed=False)
    op.plain, op.gives_scalars = call, bool(returns) and function is not np.where
    op.step.remake = partial(_operator, function, keywords, annotations)
    return op
