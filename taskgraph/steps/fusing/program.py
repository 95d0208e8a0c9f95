"""Traces a body, and turns its groups into functions and launches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from taskgraph.access import Access
from taskgraph.device import Parameter
from taskgraph.device.steps import Target
from taskgraph.steps.fusing.functions import as_traced
from taskgraph.steps.fusing.nests import Nest
from taskgraph.steps.fusing.outputs import Output
from taskgraph.steps.fusing.reductions import Reduction
from taskgraph.steps.fusing.schedule import Group, Phase, conflict, fit_together, schedule, with_views
from taskgraph.steps.fusing.tape import Operation, Tape, run_body, views_in
from taskgraph.steps.fusing.traced import Storage, Traced
from taskgraph.steps.fusing.views import View
from taskgraph.steps.numbers import stand_in
from taskgraph.steps.programs import Array, DeviceCode, HostCode, Launch, Layouts, Program, Stage, groups_for
from taskgraph.steps.scalar.expressions import DType, walk
from taskgraph.steps.statements import Formula, Function, Names, Pointer, identifier

_NEARLY = 8  # loops whose extents differ by no more than this, as on a staggered grid, share a launch


class Fused(Program):
    """`arguments` are the body's own, with an `Array` for each array. `returns` more parameters take its results."""

    def __init__(
        self,
        name: str,
        body: Callable[..., Any],
        parameters: Sequence[Parameter],
        returns: int,
        arguments: Sequence[Any],
    ) -> None:
        self._name, self._parameters = name, parameters
        self._tape = tape = Tape(name)
        super().__init__()
        given = [self._stand_in(position, value) for position, value in enumerate(arguments)]
        with np.errstate(all="ignore"):
            returned = run_body(body, given)
        if tape.refusal is not None:
            raise tape.refusal
        values = list(returned) if isinstance(returned, tuple | list) else [] if returned is None else [returned]
        if not returns:  # as in `return out`
            written = [x for x, (_, access) in zip(given, parameters, strict=True) if access]
            values = [value for value in values if not any(value is array for array in written)]
        if len(values) != returns:
            tape.refuse(
                f"it returned {len(values)} arrays, where {returns} were expected; spell them out, as in "
                "`return a, b`, and return the same number each time. A step with tg.Out parameters returns nothing"
            )
        self.results = [self._deliver(len(arguments) + k, as_traced(tape, value)) for k, value in enumerate(values)]
        self.contiguous = {array for array in tape.flattened if array >= 0 and self._sees_writes_when_flat(array)}
        for position in range(len(arguments), len(arguments) + returns):
            self._build_in_place(position)
        self.arrays = {position: array for position, array in tape.arrays.items() if position >= 0}
        for output in tape.outputs.values():
            if not output.is_complete:
                tape.refuse(f"part of {output.name!r} is never written; set all of it, or annotate it tg.InOut")
        views = [view for each in tape.operations for view in (each.target, *views_in([each.value]))]
        self.dense = {view.array for view in views if view.flat and view.array >= 0}
        self._launches = self._schedule()  # it adds temporaries to the tape, so it can't wait until threads share this

    def _stand_in(self, position: int, value: Any) -> Any:
        if type(value) is not Array:
            return stand_in(self.guards, position, value)
        name, access = self._parameters[position]
        self._tape.arrays[position] = value
        if access is Access.WRITE:
            self._tape.outputs[position] = Output(name, value)
        read_only = None if access else f"{name!r} is only read; annotate it tg.InOut, or work on {name}.copy()"
        return Traced(self._tape, Storage(position, read_only), View.whole(position, value.shape))

    def _deliver(self, position: int, result: Traced) -> Array:
        tape = self._tape
        tape.arrays[position] = Array(result.shape, result.dtype)
        tape.record(Operation(View.whole(position, result.shape), result.read(result.shape)))
        return tape.arrays[position]

    def _sees_writes_when_flat(self, array: int) -> bool:
        """Whether the result depends on NumPy's reshape of this argument being a view, and not a copy."""
        written = False
        for operation in self._tape.operations[self._tape.flattened[array] :]:
            reads = views_in([operation.value]) if written else []
            if any(view.array == array and view.flat for view in (operation.target, *reads)):
                return True
            written = written or operation.target.array == array
        return False

    def _build_in_place(self, position: int) -> None:
        """A result that is put together from parts, as by `np.concatenate`, is made in its output, not copied."""
        tape = self._tape
        whole = View.whole(position, tape.arrays[position].shape)
        copies = [each for each in tape.operations if each.target == whole]
        sources = views_in(each.value for each in copies)
        if not sources or sources[0].array >= 0 or tape.element(sources[0]) is not copies[0].value:
            return
        old = sources[0].array
        if not tape.is_whole(sources[0]) or sum(each.target.array == old for each in tape.operations) < 2:
            return

        def moved(view: View) -> View:
            return view._replace(array=position) if view.array == old else view

        kept = (each for each in tape.operations if each is not copies[0])
        tape.operations = [x._replace(target=moved(x.target), value=with_views(x.value, moved)) for x in kept]

    @cached_property
    def numbers(self) -> list[tuple[Formula, DType]]:
        return [x.value[0] for x in walk(each.value for each in self._tape.operations) if x.op == "number"]

    def _schedule(self) -> list[list[Group]]:
        launches: list[list[Group]] = []
        for group in schedule(self._tape):
            last = launches[-1] if launches else []
            if last and all(self._may_share(group, other) for other in last) and fit_together([*last, group]):
                last.append(group)
            else:
                launches.append([group])
        return launches

    def _may_share(self, a: Group, b: Group) -> bool:
        if a.axes or b.axes or len(a.shape) != len(b.shape) or conflict(self._tape, a, b):
            return False
        return all(abs(x - y) <= _NEARLY for x, y in zip(a.shape, b.shape, strict=True))

    @cached_property
    def in_place(self) -> set[tuple[int, int]]:  # type: ignore[override]
        inputs = [position for position in self.arrays if not self._parameters[position].access]
        pairs = [(x, y) for x in inputs for y in self.arrays if y not in inputs and self.arrays[x] == self.arrays[y]]
        return {pair for pair in pairs if self._reads_first(*pair)}

    def _reads_first(self, read: int, written: int) -> bool:
        """Whether each element of one array is read, if at all, before that element of the other is written."""
        begun = False
        for launch in self._launches:
            reading = [group for group in launch if any(view.array == read for view in group.reads())]
            writing = [group for group in launch if any(view.array == written for view in group.writes())]
            if reading and begun:
                return False
            if reading and writing:
                group = reading[0]
                views = {view._replace(array=0) for view in group.reads() if view.array == read}
                views |= {view._replace(array=0) for view in group.writes() if view.array == written}
                early = any(view.array == written for phase in group.phases[:-1] for view in phase.stores)
                if len({*map(id, reading), *map(id, writing)}) > 1 or len(views) > 1 or early:
                    return False
            begun = begun or bool(writing)
        return True

    def _pointers(self) -> tuple[dict[int, Pointer], list[Array]]:
        """A pointer for each array, and the temporaries that remain."""
        used = dict.fromkeys(view.array for launch in self._launches for group in launch for view in group.writes())
        temporaries = [array for array in used if array < 0]
        pointers = {
            p: Pointer(f"{identifier(self._parameters[p].name)}_p{p}", x.dtype, p) for p, x in self.arrays.items()
        }
        for position, array in enumerate(temporaries, len(self._parameters)):
            pointers[array] = Pointer(f"temporary_p{position}", self._tape.arrays[array].dtype, position)
        return pointers, [self._tape.arrays[array] for array in temporaries]

    def _with_temporaries(self, layouts: Layouts) -> Layouts:
        return {**self._dense_layouts, **layouts}

    @cached_property
    def _dense_layouts(self) -> Layouts:
        groups = [group for launch in self._launches for group in launch]
        used = {view.array for group in groups for view in (*group.reads(), *group.writes())}
        return {array: self._tape.arrays[array].dense() for array in used}

    def for_host(self, layouts: Layouts, same: Mapping[int, int]) -> HostCode:
        (pointers, temporaries), layouts, names = self._pointers(), self._with_temporaries(layouts), Names()
        body, sizes = [], dict[str, int]()
        for index, group in enumerate(group for launch in self._launches for group in launch):
            nest = (Reduction if group.axes else Nest)(
                _renamed(group, same) if same else group, f"g{index}", pointers, layouts, None, names
            )
            body += nest.statements()
            sizes |= nest.sizes(layouts)
        return HostCode(Function(f"{identifier(self._name)}_0", body), sizes, temporaries)

    def for_device(self, target: Target) -> DeviceCode:
        (pointers, temporaries), dense = self._pointers(), self._dense_layouts
        functions: list[Function] = []
        stages: list[Stage] = []

        def reserve(array: Array) -> int:
            temporaries.append(array)
            return len(self._parameters) + len(temporaries) - 1

        for index, groups in enumerate(self._launches):
            name, names = f"{identifier(self._name)}_{index}", Names()
            if groups[0].axes:
                rows = Reduction(groups[0], "g0", pointers, dense, target, names)
                rows.reserve_pieces(reserve)
                function = Function(name, rows.statements())
                launches = [partial(self._launch_reducing, function, rows, stage) for stage in rows.stages()]
            else:
                merge = target.is_cpu or len(groups) == 1  # on a GPU, nests that share a launch share its grid
                nests = [Nest(each, f"g{k}", pointers, dense, target, names, merge) for k, each in enumerate(groups)]
                function = Function(name, [statement for nest in nests for statement in nest.statements()])
                launches = [partial(self._launch_element_wise, function, nests, target)]
            functions.append(function)
            stages += [Stage([function], launch) for launch in launches]
        return DeviceCode(functions, stages, temporaries)

    def _launch_reducing(self, function: Function, rows: Reduction, stage: int, layouts: Layouts) -> Launch:
        return Launch(function, rows.sizes(self._with_temporaries(layouts), stage), *rows.grid(stage))

    def _launch_element_wise(
        self, function: Function, nests: Sequence[Nest], target: Target, layouts: Layouts
    ) -> Launch:
        layouts = self._with_temporaries(layouts)
        sizes = {name: value for nest in nests for name, value in nest.sizes(layouts).items()}
        if target.is_cpu:
            return Launch(function, sizes, (max(nest.pieces for nest in nests),), (1,))
        extents = tuple(map(max, zip(*(nest.extents(sizes) for nest in nests), strict=True)))
        return Launch(function, sizes, *groups_for(extents, min(target.largest_group, 256)))


def _renamed(group: Group, same: Mapping[int, int]) -> Group:
    """Reads inputs through the pointers of the outputs that they are. LLVM gives up vectors if two pointers meet."""
    rename = partial(with_views, change=lambda view: view._replace(array=same.get(view.array, view.array)))
    phases = [
        Phase(
            {view: rename(value) for view, value in phase.stores.items()},
            [total._replace(value=rename(total.value)) for total in phase.totals],
        )
        for phase in group.phases
    ]
    return replace(group, phases=phases, row_stores={view: rename(value) for view, value in group.row_stores.items()})
