"""An OpenCL kernel as its author describes it. Nothing is compiled until a device is asked to run it."""

import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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

    `source` is the text, or the `Path` of a file. `name` picks a kernel where it has several, and `options` go to the
    compiler. `grid`, `group` and `args` are tuples, or functions of the operator's arguments, in which arrays have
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
        self.source = source if isinstance(source, str) else Path(source).read_text(encoding="utf-8")
        self.name = name
        self.grid = grid if grid is None or callable(grid) else extent("grid", grid)
        self.group = group if group is None or callable(group) else extent("group", group)
        self.args = args if args is None or callable(args) else tuple(args)
        self.options = options

    def __repr__(self) -> str:
        return f"<opencl.Kernel {self.name}>" if self.name else "<opencl.Kernel>"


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
