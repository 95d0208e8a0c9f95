"""Policies by name. A policy is a function from a `Problem` to a schedule of it, and each built-in one is a file."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeAlias

Policy: TypeAlias = Callable[..., Any]

BUILT_IN = ("auto", "eager", "heft", "cpop", "peft", "search")
_added: dict[str, Policy] = {}


def add_policy(name: str, policy: Policy) -> None:
    """Makes `policy(problem)`, which returns `problem.schedule(...)`, known to `simulate` and `Runtime` by name."""
    if not isinstance(name, str) or not callable(policy):
        raise TypeError(f"add_policy takes a name and a function, not {name!r} and {policy!r}")
    if name in BUILT_IN:
        raise ValueError(f"the built-in policy {name!r} can't be replaced; choose another name")
    _added[name] = policy


def names() -> list[str]:
    return [*BUILT_IN, *_added]


def check(policy: str | Policy) -> None:
    """Refuses an unknown name. It imports no policy, since that would load the compiled loops."""
    if not callable(policy) and policy not in names():
        raise ValueError(f"there is no policy called {policy!r}; the policies are {', '.join(names())}")


def name_of(policy: str | Policy) -> str:
    return policy if isinstance(policy, str) else getattr(getattr(policy, "func", policy), "__name__", "custom")


def solve(policy: str | Policy, problem: Any, **options: Any) -> Any:
    from taskgraph.scheduling.problem import Schedule

    check(policy)
    function = policy if callable(policy) else _added.get(policy)
    schedule = (function or getattr(import_module(f"{__name__}.{policy}"), str(policy)))(problem, **options)
    if not isinstance(schedule, Schedule) or len(schedule.slots) != len(problem.costs):
        raise TypeError(f"the policy {name_of(policy)!r} must return problem.schedule(...), not {schedule!r:.80}")
    return schedule
