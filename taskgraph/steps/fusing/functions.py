"""NumPy's functions, other than ufuncs, that a step may call. Each takes the tape and then NumPy's own arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from taskgraph.steps.fusing.tape import Tape
from taskgraph.steps.fusing.traced import USE_A_KERNEL, Traced, fold, operand, shape_of, supported, type_of
from taskgraph.steps.fusing.views import hollow
from taskgraph.steps.numbers import concrete, derive, sample_of
from taskgraph.steps.scalar.expressions import BOOL, F16, F32, F64, DType, constant, select

_RECORDED = Traced.recorded
_ABSENT: Any = object()


def _records(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def add(implementation: Callable[..., Any]) -> Callable[..., Any]:
        _RECORDED.update(dict.fromkeys(functions, implementation))
        return implementation

    return add


def as_traced(tape: Tape, value: Any, dtype: DType | None = None) -> Traced:
    if type(value) is Traced:
        return value
    shape_of(tape, value)
    dtype = supported(tape, np.asarray(sample_of(value)).dtype if dtype is None else dtype)
    return Traced.new(tape, (), operand(tape, value, dtype, ()))


def _result_type(*values: Any) -> DType:
    return np.result_type(*(value.dtype if type(value) is Traced else sample_of(value) for value in values))


def _into(out: Any, result: Any) -> Any:
    if out is None:
        return result
    if type(out) is Traced and out.shape != result.shape:
        raise ValueError(f"the output has shape {out.shape}, and the result {result.shape}")
    out[...] = result
    return out


def _no_options(tape: Tape, options: dict[str, Any]) -> None:
    if options:
        tape.refuse(f"{next(iter(options))}= isn't supported here; leave it out, or select with np.where first")


# Reductions


def _total(
    ufunc: np.ufunc,
    tape: Tape,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    **rest: Any,
) -> Any:
    _no_options(tape, rest)
    a, axis = as_traced(tape, a), concrete(axis)
    sample = hollow((1,) * a.ndim, a.dtype)
    dtype = supported(tape, ufunc.reduce(sample, axis, dtype or _accumulator(ufunc, a, out)).dtype)
    return _into(out, fold(a, ufunc, axis if a.ndim else None, dtype, bool(keepdims)))


def _accumulator(ufunc: np.ufunc, a: Traced, out: Any) -> DType | None:
    """An output that is wider than the input widens the sum too."""
    return _result_type(a, out) if out is not None and ufunc in (np.add, np.multiply) else None


def _without_dtype(
    ufunc: np.ufunc, tape: Tape, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, **rest: Any
) -> Any:
    return _total(ufunc, tape, a, axis, out=out, keepdims=keepdims, **rest)


_records(np.add, np.sum)(partial(_total, np.add))
_records(np.multiply, np.prod)(partial(_total, np.multiply))
_records(np.maximum, np.max, np.amax)(partial(_without_dtype, np.maximum))
_records(np.minimum, np.min, np.amin)(partial(_without_dtype, np.minimum))
_records(np.logical_and, np.all)(partial(_without_dtype, np.logical_and))
_records(np.logical_or, np.any)(partial(_without_dtype, np.logical_or))


def _count(a: Traced, axis: Any) -> int:
    return a.size if axis is None else math.prod(a.shape[each] for each in normalize_axis_tuple(concrete(axis), a.ndim))


def _over(total: Any, count: float, dtype: DType) -> Any:
    """A count may be too large for float16."""
    if total.dtype.kind == "c":
        return np.multiply(total, 1 / count if count else np.nan).astype(dtype, copy=False)
    return ((total.astype(F32) if total.dtype == F16 else total) / count).astype(dtype, copy=False)


@_records(np.mean)
def _mean(
    tape: Tape, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, **rest: Any
) -> Any:
    a = as_traced(tape, a)
    result = supported(tape, dtype or (F64 if a.dtype.kind in "biu" else a.dtype))
    total = _total(np.add, tape, a, axis, F32 if dtype is None and result == F16 else result, None, keepdims, **rest)
    return _into(out, _over(total, _count(a, axis), result))


@_records(np.var)
def _var(
    tape: Tape,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    **rest: Any,
) -> Any:
    a = as_traced(tape, a)
    gap = a - _mean(tape, a, axis, dtype, None, True, **rest)
    total = np.sum(gap.real**2 + gap.imag**2 if gap.dtype.kind == "c" else gap * gap, axis, dtype, keepdims=keepdims)
    return _into(out, _over(total, max(_count(a, axis) - concrete(ddof), 0), total.dtype))


@_records(np.std)
def _std(tape: Tape, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **options: Any) -> Any:
    return _into(out, np.sqrt(_var(tape, a, axis, dtype, None, *args, **options)))


@_records(np.count_nonzero)
def _count_nonzero(tape: Tape, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(a.astype(BOOL), axis, np.intp, keepdims=keepdims)


@_records(np.matmul)
def _matmul(tape: Tape, a: Any, b: Any, out: Any = None) -> Any:
    """A sum of products like any other, with no tiles: good for a vector or small matrices."""
    left, right = shape_of(tape, a), shape_of(tape, b)
    if not (left and right) or left[-1] != right[-2:][0]:
        raise ValueError(f"shapes {left} and {right} can't be multiplied as matrices")
    dtype = _result_type(a, b)
    work = F32 if dtype == F16 else dtype
    if len(right) > 1:
        a, b = (a[..., None], b[..., None, :, :]) if len(left) > 1 else (a[:, None], b)
    total = np.sum(np.multiply(a, b, dtype=work), -min(len(right), 2), work)
    return _into(out, total.astype(dtype, copy=False))


@_records(np.dot)
def _dot(tape: Tape, a: Any, b: Any) -> Any:
    if len(shape_of(tape, b)) > 2:
        tape.refuse("np.dot with a stack of matrices isn't supported; use @, or multiply and sum")
    return _matmul(tape, a, b) if shape_of(tape, a) and shape_of(tape, b) else as_traced(tape, a) * as_traced(tape, b)


@_records(np.vdot)
def _vdot(tape: Tape, a: Any, b: Any) -> Any:
    return _dot(tape, as_traced(tape, a).conj().reshape(-1), as_traced(tape, b).reshape(-1))


@_records(np.linalg.norm)
def _norm(tape: Tape, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    if ord is not None:
        tape.refuse("ord= isn't supported; write the norm with np.abs and sum or max")
    x = x.astype(F64) if x.dtype.kind in "biu" else x
    return np.sqrt(np.sum(x.real**2 + x.imag**2 if x.dtype.kind == "c" else x * x, axis, keepdims=keepdims))


# Element by element


@_records(np.where)
def _where(tape: Tape, condition: Any, x: Any = _ABSENT, y: Any = _ABSENT) -> Any:
    if y is _ABSENT:
        tape.refuse(f"the shape of np.where(mask) depends on values; write np.where(mask, a, b), or {USE_A_KERNEL}")
    shape = np.broadcast_shapes(*(shape_of(tape, value) for value in (condition, x, y)))
    dtype = supported(tape, _result_type(x, y))
    if dtype.kind in "iu":  # unlike a ufunc, np.where may let a Python integer wrap around
        x, y = (_as_where_does(value, dtype) for value in (x, y))
    chosen = select(operand(tape, condition, BOOL, shape), *(operand(tape, value, dtype, shape) for value in (x, y)))
    return Traced.new(tape, shape, chosen)


def _as_where_does(value: Any, dtype: DType) -> Any:
    if type_of(value) is not int or (type(value) is int and 0 <= value <= np.iinfo(np.int8).max):
        return value
    return derive(lambda number: np.where(True, number, dtype.type(0))[()], value)


@_records(np.clip)
def _clip(tape: Tape, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any) -> Any:
    a, low, high = as_traced(tape, a), bounds.pop("min", a_min), bounds.pop("max", a_max)
    _no_options(tape, bounds)
    if a.dtype.kind in "iu":  # NumPy ignores a bound that lies outside the dtype's range
        info = np.iinfo(a.dtype)
        low = derive(max, low, info.min) if isinstance(low, int) and type_of(low) is int else low
        high = derive(min, high, info.max) if isinstance(high, int) and type_of(high) is int else high
    result = a.astype(_result_type(*(value for value in (a, low, high) if value is not None)))
    result = result if low is None else np.maximum(result, low)
    result = result if high is None else np.minimum(result, high)
    if out is not None:
        np.copyto(out, result)
    return result if out is None else out


@_records(np.round, np.around)
def _round(tape: Tape, a: Any, decimals: Any = 0, out: Any = None) -> Any:
    decimals = concrete(decimals)
    if a.dtype.kind in "iu" and decimals >= 0:
        return _into(out, a.copy())
    if decimals and a.dtype.kind != "f":
        tape.refuse(f"rounding {a.dtype} to decimals isn't supported; scale it, and use np.rint")
    scale = 10.0 ** abs(decimals)
    return _into(
        out, np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale if decimals else np.rint(a)
    )


@_records(np.angle)
def _angle(tape: Tape, z: Any, deg: Any = False) -> Any:
    angle = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return angle * (180 / np.pi) if deg else angle


@_records(np.copyto)
def _copyto(tape: Tape, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    np.copyto(np.empty((), dst.dtype), hollow((), src.dtype) if type(src) is Traced else sample_of(src), casting)
    dst[...] = src if where is True else np.where(where, as_traced(tape, src, dst.dtype).astype(dst.dtype), dst)


@_records(np.diff)
def _diff(tape: Tape, a: Any, n: Any = 1, axis: Any = -1, **rest: Any) -> Any:
    _no_options(tape, rest)
    before = (slice(None),) * normalize_axis_index(concrete(axis), a.ndim)
    for _ in range(n):
        a = (np.not_equal if a.dtype == BOOL else np.subtract)(a[(*before, slice(1, None))], a[(*before, slice(-1))])
    return a


# New arrays


@_records(np.full_like)
def _full_like(
    tape: Tape, a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", subok: Any = True, shape: Any = None
) -> Any:
    shape = a.shape if shape is None else hollow(concrete(shape)).shape
    result = Traced.new(tape, shape, constant(0, supported(tape, dtype or a.dtype)))
    if fill_value is not _ABSENT:
        result[...] = fill_value
    return result


for _function, _value in (np.empty_like, _ABSENT), (np.zeros_like, _ABSENT), (np.ones_like, 1):
    _records(_function)(lambda tape, a, *args, _value=_value, **options: _full_like(tape, a, _value, *args, **options))


@_records(np.concatenate)
def _concatenate(tape: Tape, arrays: Sequence[Any], axis: Any = 0, **rest: Any) -> Any:
    _no_options(tape, rest)
    arrays = [as_traced(tape, each) for each in arrays]
    if axis is None:
        arrays, axis = [each.reshape(-1) for each in arrays], 0
    shape = np.concatenate([np.empty(each.shape, []) for each in arrays], concrete(axis)).shape  # they take no memory
    result, start = Traced.blank(tape, shape, _result_type(*arrays)), 0
    for each in arrays:
        result.swapaxes(0, axis)[start : start + each.shape[axis]] = each.swapaxes(0, axis)
        start += each.shape[axis]
    return result


@_records(np.stack)
def _stack(tape: Tape, arrays: Sequence[Any], axis: Any = 0, **rest: Any) -> Any:
    return _concatenate(tape, [np.expand_dims(as_traced(tape, each), axis) for each in arrays], axis, **rest)


@_records(np.roll)
def _roll(tape: Tape, a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(tape, a.flatten() if a.ndim > 1 else a.reshape(-1), shift, 0).reshape(a.shape)
    for by, along in np.broadcast(concrete(shift), concrete(axis)):
        before = (slice(None),) * normalize_axis_index(along, a.ndim)
        cut = -by % max(a.shape[along], 1)
        a = _concatenate(tape, [a[(*before, slice(cut, None))], a[(*before, slice(cut))]], along)
    return a


# Views


def _reordering(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tape, a, *args, **options: a.reordered(function, *args, **options)


def _reshaping(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tape, a, *args, **options: a.reshape(function(hollow(a.shape), *concrete(args), **options).shape)


def _asking(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a question that shapes and dtypes answer."""
    return lambda tape, *args, **options: function(
        *(hollow(x.shape, x.dtype) if type(x) is Traced else concrete(x) for x in args), **options
    )


