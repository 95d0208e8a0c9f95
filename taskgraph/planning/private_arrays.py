"""The private arrays of one reduction in one run, and the tasks that make and combine them."""

import threading
from typing import Any

import numpy as np

from taskgraph.graph.details import private_copy, reducible
from taskgraph.graph.marks import Reducer

OWN = "the worker's own"  # `privates[OWN]` is the array of the thread that asks


class Privates:
    """Each dict and list operation here is atomic, and the graph's edges order all else."""

    def __init__(self, target: Any, reducer: Reducer, keeps_target: bool) -> None:
        reducible(target)
        self.target, self._reducer, self._keeps_target = target, reducer, keeps_target
        self._arrays: list[Any] = []
        self._by_thread: dict[int, Any] = {}

    def __getitem__(self, key: str) -> Any:
        thread = threading.get_ident()
        if thread not in self._by_thread:
            self._by_thread[thread] = private_array(self)
        return self._by_thread[thread]

    def give_away(self) -> None:
        """Makes this thread's next task take a new array, because a continuation may still be writing the old one."""
        self._by_thread.pop(threading.get_ident(), None)

    def combine(self) -> None:
        """Folds the private arrays into the target. A second call does nothing, even if the first raised."""
        arrays, self._arrays, self._by_thread = self._arrays, [], {}
        target, self.target = self.target, self.target if self._keeps_target else None
        function = self._reducer.combine
        for private in arrays:
            total, part = reducible(target), reducible(private)
            if isinstance(function, np.ufunc):
                function(total, part, out=total)
            elif (result := function(total, part)) is not None:  # or else it worked in place
                np.copyto(total, result)


def start_reduction(target: Any, reducer: Reducer, keeps_target: bool) -> Privates:
    return Privates(target, reducer, keeps_target)


def private_array(privates: Privates) -> Any:
    private = private_copy(privates.target, privates._reducer)
    privates._arrays.append(private)
    return private


def combine(target: Any, privates: Privates, *arrays: Any) -> None:
    """The target and the arrays are arguments so that they are brought to the host."""
    privates.combine()
