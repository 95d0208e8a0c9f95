"""Warning of a bound method that changes its own object, which the scheduler can't see."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from types import BuiltinMethodType, MemberDescriptorType, MethodType, MethodWrapperType
from typing import Any

import numpy as np

from taskgraph.planning.plan import Plan
from taskgraph.runtime.checking.snapshots import has_changed, snapshot
from taskgraph.runtime.checking.strays import warn
from taskgraph.runtime.checking.uses import Use, overlap

_LOCKS = type(threading.Lock()), type(threading.RLock()), threading.Condition


class _Warned:
    """The key of a plan's calls that have had their warning. A stream would repeat it for each item."""


@contextlib.contextmanager
def watching_self(plan: Plan, task: int, uses: Sequence[Use]) -> Iterator[None]:
    """Compares the object, its attributes, and the arrays and containers among those. One with a lock of its own is
    made for sharing, and may change by right."""
    method: Any = plan.table.function(task)
    while type(method) is partial:
        method = method.func
    owner = method.__self__ if type(method) in (MethodType, BuiltinMethodType, MethodWrapperType) else None
    if type(method) is not MethodType and not isinstance(owner, np.ndarray):
        owner = None  # such as `log.append`, which is atomic, and the usual way to note what ran
    warned: set[int] = plan.cache.setdefault(_Warned, set())

    def is_marked(datum: Any) -> bool:
        return any(use.access.writes and overlap(use.datum, datum) for use in uses)

    if owner is None or isinstance(owner, type) or is_marked(owner) or plan.call_of[task] in warned:
        yield
        return
    before = _attributes(owner)
    held = [] if any(isinstance(value, _LOCKS) for value in before.values()) else [owner, *before.values()]
    saved = [(datum, copy) for datum in held if not is_marked(datum) and (copy := snapshot(datum)) is not None]
    yield
    after = _attributes(owner) if held else before
    is_rebound = after.keys() != before.keys() or any(value is not before[name] for name, value in after.items())
    if is_rebound or any(has_changed(datum, copy) for datum, copy in saved):
        warned.add(plan.call_of[task])
        kind = type(owner).__name__
        warn(
            plan,
            task,
            f"changed the {kind} that its method is bound to, so nothing orders it against other tasks and runs that "
            f"use that; add it as g.add({kind}.{getattr(method, '__name__', 'method')}, tg.update(obj), ...)",
        )


def _attributes(owner: Any) -> dict[str, Any]:
    found = dict(getattr(owner, "__dict__", ()))
    for kind in type(owner).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # it is empty
                    found[name] = slot.__get__(owner)
    return found
