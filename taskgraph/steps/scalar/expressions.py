"""The one expression type of both front ends and both backends.

An expression is a node of a graph whose operations mean the same in OpenCL C and in LLVM. All that NumPy defines
beyond them, such as floor division, float16 and complex numbers, is built from these nodes in `ufuncs`, once for every
backend. A complex or float16 value is a `join` of its *parts*: two reals, or the 16 bits. A join is only ever a root,
so the printers never meet one.

Nodes are interned. Equal expressions are the same object, which makes common subexpressions free to find.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

DType: TypeAlias = np.dtype[Any]
Operand: TypeAlias = "Expr | float"

BOOL, U8, U16, U32, U64, I32, I64 = (np.dtype(code) for code in ("?", "u1", "u2", "u4", "u8", "i4", "i8"))
F16, F32, F64 = (np.dtype(code) for code in ("f2", "f4", "f8"))

COMPARISONS = ("<", "<=", "==", "!=")
_interned: "WeakValueDictionary[Hashable, Expr]" = WeakValueDictionary()
_interning = threading.Lock()


class Expr:
    """The operators are the machine's: `+` on signed integers must not overflow, and `//` rounds towards zero.

    A Python number beside an expression takes its dtype. `==` is identity; `eq` and `ne` compare values.
    """

    __slots__ = ("__weakref__", "args", "dtype", "lanes", "op", "value")
    __array_ufunc__ = None

    def __init__(self, op: str, dtype: DType, args: tuple["Expr", ...], value: Any, lanes: int) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.value = value  # a leaf's constant or name, a load's pointer, or the function of a call
        self.lanes = lanes  # more than 1 for a vector

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value yet; use select")

    def __add__(self, other: Operand) -> "Expr":
        return _binary("+", self, other)

    def __radd__(self, other: float) -> "Expr":
        return _binary("+", other, self)

    def __sub__(self, other: Operand) -> "Expr":
        return _binary("-", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return _binary("-", other, self)

    def __mul__(self, other: Operand) -> "Expr":
        return _binary("*", self, other)

    def __rmul__(self, other: float) -> "Expr":
        return _binary("*", other, self)

    def __truediv__(self, other: Operand) -> "Expr":
        return _binary("/", self, other)

    def __rtruediv__(self, other: float) -> "Expr":
        return _binary("/", other, self)

    def __floordiv__(self, other: Operand) -> "Expr":
        return _binary("//", self, other)

    def __mod__(self, other: Operand) -> "Expr":
        return _binary("%", self, other)

    def __and__(self, other: Operand) -> "Expr":
        return _binary("&", self, other)

    def __or__(self, other: Operand) -> "Expr":
        return _binary("|", self, other)

    def __xor__(self, other: Operand) -> "Expr":
        return _binary("^", self, other)

    def __lshift__(self, other: Operand) -> "Expr":
        return _binary("<<", self, other)

    def __rshift__(self, other: Operand) -> "Expr":
        return _binary(">>", self, other)

    def __lt__(self, other: Operand) -> "Expr":
        return _binary("<", self, other)

    def __le__(self, other: Operand) -> "Expr":
        return _binary("<=", self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return _binary("<", other, self)

    def __ge__(self, other: Operand) -> "Expr":
        return _binary("<=", other, self)

    def eq(self, other: Operand) -> "Expr":
        return _binary("==", self, other)

    def ne(self, other: Operand) -> "Expr":
        return _binary("!=", self, other)

    def __neg__(self) -> "Expr":
        return node("negate", self.dtype, self)

    def __invert__(self) -> "Expr":
        return self.args[0] if self.op == "not" else node("not", self.dtype, self)

    def __abs__(self) -> "Expr":
        return call("fabs", self)


def node(op: str, dtype: DType, *args: Expr, value: Any = None, lanes: int = 0) -> Expr:
    lanes = lanes or max([arg.lanes for arg in args], default=1)
    key = op, dtype, args, value.tobytes() if op == "constant" else value, lanes  # bytes tell 0.0 from -0.0
    found = _interned.get(key)
    if found is None:
        with _interning:  # workers trace at the same time, and a node must have no twin
            found = _interned.setdefault(key, Expr(op, dtype, args, value, lanes))
    return found


def _alike(*operands: Operand) -> list[Expr]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    result = [operand if isinstance(operand, Expr) else constant(operand, dtype) for operand in operands]
    assert all(operand.dtype == dtype for operand in result), [operand.dtype for operand in result]
    return result


def _binary(op: str, left: Operand, right: Operand) -> Expr:
    a, b = _alike(left, right)
    if a.dtype.kind in "iu":  # keeps index arithmetic short
        neutral = {"+": 0, "-": 0, "*": 1, "//": 1}.get(op)
        if b.op == "constant" and b.value == neutral:
            return a
        if a.op == "constant" and a.value == neutral and op in "+*":
            return b
    return node(op, BOOL if op in COMPARISONS else a.dtype, a, b)


def part_dtypes(dtype: DType) -> tuple[DType, ...]:
    if dtype.kind == "c":
        return (np.dtype(f"f{dtype.itemsize // 2}"),) * 2
    return (U16,) if dtype == F16 else (dtype,)


def parts(value: Expr) -> tuple[Expr, ...]:
    return value.args if value.op == "join" else (value,)


def join(dtype: DType, pieces: Sequence[Expr]) -> Expr:
    return node("join", dtype, *pieces) if dtype.kind == "c" or dtype == F16 else pieces[0]


def host_parts(value: Any, dtype: DType) -> Any:
    """The parts of a number as an array. Raises what NumPy raises for a number that doesn't fit."""
    with np.errstate(over="ignore"):
        return np.array([value], dtype).view(part_dtypes(dtype)[0])


