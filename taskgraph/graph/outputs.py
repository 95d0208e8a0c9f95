"""An operator's `out=` rule: the shapes and dtypes of its outputs, from those of its inputs.

The rule is shown outlines, never arrays: an array's contents may be on a device, or not yet computed.
"""

import math
import operator
from typing import Any, NoReturn, TypeAlias

import numpy as np

Layout: TypeAlias = tuple[tuple[int, ...], np.dtype[Any]]


class Outline:
    """An array without its contents."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape = shape
        self.dtype = dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("out= sees only the .shape and .dtype of an array")

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape}>"


def layouts(answer: Any, count: int) -> list[Layout]:
    """Reads what a rule returned: one description for all `count` outputs, or one for each."""
    if type(answer) is Outline:
        return [(answer.shape, answer.dtype)] * count
    if not isinstance(answer, tuple | list) or _is_pair(answer):
        return [_layout(answer)] * count
    if len(answer) != count:
        raise TypeError(f"out= must return an array or (shape, dtype) for each of {count} outputs, not {answer!r}")
    return [_layout(part) for part in answer]


def _is_pair(answer: Any) -> bool:
    return isinstance(answer, tuple | list) and len(answer) == 2 and isinstance(answer[1], np.dtype | type | str)


def _layout(answer: Any) -> Layout:
    if isinstance(answer, Outline | np.ndarray):
        return answer.shape, answer.dtype
    if not _is_pair(answer):
        raise TypeError(f"out= must return an array or (shape, dtype), not {answer!r}")
    shape, dtype = answer
    return tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,))), np.dtype(dtype)
