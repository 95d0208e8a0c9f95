"""Which elements of a `tg.Out` argument a trace has written. A device is never sent the others, so none may be read."""

from typing import Any

import numpy as np

from taskgraph.steps.fusing.views import View
from taskgraph.steps.programs import Array, dense_strides
from taskgraph.steps.scalar.expressions import part_dtypes


class Output:
    def __init__(self, name: str, array: Array) -> None:
        self.name, self._shape = name, array.shape
        # For each part of an element: False, True, or a mask once only some elements are written.
        self._written: list[Any] = [0 in array.shape for _ in part_dtypes(array.dtype)]

    @property
    def is_complete(self) -> bool:
        return all(map(np.all, self._written))

    def has(self, view: View, part: int) -> bool:
        written = self._written[part]
        return written if type(written) is bool else bool(self._through(written, view).all())

    def write(self, view: View, part: int) -> None:
        if self._written[part] is True or view == View.whole(view.array, self._shape):
            self._written[part] = True
            return
        if self._written[part] is False:
            self._written[part] = np.zeros(self._shape, bool)
        self._through(self._written[part], view)[...] = True

    def _through(self, mask: Any, view: View) -> Any:
        offset, strides = view.place(dense_strides(self._shape))
        return np.ndarray(view.shape, bool, mask, offset, strides)
