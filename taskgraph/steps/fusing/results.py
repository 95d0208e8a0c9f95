"""How many arrays a function returns. An operator's outputs are parameters, so this is needed before any shapes are."""

import contextlib
import dis
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


def count_results(function: Callable[..., Any]) -> int:
    """Reads `return a, b` from the bytecode. After `return helper(x)`, only running the body can tell."""
    counts: set[int] = set()
    doubtful = not inspect.isfunction(function) or hasattr(function, "__wrapped__")
    for before, last in () if doubtful else itertools.pairwise(dis.get_instructions(function)):
        if last.opname == "RETURN_CONST":
            counts.add(int(last.argval is not None))
        elif last.opname == "RETURN_VALUE":
            if before.opname in ("BUILD_TUPLE", "BUILD_LIST"):
                counts.add(before.argval)
            elif before.opname == "LOAD_CONST" or before.opname.startswith(("BINARY_", "UNARY_", "COMPARE_")):
                counts.add(int(before.opname != "LOAD_CONST" or before.argval is not None))
            else:
                doubtful = True
    if doubtful and not any(counts):
        with contextlib.suppress(Exception):  # the real trace will raise whatever matters
            parameters = inspect.signature(function).parameters
            required = [p for p in parameters.values() if p.default is p.empty]
            keywords = {p.name: Placeholder() for p in required if p.kind is p.KEYWORD_ONLY}
            result = function(*[Placeholder()] * (len(required) - len(keywords)), **keywords)
            return len(result) if isinstance(result, tuple | list) else int(result is not None)
        return 1
    return max(counts, default=0)


class Placeholder(NDArrayOperatorsMixin):
    """Takes any operation. It has no truth value, since a `while` on it would never end."""

    stands_in = True

    def __array_ufunc__(self, ufunc: np.ufunc, *args: Any, **options: Any) -> Any:
        return self if ufunc.nout == 1 else (self,) * ufunc.nout

    def __array_function__(self, function: Any, *args: Any) -> Any:
        return None if function is np.copyto else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __len__(self) -> int:
        return 2

    def __float__(self) -> float:
        return 2.0

    def __iter__(self) -> Any:
        return iter((self, self))

    def __bool__(self, *args: Any, **options: Any) -> bool:
        raise TypeError

    __array__ = __bool__
    __getitem__ = __call__
    __index__ = __len__
