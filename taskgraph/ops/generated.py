"""Kernels for the built-in operators, generated from their NumPy bodies as `tg.fuse` would.

An executor uses a generated kernel wherever it has no better one of its own. A built-in step differs from a user's in
two ways: the operator has already checked the arguments and turned numbers into arrays, and the generator is imported
only on first use.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from taskgraph.device import Unsupported
from taskgraph.device.steps import Generated, Target
from taskgraph.graph.op import Op

_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))


class BuiltInStep:
    def __init__(self, op: Op, composes: bool) -> None:
        self._op = op
        # Whether it may be fused with neighbouring tasks. Fusing a matmul, say, would lose its hand-written kernel.
        self.composes = composes
        self._body = inspect.unwrap(op.reference)  # without the wrapper for subclasses

    @cached_property
    def _step(self) -> Any:
        from taskgraph.steps.operators import traced_step

        return traced_step(self._op, len(self._op.parameters), self._body)

    def for_opencl(self, target: Target, arguments: Sequence[Any]) -> Generated:
        return self._checked(arguments).for_opencl(target, arguments)  # type: ignore[no-any-return]

    def for_host(self, arguments: Sequence[Any]) -> Callable[..., None]:
        """A kernel for an elementwise operator. The kernel falls back to NumPy for arrays that aren't dense."""
        return self._run_on_host

    @cached_property
    def _loops(self) -> Any:
        from taskgraph.steps.backends.flat import FlatLoops

        return FlatLoops(self._step)

    def _run_on_host(self, *arguments: Any) -> None:
        if _unsupported_dtype(arguments) is not None or not self._loops.run(arguments):
            self._body(*arguments)

    def statics(self, arguments: Sequence[Any]) -> Hashable:
        return ()

    def source(self, kind: str, arguments: Sequence[Any]) -> str:
        return str(self._checked(arguments).source(kind, arguments))

    def call(self, op: Op, arguments: Sequence[Any]) -> Any:
        for argument in arguments:
            if type(argument) is not np.ndarray and hasattr(type(argument), "stands_in"):
                return self._step.call(op, arguments)
        bound, value = op.bind(arguments)
        op.reference(*bound)  # the bodies allow overlap
        return value

    def _checked(self, arguments: Sequence[Any]) -> Any:
        if (dtype := _unsupported_dtype(arguments)) is not None:
            raise Unsupported(f"the built-in kernel doesn't take {dtype}")
        return self._step


def _unsupported_dtype(arguments: Sequence[Any]) -> np.dtype[Any] | None:
    for argument in arguments:
        dtype: np.dtype[Any] = getattr(argument, "dtype", argument)
        if dtype not in _DTYPES:
            return dtype
    return None
