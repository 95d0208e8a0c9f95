"""The vector unit's instructions. Each is one NumPy call on a whole tile.

Operands lie in the unified buffer, start on a block, and have one dtype. With `count`, an instruction works on that
many elements of each. Without, it works on all of `dst`, and a source may be one row, one column or one element, which
is repeated: hardware does that with a stride of 0, or `Brcb`.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from executors.npu.language.buffers import UB
from executors.npu.language.faults import fault
from executors.npu.language.memory import Array
from executors.npu.language.pipes import VECTOR
from executors.npu.language.tensors import LocalTensor, check_local

_BYTES_PER_CYCLE = 256
_TRANSCENDENTALS_PER_CYCLE = 32
_GATHERED_PER_CYCLE = 8
_ROUNDINGS = {"rint": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}
_NO_COST = (0, 0, 0)


class Unary(Protocol):
    def __call__(self, dst: LocalTensor, src: LocalTensor, count: int | None = None) -> None: ...


class Binary(Protocol):
    def __call__(self, dst: LocalTensor, src0: LocalTensor, src1: LocalTensor, count: int | None = None) -> None: ...


class WithScalar(Protocol):
    def __call__(self, dst: LocalTensor, src: LocalTensor, scalar: Any, count: int | None = None) -> None: ...


def _vet(name: str, tensor: LocalTensor, count: int | None = None) -> LocalTensor:
    if type(tensor) is not LocalTensor or not tensor.vetted or tensor.lease.freed:
        check_local(name, tensor, UB)
        tensor.check_aligned(rows=tensor.array.shape[-1] > 1)
        tensor.vetted = True
    return tensor if count is None else tensor.first(count)


def _source(name: str, dst: LocalTensor, src: LocalTensor, count: int | None, typed: bool = True) -> LocalTensor:
    src = _vet(name, src, count)
    target, source = dst.array, src.array
    if typed and source.dtype != target.dtype:
        raise fault("bad operand", f"{name} can't mix {source.dtype} with {target.dtype}; use cast")
    if source.shape != target.shape:
        lengths = zip(reversed(source.shape), reversed(target.shape), strict=False)
        if source.ndim > target.ndim or any(length not in (1, wanted) for length, wanted in lengths):
            raise fault("bad operand", f"{name} can't fill {dst!r} from {src!r}; slice them alike, or give a count")
    return src


def _cycles(array: Array, per_cycle: int) -> int:
    if array.flags.c_contiguous:
        return -(-array.size // per_cycle)
    width: int = array.shape[-1]
    return array.size // width * -(-width // per_cycle)


def _cost(name: str, tensor: LocalTensor, slow: bool = False) -> tuple[int, int, int]:
    core, array = tensor.core, tensor.array
    if not core.checking:
        return _NO_COST
    if not slow:
        return _cycles(array, _BYTES_PER_CYCLE // array.itemsize), core.chip.vector_latency, 0
    if array.dtype.kind != "f":
        raise fault("bad operand", f"{name} works on floats, not {array.dtype}")
    return _cycles(array, _TRANSCENDENTALS_PER_CYCLE), core.chip.transcendental_latency, 0


def _scalar(name: str, dst: LocalTensor, value: Any) -> Any:
    dtype = dst.array.dtype
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = dtype.type(value + 0)
        if isinstance(number, np.generic) and (dtype.kind == "f" or number == value):
            return number
    raise fault("bad operand", f"{name} needs a number that {dtype} can hold, not {value!r}")


def _named(instruction: Any, name: str, meaning: str) -> None:
    instruction.__name__ = instruction.__qualname__ = name
    instruction.__doc__ = f"`dst = {meaning}`."


def _unary(name: str, meaning: str, action: Callable[..., Any], slow: bool = False) -> Unary:
    def instruction(dst: LocalTensor, src: LocalTensor, count: int | None = None) -> None:
        target = _vet(name, dst, count)
        src = target if src is dst else _source(name, target, src, count)
        target.core.issue(VECTOR, _cost(name, target, slow), target, (src,), action, src.array, target.array)

    _named(instruction, name, meaning)
    return instruction


def _binary(name: str, meaning: str, action: Callable[..., Any], slow: bool = False, updates: bool = False) -> Binary:
    def instruction(dst: LocalTensor, src0: LocalTensor, src1: LocalTensor, count: int | None = None) -> None:
        target = _vet(name, dst, count)
        a = target if src0 is dst else _source(name, target, src0, count)
        b = a if src1 is src0 else _source(name, target, src1, count)
        sources: Sequence[LocalTensor] = (a, b, target) if updates else (a, b)
        target.core.issue(VECTOR, _cost(name, target, slow), target, sources, action, a.array, b.array, target.array)

    _named(instruction, name, meaning)
    return instruction


def _with_scalar(name: str, meaning: str, action: Callable[..., Any], updates: bool = False) -> WithScalar:
    def instruction(dst: LocalTensor, src: LocalTensor, scalar: Any, count: int | None = None) -> None:
        target = _vet(name, dst, count)
        src = target if src is dst else _source(name, target, src, count)
        sources: Sequence[LocalTensor] = (src, target) if updates else (src,)
        number = _scalar(name, target, scalar)
        target.core.issue(VECTOR, _cost(name, target), target, sources, action, src.array, number, target.array)

    _named(instruction, name, meaning)
    return instruction


def _reduction(name: str, meaning: str, ufunc: np.ufunc) -> Unary:
    def action(source: Array, target: Array) -> None:
        wide = np.float32 if source.dtype.kind == "f" else source.dtype
        target[...] = ufunc.reduce(source, axis=-1, dtype=wide).reshape(target.shape)

    def instruction(dst: LocalTensor, src: LocalTensor, count: int | None = None) -> None:
        dst, src = _vet(name, dst), _vet(name, src, count)
        if dst.dtype != src.dtype or not src.size:
            raise fault("bad operand", f"{name} needs some elements, of the result's dtype: got {src!r} for {dst!r}")
        rows, width = src.size // src.shape[-1], src.shape[-1]
        dst = dst if dst.size == rows else dst.first(rows)
        cost = rows * -(-width * src.array.itemsize // _BYTES_PER_CYCLE), dst.core.chip.reduction_latency, 0
        dst.core.issue(VECTOR, cost, dst, (src,), action, src.array, dst.array)

    _named(instruction, name, f"{meaning} of each row of src")
    return instruction


def _maximum(a: Array, b: Array, out: Array) -> None:
    np.maximum(a, b, out=out)


def _minimum(a: Array, b: Array, out: Array) -> None:
    np.minimum(a, b, out=out)


def _add_product(a: Array, b: Array, out: Array) -> None:
    out += a * b


add = _binary("add", "src0 + src1", np.add)
sub = _binary("sub", "src0 - src1", np.subtract)
mul = _binary("mul", "src0 * src1", np.multiply)
div = _binary("div", "src0 / src1", np.divide, slow=True)
maximum = _binary("maximum", "the larger of src0 and src1", _maximum)
minimum = _binary("minimum", "the smaller of src0 and src1", _minimum)
mul_add_dst = _binary("mul_add_dst", "dst + src0 * src1", _add_product, updates=True)

adds = _with_scalar("adds", "src + scalar", np.add)
muls = _with_scalar("muls", "src * scalar", np.multiply)
maxs = _with_scalar("maxs", "the larger of src and scalar", _maximum)
mins = _with_scalar("mins", "the smaller of src and scalar", _minimum)
axpy = _with_scalar("axpy", "dst + src * scalar", _add_product, updates=True)

relu = _unary("relu", "max(src, 0)", lambda x, out: _maximum(x, x.dtype.type(0), out))
absolute = _unary("absolute", "abs(src)", np.absolute)
exp = _unary("exp", "e ** src", np.exp, slow=True)
ln = _unary("ln", "log(src)", np.log, slow=True)
sqrt = _unary("sqrt", "src ** 0.5", np.sqrt, slow=True)
reciprocal = _unary("reciprocal", "1 / src", np.reciprocal, slow=True)

reduce_sum = _reduction("reduce_sum", "the sum", np.add)
reduce_max = _reduction("reduce_max", "the largest", np.maximum)
reduce_min = _reduction("reduce_min", "the smallest", np.minimum)


def duplicate(dst: LocalTensor, scalar: Any, count: int | None = None) -> None:
    """`dst = scalar`."""
    dst = _vet("duplicate", dst, count)
    dst.core.issue(VECTOR, _cost("duplicate", dst), dst, (), dst.array.fill, _scalar("duplicate", dst, scalar))


def cast(dst: LocalTensor, src: LocalTensor, count: int | None = None, rounding: str = "rint") -> None:
    """`dst = src`, in another dtype. `rounding` is for floats to integers; floats round to nearest, ties to even."""
    dst = _vet("cast", dst, count)
    src = _source("cast", dst, src, count, typed=False)
    if rounding not in _ROUNDINGS:
        raise fault("bad operand", f"rounding must be one of {', '.join(_ROUNDINGS)}, not {rounding!r}")
    to_whole = _ROUNDINGS[rounding] if src.dtype.kind == "f" and dst.dtype.kind != "f" else None
    cost = max(_cost("cast", dst), _cost("cast", src))
    dst.core.issue(VECTOR, cost, dst, (src,), _convert, src.array, dst.array, to_whole)


def _convert(source: Array, target: Array, to_whole: np.ufunc | None) -> None:
    target[...] = source if to_whole is None else to_whole(source)


def gather(dst: LocalTensor, src: LocalTensor, indices: LocalTensor) -> None:
    """`dst[..., i] = src[..., indices[i]]`: the way to shift data by less than a block."""
    dst, src, indices = _vet("gather", dst), _vet("gather", src), _vet("gather", indices)
    if dst.dtype != src.dtype or indices.dtype.kind not in "iu" or dst.shape != (*src.shape[:-1], *indices.shape):
        raise fault("bad operand", f"gather can't fill {dst!r} from {src!r} by {indices!r}")
    cost = _cycles(dst.array, _GATHERED_PER_CYCLE), dst.core.chip.vector_latency, 0
    dst.core.issue(VECTOR, cost, dst, (src, indices), _take, src.array, indices.array, dst.array)


def _take(source: Array, indices: Array, target: Array) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < source.shape[-1]:
        reach = f"{indices.min()} to {indices.max()}"
        raise fault("out of bounds", f"gather's indices run from {reach}, in rows of {source.shape[-1]}")
    source.take(indices, axis=-1, out=target, mode="clip")
