"""The CPU executor. The runtime's workers run CPU tasks, so the executor only configures them and chooses kernels."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numpy import memmap, ndarray

from executors.cpu.cores import allowed_cpus, usable_cores
from executors.cpu.kernels import fastest
from taskgraph.device import HostExecutor, Operator, unaliased


class CPUExecutor(HostExecutor):
    """Worker threads on the host.

    `affinity` lists the CPUs that workers are pinned to, in turn. `threads` defaults to one for each of those, or
    else for each core that the process's CPU set and cgroup quota allow.
    """

    def __init__(self, threads: int | None = None, affinity: Iterable[int] | None = None) -> None:
        self.affinity = None if affinity is None else _checked_affinity(affinity)
        self.cores = usable_cores() if self.affinity is None else len(self.affinity)
        if threads is None:
            threads = self.cores
        self.threads = _whole_number(threads, "threads")
        if self.threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")

    def kernel(self, op: Operator, arguments: Sequence[Any]) -> Callable[..., Any]:
        """Chooses the newest "cpu" registration, else a built-in or generated kernel, else the reference.

        The kernel suits any call whose arrays have these classes, shapes and dtypes, whatever their strides or overlap.
        """
        registered = op.implementations("cpu")
        if op.builtin:
            for argument in arguments:
                if type(argument) is not ndarray and isinstance(argument, ndarray) and type(argument) is not memmap:
                    return op.reference  # a kernel would see the bytes, but not a mask or a unit
            if not registered:
                return fastest(op)
        if op.step is not None and not registered:
            return op.step.for_host(arguments)
        function = registered[0] if registered else op.reference
        return lambda *values: function(*unaliased(op, values))

    def __repr__(self) -> str:
        pinned = "" if self.affinity is None else f", affinity={self.affinity}"
        return f"CPUExecutor(threads={self.threads}{pinned})"


def _whole_number(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    return operator.index(value)


def _checked_affinity(affinity: Iterable[int]) -> tuple[int, ...]:
    if not isinstance(affinity, Iterable):
        raise TypeError(f"affinity must be a list of CPU numbers, not {affinity!r}")
    cpus = tuple(_whole_number(cpu, "each CPU in affinity") for cpu in affinity)
    if not cpus:
        raise ValueError("affinity must name at least one CPU")
    allowed = allowed_cpus()
    if outside := sorted(set(cpus) - allowed):
        raise ValueError(f"affinity names CPUs {outside}, but this process may use only {sorted(allowed)}")
    return cpus
