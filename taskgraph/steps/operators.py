"""The two decorators. Each makes an ordinary operator, whose reference is the body, and gives it a `Step`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from taskgraph.access import Access
from taskgraph.callables import defers_its_body, signature
from taskgraph.graph.op import In, Op, Out
from taskgraph.graph.parameters import interpret
from taskgraph.steps.fusing.calls import as_list
from taskgraph.steps.fusing.program import Fused
from taskgraph.steps.fusing.results import count_results
from taskgraph.steps.step import Step
from taskgraph.steps.translating.program import Translated
from taskgraph.steps.translating.sources import Definition, definition_of

Function = Callable[..., Any]


@overload
def fuse(function: Function, /, *, out: Function | None = None) -> Op: ...
@overload
def fuse(*, out: Function | None = None) -> Callable[[Function], Op]: ...
def fuse(function: Function | None = None, /, *, out: Function | None = None) -> Any:
    """Makes an operator of a NumPy function, which then runs as generated loops on the CPU and on any device.

    An unannotated parameter is `tg.In`. The arrays that the function returns are the operator's outputs, and may be
    passed last. `out` is as for `op`, and is for a function that has `tg.Out` parameters instead.
    """
    if function is None:
        return functools.partial(fuse, out=out)
    declared = _declared("fuse", function)
    has_outputs = any(interpret(p.annotation, function)[0] is Access.WRITE for p in declared)
    op = fused(function, declared, 0 if has_outputs else count_results(function), out)
    op.step.remake = functools.partial(fuse, function, out=out)
    return op


@overload
def kernel(function: Function, /, *, out: Function | None = None) -> Op: ...
@overload
def kernel(*, out: Function | None = None) -> Callable[[Function], Op]: ...
def kernel(function: Function | None = None, /, *, out: Function | None = None) -> Any:
    """Makes an operator of Python loops over elements. The outer `numba.prange` loops run in parallel on a device.

    Parameters and `out` are as for `op`, except that an unannotated parameter is `tg.In`.
    """
    if function is None:
        return functools.partial(kernel, out=out)
    return _kernel(function, _declared("kernel", function), definition_of(function), out)


def _kernel(function: Function, declared: Sequence[inspect.Parameter], definition: Definition, out: Any) -> Op:
    """A worker process is sent the definition, since it can't read a notebook's cells."""
    op = Op(_with_signature(function, declared, _by_position(function, declared)), out)
    translate = functools.partial(Translated, op.name, definition, op.parameters)
    op.step = Step(op, len(declared), translate, None)
    op.step.remake = functools.partial(_kernel, function, declared, definition, out)
    return op


def fused(
    function: Function,
    declared: Sequence[inspect.Parameter],
    returns: int,
    out: Function | None = None,
    listed: bool = True,
) -> Op:
    """`function` takes the `declared` parameters, and returns this many arrays."""
    count, body = len(declared), _by_position(function, declared)

    def reference(*arguments: Any) -> None:
        results = as_list(body(*arguments[:count]), returns)
        if returns > 1:  # an output may be an array that the body updated, or that a later result is a view of
            results = [np.array(result, subok=True) for result in results]
        for output, result in zip(arguments[count:], results, strict=True):
            output[...] = result

    def rule(*arguments: Any) -> Any:
        return [tuple(result) for result in op.step.program(arguments).results]

    taken = {parameter.name for parameter in declared}
    names = ["out"] if returns == 1 else [f"out{k}" for k in range(returns)]
    while taken & set(names):
        names = [f"{name}_" for name in names]
    last = max([p.kind for p in declared], default=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    kind = max(last, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    outputs = [inspect.Parameter(name, kind, default=None, annotation=Out) for name in names]
    op = Op(
        _with_signature(function, [*declared, *outputs], reference), rule if returns and out is None else out, listed
    )
    op.step = traced_step(op, count, body)
    return op


def traced_step(op: Op, count: int, body: Function) -> Step:
    """`body` takes the operator's first `count` arguments, and returns the values of the others."""
    return Step(op, count, functools.partial(Fused, op.name, body, op.parameters, len(op.parameters) - count), body)


def _declared(decorator: str, function: Function) -> list[inspect.Parameter]:
    if not callable(function) or isinstance(function, Op):
        raise TypeError(f"@{decorator} takes a function, not {type(function).__name__}")
    if defers_its_body(function):
        raise TypeError(f"@{decorator} takes a plain function; one with `async` or `yield` would never run its body")
    declared = signature(function).parameters.values()
    return [p.replace(annotation=In) if interpret(p.annotation, function) == (None, None) else p for p in declared]


def _by_position(function: Function, declared: Sequence[inspect.Parameter]) -> Function:
    keywords = [p.name for p in declared if p.kind is p.KEYWORD_ONLY]
    split = len(declared) - len(keywords)
    return lambda *values: function(*values[:split], **dict(zip(keywords, values[split:], strict=True)))


def _with_signature(function: Function, parameters: Sequence[inspect.Parameter], call: Function) -> Function:
    """Looks like `function`, with these parameters, and passes them all to `call` by position."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(*args, *kwargs.values())

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return wrapper
