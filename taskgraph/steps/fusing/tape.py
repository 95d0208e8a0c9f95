"""The record of a trace: one whole-array operation after another, each into a temporary, exactly as NumPy runs them.

Nothing is fused here, so views, updates in place and overlaps need no care. `schedule` removes the temporaries.
"""

import inspect
import math
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from taskgraph.steps.fusing.outputs import Output
from taskgraph.steps.fusing.views import View
from taskgraph.steps.programs import Array, Shape, dense_strides
from taskgraph.steps.refusals import StepError, is_users, locate
from taskgraph.steps.scalar.expressions import DType, Expr, leaf, parts, walk


class Operation(NamedTuple):
    """`target[...] = value`. The value's `element` leaves are views with the target's shape.

    With `fold`, the values are reduced over `axes`, along which the target doesn't move.
    """

    target: View
    value: Expr
    fold: np.ufunc | None = None
    axes: tuple[int, ...] = ()


def views_in(values: Iterable[Expr]) -> list[View]:
    return list(dict.fromkeys(each.value[0] for each in walk(values) if each.op == "element"))


class Tape:
    """Arrays are numbered by their positions among the arguments, and temporaries from -1 downwards."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.arrays: dict[int, Array] = {}
        self.outputs: dict[int, Output] = {}  # the `tg.Out` arguments
        self.operations: list[Operation] = []
        self.flattened: dict[int, int] = {}  # by array: how many operations came before its first flat view
        self.refusal: StepError | None = None  # kept, in case the body catches it

    def temporary(self, shape: Shape, dtype: DType) -> View:
        number = -len(self.arrays) - 1
        self.arrays[number] = Array(shape, dtype)
        return View.whole(number, shape)

    def element(self, view: View) -> Expr:
        return leaf("element", self.arrays[view.array].dtype, view)

    def record(self, operation: Operation) -> None:
        if math.prod(operation.target.shape) and operation.value is not self.element(operation.target):
            self.operations.append(operation)
            if self.outputs:
                self._follow_outputs(operation)

    def _follow_outputs(self, operation: Operation) -> None:
        """Assigning to `.real` keeps the imaginary part, which counts as neither reading nor writing it."""
        pairs = zip(parts(operation.value), parts(self.element(operation.target)), strict=True)
        changed = {part: new for part, (new, old) in enumerate(pairs) if new is not old}
        for view, part in (each.value for each in walk(changed.values()) if each.op == "element"):
            if (output := self.outputs.get(view.array)) and not output.has(view, part):
                self.refuse(f"{output.name!r} is read before it is written; set it first, or annotate it tg.InOut")
        if output := self.outputs.get(operation.target.array):
            for part in changed:
                output.write(operation.target, part)

    def is_whole(self, view: View) -> bool:
        return view == View.whole(view.array, self.arrays[view.array].shape)

    def overlap(self, a: View, b: View) -> bool:
        return a.array == b.array and (a == b or a.overlaps(b, dense_strides(self.arrays[a.array].shape)))

    def refuse(self, problem: str) -> NoReturn:
        frame = users_frame()
        where = "" if frame is None else f"{locate(frame.f_code.co_filename, frame.f_lineno)}: "
        self.refusal = self.refusal or StepError(f"{self.name}: {where}{problem}")
        raise self.refusal


def users_frame() -> FrameType | None:
    """The innermost frame of the body that is being traced, or of a function that it called."""
    found, frame = None, inspect.currentframe()
    while frame is not None and frame.f_code is not run_body.__code__:
        found = found or (frame if is_users(frame.f_globals) else None)
        frame = frame.f_back
    return found if frame is not None else None


def run_body(function: Any, arguments: Iterable[Any]) -> Any:
    return function(*arguments)
