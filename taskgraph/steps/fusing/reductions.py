"""The loop nest of a group that reduces.

| | Along memory | Across memory, as for a matrix's columns |
| --- | --- | --- |
| CPU | A row at a time, in vectors | A block of rows side by side, in vectors |
| GPU | A team of work-items for each row | A work-item for each row |

Too few rows would leave a device idle, so a long row is cut into *pieces*, and the same kernel is launched once for
each phase, with that phase as its `stage`. A stage stores its pieces' totals, and the later ones add those up. No
atomics are used, so a sum is the same every time. With `stage` at -1, one launch does everything.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from taskgraph.steps.fusing.nests import CPU_SHARE, ZERO, Nest, Pairs, Place, product, unravel
from taskgraph.steps.fusing.schedule import Phase, Total
from taskgraph.steps.programs import Array, Layouts, Shape, groups_for
from taskgraph.steps.scalar.casts import cast
from taskgraph.steps.scalar.expressions import BOOL, DType, Expr, constant, join, lane, pack, parts, smaller
from taskgraph.steps.scalar.reducers import Reducer, reducer
from taskgraph.steps.statements import Barrier, Block, For, If, Pointer, assign, count_to, load, store, work_item

_SUM_BLOCK = 4096  # floats that are added up before their total joins the row's
_COLUMNS = 512  # rows in a block
_LARGEST_TEAM = 256
_GPU_ITEMS = 1 << 17  # enough to fill a large card
_WHOLE = -1

Register = Pointer | Expr  # holds one value for the row, or one for each row of a block


class _Row(NamedTuple):
    """A row, or a block of rows."""

    indices: list[Expr]  # along the outer axes
    number: Expr  # among all the rows; for a block, less its index along the last outer axis
    block: tuple[Expr, Expr] | None = None  # where it starts and stops along that axis


class _Sum(NamedTuple):
    total: Total
    how: Reducer
    register: Register


class Reduction(Nest):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._reducers = {t.name: reducer(t.fold, t.name.dtype) for phase in self.group.phases for t in phase.totals}
        self._results: dict[Expr, Register] = {}  # by each part of a total's name
        self._partials: dict[Expr, Pointer] = {}
        self._in_blocks = self.by_columns and not self._on_gpu
        self._in_team = self._on_gpu and not self.by_columns
        self.pieces = self._team = self._batch = self._items = 1
        if self._target is not None:
            self._cut(self._target.largest_group)

    # Launches

    def _cut(self, largest_group: int) -> None:
        """Chooses the pieces, the work-items that share a row, and the rows or blocks that a CPU's work-item takes."""
        rows, length = self._expected.rows, self._expected.row_length
        if self._on_gpu:
            wanted = min(max(length // 4, 1), largest_group, _LARGEST_TEAM) if self._in_team else 1
            self._team = 1 << wanted.bit_length() - 1
            self._items = rows * self._team
            pieces = min(_GPU_ITEMS // self._items, length // (64 * self._team), 512)
        else:
            columns = self._expected.outer[-1].length if self._in_blocks else 1
            units, work = rows // columns * -(-columns // _COLUMNS), length * min(columns, _COLUMNS)
            self._batch = max(CPU_SHARE // work, 1)
            self._items = -(-units // self._batch)
            pieces = min(256 // units, work // (8 * CPU_SHARE), length // 16)
        self.pieces = max(pieces, 1)

    def reserve_pieces(self, reserve: Callable[[Array], int]) -> None:
        """`reserve` makes a temporary, and returns its position. With one piece, which needs none, any buffer does."""
        for name, how in self._reducers.items():
            position = self._pointers[self.group.writes()[0].array].position
            if self.pieces > 1:
                position = reserve(Array((self.pieces * self._expected.rows,), how.identity.dtype))
            self._partials[name] = Pointer(self._names.text("pieces"), how.identity.dtype, position)

    def stages(self) -> Sequence[int]:
        return [_WHOLE] if self.pieces == 1 else range(len(self.group.phases) + bool(self.group.row_stores))

    def sizes(self, layouts: Layouts, stage: int = _WHOLE) -> dict[str, int]:
        return super().sizes(layouts) | {f"{self._prefix}batch": self._batch, f"{self._prefix}stage": stage}

    def grid(self, stage: int) -> tuple[Shape, Shape]:
        items, side = self._items, self._team
        if self._target is not None and self._on_gpu and not self._in_team:
            (items,), (side,) = groups_for((items,), min(self._target.largest_group, 64))
        return (items, self.pieces if stage < len(self.group.phases) else 1), (side, 1)

    # Registers

    def _register(self, hint: str, dtype: DType) -> Register:
        return Pointer(self._names.text(hint), dtype, length=_COLUMNS) if self._in_blocks else self._names(hint, dtype)

    def _value_of(self, leaf: Expr, place: Place) -> Expr | None:
        return _get(self._results[leaf], place) if leaf.op == "total" else super()._value_of(leaf, place)

    def _for_row(self, row: _Row, body: Callable[[Place], Pairs]) -> Block:
        indices = [*row.indices, *[ZERO] * self._inner]
        return [assign(*body(Place(indices)))] if row.block is None else self._sweep(indices, *row.block, body)

    def _set(self, row: _Row, registers: Sequence[Register], values: Callable[[Place], Sequence[Expr]]) -> Block:
        return self._for_row(row, lambda place: _put(registers, values(place), place))

    # Rows

    def statements(self) -> Block:
        lengths, item = self._lengths(0, self._outer), self._names("row")
        if self._in_blocks:
            *others, last = lengths
            blocks, start, stop = (last + (_COLUMNS - 1)) // _COLUMNS, self._names("left"), self._names("right")
            lengths = [*others, blocks]
            *indices, block = unravel(item, lengths)
            bounds = assign((start, block * _COLUMNS), (stop, smaller((block + 1) * _COLUMNS, last)))
            body = [bounds, *self._row(_Row([*indices, ZERO], item // blocks * last, (start, stop)))]
        else:
            body = self._row(_Row(unravel(item, lengths), item))
        if self._target is None:
            return [count_to(item, product(lengths), body)]
        if self._in_team:
            return [assign((item, work_item("get_group_id"))), *body]
        if self._on_gpu:
            return [assign((item, work_item("get_global_id"))), If(item < product(lengths), body)]
        first = work_item("get_global_id") * self._size("batch")
        return [For(item, first, smaller(first + self._size("batch"), product(lengths)), body)]

    def _row(self, row: _Row) -> Block:
        body = [each for number, phase in enumerate(self.group.phases) for each in self._phase(row, number, phase)]
        if not self.group.row_stores:
            return body
        last = self._for_row(row, lambda place: self._stores(self.group.row_stores, place))
        if self._target is None:
            return [*body, *last]
        return [*body, *[Barrier()] * self._in_team, If(self._runs_now(len(self.group.phases)) & self._leads(), last)]

    def _runs_now(self, stage: int) -> Expr:
        return self._size("stage").eq(_WHOLE) | self._size("stage").eq(stage)

    def _leads(self) -> Expr:
        return work_item("get_local_id").eq(0) if self._in_team else constant(True, BOOL)

    def _phase(self, row: _Row, number: int, phase: Phase) -> Block:
        sums = []
        for total in phase.totals:
            how = self._reducers[total.name]
            # The host never cuts a row into pieces, so it adds up its blocks' totals in double precision.
            widens = how.rounds and self._target is None and not self._in_blocks
            dtype = np.promote_types(how.identity.dtype, np.float64) if widens else how.identity.dtype
            sums.append(_Sum(total, how, self._register("sum", dtype)))
        work = self._along(row, phase, sums)
        if not sums:
            return work if self._target is None else [If(self._runs_now(number), work)]
        start = self._set(row, _registers(sums), lambda _: [cast(x.how.identity, x.register.dtype) for x in sums])
        if self._target is not None:
            work = self._in_stages(row, number, sums, work)
        results = [self._register("total", each.total.name.dtype) for each in sums]
        self._results |= {part: result for x, result in zip(sums, results, strict=True) for part in parts(x.total.name)}

        def finished(place: Place) -> list[Expr]:
            return [x.how.leave(cast(_get(x.register, place), x.how.identity.dtype)) for x in sums]

        return [*start, *work, *self._set(row, results, finished)]

    def _in_stages(self, row: _Row, number: int, sums: Sequence[_Sum], work: Block) -> Block:
        """The phase's own stage does the work and stores its piece's totals. A later one adds up all the pieces."""
        stage, other = self._size("stage"), self._names("piece")

        def slot(each: _Sum, piece: Expr, place: Place) -> tuple[Pointer, Expr]:
            index = piece * product(self._lengths(0, self._outer)) + row.number
            pointer = self._partials[each.total.name]
            return pointer, (index if row.block is None else index + place.indices[self._swept]) * pointer.width

        def gathered(place: Place) -> list[Expr]:
            return [x.how.combine(_get(x.register, place), load(*slot(x, other, place), place.lanes)) for x in sums]

        def scattered(place: Place) -> Pairs:
            mine = work_item("get_group_id", 1)
            return [pair for x in sums for pair in store(*slot(x, mine, place), _get(x.register, place), place.lanes)]

        gathering = self._shared(other, ZERO, self._size("pieces"), self._set(row, _registers(sums), gathered))
        return [
            If(self._runs_now(number), work, [If(stage > number, gathering)]),
            *(self._across_team(sums) if self._in_team else ()),
            If(stage.eq(number) & self._leads(), self._for_row(row, scattered)),
        ]

    def _along(self, row: _Row, phase: Phase, sums: Sequence[_Sum]) -> Block:
        """Goes through a row, or through this work-item's piece of it."""

        def step(place: Place, registers: Sequence[Register]) -> Pairs:
            terms = self._at([each.total.value for each in sums], place)
            triples = zip(sums, registers, terms, strict=True)
            values = [x.how.combine(_get(register, place), x.how.enter(term)) for x, register, term in triples]
            return self._stores(phase.stores, place) + _put(registers, values, place)

        low, high = self._piece(work_item("get_group_id", 1))
        if self._on_gpu or row.block is not None:
            at = self._names("at")
            indices = [*row.indices, *unravel(at, self._lengths(self._outer, self._outer + self._inner))]
            if row.block is None:
                body: Block = [assign(*step(Place(indices), _registers(sums)))]
            else:
                body = self._sweep(indices, *row.block, lambda place: step(place, _registers(sums)))
            return self._shared(at, ZERO if low is None else low, high, body)

        def block(indices: list[Expr], start: Expr, stop: Expr) -> Block:
            """Has totals of its own, in vectors and for the scalar loop, which then join the row's."""
            own = {n: [self._names("part", x.how.identity.dtype, n) for x in sums] for n in {1, self._lanes}}
            reset = [(part, x.how.identity) for each in own.values() for part, x in zip(each, sums, strict=True)]
            sweep = self._sweep([*row.indices, *indices, ZERO], start, stop, lambda p: step(p, own[p.lanes]))
            joined = []
            for x, *each in zip(sums, *own.values(), strict=True):
                value = reduce(x.how.combine, (_fold_lanes(x.how, part) for part in each))
                joined.append(x.how.combine(_get(x.register, Place(())), cast(value, x.register.dtype)))
            return [assign(*reset), *sweep, assign(*_put(_registers(sums), joined, Place(())))]

        def run(indices: list[Expr], start: Expr, stop: Expr) -> Block:
            if not any(each.how.rounds for each in sums):
                return block(indices, start, stop)
            begin, end = self._names("begin"), self._names("end")
            body = [assign((end, smaller(begin + _SUM_BLOCK, stop))), *block(indices, begin, end)]
            return [For(begin, start, stop, body, _SUM_BLOCK)]

        return self._runs(low, high, run)

    # Teams

    def _shared(self, counter: Expr, start: Expr, stop: Expr, body: Block) -> Block:
        """A loop that a team shares out, if there is one."""
        if not self._in_team:
            return [For(counter, start, stop, body)]
        turn, team = self._names("turn"), work_item("get_local_size")
        first = start + work_item("get_local_id")
        return [count_to(turn, (stop - first + team - 1) // team, [assign((counter, first + turn * team)), *body])]

    def _across_team(self, sums: Sequence[_Sum]) -> Block:
        """Gives every work-item the team's totals. The team's size is a power of two."""
        me, level, place = work_item("get_local_id"), self._names("level"), Place(())
        apart = work_item("get_local_size") >> level
        share, halve, totals = [], [], []
        for _, how, register in sums:
            memory = Pointer(self._names.text("team"), register.dtype, length=_LARGEST_TEAM, shared=True)
            mine, theirs = me * memory.width, (me + apart) * memory.width
            share += store(memory, mine, _get(register, place))
            halve += store(memory, mine, how.combine(load(memory, mine), load(memory, theirs)))
            totals.append(load(memory, ZERO))
        levels = constant(1), constant(_LARGEST_TEAM.bit_length())
        halving = For(level, *levels, [Barrier(), If(me < apart, [assign(*halve)])])
        return [assign(*share), halving, Barrier(), assign(*_put(_registers(sums), totals, place))]


def _registers(sums: Sequence[_Sum]) -> list[Register]:
    return [each.register for each in sums]


def _get(register: Register, place: Place) -> Expr:
    return register if isinstance(register, Expr) else load(register, place.column * register.width, place.lanes)


def _put(registers: Sequence[Register], values: Sequence[Expr], place: Place) -> Pairs:
    pairs: Pairs = []
    for register, value in zip(registers, values, strict=True):
        if isinstance(register, Expr):
            pairs.append((register, value))
        else:
            pairs += store(register, place.column * register.width, value, place.lanes)
    return pairs


def _fold_lanes(how: Reducer, vector: Expr) -> Expr:
    while (lanes := parts(vector)[0].lanes // 2) >= 1:
        ranges = range(lanes), range(lanes, 2 * lanes)
        halves = (join(vector.dtype, [pack([lane(x, at) for at in each]) for x in parts(vector)]) for each in ranges)
        vector = how.combine(*halves)
    return vector
