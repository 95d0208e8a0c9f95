"""A kernel's accesses to its arrays: their addresses, their bounds checks, and the record that `races` examines."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

import numpy as np

from taskgraph.device import Parameter
from taskgraph.steps.numbers import Number, formula_of, sample_of
from taskgraph.steps.programs import Array, Layouts
from taskgraph.steps.scalar.casts import cast
from taskgraph.steps.scalar.expressions import I64, U64, Expr, constant, convert, walk
from taskgraph.steps.scalar.ufuncs import compute
from taskgraph.steps.statements import (
    AtomicAdd,
    Block,
    Fail,
    For,
    If,
    Loop,
    Names,
    Pointer,
    Set,
    Statement,
    assign,
    identifier,
    load,
    size,
    statements_in,
    store,
)
from taskgraph.steps.translating import ranges
from taskgraph.steps.translating.library import is_integer
from taskgraph.steps.translating.races import Touch
from taskgraph.steps.translating.ranges import Counter, Range
from taskgraph.steps.translating.values import Refusal, Scalar, as_expr, dtype_of, is_host_number, is_number, range_of


@dataclass(frozen=True, eq=False)
class Subarray:
    """An array, or what is left of it after its first indices. They have been checked, and aren't negative."""

    position: int
    indices: tuple[Scalar, ...] = ()


