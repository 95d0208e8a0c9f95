"""Runs operators on the CPU, and fuses neighbouring steps there.

A step whose value only its own group takes is bound when it is ready, which checks its arguments, but isn't
computed. Its value is a `Deferred`. The group's last task then computes them all in one loop. A step is deferred only
if no task outside the group waits for it, since that task might overwrite what the step has yet to read.
"""

import contextlib
from collections.abc import Callable, Container, Sequence
from typing import Any

from numpy import ndarray

from taskgraph.device import HostExecutor, Unsupported
from taskgraph.graph.op import Op
from taskgraph.planning.fusion import Group, composes, fusion_groups
from taskgraph.planning.plan import Plan

# A built-in operator needs no trace when it runs alone, so fusing it pays only for arrays beyond the processor's cache.
LEAST_BUILT_IN_SIZE = 1 << 20


class Deferred:
    """A bound call, and those before it that it needs. `value` is its output, which is unwritten."""

    __slots__ = ("arguments", "earlier", "op", "task", "value")
    value: Any

    def __init__(self, task: int, op: Op, given: Sequence[Any]) -> None:
        self.task, self.op = task, op
        inputs = [each for each in given if type(each) is Deferred]
        self.earlier: dict[int, Deferred] = {}
        if inputs:
            self.earlier = {x.task: x for each in inputs for x in (*each.earlier.values(), each)}
            given = [each.value if type(each) is Deferred else each for each in given]
        self.arguments, self.value = op.bind(given)

    @property
    def is_plain(self) -> bool:
        """Whether the CPU would run its generated kernel."""
        has_subclass = any(isinstance(each, ndarray) and type(each) is not ndarray for each in self.arguments)
        return not (has_subclass or self.op.implementations("cpu"))

    def compute(self, host: HostExecutor) -> Group:
        """Writes its outputs. Returns the tasks, if they were fused."""
        from taskgraph.steps.composing import compose  # a program that fuses nothing does without the tracer

        calls = [*(self.earlier[task] for task in sorted(self.earlier)), self]
        kernel: Callable[..., Any] | None = None
        composed = compose([(each.op, each.arguments) for each in calls]) if self.earlier and self.is_plain else None
        if composed is not None:
            with contextlib.suppress(Unsupported):
                kernel = host.kernel(composed.op, composed.arguments)
        if composed is not None and kernel is not None:
            kernel(*composed.arguments)
            return tuple(each.task for each in calls)
        for each in calls:
            host.kernel(each.op, each.arguments)(*each.arguments)
        return ()


def deferrable(plan: Plan, offloaded: Container[int]) -> frozenset[int]:
    """`offloaded` has the tasks that may run on a device."""
    places = {
        task: 0
        for task, op in plan.op_tasks.items()
        if composes(op) and op.plain is None and task not in offloaded
        if all(name.partition(":")[0] == "cpu" for name in plan.options(task).on or ())
    }
    groups = fusion_groups(plan, places)
    return frozenset(
        task for task, group in groups.items() if task != group[-1] and set(plan.successors(task)) <= set(group)
    )
