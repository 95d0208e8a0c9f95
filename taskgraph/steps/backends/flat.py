"""One compiled loop for dense arrays of any shape, for a step that only counts their elements, as `axpy` and `sum` do.

The step is traced once, for vectors, and the loop's length is filled in at each call. A new shape thus costs nothing,
where it would otherwise cost a trace.
"""

from typing import Any

import numpy as np
from numpy import may_share_memory, ndarray

from taskgraph.graph.outputs import Outline
from taskgraph.steps.backends.host import compile_program
from taskgraph.steps.scalar.expressions import host_parts
from taskgraph.steps.step import Step

_LENGTH = 1 << 40  # no other size can be mistaken for it


class FlatLoops:
    """The step's last argument is its only output."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._loops: dict[tuple[Any, ...], Any] = {}

    def run(self, arguments: tuple[Any, ...]) -> bool:
        """Returns False, having done nothing, unless the arrays are 0-d or laid out alike, and apart or the same."""
        out, model = arguments[-1], None
        key: list[Any] = []
        for x in arguments:
            if not isinstance(x, ndarray):
                key.append(x)
                continue
            flags = x.flags
            if x.ndim and model is None and flags.forc:
                model = x
            elif x.ndim and (model is None or x.shape != model.shape or not _in_one_order(x, model)):
                return False
            same = x is out or may_share_memory(x, out)
            if not flags.aligned or (same and x is not out and x.__array_interface__ != out.__array_interface__):
                return False
            key.append((x.dtype, x.ndim > 0, same))
        if model is None:
            return False
        call, positions, sizes, at, numbers = self._loops.get(tuple(key)) or self._compile(tuple(key))
        sizes = sizes.copy()
        sizes[at] = model.size
        call(*[id(arguments[position]) for position in positions], sizes, *numbers)
        return True

    def _compile(self, key: tuple[Any, ...]) -> Any:
        outlines = [Outline((_LENGTH,) * x[1], x[0]) if type(x) is tuple else x for x in key]
        program, out = self._step.program(outlines), len(key) - 1
        same = {position: out for position, x in enumerate(key[:-1]) if type(x) is tuple and x[2]}
        layouts = {position: array.dense() for position, array in program.arrays.items()}
        call, positions, sizes, formulas, _ = compile_program(program, layouts, same)
        numbers = [host_parts(formula(outlines), dtype)[part] for formula, dtype, part in formulas]
        self._loops[key] = call, positions, sizes, int(np.argmax(sizes == _LENGTH)), numbers
        return self._loops[key]


def _in_one_order(a: Any, b: Any) -> bool:
    return bool((a.flags.c_contiguous and b.flags.c_contiguous) or (a.flags.f_contiguous and b.flags.f_contiguous))
