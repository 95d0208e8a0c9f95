"""The data outside a run that it reads and writes: what its graph captured, and what it was given as inputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from taskgraph.errors import RaceError
from taskgraph.graph.arguments import CONTAINERS
from taskgraph.graph.data import data_of
from taskgraph.graph.insertion import check_writable
from taskgraph.graph.libraries import bytes_of
from taskgraph.graph.overlap import RegionIndex
from taskgraph.graph.parts import Part
from taskgraph.graph.regions import Region
from taskgraph.graph.stores import Extent
from taskgraph.planning.plan import Plan


class _Data:
    def __init__(self) -> None:
        self._regions = RegionIndex()
        self._objects: set[int] = set()

    def __len__(self) -> int:
        return len(self._regions) + len(self._objects)

    def add(self, target: Any) -> None:
        if type(target) is Extent:
            self._regions.add(target.region)
            return
        array = target if isinstance(target, np.ndarray) else bytes_of(target)
        if array is not None:
            self._regions.add(Region.of(array))
        if array is not target and type(target) is not tuple:  # an equal tuple may be shared by chance
            self._objects.add(id(target))

    def meets(self, other: "_Data") -> bool:
        few, many = sorted((self._regions, other._regions), key=len)
        return not self._objects.isdisjoint(other._objects) or any(many.overlapping(region) for region in few)


class Footprint:
    def __init__(self, uses: Iterable[tuple[Any, bool]]) -> None:
        self.touched, self.written = _Data(), _Data()
        self.extend(uses)

    def extend(self, uses: Iterable[tuple[Any, bool]]) -> None:
        for target, writes in uses:
            self.touched.add(target)
            if writes:
                self.written.add(target)

    def conflicts(self, other: "Footprint") -> bool:
        return self.written.meets(other.touched) or other.written.meets(self.touched)


class _Captured:
    def __init__(self, plan: Plan) -> None:
        uses = [use for call in range(plan.call_count) for use in plan.uses.of_call(call)]
        self.footprint = Footprint((target, access.writes) for target, access in uses if type(target) is not Part)
        written = [target for target, access in uses if access.writes and type(target) is Part]
        self.written_values = {part.task for part in written}
        self.items: dict[int, dict[int | str, bool]] = {task: {} for task in plan.inputs.values()}  # written, by key
        for target, access in uses:
            if type(target) is Part and target.task in self.items and target.keys and _is_item_key(target.keys[0]):
                items = self.items[target.task]
                items[target.keys[0]] = items.get(target.keys[0], False) or access.writes
        self.wholly_written = {part.task for part in written if not part.keys}


def _is_item_key(key: Any) -> bool:
    return isinstance(key, str) or (isinstance(key, int | np.integer) and bool(key >= 0))


def _captured(plan: Plan) -> _Captured:
    captured: _Captured | None = plan.cache.get(_Captured)
    if captured is None:
        captured = plan.cache[_Captured] = _Captured(plan)
    return captured


def captured_writes(plan: Plan) -> list[Footprint]:
    """The graph's own footprint, if it writes any of that."""
    return [_captured(plan).footprint] if plan.has_writes and _captured(plan).footprint.written else []


def footprints(plan: Plan, inputs: Mapping[str, Any]) -> list[Footprint]:
    """That of the graph, then one for each input."""
    captured = _captured(plan)
    return [captured.footprint] + [
        Footprint((held, task in captured.written_values) for held in data_of(inputs[name]))
        for name, task in plan.inputs.items()
    ]


def checked_footprints(plan: Plan, inputs: Mapping[str, Any]) -> list[Footprint]:
    """Edges were inferred as if each input were apart from all else, so written ones must be."""
    found, captured = footprints(plan, inputs), _captured(plan)
    names = ["data in the graph itself", *(f"input {name!r}" for name in plan.inputs)]
    for index, name in enumerate(plan.inputs, 1):
        task, value = plan.inputs[name], inputs[name]
        if task in captured.wholly_written or (task in captured.written_values and isinstance(value, np.ndarray)):
            check_writable(value, f"graph {plan.graph_name!r}, through its input {name!r},")
        if task in captured.written_values and isinstance(value, CONTAINERS):
            _check_items_are_apart(name, value, captured.items[task])
        for other in range(index):
            if found[index].conflicts(found[other]):
                raise RaceError(f"{names[index]} shares memory with {names[other]}, and one is written; pass a copy")
    return found


def _check_items_are_apart(name: str, container: Any, written: Mapping[Any, bool]) -> None:
    earlier = Footprint(())
    for key, writes in written.items():
        if key in container if isinstance(container, dict) else not isinstance(key, str) and key < len(container):
            uses = [(held, writes) for held in data_of(container[key])]
            if Footprint(uses).conflicts(earlier):
                raise RaceError(f"item {key!r} of input {name!r} shares memory with another, and one is written")
            earlier.extend(uses)
