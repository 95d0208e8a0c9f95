"""Runs the checks, each on a new executor and a thread of its own, so that one that hangs is reported and left."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from taskgraph.device import Executor
from taskgraph.testing import optional, required
from taskgraph.testing.harness import Inapplicable, Subject

_CHECKS = {check.__name__: check for check in (*required.CHECKS, *optional.CHECKS)}
CHECKS = tuple(_CHECKS)


class ConformanceError(AssertionError):
    """`failures` maps each failed check's name to its exception."""

    def __init__(self, failures: dict[str, BaseException]) -> None:
        super().__init__(failures)
        self.failures = failures

    def __str__(self) -> str:
        lines = (f"\n  {name}: {type(error).__name__}: {error}" for name, error in self.failures.items())
        return f"the executor breaks the contract:{''.join(lines)}"


def check_executor(
    make: Callable[[], Executor],
    *,
    add: Any = None,
    failing: Any = None,
    checks: str | Iterable[str] = CHECKS,
    timeout: float = 30,
) -> dict[str, str]:
    """Raises `ConformanceError` unless the executors that `make` returns pass. Returns, by check, "passed" or why it
    was skipped.

    Kernels are tested with the built-in `add`. For an executor without it, give `add`: what one would register for
    `add(a, b, out)` on float32 arrays of one shape. `failing` is the like, but fails when it is launched; without it,
    the handling of failures isn't checked. `timeout` is the seconds that any one step may take.
    """
    if isinstance(make, Executor) or not callable(make):
        raise TypeError(f"each check needs a new executor, so pass a class or a function that makes one, not {make!r}")
    names = [checks] if isinstance(checks, str) else list(checks)
    if not names or not set(names) <= set(CHECKS):
        raise ValueError(f"checks must be one or more of {', '.join(CHECKS)}; not {names}")
    if not timeout > 0:
        raise ValueError(f"timeout must be above 0, not {timeout!r}")
    outcomes, failures = {}, {}
    for name in names:
        error = outcome(name, _CHECKS[name], Subject(make, add, failing, timeout))
        if error is None or isinstance(error, Inapplicable):
            outcomes[name] = "passed" if error is None else f"skipped: {error}"
        else:
            failures[name] = error
    if failures:
        raise ConformanceError(failures) from next(iter(failures.values()))
    return outcomes


def outcome(name: str, check: Callable[[Subject], None], subject: Subject) -> BaseException | None:
    """What the check raised, if anything, or a `TimeoutError` if it stopped making steps."""
    raised: list[BaseException] = []

    def run() -> None:
        for step in (check, Subject.close):
            try:
                step(subject)
            except BaseException as error:
                raised.append(error)

    thread = threading.Thread(target=run, name=f"taskgraph check {name}", daemon=True)
    thread.start()
    steps = -1
    while thread.is_alive() and steps != subject.steps:
        steps = subject.steps
        thread.join(2 * subject.timeout)  # twice, so that a wait for a job times out first, with a better message
    if thread.is_alive() and not any(not isinstance(error, Inapplicable) for error in raised):
        return TimeoutError(f"a call to the executor didn't return within {2 * subject.timeout:g} s")
    return min(raised, key=lambda error: isinstance(error, Inapplicable), default=None)
