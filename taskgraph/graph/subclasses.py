"""Outputs for operators whose inputs are subclasses of `np.ndarray`.

An output is allocated before the body runs, so its class must be known in advance. That is so for a masked array, and
for a class that only adds methods or attributes. A class that takes over NumPy's functions, as one with units does,
decides for itself what each result is, so its caller must pass the outputs.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PROTOCOLS = ("__array_ufunc__", "__array_function__", "__array_wrap__")
_ARITHMETIC = ("__add__", "__radd__", "__mul__", "__rmul__", "__matmul__", "__rmatmul__", "astype", "dot", "sum")


def is_masked(array: NDArray[Any]) -> bool:
    return type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)  # np.ma is loaded on first use


def has_own_arithmetic(array: NDArray[Any]) -> bool:
    return _overrides(type(array)) or (is_masked(array) and _overrides(type(np.ma.getdata(array))))


def _overrides(kind: type) -> bool:
    if kind is np.ndarray or kind is type(np.ma.masked):
        return False
    known = next(base for base in (np.ma.MaskedArray, np.matrix, np.memmap, np.ndarray) if issubclass(kind, base))
    return any(getattr(kind, name) is not getattr(known, name) for name in _PROTOCOLS + _ARITHMETIC)


def new_output(inputs: Mapping[str, NDArray[Any]], blank: NDArray[Any], builtin: bool) -> tuple[Any, Any]:
    """Two views of `blank`: one for the body to write, and one for the caller. `inputs` are by their labels."""
    for label, array in inputs.items():
        if has_own_arithmetic(array):
            kind = type(array if _overrides(type(array)) else np.ma.getdata(array)).__name__
            raise TypeError(
                f"{label} is a {kind}, an array subclass with arithmetic of its own, which a plain output would lose; "
                "pass the output too, or pass np.asarray(...) of the input"
            )
    if masked := [array for array in inputs.values() if is_masked(array)]:
        output: Any = np.ma.MaskedArray(blank)
        if masked[0].dtype == blank.dtype and masked[0] is not np.ma.masked:
            with np.errstate(over="ignore"):  # the default, 1e20, is too large for float16
                output.fill_value = masked[0].fill_value  # type: ignore[attr-defined]
        return output, output
    # As a ufunc does. A total is plain, and so is an output of the user's own operator that resembles no input.
    models = [
        array
        for array in inputs.values()
        if type(array) is not np.ndarray and (builtin or (array.shape, array.dtype) == (blank.shape, blank.dtype))
    ]
    if not (models and blank.ndim):
        return blank, blank
    model = max(models, key=lambda array: array.__array_priority__)
    return blank, blank if isinstance(model, np.matrix) and blank.ndim > 2 else model.__array_wrap__(blank, None, False)
