"""One operator, now: `execute` runs it on a device, and `verify` holds each of its implementations to the reference."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from taskgraph import ops
from taskgraph.device import Executor, Unsupported
from taskgraph.errors import RunError
from taskgraph.graph.graph import Graph
from taskgraph.graph.op import Op, defined
from taskgraph.runtime.lifecycle import run
from taskgraph.runtime.verification.comparison import Expectation
from taskgraph.runtime.verification.trials import trials

__all__ = ["execute", "verify"]


def execute(op: Op | str, /, *args: Any, on: str | Sequence[str] | None = None, **kwargs: Any) -> Any:
    """Runs an operator on the shared runtime, and returns its value or raises its error.

    A name is one in `tg.ops`, or else that of the operator most recently defined with it.
    """
    graph = Graph("execute")
    task = graph.add(_operator(op), *args, kwargs=kwargs, on=on if on is None or isinstance(on, str) else tuple(on))
    try:
        return run(graph)[task]
    except RunError as failure:
        if len(failure.exceptions) > 1:
            raise
        error = failure.exceptions[0]
    raise error


@dataclass(frozen=True)
class Verification:
    """Both are by implementation and device. Printing it gives a line for each."""

    passed: dict[str, str]  # its worst element
    skipped: dict[str, str]  # why it couldn't be run

    def __str__(self) -> str:
        lines = [f"{label}: {worst}" for label, worst in self.passed.items()]
        return "\n".join(lines + [f"{label}: skipped: {reason}" for label, reason in self.skipped.items()])


def verify(
    op: Op | str,
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    executors: Sequence[Executor] | None = None,
    kwargs: dict[str, Any] | None = None,
) -> Verification:
    """Runs every implementation that fits these arguments, on every device of its kind, on copies of the arrays.

    Raises `AssertionError`, which names the worst element, if any differs from the reference by more than
    `atol + rtol * abs(reference)` or changes an input; and `ValueError` if none could be run. The defaults follow the
    dtype and the size of the results. `executors` are devices that no runtime is using, to try in place of those found.
    """
    op = _operator(op)
    op.refresh()
    arguments, _ = op.bind(op.arrange(args, kwargs))
    expectation = Expectation(op, arguments, rtol, atol)
    report, failures = Verification({}, {}), []
    unchecked, checked = set(), set()
    for trial in trials(op, executors):
        results = expectation.fresh_arguments()
        try:
            with np.errstate(all="ignore"):
                trial.run(results)
        except Unsupported as reason:
            report.skipped[trial.label] = str(reason)
            unchecked.add(trial.kind)
            continue
        except Exception as error:
            error.add_note(f"while verifying {op.name}: {trial.label}")
            raise
        checked.add(trial.kind)
        agrees, finding = expectation.judge(results)
        if agrees:
            report.passed[trial.label] = finding
        else:
            failures.append(f"{trial.label}: {finding}")
    if failures:
        raise AssertionError("\n".join([f"{op.name} differs from its reference", *failures]))
    if not checked:
        why = f"no implementation could be run\n{report}" if report.skipped else "it has only its reference"
        raise ValueError(f"{op.name} wasn't verified: {why}")
    if kinds := sorted(kind for kind in unchecked - checked if op.implementations(kind)):
        warnings.warn(f"{op.name} wasn't verified on {' or '.join(kinds)}\n{report}", RuntimeWarning, stacklevel=2)
    return report


def _operator(op: Op | str) -> Op:
    if isinstance(op, Op):
        return op
    if not isinstance(op, str):
        raise TypeError(f"expected an operator made with @tg.op, or its name, not {op!r}")
    found: Op | None = getattr(ops, op) if op in ops.__all__ else defined.get(op)
    if found is None:
        raise LookupError(f"there is no operator called {op!r}; there are {', '.join(sorted(defined))}")
    return found