class Memory:
    def __init__(self, parameters: Sequence[Parameter], arrays: Mapping[int, Array], names: Names) -> None:
        self._parameters, self.arrays, self._names = parameters, arrays, names
        self._pointers = {p: Pointer(f"{identifier(parameters[p].name)}_p{p}", x.dtype, p) for p, x in arrays.items()}
        self._shapes = {p: tuple(Number(None, n, formula_of(n)) for n in x.shape) for p, x in arrays.items()}
        self.touches: list[Touch] = []  # of arrays that are written
        self.faults: list[str] = []
        self._checks: dict[Expr, tuple[Expr, Expr]] = {}  # by the variable that each sets: its index and extent
        self.atomic: Collection[int] = frozenset()
        self.pinned: frozenset[tuple[Counter, int]] = frozenset()
        self.certain = True  # no branch, jump or empty loop can skip the statement that is being translated
        self.where = ""  # the line that is being translated

    def shape(self, part: Subarray) -> tuple[Number, ...]:
        return self._shapes[part.position][len(part.indices) :]

    def name(self, position: int) -> str:
        return self._parameters[position].name

    def index(self, block: Block, part: Subarray, keys: Sequence[Any]) -> Subarray:
        if len(keys) > len(self.shape(part)):
            raise Refusal(f"{self.name(part.position)!r} has {len(self._shapes[part.position])} axes, too few for this")
        for key in keys:
            if not (is_number(key) and is_integer(key)):
                raise Refusal(
                    "an index is one integer for each axis; use int() or // on a float, and a loop for a slice"
                )
            part = Subarray(part.position, (*part.indices, self._checked(block, part, key)))
        return part

    def _checked(self, block: Block, part: Subarray, key: Any) -> Scalar:
        length = self.shape(part)[0]
        index, extent, known = as_expr(key, I64), as_expr(length, I64), range_of(key)
        if known.within(0, length.value - 1):
            return Scalar(index, int, known)
        if known.within(-length.value, -1):
            return Scalar(index + extent, int, ranges.combine(operator.add, known, range_of(length)))
        name, axis = self.name(part.position), len(part.indices)
        fault = f"an index is out of bounds for axis {axis} of {name!r}, of size {length.value}"
        if self.certain and known.terms is not None:  # then it does reach both ends of its span
            low, high = ranges.span(known.terms, known.constant)
            if low < -length.value or high >= length.value:
                raise IndexError(f"{self.where}: {fault}")
        self.faults.append(f"{self.where}: {fault}")
        checked = self._names("index")
        outside = convert(checked, U64) >= convert(extent, U64)  # one test, which an index that isn't negative passes
        from_end: Block = [assign((checked, compute(np.add, checked, extent))), If(outside, [Fail(len(self.faults))])]
        block += [assign((checked, index)), If(outside, from_end, rare=True)]
        self._checks[checked] = index, extent
        return Scalar(checked, int, replace(known, bounds=None))

    def with_checks_hoisted(self, loop: For) -> Statement:
        """An innermost loop whose counter is an index, as over a sparse row, tests its two ends and runs unchecked."""
        inner = list(statements_in(loop.body))
        tested = [x.targets[0] for x in inner if isinstance(x, Set) and x.targets and x.targets[0] in self._checks]
        extents = {index: self._checks[index][1] for index in tested if self._checks[index][0] is loop.counter}
        if not extents or loop.step < 0 or any(isinstance(each, For | Loop) for each in inner):
            return loop

        def unchecked(block: Sequence[Statement]) -> Block:
            kept = (x for x in block if not (isinstance(x, If) and x.rare and extents.keys() & walk([x.condition])))
            return [
                If(x.condition, unchecked(x.then), unchecked(x.otherwise), x.rare) if isinstance(x, If) else x
                for x in kept
            ]

        outside = reduce(
            Expr.__or__, (loop.stop > extent for extent in dict.fromkeys(extents.values())), loop.start < 0
        )
        return If(outside, [loop], [loop._replace(body=unchecked(loop.body))], rare=True)

    def _address(
        self, part: Subarray, kind: Literal["read", "store", "flag", "add"], flag: Any = None
    ) -> tuple[Pointer, Expr]:
        name, access = self._parameters[part.position]
        if self.shape(part):
            raise Refusal(f"a kernel works on one element at a time; index every axis of {name!r}, or use @tg.fuse")
        if kind != "read" and not access:
            raise Refusal(f"{name!r} is only read; annotate it tg.Out or tg.InOut")
        if access:
            indices: list[Range] = [index.range for index in part.indices]
            self.touches.append(Touch(part.position, indices, kind, self.where, self.pinned, self.certain, flag))
        address = size(f"p{part.position}o")
        for axis, index in enumerate(part.indices):
            address += index.expr * size(f"p{part.position}s{axis}")
        return self._pointers[part.position], address

    def read(self, block: Block, part: Subarray) -> Scalar:
        """Into a variable at once, since a later store may change the element."""
        value = load(*self._address(part, "read"))
        variable = self._names(self.name(part.position), value.dtype)
        block.append(assign((variable, value)))
        return Scalar(variable)

    def write(self, block: Block, part: Subarray, value: Any) -> None:
        pointer, address = (
            self._address(part, "flag", sample_of(value)) if is_host_number(value) else self._address(part, "store")
        )
        block.append(assign(*store(pointer, address, self._stored(pointer, value))))

    def add(self, block: Block, part: Subarray, function: Any, term: Any, operate: Any) -> None:
        """`x[i] += term`, or `-=`."""
        pointer, address = self._address(part, "add")
        if part.position not in self.atomic:
            total = operate(function, [Scalar(load(pointer, address)), term])
            block.append(assign(*store(pointer, address, self._stored(pointer, total))))
            return
        if pointer.dtype.kind in "iu" and dtype_of(term).kind not in "biu":
            raise Refusal("iterations add floats to the same integers, so the order would matter; use int(), or floats")
        value = self._stored(pointer, term)
        value = compute(np.negative, value) if function is operator.sub else value
        block += [AtomicAdd(*pair) for pair in store(pointer, address, value)]

    def _stored(self, pointer: Pointer, value: Any) -> Expr:
        if dtype_of(value).kind == "c" and pointer.dtype.kind not in "bc":
            raise Refusal(f"a complex number doesn't fit an array of {pointer.dtype}; store its .real, or abs() of it")
        return cast(value.expr, pointer.dtype) if type(value) is Scalar else as_expr(value, pointer.dtype)

    def sizes(self, layouts: Layouts) -> dict[str, int]:
        sizes = {f"p{position}o": layouts[position][0] for position in self.arrays}
        return sizes | {f"p{p}s{axis}": stride for p in self.arrays for axis, stride in enumerate(layouts[p][1])}

    def unit_strides(self, layouts: Layouts) -> dict[Expr, Expr]:
        """For each array whose last axis is contiguous, that stride as a constant, which allows vectors."""
        return {
            size(f"p{p}s{len(shape) - 1}"): constant(self._pointers[p].width)
            for p, (shape, _) in self.arrays.items()
            if shape and (shape[-1] <= 1 or layouts[p][1][-1] == self._pointers[p].width)
        }
