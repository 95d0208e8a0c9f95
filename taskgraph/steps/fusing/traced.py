"""The stand-in for an array while a step is traced. It takes NumPy's protocols, and records each operation."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from taskgraph.steps.fusing.tape import Operation, Tape, users_frame
from taskgraph.steps.fusing.views import View, hollow
from taskgraph.steps.numbers import NUMBERS, concrete, derive, formula_of, sample_of
from taskgraph.steps.programs import Shape, dense_strides
from taskgraph.steps.scalar import ufuncs
from taskgraph.steps.scalar.casts import cast
from taskgraph.steps.scalar.expressions import (
    BOOL,
    F64,
    I64,
    U64,
    DType,
    Expr,
    constant,
    join,
    part_dtypes,
    parts,
    select,
)
from taskgraph.steps.scalar.reducers import FOLDING
from taskgraph.steps.statements import number

USE_A_KERNEL = "write the loop with @tg.kernel, or make this a task of its own"
_NO_VALUE = "an array's values aren't known when the step is traced"
_METHODS = "all any clip conjugate dot max mean min prod round squeeze std sum swapaxes var"


class Storage:
    """What an array and its views share. A temporary that is overwritten whole gets a new number."""

    def __init__(self, array: int, read_only: str | None = None) -> None:
        self.array = array
        self.read_only = read_only  # why, if it is


class Traced(NDArrayOperatorsMixin):
    recorded: ClassVar[dict[Any, Callable[..., Any]]] = {}  # NumPy's functions; `functions` fills it in
    stands_in = True
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self,
        tape: Tape,
        storage: Storage,
        view: View,
        part: int | None = None,
        scalar: bool = False,
        repeats: bool = False,
    ) -> None:
        vars(self).update(tape=tape, _storage=storage, _view=view, _part=part, _scalar=scalar, _repeats=repeats)

    tape: Tape
    _storage: Storage
    _view: View
    _part: int | None  # for a view of a complex array's real or imaginary part
    _scalar: bool  # it stands for a NumPy scalar, which can't be changed
    _repeats: bool  # it comes from a view that shows elements more than once, which NumPy makes read-only

    @staticmethod
    def blank(tape: Tape, shape: Shape, dtype: DType, scalar: bool = False) -> "Traced":
        view = tape.temporary(shape, dtype)
        return Traced(tape, Storage(view.array), view, scalar=scalar and not shape)

    @staticmethod
    def new(tape: Tape, shape: Shape, value: Expr, scalar: bool = False) -> "Traced":
        result = Traced.blank(tape, shape, value.dtype, scalar)
        tape.record(Operation(result.view, value))
        return result

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` answers as it does when the body runs."""
        return self.dtype.type if self._scalar else np.ndarray

    @property
    def view(self) -> View:
        return self._view._replace(array=self._storage.array)

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def dtype(self) -> DType:
        dtype = self.tape.arrays[self._storage.array].dtype
        return dtype if self._part is None else part_dtypes(dtype)[0]

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    def __len__(self) -> int:
        return len(hollow(self.shape))

    def __iter__(self) -> Iterator["Traced"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    def viewed(self, view: View, repeats: bool = False) -> "Traced":
        return Traced(self.tape, self._storage, view, self._part, repeats=repeats or self._repeats)

    def read(self, shape: Shape) -> Expr:
        element = self.tape.element(self.view.broadcast(shape))
        return element if self._part is None else parts(element)[self._part]

    def write(self, value: Expr) -> None:
        """`value` has this array's shape and dtype."""
        tape, view = self.tape, self.view
        if self._storage.read_only:
            tape.refuse(self._storage.read_only)
        if self._repeats:
            raise ValueError("assignment destination is read-only")
        if self._part is not None:
            old = tape.element(view)
            value = join(old.dtype, [value if k == self._part else part for k, part in enumerate(parts(old))])
        if view.array < 0 and tape.is_whole(view):
            view = tape.temporary(view.shape, value.dtype)
            self._storage.array = view.array
        tape.record(Operation(view, value))

    # Views and copies

    def __getitem__(self, key: Any) -> "Traced":
        key = self._basic(key)
        result = self.viewed(self.view.index_by(key))
        return result if result.shape or ... in key else result.copy(scalar=True)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._scalar:
            raise TypeError(f"'numpy.{self.dtype}' object does not support item assignment")
        if type(key) is Traced and key.dtype == BOOL and not shape_of(self.tape, value):
            self._fill_where(key, value)
            return
        target = self.viewed(self.view.index_by(self._basic(key)))
        while type(value) is Traced and value.ndim > target.ndim and value.shape[0] == 1:
            value = value[0]
        np.broadcast_to(hollow(shape_of(self.tape, value)), target.shape)
        target.write(operand(self.tape, value, target.dtype, target.shape))

    def _fill_where(self, mask: "Traced", value: Any) -> None:
        """`x[x < 0] = 0`"""
        if mask.shape != self.shape[: mask.ndim]:
            raise IndexError(f"a boolean index of shape {mask.shape} doesn't match an array of shape {self.shape}")
        chosen = mask[(..., *[None] * (self.ndim - mask.ndim))].read(self.shape)
        self.write(select(chosen, operand(self.tape, value, self.dtype, self.shape), self.read(self.shape)))

    def _basic(self, key: Any) -> tuple[Any, ...]:
        key = concrete(key if type(key) is tuple else (key,))
        for part in key:
            if type(part) is Traced and part.dtype == BOOL:
                self.tape.refuse(
                    "a mask selects by values; write np.where(mask, a, b), x[mask] = number, "
                    "or np.copyto(x, a, where=mask)"
                )
            basic = part is None or part is ... or isinstance(part, slice | int | np.integer)
            if not basic or type(part) in (Traced, bool):
                self.tape.refuse(f"fancy indexing isn't supported; use integers and slices, or {USE_A_KERNEL}")
        hollow(self.shape)[key]
        return tuple(int(part) if isinstance(part, np.integer) else part for part in key)

    def transpose(self, *axes: Any) -> "Traced":
        return self.reordered(np.ndarray.transpose, *axes)

    def reordered(self, function: Callable[..., Any], *args: Any, **options: Any) -> "Traced":
        """Has NumPy reorder an array whose strides are its axes' numbers."""
        numbered = np.lib.stride_tricks.as_strided(hollow(()), self.shape, range(self.ndim))
        return self.viewed(self.view.transpose(function(numbered, *concrete(args), **options).strides))

    def reshape(self, *shape: Any, order: str = "C") -> "Traced":
        if order != "C":
            self.tape.refuse(f"order={order!r} isn't supported; reshape .T in C order")
        shape = hollow(self.shape).reshape(*concrete(shape)).shape
        view = self.view.reshape(shape, dense_strides(self.tape.arrays[self._storage.array].shape))
        if view is not None and view.flat:
            self.tape.flattened.setdefault(view.array, len(self.tape.operations))
        return self.copy().reshape(shape) if view is None else self.viewed(view)

    def ravel(self, order: str = "C") -> "Traced":
        """Unlike `reshape`, it copies unless the elements lie side by side. For an argument, that is yet to be seen."""
        result = self.reshape(-1, order=order)
        array = result._storage.array
        if result.size < 2:
            return result
        if self._part is not None or result.view.place(dense_strides(self.tape.arrays[array].shape))[1] != (1,):
            return result.copy()
        if array < 0:
            return result
        self.tape.flattened.setdefault(array, len(self.tape.operations))
        return result.viewed(result.view._replace(flat=True))

    def flatten(self) -> "Traced":
        return self.copy().reshape(-1)

    def copy(self, order: str = "C", *, scalar: bool = False) -> "Traced":
        return Traced.new(self.tape, self.shape, self.read(self.shape), scalar or self._scalar)

    def __copy__(self) -> "Traced":
        return self.copy()

    def __deepcopy__(self, memo: Any) -> "Traced":
        return self.copy()

    def astype(self, dtype: Any, *, casting: Any = "unsafe", copy: bool = True) -> "Traced":
        dtype = supported(self.tape, dtype)
        if casting != "unsafe":
            np.empty(0, self.dtype).astype(dtype, casting=casting)
        if dtype == self.dtype and not copy:
            return self
        return Traced.new(self.tape, self.shape, cast(self.read(self.shape), dtype), self._scalar)

    def fill(self, value: Any) -> None:
        self[...] = value

    @property
    def real(self) -> "Traced":
        return (
            Traced(self.tape, self._storage, self._view, 0, self._scalar, self._repeats)
            if self.dtype.kind == "c"
            else self
        )

    @property
    def imag(self) -> "Traced":
        if self.dtype.kind == "c":
            return Traced(self.tape, self._storage, self._view, 1, self._scalar, self._repeats)
        zeros = Traced.new(self.tape, self.shape, constant(0, self.dtype), self._scalar)
        zeros._storage.read_only = "a real array has no imaginary part to set"
        return zeros

    def conj(self) -> "Traced":
        return np.conjugate(self) if self.dtype.kind == "c" else self  # type: ignore[return-value]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("real", "imag"):
            self.tape.refuse(f"an array's .{name} can't be set in a step; use reshape or astype")
        getattr(self, name)[...] = value

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS.split():
            return self.conj if name == "conjugate" else partial(getattr(np, name), self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        self.tape.refuse(f".{name} isn't supported; {USE_A_KERNEL}")

    # What needs the values

    def __bool__(self) -> NoReturn:
        self.tape.refuse(
            f"{_NO_VALUE}, so they can't decide an if, while, and, or, min or max; "
            "use np.where, & and |, np.minimum and np.maximum, or write the loop with @tg.kernel" + self._if_a_total()
        )

    def __float__(self) -> NoReturn:
        self.tape.refuse(
            f"{_NO_VALUE}, so they can't be Python numbers; use NumPy's functions and .astype(dtype)"
            + self._if_a_total()
        )

    __int__ = __index__ = __complex__ = __round__ = __float__

    def _if_a_total(self) -> str:
        is_total = self._storage.array >= 0 and not self.tape.arrays[self._storage.array].shape
        return ". To take a 0-d argument as a number, annotate it float or int" * is_total

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.tape.refuse(
            f"{_NO_VALUE}, so they can't go into an ordinary array; leave out np.asarray, convert with .astype(dtype), "
            "and make new arrays with np.zeros_like(x, shape=...)"
        )

    def __contains__(self, value: Any) -> NoReturn:
        self.tape.refuse(f"{_NO_VALUE}; write (x == value).any()")

    # Arithmetic

    def __pow__(self, exponent: Any) -> Any:
        """NumPy's operator takes short cuts, which for booleans change the dtype."""
        squares = self.dtype == BOOL and not self._scalar and isinstance(exponent, int) and concrete(exponent) == 2
        return np.square(self) if squares and (hollow((1,)) ** 2).itemsize == 1 else np.power(self, exponent)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function not in self.recorded:
            self.tape.refuse(f"{function.__module__}.{function.__name__} isn't supported; {USE_A_KERNEL}")
        return self.recorded[function](self.tape, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        tape = self.tape
        if method == "reduce" and ufunc in FOLDING:
            return self.recorded[ufunc](tape, *inputs, **{"axis": 0, **options, "out": options.get("out", [None])[0]})
        if method == "__call__" and ufunc is np.matmul and set(options) <= {"out"}:
            return self.recorded[ufunc](tape, *inputs, *options.get("out", ()))
        if method == "outer" and ufuncs.knows(ufunc) and type(inputs[0]) is Traced:
            inputs = inputs[0][(..., *[None] * len(shape_of(tape, inputs[1])))], inputs[1]
        elif method != "__call__" or not ufuncs.knows(ufunc):
            name = ufunc.__name__ + f".{method}" * (method != "__call__")
            tape.refuse(f"the ufunc {name} isn't supported; {USE_A_KERNEL}")
        return _call_ufunc(tape, ufunc, inputs, **options)


def _in_place(name: str) -> Callable[..., Any]:
    """`total += x` makes a new scalar, and leaves other names for the old one alone."""
    update = getattr(NDArrayOperatorsMixin, name)
    return lambda self, other: NotImplemented if self._scalar else update(self, other)


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift":
    setattr(Traced, f"__i{_name}__", _in_place(f"__i{_name}__"))


def supported(tape: Tape, dtype: Any) -> DType:
    result: DType = np.dtype(dtype)
    if not (ufuncs.is_supported(result) and result.isnative):
        tape.refuse(
            f"{result} isn't supported; a step takes booleans, integers, and floats and complex numbers to 64 bits"
        )
    return result


def shape_of(tape: Tape, value: Any) -> Shape:
    if type(value) is Traced:
        if value.tape is not tape:
            tape.refuse("this array was kept from another call of a step; pass it as an argument")
        return value.shape
    if isinstance(value, NUMBERS) or (type(value) is np.ndarray and not value.ndim):
        return ()
    if isinstance(value, np.ndarray | list | tuple):
        tape.refuse(
            "an array or list that isn't an argument can't go to a device; pass it to the step as an array, "
            "or make it with np.zeros_like(x, shape=...)"
        )
    tape.refuse(f"expected an array or a number, not {type(value).__name__}")


def type_of(value: Any) -> Any:
    """A dtype, or the type of a Python number, which adapts to the array beside it."""
    value = sample_of(value)
    if hasattr(value, "dtype"):
        return value.dtype
    return (
        BOOL
        if type(value) is bool
        else type(value)
        if type(value) in (int, float, complex)
        else np.asarray(value).dtype
    )


def operand(tape: Tape, value: Any, dtype: DType, shape: Shape) -> Expr:
    """Only numbers that are written in the code become part of the kernel. Any other may come from a shape."""
    if type(value) is Traced:
        return cast(value.read(shape), dtype)
    if type(value) is np.ndarray:
        value = value[()]
    literal = constant(sample_of(value), dtype)  # raises as NumPy does, for a number that doesn't fit
    frame = users_frame()
    if frame is not None and any(value is each for each in frame.f_code.co_consts):
        return literal
    return number(formula_of(value), dtype)


def _call_ufunc(
    tape: Tape,
    ufunc: np.ufunc,
    inputs: Sequence[Any],
    out: Sequence[Any] = (),
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    **others: Any,
) -> Any:
    if others:
        tape.refuse(f"{next(iter(others))}= isn't supported in a ufunc; leave it out")
    outs = list(out or [None] * ufunc.nout)
    given = [target for target in outs if target is not None]
    if any(type(target) is not Traced for target in given):
        tape.refuse("an ordinary array can't hold a step's result; make it with np.zeros_like(x, shape=...)")
    shape = np.broadcast_shapes(*(shape_of(tape, value) for value in (*inputs, *given, where)))
    for target in given:
        if target.shape != shape:
            raise ValueError(f"non-broadcastable output operand with shape {target.shape} doesn't match {shape}")
    if where is not True and len(given) < ufunc.nout:
        tape.refuse("where= without out= leaves elements undefined; use np.where")
    types = [type_of(value) for value in inputs]
    if dtype is None and not any(isinstance(kind, np.dtype) for kind in types):
        types = list(map(np.dtype, types))
    wanted: Any = {} if dtype is None else {"signature": (*[None] * ufunc.nin, *[np.dtype(dtype)] * ufunc.nout)}
    targets = [None if target is None else target.dtype for target in outs]
    loop = [supported(tape, each) for each in ufunc.resolve_dtypes((*types, *targets), casting=casting, **wanted)]
    values = _special_case(tape, ufunc, inputs, loop, shape) or ufuncs.apply(
        ufunc, [operand(tape, value, kind, shape) for value, kind in zip(inputs, loop, strict=False)], loop[ufunc.nin :]
    )
    results = [Traced.new(tape, shape, value, scalar=True) for value in values]
    for result, target in zip(results, outs, strict=True):
        if target is not None:
            value = cast(result.read(shape), target.dtype)
            target.write(
                value if where is True else select(operand(tape, where, BOOL, shape), value, target.read(shape))
            )
    results = [result if target is None else target for result, target in zip(results, outs, strict=True)]
    return results[0] if ufunc.nout == 1 else tuple(results)


def _special_case(
    tape: Tape, ufunc: np.ufunc, inputs: Sequence[Any], loop: Sequence[DType], shape: Shape
) -> list[Expr]:
    if ufunc in ufuncs.COMPARING and loop[0].kind in "iu":  # a Python integer needn't fit the array's dtype
        return [ufuncs.compute(ufunc, *(_compared(tape, value, loop[0], shape) for value in inputs))]
    if ufunc in (np.power, np.float_power) and type(inputs[1]) is not Traced and np.isrealobj(sample_of(inputs[1])):
        exponent = concrete(inputs[1])
        if loop[0].kind in "iu" and exponent < 0 and math.prod(shape):
            raise ValueError("Integers to negative integer powers are not allowed.")
        constant(exponent, loop[1])
        if (power := ufuncs.constant_power(operand(tape, inputs[0], loop[0], shape), float(exponent))) is not None:
            return [power]
    return []


def _compared(tape: Tape, value: Any, dtype: DType, shape: Shape) -> Expr:
    if type_of(value) is not int:
        return operand(tape, value, type_of(value), shape)
    fitting = (each for each in (dtype, I64, U64) if concrete(derive(partial(_fits, each), value)))
    return operand(tape, value, next(fitting, F64), shape)


def _fits(dtype: DType, value: int) -> bool:
    return bool(np.iinfo(dtype).min <= value <= np.iinfo(dtype).max)


def fold(x: Traced, ufunc: np.ufunc, axis: Any, dtype: DType, keepdims: bool) -> Traced:
    tape = x.tape
    axes = tuple(sorted(normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)))
    kept = tuple(1 if index in axes else length for index, length in enumerate(x.shape))
    if kept == x.shape:
        result = x.astype(dtype)
    elif x.size:
        result = Traced.blank(tape, kept, dtype)
        tape.record(Operation(result.view.broadcast(x.shape), cast(x.read(x.shape), dtype), ufunc, axes))
    else:
        ufunc.reduce(hollow(x.shape), axes)  # a maximum of nothing raises
        result = Traced.new(tape, kept, constant(ufunc.identity or 0, dtype))
    if not keepdims:
        result = result.reshape([length for index, length in enumerate(x.shape) if index not in axes])
    return result if result.shape else result.copy(scalar=True)
