"""Checking the `at=` and `combine=` of a call's marks, as it is added."""

import copy
from typing import Any

import numpy as np

from taskgraph.access import Access
from taskgraph.errors import GraphError
from taskgraph.graph.arguments import Operand
from taskgraph.graph.libraries import array_of
from taskgraph.graph.marks import DETAILS, At, Reducer
from taskgraph.graph.options import Options
from taskgraph.graph.stores import grid_of
from taskgraph.graph.task import Task, check_key

_IN_PLACE = frozenset({"cpu", "cpu:0", "asyncio"})  # where a task is given the caller's own memory


def checked(operand: Operand, options: Options, is_op: bool) -> Operand:
    value, access, keys = operand
    if not keys or type(detail := keys[-1]) not in DETAILS:
        return operand
    if type(detail) is Reducer:
        if not isinstance(value, Task):
            _check_reducer(value, detail)
        return operand
    check_key(detail.key)
    if not isinstance(value, Task):
        _check_region(value, detail)
    may_travel = is_op if options.on is None else not _IN_PLACE.issuperset(options.on)
    if may_travel and (isinstance(value, Task) or grid_of(value) is None):
        # All of the array is copied there and back, which would undo what other tasks had written meanwhile.
        return value, Access.UPDATE if access else access, keys[:-1]
    return operand


def _check_region(value: Any, at: At) -> None:
    array = array_of(value)
    if array is None and not hasattr(value, "shape"):
        raise GraphError(f"at= is for arrays and stores, which have a shape, and a {type(value).__name__} has none")
    parts = at.key if type(at.key) is tuple else (at.key,)
    if any(isinstance(part, float | np.floating) for part in parts):
        raise GraphError(f"at={at.key!r} has a float in it; a position is an integer or a slice")
    indices = sum(type(part) is slice or type(part) is int for part in parts)
    shape = value.shape if array is None else array.shape
    if indices > len(shape):
        raise GraphError(f"at={at.key!r} has {indices} indices, for a {type(value).__name__} of shape {shape}")


def _check_reducer(value: Any, reducer: Reducer) -> None:
    array = reducible(value)
    try:
        # One element tells whether a number fits, and costs nothing for a large array.
        private_copy(array if np.ndim(reducer.identity) else np.empty((), array.dtype), reducer)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise GraphError(
            f"identity={reducer.identity!r} doesn't fit a {array.dtype} array of shape {array.shape}: {error}"
        ) from None


def reducible(value: Any) -> np.ndarray[Any, Any]:
    array = array_of(value)
    if array is None:
        raise GraphError(f"accumulate with combine= takes an array, not a {type(value).__name__}")
    return array


def private_copy(value: Any, reducer: Reducer) -> Any:
    """An array of the value's type, shape and dtype, full of the identity."""
    private = np.empty_like(value, subok=False) if isinstance(value, np.ndarray) else copy.deepcopy(value)
    array, identity = reducible(private), reducer.identity
    if identity is None:  # a cast, so that bitwise_and's -1 is all ones in an unsigned array
        identity = np.asarray(reducer.combine.identity).astype(array.dtype)  # type: ignore[attr-defined]
    with np.errstate(invalid="raise"):
        array[...] = identity
    return private