def constant(value: Any, dtype: DType = I64) -> Expr:
    return join(dtype, [node("constant", part.dtype, value=part) for part in host_parts(value, dtype)])


def leaf(op: str, dtype: DType, source: Hashable, lanes: int = 1) -> Expr:
    """A value from outside the expression. Each part is a node whose value is `(source, its number)`."""
    return join(dtype, [node(op, part, value=(source, k), lanes=lanes) for k, part in enumerate(part_dtypes(dtype))])


def call(function: str, *args: Operand) -> Expr:
    """A function of C's maths library, on float32 or float64."""
    operands = _alike(*args)
    return node("call", operands[0].dtype, *operands, value=function)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    """Both sides are computed."""
    a, b = _alike(then, otherwise)
    if condition.op == "constant":
        return a if condition.value else b
    if condition in (a, b):  # from Python's `and` and `or`. A compiler may make a branch of `?:`
        return condition & a if b is condition else condition | b
    pairs = zip(parts(a), parts(b), strict=True)
    return join(a.dtype, [x if x is y else node("select", x.dtype, condition, x, y) for x, y in pairs])


def convert(value: Expr, dtype: DType) -> Expr:
    """C's conversion. A float must fit the integer type; `casts.cast` allows any."""
    if value.dtype == dtype:
        return value
    if value.op == "constant":
        with np.errstate(all="ignore"):
            return constant(value.value.astype(dtype), dtype)
    lossless = {dtype.kind, value.dtype.kind} <= {"i", "u"} and value.dtype.itemsize >= dtype.itemsize
    if lossless and value.op == "convert" and value.args[0].dtype == dtype:
        return value.args[0]
    return node("convert", dtype, value)


def reinterpret(value: Expr, dtype: DType) -> Expr:
    return node("reinterpret", dtype, value)


def lane(vector: Expr, at: int) -> Expr:
    return vector if vector.lanes == 1 else node("lane", vector.dtype, vector, value=at, lanes=1)


def pack(scalars: Sequence[Expr]) -> Expr:
    """Compilers make a shuffle of one that is packed from lanes. Oclgrind misreads OpenCL's own, such as `.hi`."""
    return scalars[0] if len(scalars) == 1 else node("pack", scalars[0].dtype, *scalars, lanes=len(scalars))


def smaller(a: Operand, b: Operand) -> Expr:
    a, b = _alike(a, b)
    return select(a < b, a, b)


def larger(a: Operand, b: Operand) -> Expr:
    a, b = _alike(a, b)
    return select(a > b, a, b)


def is_nan(x: Expr) -> Expr:
    return x.ne(x)


def is_inf(x: Expr) -> Expr:
    return abs(x).eq(np.inf)


def is_finite(x: Expr) -> Expr:
    return abs(x) < np.inf


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every node once, each after its arguments. A loop, since a long chain of steps would exhaust recursion."""
    order: dict[Expr, None] = {}
    pending = list(roots)[::-1]
    while pending:
        current = pending[-1]
        if missing := [arg for arg in current.args if arg not in order]:
            pending += missing[::-1]
        else:
            order[pending.pop()] = None
    return list(order)


def rewrite(roots: Sequence[Expr], replace: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Rebuilds from the leaves up. `replace` sees each node with its new arguments, and returns None to keep it."""
    new: dict[Expr, Expr] = {}
    for old in walk(roots):
        args = [new[arg] for arg in old.args]
        current = old
        changed = any(a is not b for a, b in zip(args, old.args, strict=True))
        if changed and old.op in ("+", "*"):
            current = _binary(old.op, *args)
        elif changed:
            fixed = old.lanes if old.op in ("load", "lane", "pack") else 0
            current = node(old.op, old.dtype, *args, value=old.value, lanes=fixed)
        replaced = replace(current)
        new[old] = current if replaced is None else replaced
    return [new[root] for root in roots]
