"""The loop nest of one group: its sizes, the addresses of its elements, and its innermost loop.

On a GPU, a work-item takes one element. On a CPU it takes a run of them, and on the host one loop takes all.
LLVM finds the vectors in numba's loops. OpenCL compilers for CPUs often don't, so there they are written out, with a
scalar loop behind for the last elements and for arrays whose strides aren't the expected ones.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from taskgraph.device.steps import Target
from taskgraph.steps.fusing.geometry import Axis, Geometry, geometry, leading, pace
from taskgraph.steps.fusing.schedule import Group
from taskgraph.steps.fusing.views import View
from taskgraph.steps.programs import Layouts
from taskgraph.steps.scalar.expressions import (
    Expr,
    constant,
    join,
    larger,
    node,
    pack,
    parts,
    rewrite,
    smaller,
    walk,
)
from taskgraph.steps.statements import (
    Block,
    For,
    If,
    Names,
    Pointer,
    Set,
    assign,
    count_to,
    load,
    size,
    store,
    work_item,
)

CPU_SHARE = 1 << 14  # elements for one work-item of a CPU: enough to hide the driver's cost of starting it
_SHORT = 100  # nodes; a longer formula isn't worth compiling twice
ZERO = constant(0)

Pairs = list[tuple[Expr, Expr]]


class Place(NamedTuple):
    """Where a statement is: its index along every axis, and the axis along which it is swept, if any."""

    indices: Sequence[Expr]
    swept: int | None = None
    lanes: int = 1
    column: Expr = ZERO  # its place in a block of rows


class Nest:
    """`target` is None for the host, where the layouts are final. A device may get other strides at each launch."""

    def __init__(
        self,
        group: Group,
        prefix: str,
        pointers: Mapping[int, Pointer],
        layouts: Layouts,
        target: Target | None,
        names: Names,
        merge: bool = True,
    ) -> None:
        self.group, self._prefix, self._pointers, self._target, self._names = group, prefix, pointers, target, names
        self._merge = merge
        self._on_gpu = target is not None and not target.is_cpu
        ordered = (*group.reads(), *group.writes()) if group.axes else (*group.writes(), *group.reads())
        self._views = list(dict.fromkeys(ordered))
        expected = geometry(group, self._views, layouts, merge)
        if target is None:
            self._outer, self._inner = len(expected.outer), max(len(expected.inner), 1)
        else:
            self._inner = len(group.axes) or max(len(group.shape), 2)
            self._outer = len(group.shape) - self._inner if group.axes else 0
        lead = leading([*expected.outer, *expected.inner])
        self.by_columns = bool(expected.outer) and pace(expected.outer[-1], lead) < pace(expected.inner[-1], lead)
        self._swept = self._outer - 1 if self.by_columns else self._outer + self._inner - 1
        # The strides along the swept axis that are built into the fast loop: none, or one element.
        strides = self._padded(expected)[self._swept].strides
        self._fixed = {
            view: stride for view, stride in zip(self._views, strides, strict=True) if stride in (0, self._width(view))
        }
        alike = [(view.array, view.moves) for view in self._views]
        self._strides_of = {view: alike.index(key) for view, key in zip(self._views, alike, strict=True)}
        self._lanes = self._choose_lanes()
        self._expected = expected
        self.pieces = -(-expected.row_length // CPU_SHARE)  # that OpenCL on a CPU cuts the work into

    # Sizes

    def sizes(self, layouts: Layouts) -> dict[str, int]:
        found = geometry(self.group, self._views, layouts, self._merge)
        axes = self._padded(found)
        sizes = {f"o{index}": offset for index, offset in enumerate(found.offsets)}
        for at, axis in enumerate(axes):
            sizes[f"n{at}"] = axis.length
            sizes |= {f"s{index}_{at}": stride for index, stride in enumerate(axis.strides)}
        strides = dict(zip(self._views, axes[self._swept].strides, strict=True))
        sizes["fast"] = all(strides[view] == stride for view, stride in self._fixed.items())
        sizes |= {"pieces": self.pieces, "span": -(-found.row_length // (16 * self.pieces)) * 16}
        return {self._prefix + name: value for name, value in sizes.items()}

    def _padded(self, found: Geometry) -> list[Axis]:
        single = Axis(1, tuple(self._width(view) * bool(view.start) for view in self._views))
        outer, inner = self._outer - len(found.outer), self._inner - len(found.inner)
        return [*[single] * outer, *found.outer, *[single] * inner, *found.inner]

    def _choose_lanes(self) -> int:
        nodes = walk(self.group.values())
        stored = [view for phase in self.group.phases for view in phase.stores]
        stored += self.group.row_stores if self.by_columns else []
        if self._target is None or self._on_gpu:
            return 1
        if any(x.op == "loop" or (x.op == "call" and x.value in self._target.wrong_in_vectors) for x in nodes):
            return 1
        if not all(self._fixed.get(view) for view in stored):
            return 1
        dtypes = [*(each.dtype for each in nodes), *(self._pointers[view.array].dtype for view in self._views)]
        return 8 if max(dtype.itemsize for dtype in dtypes) > 4 else 16

    def _width(self, view: View) -> int:
        return self._pointers[view.array].width

    def _size(self, name: str) -> Expr:
        return size(self._prefix + name)

    def _lengths(self, start: int, stop: int) -> list[Expr]:
        return [self._size(f"n{at}") for at in range(start, stop)]

    # Elements

    def _index(self, view: View, place: Place) -> Expr:
        index = self._size(f"o{self._views.index(view)}")
        terms = list(enumerate(place.indices))
        for at, counter in sorted(terms, key=lambda term: term[0] == self._swept):  # what changes fastest comes last
            stride = self._stride(view, at, place)
            if counter is not ZERO and stride is not ZERO:
                index += counter * stride
        return index

    def _stride(self, view: View, at: int, place: Place) -> Expr:
        if not view.start:
            return ZERO
        fixed = at == place.swept and view in self._fixed
        return constant(self._fixed[view]) if fixed else self._size(f"s{self._strides_of[view]}_{at}")

    def _load(self, view: View, place: Place) -> Expr:
        pointer, index = self._pointers[view.array], self._index(view, place)
        if place.lanes == 1 or view in self._fixed:
            return load(pointer, index, place.lanes if self._fixed.get(view) else 1)
        stride = self._stride(view, self._swept, place)
        each = [parts(load(pointer, index + stride * at)) for at in range(place.lanes)]
        return join(pointer.dtype, [pack(column) for column in zip(*each, strict=True)])

    def _value_of(self, leaf: Expr, place: Place) -> Expr | None:
        return self._load(leaf.value[0], place) if leaf.op == "element" else None

    def _at(self, values: Sequence[Expr], place: Place) -> list[Expr]:
        def replace(each: Expr) -> Expr | None:
            value = self._value_of(each, place)
            return None if value is None else parts(value)[int(each.value[1])]

        return rewrite(values, replace)

    def _stores(self, stores: Mapping[View, Expr], place: Place) -> Pairs:
        pairs = zip(stores, self._at(list(stores.values()), place), strict=True)
        return [
            p for view, x in pairs for p in store(self._pointers[view.array], self._index(view, place), x, place.lanes)
        ]

    # Loops

    def _sweep(self, indices: Sequence[Expr], start: Expr, stop: Expr, body: Callable[[Place], Pairs]) -> Block:
        """The innermost loop of a CPU."""
        counter = self._names("i")
        indices = [counter if at == self._swept else index for at, index in enumerate(indices)]

        def loop(start: Expr, stop: Expr, swept: int | None, lanes: int, origin: Expr) -> Block:
            before, statement = self._hoist(assign(*body(Place(indices, swept, lanes, counter - origin))), counter)
            return [*before, For(counter, start, stop, [statement], lanes)]

        if self._target is None or self._lanes == 1:
            return loop(start, stop, self._swept if self._target is None else None, 1, start)
        if not self.group.axes and len(walk(self.group.values())) < _SHORT:
            last = Place(
                [stop - self._lanes if at == self._swept else x for at, x in enumerate(indices)],
                self._swept,
                self._lanes,
            )
            vectors = self._ending_with(
                assign(*body(last)), loop(start, stop - self._lanes, self._swept, self._lanes, start)
            )
            return [
                If(self._size("fast").ne(0) & (stop - start >= self._lanes), vectors, loop(start, stop, None, 1, start))
            ]
        rest = self._names("rest")
        whole = assign((rest, start + ((stop - start) & -self._lanes)))
        fast = If(self._size("fast").ne(0), [whole, *loop(start, rest, self._swept, self._lanes, start)])
        return [assign((rest, start)), fast, *loop(rest, stop, None, 1, start)]

    def _ending_with(self, last: Set, loop: Block) -> Block:
        """A run's last vector overlaps the one before it, which spares a scalar loop. It is worked out first, from
        elements that haven't been updated, and stored last."""
        held = [self._names("last", value.dtype, value.lanes) for value in last.values]
        return [Set(held, last.values), *loop, Set(last.targets, held)]

    def _hoist(self, statement: Set, counter: Expr) -> tuple[Block, Set]:
        """Works out before a loop what doesn't change in it. A compiler can't tell that a store leaves it alone."""
        changing = {counter, *(target for target in statement.targets if target.op == "variable")}
        nodes = walk([*statement.values, *statement.targets])
        for each in nodes:
            if not changing.isdisjoint(each.args):
                changing.add(each)
        needed = [*statement.values, *(arg for each in nodes if each in changing for arg in each.args)]
        fixed = dict.fromkeys(each for each in needed if each.args and each not in changing)
        variables = [self._names("fixed", each.dtype, each.lanes) for each in fixed]
        new = dict(zip(fixed, variables, strict=True))
        for each in nodes:
            if each in changing:
                args = [new.get(arg, arg) for arg in each.args]
                new[each] = node(each.op, each.dtype, *args, value=each.value, lanes=each.lanes)
        targets, values = ([new.get(each, each) for each in side] for side in statement)
        return [Set(variables, list(fixed))] if fixed else [], Set(targets, values)

    def _runs(self, low: Expr | None, high: Expr, body: Callable[[list[Expr], Expr, Expr], Block]) -> Block:
        """Goes through part of a row, or all of it if `low` is None, as runs along its last axis."""
        *lengths, last = self._lengths(self._outer, self._outer + self._inner)
        if not lengths:
            return body([], ZERO if low is None else low, high)
        run = self._names("run")
        if low is None:
            return [count_to(run, product(lengths), body(unravel(run, lengths), ZERO, last))]
        start, stop = self._names("start"), self._names("stop")
        bounds = assign((start, larger(low - run * last, 0)), (stop, smaller(high - run * last, last)))
        return [For(run, low // last, (high + last - 1) // last, [bounds, *body(unravel(run, lengths), start, stop)])]

    def _piece(self, piece: Expr) -> tuple[Expr | None, Expr]:
        length = product(self._lengths(self._outer, self._outer + self._inner))
        if self._target is None:
            return None, length
        return piece * self._size("span"), smaller((piece + 1) * self._size("span"), length)

    # An element-wise nest as a whole

    def statements(self) -> Block:
        stores = self.group.phases[0].stores
        if self._on_gpu:
            *lengths, last = self._lengths(0, self._inner)
            across, down = work_item("get_global_id"), work_item("get_global_id", 1)
            body = assign(*self._stores(stores, Place([*unravel(down, lengths), across])))
            return [If((across < last) & (down < product(lengths)), [body])]

        def run(indices: list[Expr], start: Expr, stop: Expr) -> Block:
            return self._sweep([*indices, ZERO], start, stop, lambda place: self._stores(stores, place))

        low, high = self._piece(work_item("get_global_id"))
        return self._runs(low, high, run) if low is None else [If(low < high, self._runs(low, high, run))]

    def extents(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """Of an element-wise nest: its last axis, and the others together."""
        *lengths, last = (sizes[f"{self._prefix}n{at}"] for at in range(self._inner))
        return last, math.prod(lengths)


def product(lengths: Sequence[Expr]) -> Expr:
    return reduce(Expr.__mul__, lengths, constant(1))


def unravel(flat: Expr, lengths: Sequence[Expr]) -> list[Expr]:
    indices = []
    for length in reversed(lengths[1:]):
        indices.append(flat % length)
        flat = flat // length
    return [flat, *reversed(indices)][: len(lengths)]
