"""The dtypes that the built-in operators take and give. Results follow NumPy, in the machine's byte order."""

from typing import Any

import numpy as np

from taskgraph.graph.outputs import Outline


def result_dtype(*arrays: Outline) -> np.dtype[Any]:
    """NumPy's result type for arrays of numbers."""
    dtypes = [array.dtype for array in arrays]
    if any(dtype.kind not in "biufc" for dtype in dtypes):
        raise TypeError(f"expected arrays of numbers, got {' and '.join(map(str, dtypes))}")
    return np.result_type(*dtypes).newbyteorder("=")


def compute_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype to compute a result in. Float16 is computed in float32, and rounded once."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype
