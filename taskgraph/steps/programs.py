"""A step's code for one set of shapes and dtypes: what each front end makes, and each backend is given."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

from taskgraph.device.steps import Generated, Target
from taskgraph.steps.scalar.expressions import DType, part_dtypes
from taskgraph.steps.statements import Formula, Function

Shape: TypeAlias = tuple[int, ...]
Layouts: TypeAlias = Mapping[int, tuple[int, Shape]]  # each array's offset and strides, counted in parts
Sizes: TypeAlias = Mapping[str, int]


class Array(NamedTuple):
    shape: Shape
    dtype: DType

    def dense(self) -> tuple[int, Shape]:
        return 0, dense_strides(self.shape, len(part_dtypes(self.dtype)))


class Launch(NamedTuple):
    function: Function
    sizes: Sizes
    grid: Shape
    group: Shape


class Stage(NamedTuple):
    functions: Sequence[Function]  # among which `launch` chooses
    launch: Callable[[Layouts], Launch]


class DeviceCode(NamedTuple):
    functions: Sequence[Function]
    stages: Sequence[Stage]
    temporaries: Sequence[Array]
    faults: Sequence[str] = ()  # the message for each `Fail`, from code 1 on


class HostCode(NamedTuple):
    function: Function
    sizes: Sizes
    temporaries: Sequence[Array]


class Program(ABC):
    """Temporaries take the positions after the last argument."""

    guards: dict[Formula, str]  # it is right only where each of these gives a number with that `repr`
    arrays: dict[int, Array]  # the arguments, by position
    results: Sequence[Array] = ()  # what the body returns
    dense: Set[int] = frozenset()  # arguments that the code must be given in C order, as copies if need be
    contiguous: Set[int] = frozenset()  # those of them for which a copy won't do
    in_place: Set[tuple[int, int]] = frozenset()  # an input and an output that may be the very same array
    faults: Sequence[str] = ()  # as in `DeviceCode`, for the host's code

    def __init__(self) -> None:
        self.guards = {}
        self.runner: Any = None  # its compiled code, once the host has needed it
        self.generated: dict[Target, Generated] = {}

    @property
    def numbers(self) -> Sequence[tuple[Formula, DType]]:
        """Those that the host works out for a launch. Only a program that may be fused with others lists them."""
        return ()

    @abstractmethod
    def for_host(self, layouts: Layouts, same: Mapping[int, int]) -> HostCode:
        """`same` maps an input to the output that it is, for pairs among `in_place`."""

    @abstractmethod
    def for_device(self, target: Target) -> DeviceCode: ...


def dense_strides(shape: Shape, unit: int = 1) -> Shape:
    return tuple(unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def groups_for(extents: Shape, items: int) -> tuple[Shape, Shape]:
    """A grid, and groups of up to `items` work-items. Their sides are powers of two, as drivers build for each."""
    items, group = 1 << items.bit_length() - 1, []
    for extent in extents:
        group.append(min(items, 1 << max(extent - 1, 0).bit_length()))
        items //= group[-1]
    group[2:] = [min(side, 64) for side in group[2:]]  # NVIDIA's limit
    return tuple(-(-extent // side) * side for extent, side in zip(extents, group, strict=True)), tuple(group)
