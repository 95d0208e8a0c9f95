"""What an executor sees of a step: an operator whose kernels are generated from its Python body."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np


class Target(NamedTuple):
    """What the generator needs to know of an OpenCL device. The defaults describe an ordinary GPU."""

    is_cpu: bool = False
    has_double: bool = True
    has_long_atomics: bool = True
    largest_group: int = 256
    wrong_in_vectors: frozenset[str] = frozenset()  # functions that the driver gets right only for scalars


class Fit(NamedTuple):
    """One launch of a generated kernel."""

    kernel: str
    buffers: Sequence[int]  # its first parameters, as positions among the arguments and then the temporaries
    numbers: Sequence[bytes]  # the rest
    grid: tuple[int, ...]
    group: tuple[int, ...]


class Stage(NamedTuple):
    kernels: Sequence[str]  # among which `fit` chooses, by the arguments' strides
    fit: Callable[[Sequence[Any]], Fit]
    # Unless None, a kernel has two more parameters: a pointer to an `int`, and an `int` offset. To report the nth
    # message, counting from 1, it stores the offset plus n there. It may do nothing if that `int` is set already.
    faults: Sequence[str] | None = None


class Generated(NamedTuple):
    """OpenCL C for one call's shapes and dtypes. Its stages run in order, and each is given every argument."""

    source: str
    stages: Sequence[Stage]
    temporaries: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]
    takes_views: bool


class Step(Protocol):
    """Arrays among `arguments` need only a shape and a dtype. Both generators raise `Unsupported`."""

    def for_opencl(self, target: Target, arguments: Sequence[Any]) -> Generated: ...

    def for_host(self, arguments: Sequence[Any]) -> Callable[..., None]:
        """Compiled code that takes NumPy arrays of these shapes and dtypes, whatever their strides and overlaps."""

    def statics(self, arguments: Sequence[Any]) -> Hashable:
        """The values, among the arguments that aren't arrays, that shape the code, as an `axis` does."""
