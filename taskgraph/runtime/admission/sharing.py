"""Which calls of a plan use which data from outside it. Worked out once, for all its pipelined runs.

A *share* is one datum with the calls that write it, or with those that only read it. The calls of a share are
acquired at run time, as accumulations are, so they pass through Python and go to a device one by one. That is a waste
for data which nobody writes, such as a model's weights. So the *narrow* sharing has only the data that the graph itself
writes, and the *wide* one, for a run that meets another graph's writes, has everything.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.graph.arguments import CONTAINERS
from taskgraph.graph.data import data_of
from taskgraph.graph.operands import follow
from taskgraph.graph.parts import Part, identity
from taskgraph.planning.plan import Plan
from taskgraph.runtime.admission.footprint import Footprint
from taskgraph.runtime.admission.footprint_index import data_in


class Width(enum.Enum):
    NARROW = enum.auto()
    WIDE = enum.auto()
    EITHER = enum.auto()  # wide where that costs little, so that a later writer needn't wait for the whole run


class Share:
    def __init__(self, target: Any, writes: bool, is_path: bool = False) -> None:
        """`target` is captured data, or a `Part` of an input. With `is_path`, it stands for the containers on the way
        to that part, since a task that writes one of those may replace the part."""
        self.target, self.writes, self._is_path = target, writes, is_path
        self.calls: dict[int, None] = {}
        self.task_count = 0
        self.fixed = None if type(target) is Part else Footprint([(target, writes)])

    def footprint(self, inputs: Mapping[int, Any]) -> Footprint:
        """`inputs` are by task."""
        if self.fixed is not None:
            return self.fixed
        value, keys = inputs[self.target.task], self.target.keys
        if not self._is_path:
            return Footprint((held, self.writes) for held in data_of(follow(value, keys)[0]))
        path = (follow(value, keys[:depth])[0] for depth in range(len(keys)))
        return Footprint((held, False) for held in path if isinstance(held, CONTAINERS))


class Sharing:
    def __init__(self, plan: Plan, is_wide: bool) -> None:
        self.shares: list[Share] = []
        self.rest = Footprint(())  # the captured data that is in no share
        found = shares_of(plan)
        self._written = Footprint((share.target, True) for share in found if share.writes and share.fixed is not None)
        written_inputs = {share.target.task for share in found if share.writes and share.fixed is None}
        for share in found:
            if is_wide or (
                self._written.conflicts(share.fixed) if share.fixed else share.target.task in written_inputs
            ):
                self.shares.append(share)
            elif share.fixed is not None:
                self.rest.extend([(share.target, False)])
        self._other_inputs = [] if is_wide else [task for task in plan.inputs.values() if task not in written_inputs]
        self.shares_by_call: dict[int, list[int]] = {}
        for number, share in enumerate(self.shares):
            for call in share.calls:
                self.shares_by_call.setdefault(call, []).append(number)
        self._state: tuple[Any, list[NDArray[Any]]] = None, []  # for the tasks that were last asked about
        self.plan = _with_reservations(plan, list(self.shares_by_call))

    @staticmethod
    def of(plan: Plan, width: Width) -> Sharing:
        is_plain = plan.has_ordinary_functions and not plan.table.groups
        is_wide = is_plain if width is Width.EITHER else width is Width.WIDE
        known: dict[bool, Sharing] = plan.cache.setdefault(Sharing, {})
        return known.get(is_wide) or known.setdefault(is_wide, Sharing(plan, is_wide))

    def other_footprints(self, inputs: Mapping[int, Any]) -> list[Footprint]:
        """What a run reads outside its shares."""
        return [self.rest, Footprint((held, False) for task in self._other_inputs for held in data_of(inputs[task]))]

    def state_arrays(self, offloaded: Mapping[int, Any]) -> list[NDArray[Any]]:
        """The captured arrays that the graph writes, and that these tasks may take to a device."""
        asked, found = self._state
        if asked is not offloaded:
            arrays = [(share, share.footprint({})) for share in self.shares if isinstance(share.target, np.ndarray)]
            state = [(share, used) for share, used in arrays if self._written.conflicts(used)]
            on_devices = Footprint((share.target, True) for share, _ in state if self.has_any(share, offloaded))
            found = [share.target for share, used in state if on_devices.conflicts(used)]
            self._state = offloaded, found
        return found

    def has_any(self, share: Share, tasks: Mapping[int, Any]) -> bool:
        return bool(tasks) and any(self.plan.table.tasks_of(call)[0] in tasks for call in share.calls)

    def values_in_state(self) -> set[int]:
        """The operators whose value is captured data that every run writes."""
        plan = self.plan
        outputs = ((task, at) for task in plan.op_tasks for at in plan.table.aliases.get(task, ()) if at is not None)
        return {task for task, at in outputs if any(type(target) is not Part for target in plan.uses.targets(at))}


def shares_of(plan: Plan) -> list[Share]:
    shares: dict[Hashable, Share] = {}
    for call in range(plan.call_count):
        for key, new in _shares_of_call(plan, call):
            share = shares.setdefault(key, new)
            if call not in share.calls:
                share.calls[call] = None
                share.task_count += len(plan.table.tasks_of(call))
    return [share for share in shares.values() if share.task_count]


def _shares_of_call(plan: Plan, call: int) -> Iterator[tuple[Hashable, Share]]:
    for target, access in plan.uses.of_call(call):
        share = Share(target, access.writes)
        if share.fixed is not None:
            if data := data_in([share.fixed], written=False):
                yield (data, access.writes), share
        elif target.task in plan.inputs.values():
            yield (identity(target), access.writes), share
            if target.keys:
                yield (identity(target), None), Share(target, False, is_path=True)


def footprint_of_call(plan: Plan, call: int, inputs: Mapping[str, Any]) -> list[Footprint]:
    by_task = {task: inputs[name] for name, task in plan.inputs.items()}
    return [share.footprint(by_task) for _, share in _shares_of_call(plan, call)]


def _with_reservations(plan: Plan, calls: Sequence[int]) -> Plan:
    """The same graph, in which these calls are acquired and released as if they took locks."""
    vars(plan).setdefault("compiled_code", [])  # one list for both, so that `recompile()` ends both
    variant = copy.copy(plan)
    vars(variant).pop("cache", None)
    variant.programs, variant.is_pipelined = {}, True
    variant.lockless = set(calls) - plan.locks.keys()
    variant.locks = {call: [] for call in calls} | plan.locks
    return variant
