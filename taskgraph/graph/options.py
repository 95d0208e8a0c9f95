"""The keywords of `Graph.add` that steer the scheduler, checked and put in one form."""

import functools
import math
import operator
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from taskgraph.errors import GraphError

_DEVICE = re.compile(r"[A-Za-z_][\w-]*(:[0-9]+)?")
_STOPPABLE = frozenset({"process", "process:0", "asyncio"})
_REAL = (int, float, Real)  # the abstract class is slow to ask


class Options(NamedTuple):
    on: tuple[str, ...] | None = None
    priority: float = 0
    cost: float | Mapping[str, float] | None = None
    keep: bool = False
    retries: int = 0
    needs: Mapping[str, int] | None = None
    timeout: float | None = None

    @property
    def is_stoppable(self) -> bool:
        return self.on is not None and _STOPPABLE.issuperset(self.on)


DEFAULTS = Options()
AWAITED = ("asyncio",)  # as an `on`. Such a task uses the host's memory, so placement sees it as one for the CPU


def checked_options(on: Any, priority: Any, cost: Any, keep: Any, retries: Any, needs: Any) -> Options:
    if cost is None and needs is None and type(priority) is type(retries) is int and (on is None or type(on) is str):
        return _remembered(on, priority, None, bool(keep), retries, None)  # most graphs repeat a few such sets
    return _checked(on, priority, cost, keep, retries, needs)


def _checked(on: Any, priority: Any, cost: Any, keep: Any, retries: Any, needs: Any) -> Options:
    if not isinstance(priority, _REAL) or not math.isfinite(priority):
        raise GraphError(f"priority must be a finite number, not {priority!r}")
    return Options(_devices(on), priority, _cost(cost), bool(keep), count("retries", retries), _needs(needs))  # type: ignore[arg-type]


_remembered = functools.lru_cache(maxsize=256)(_checked)


def with_timeout(options: Options, timeout: Any) -> Options:
    if isinstance(timeout, bool) or not isinstance(timeout, _REAL) or not 0 < float(timeout) < math.inf:
        raise GraphError(f"timeout must be seconds, more than 0, not {timeout!r}")
    if not options.is_stoppable:
        raise GraphError(
            "timeout= needs on='process' or on='asyncio': a task on a thread, a device or a cluster can't be stopped"
        )
    return options._replace(timeout=float(timeout))


def count(what: str, value: Any) -> int:
    try:
        if (number := operator.index(value)) >= 0:
            return number
    except TypeError:
        pass
    raise GraphError(f"{what} must be a whole number, 0 or more, not {value!r}")


def _devices(on: Any) -> tuple[str, ...] | None:
    if on is None:
        return None
    devices = tuple(on) if isinstance(on, tuple | list) else (on,)
    if not devices or not all(isinstance(device, str) and _DEVICE.fullmatch(device) for device in devices):
        raise GraphError(f"on= takes a kind such as 'gpu', a device such as 'gpu:1', or a tuple of these, not {on!r}")
    if devices != AWAITED and any(device.partition(":")[0] in AWAITED for device in devices):
        raise GraphError(f"on='asyncio' stands alone, since nowhere else is a task awaited; not {on!r}")
    return devices


def _cost(cost: Any) -> float | dict[str, float] | None:
    if isinstance(cost, Mapping):
        return {kind: _seconds(seconds) for kind, seconds in cost.items()}
    return None if cost is None else _seconds(cost)


def _seconds(cost: Any) -> float:
    if not isinstance(cost, _REAL) or not 0 <= float(cost) < math.inf:
        raise GraphError(f"cost must be seconds (0 or more), or a dict of them by kind of device, not {cost!r}")
    return float(cost)


def _needs(needs: Any) -> dict[str, int] | None:
    if needs is None:
        return None
    if not isinstance(needs, Mapping):
        raise GraphError(f"needs must be a dict such as {{'db': 1}}, not {needs!r}")
    return {name: count(f"needs[{name!r}]", amount) for name, amount in needs.items()} or None
