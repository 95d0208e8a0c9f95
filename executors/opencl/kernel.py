"""OpenCL implementations as their authors describe them. Nothing is compiled until a device is asked to run one."""

import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from executors.opencl import headers
from taskgraph.device import Operator

Extent = int | Sequence[int]


@dataclass(frozen=True)
class Local:
    """Stands for `nbytes` of work-group memory among a kernel's `args`."""

    nbytes: int

    def __post_init__(self) -> None:
        if operator.index(self.nbytes) < 1:
            raise ValueError(f"Local needs at least one byte, not {self.nbytes}")


class Kernel:
    """OpenCL C that implements an operator: `op.register("gpu", Kernel(source))`.

    `source` is the text, or the path of a `.cl` file, which may include headers beside it. Either may include
    pyopencl's. `name` picks a kernel where it has several, and `options` go to the compiler.

    `grid`, `group` and `args` are tuples, or functions of the operator's arguments, in which arrays have
    only `shape`, `dtype`, `size`, `ndim` and `nbytes`. A string in `args` names one of the operator's parameters.

    By default there is one work-item for each element of the first written array, and the kernel takes the operator's
    arguments. `grid` is in OpenCL's order, fastest axis first, and is rounded up to `group`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        name: str | None = None,
        grid: Extent | Callable[..., Extent] | None = None,
        group: Extent | Callable[..., Extent] | None = None,
        args: Sequence[Any] | Callable[..., Sequence[Any]] | None = None,
        options: str = "",
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be OpenCL C text or a Path, not {type(source).__name__}")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, not {name!r}")
        if not isinstance(options, str):
            raise TypeError(f"options must be one string, as '-D N=4', not {options!r}")
        if not (args is None or callable(args) or isinstance(args, tuple | list)):
            raise TypeError(f"args must be a tuple or a function, not {args!r}")
        if not isinstance(source, str) or (source.endswith(".cl") and "{" not in source):
            source = headers.read_source(Path(source).absolute())
        if "include" in source or "include" in options:
            included = headers.find(source, options)
            source, options = source + included.fingerprint(), options + included.options()
        self.source = source
        self.name = name
        self.grid = grid if grid is None or callable(grid) else extent("grid", grid)
        self.group = group if group is None or callable(group) else extent("group", group)
        self.args = args if args is None or callable(args) else tuple(args)
        self.options = options

    def __repr__(self) -> str:
        return f"<opencl.Kernel {self.name}>" if self.name else "<opencl.Kernel>"


class Routine:
    """A function that enqueues an operator's work itself, as a library does: `op.register("gpu", Routine(function))`.

    It is called as `function(queue, *arguments)`, with a `pyopencl.array.Array` for each array, on a thread where it
    may compile or wait. All of its work must go into that queue, and it must not keep the arrays. `accepts` is given
    the operator's arguments, as a `Kernel`'s `grid` is, and says whether the function can take such shapes and dtypes.
    """

    def __init__(self, function: Callable[..., object], accepts: Callable[..., object] | None = None) -> None:
        if not callable(function):
            raise TypeError(f"a Routine needs a function of a queue and the operator's arguments, not {function!r}")
        if not (accepts is None or callable(accepts)):
            raise TypeError(f"accepts must be a function of the operator's arguments, not {accepts!r}")
        self._function = function
        self.accepts = accepts

    def function(self, queue: Any, *arguments: Any) -> None:
        """A routine is chosen once for all calls with the same shapes and types, so their numbers are checked here."""
        has_numbers = not all(hasattr(argument, "queue") for argument in arguments)
        if has_numbers and self.accepts is not None and not self.accepts(*arguments):
            raise ValueError(
                f"{self!r} accepted these shapes and dtypes, but not these numbers; "
                "accepts= must not depend on a number's value, so handle each in the function"
            )
        self._function(queue, *arguments)

    def __repr__(self) -> str:
        return f"<opencl.Routine {getattr(self._function, '__name__', type(self._function).__name__)}>"


def usable(op: Operator) -> bool:
    """Whether anything registered for `"gpu"` is of a type that OpenCL runs."""
    return any(isinstance(each, Kernel | Routine) for each in op.implementations("gpu"))


def extent(what: str, value: Any) -> tuple[int, ...]:
    """A checked `grid` or `group`. Only a grid may be empty."""
    least = 0 if what == "grid" else 1
    try:
        sizes = tuple(map(operator.index, value if isinstance(value, tuple | list) else (value,)))
    except TypeError:
        raise TypeError(f"{what} must be a tuple of integers, not {value!r}") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < least:
        raise ValueError(f"{what} must be one to three integers of at least {least}, not {value!r}")
    return sizes