@_records(np.broadcast_to)
def _broadcast_to(tape: Tape, array: Any, shape: Any, subok: Any = False) -> Any:
    return array.viewed(array.view.broadcast(np.broadcast_to(hollow(array.shape), concrete(shape)).shape), repeats=True)


@_records(sliding_window_view)
def _sliding_window_view(tape: Tape, x: Any, window_shape: Any, axis: Any = None) -> Any:
    shape = sliding_window_view(hollow(x.shape), concrete(window_shape), concrete(axis)).shape
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(concrete(axis), x.ndim, allow_duplicate=True)
    return x.viewed(x.view.along(shape, [*x.view.moves, *(x.view.moves[each] for each in axes)]), repeats=True)


@_records(np.may_share_memory)
def _may_share_memory(tape: Tape, a: Any, b: Any) -> bool:
    """A step sees its inputs as they were before it began, as if they were copies."""
    return type(a) is type(b) is Traced and bool(a.size and b.size) and tape.overlap(a.view, b.view)


@_records(np.flip)
def _flip(tape: Tape, m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(concrete(axis), m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else 1) for each in range(m.ndim))]


_RECORDED |= {function: _reordering(function) for function in (np.moveaxis, np.swapaxes, np.transpose)}
_RECORDED |= {function: _reshaping(function) for function in (np.expand_dims, np.squeeze)}
_RECORDED |= {f: _asking(f) for f in (np.iscomplexobj, np.isrealobj, np.ndim, np.result_type, np.shape, np.size)}
_RECORDED |= {
    np.astype: lambda tape, x, dtype, copy=True: x.astype(dtype, copy=copy),
    np.copy: lambda tape, a, order="K": a.copy(),
    np.imag: lambda tape, val: val.imag,
    np.ravel: lambda tape, a, order="C": a.ravel(order),
    np.real: lambda tape, val: val.real,
    np.reshape: lambda tape, a, shape, order="C": a.reshape(shape, order=order),
}
