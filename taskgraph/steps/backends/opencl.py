"""Prints a function as an OpenCL C kernel.

A scalar boolean is an `int` of 0 or 1. A vector of booleans is an `int` vector of 0 or -1, as OpenCL's comparisons
give it, and is resized where it meets another type.
"""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from taskgraph.steps.backends.printer import Printer, bare
from taskgraph.steps.scalar.casts import widen
from taskgraph.steps.scalar.expressions import BOOL, COMPARISONS, F32, F64, I32, I64, U32, U64, DType, Expr, node, walk
from taskgraph.steps.statements import (
    AtomicAdd,
    Barrier,
    Fail,
    For,
    Function,
    If,
    Jump,
    Loop,
    Set,
    Statement,
    assignments_in,
    statements_in,
)

_TYPES = {np.dtype(code): name for code, name in (("?", "int"), ("f4", "float"), ("f8", "double"))} | {
    np.dtype(f"{kind}{width}"): "u" * (kind == "u") + name
    for kind in "iu"
    for width, name in ((1, "char"), (2, "short"), (4, "int"), (8, "long"))
}
_SIZES = 8  # in one parameter: a driver pays for each parameter at each launch
_SUFFIXES = {I32: "", U32: "u", I64: "L", U64: "UL", BOOL: ""}

_HELPERS = {
    "gcd": """ulong gcd(ulong a, ulong b) {
    while (b) { const ulong rest = a % b; a = b; b = rest; }
    return a;
}""",
    "integer_power": """ulong integer_power(ulong base, ulong exponent) {
    ulong power = 1;
    for (; exponent; exponent >>= 1, base *= base) if (exponent & 1) power *= base;
    return power;
}""",
}
# OpenCL 1.2 adds only integers atomically. The first guess is zero, since a plain read would be a race.
_FLOAT_ADDER = """void add_{real}(__global {real} *place, {real} value) {{
    {bits} expected, found = 0;
    do {{
        expected = found;
        found = {exchange}((volatile __global {bits} *)place, expected, as_{bits}(as_{real}(expected) + value));
    }} while (found != expected);
}}"""
_ADDERS = {
    F32: _FLOAT_ADDER.format(real="float", bits="uint", exchange="atomic_cmpxchg"),
    F64: _FLOAT_ADDER.format(real="double", bits="ulong", exchange="atom_cmpxchg"),
}


def uses_double(functions: Sequence[Function]) -> bool:
    return any(expr.dtype == F64 for function in functions for expr in function.nodes)


def source(functions: Sequence[Function], for_cpu: bool) -> str:
    atomics = dict.fromkeys(dtype for function in functions for dtype in function.atomics)
    pieces = ["#pragma OPENCL FP_CONTRACT OFF"]  # to round after each operation, as NumPy does
    if uses_double(functions):
        pieces.append("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
    if any(dtype.itemsize == 8 for dtype in atomics):
        pieces.append("#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable")
    # With these, a vector is read or written in one instruction at any address. PoCL's vloadn and vstoren take several.
    loads = (each for function in functions for each in function.leaves("load") if each.lanes > 1 and _is_global(each))
    for kind, size in dict.fromkeys((_type(each.dtype, each.lanes), each.dtype.itemsize) for each in loads):
        pieces.append(f"typedef {kind} any_{kind} __attribute__((aligned({size})));")
    pieces = ["\n".join(pieces), *(_ADDERS[dtype] for dtype in atomics if dtype in _ADDERS)]
    pieces += dict.fromkeys(_HELPERS[expr.value] for function in functions for expr in function.leaves("loop"))
    return "\n\n".join([*pieces, *(_KernelPrinter(function, for_cpu).text() for function in functions)]) + "\n"


def packed_sizes(sizes: Sequence[int]) -> list[bytes]:
    padded = np.array([*sizes, *[0] * (-len(sizes) % _SIZES)], np.int64)
    return [row.tobytes() for row in padded.reshape(-1, _SIZES)]


def _is_global(load: Expr) -> bool:
    return load.value.position is not None


def _type(dtype: DType, lanes: int = 1) -> str:
    return f"{_TYPES[dtype]}{lanes if lanes > 1 else ''}"


def _literal(value: Any) -> str:
    dtype = value.dtype
    if dtype.kind == "f":
        text = str(value).replace("inf", "INFINITY").replace("nan", "NAN")
        if not np.isfinite(value):
            return f"(({_type(dtype)}){text})"
        text += "f" * (dtype == F32)
    elif dtype not in _SUFFIXES:
        return f"(({_type(dtype)}){value})"
    elif dtype.kind == "i" and value == np.iinfo(dtype).min:
        return f"{_type(dtype).upper()}_MIN"
    else:
        text = f"{int(value.item())}{_SUFFIXES[dtype]}"
    return f"({text})" if text.startswith("-") else text


def _spread(expr: Expr, text: str, lanes: int) -> str:
    """`expr` as a vector, if it is a scalar among vectors."""
    if expr.lanes == lanes:
        return text
    return f"(({_type(expr.dtype, lanes)})({'-' * (expr.dtype == BOOL)}({bare(text)})))"


def _mask(text: str, size: int, lanes: int) -> str:
    return text if size == 4 else f"convert_{_type(np.dtype(f'i{size}'), lanes)}({bare(text)})"


def _with_half_loads(expr: Expr) -> Expr | None:
    """Every driver widens halves as it loads them. Its stores are slower than `casts`' own rounding."""
    if expr.op != "widen":
        return None
    (bits,) = expr.args
    if bits.op == "load" and _is_global(bits):
        return node("load", F32, *bits.args, value=bits.value, lanes=bits.lanes)
    return widen(bits)


def _suits_vectoriser(function: Function, for_cpu: bool) -> bool:
    """Whether Intel's compiler for CPUs should run neighbouring work-items as the lanes of a vector.

    It shouldn't where the code has vectors already. Nor where each work-item reads a run of its own, which would become
    gathers, and take three times as long. And it crashes on `a, b = b, a + b` if all work-items share those values.
    """
    if any(expr.lanes > 1 for expr in function.nodes):
        return False
    statements = list(statements_in(function.body))
    pairs = assignments_in(statements)
    pairs += [(each.counter, each.start) for each in statements if isinstance(each, For)]
    varying, count = set(function.leaves("work_item")), -1
    while len(varying) > count:
        count = len(varying)
        varying.update([target for target, value in pairs if not varying.isdisjoint(walk([value]))])
    for each in statements:
        if for_cpu and isinstance(each, For) and each.counter in varying:
            return False
        if isinstance(each, Set) and any(
            x is not y and y in each.targets and y not in varying for x, y in zip(*each, strict=True)
        ):
            return False
    return True


class _KernelPrinter(Printer):
    def __init__(self, function: Function, for_cpu: bool) -> None:
        super().__init__(function)
        self._for_cpu = for_cpu
        self._body = function.rewritten(_with_half_loads).body

    def text(self) -> str:
        function = self.function
        parameters = [
            f"__global {'const ' * (pointer not in function.written)}{_type(pointer.stored)} *{pointer.name}"
            for pointer in function.arguments
        ]
        parameters += [f"long{_SIZES} sizes{index}" for index in range(-(-len(function.sizes) // _SIZES))]
        parameters += [f"{'uchar' if x.dtype == BOOL else _type(x.dtype)} {name}" for x, name in self.numbers.items()]
        parameters += ["__global int *fault", "int fault_offset"] * function.uses_fault_word
        hint = " __attribute__((vec_type_hint(float16)))" * (not _suits_vectoriser(function, self._for_cpu))
        self.line(f"__kernel{hint} void {function.name}(")
        listed = ", ".join(parameter.replace(" ", "\0") for parameter in parameters)
        self.lines += [f"        {line}".replace("\0", " ") for line in textwrap.wrap(listed, 108)]
        self.line(") {")
        with self.indented():
            for index, name in enumerate(function.sizes):
                self.line(f"const long {name} = sizes{index // _SIZES}.s{index % _SIZES:x};")
            for pointer in function.owned:
                length = pointer.length * pointer.width
                self.line(f"{'__local ' * pointer.shared}{_type(pointer.stored)} {pointer.name}[{length}];")
            variables: dict[str, list[str]] = {}
            for variable in function.leaves("variable"):
                variables.setdefault(_type(variable.dtype, variable.lanes), []).append(self.name(variable))
            for kind, names in variables.items():
                self.line(f"{kind} {', '.join(names)};")
            if function.loops_on_data:
                self.line("if (*fault) return;")
        self.block(self._body)
        return "\n".join([*self.lines, "}"])

    def operation(self, expr: Expr, args: list[str]) -> str:
        op, dtype, lanes = expr.op, expr.dtype, expr.lanes
        kind = _type(dtype, lanes)
        match op:
            case "constant":
                return _literal(expr.value)
            case "work_item":
                return f"(long){expr.value[0]}"
            case "load" if dtype != expr.value.stored:
                return (
                    f"vload_half{lanes if lanes > 1 else ''}(0, (__global const half *){expr.value.name} + {args[0]})"
                )
            case "load" if lanes == 1:
                return f"{expr.value.name}[{bare(args[0])}]"
            case "load":
                return (
                    f"(*(__global const any_{kind} *)({expr.value.name} + {args[0]}))"
                    if _is_global(expr)
                    else f"vload{lanes}(0, {expr.value.name} + {args[0]})"
                )
            case "lane":
                return f"(-{args[0]}.s{expr.value:x})" if dtype == BOOL else f"{args[0]}.s{expr.value:x}"
            case "pack":
                return f"({'-' * (dtype == BOOL)}({kind})({', '.join(args)}))"
        args = [_spread(arg, text, lanes) for arg, text in zip(expr.args, args, strict=True)]
        first = expr.args[0].dtype
        match op:
            case "call" | "loop":
                return f"{expr.value}({', '.join(map(bare, args))})"
            case "reinterpret":
                return f"as_{kind}({bare(args[0])})"
            case "convert" if lanes == 1:
                return f"(({kind}){args[0]})"
            case "convert":
                return f"convert_{kind}({'-' + args[0] if first == BOOL else bare(args[0])})"
            case "select" if lanes > 1:
                mask = _mask(args[0], 4 if dtype == BOOL else dtype.itemsize, lanes)
                return f"select({bare(args[2])}, {bare(args[1])}, {bare(mask)})"
            case "select":
                text = f"({args[0]} ? {args[1]} : {args[2]})"
            case "negate":
                text = f"(-{args[0]})"
            case "not":
                text = f"({'!' if dtype == BOOL and lanes == 1 else '~'}{args[0]})"
            case _:
                text = f"({args[0]} {expr.value if op == 'fold' else op.replace('//', '/')} {args[1]})"
        if lanes > 1:
            return f"convert_{kind}{text}" if op in COMPARISONS and first.itemsize != 4 else text
        return f"(({kind}){text})" if dtype.kind in "iu" and dtype.itemsize < 4 else text  # C widens these to int

    def define(self, name: str, expr: Expr, text: str) -> None:
        self.line(f"const {_type(expr.dtype, expr.lanes)} {name} = {text};")

    def put(self, target: Expr, place: str, value: Expr, text: str) -> None:
        text = bare(_spread(value, text, target.lanes)) if value.lanes < target.lanes else text
        if target.op != "load":
            self.line(f"{place} = {text};")
        elif target.lanes == 1:
            self.line(f"{target.value.name}[{place}] = {text};")
        elif _is_global(target):
            self.line(
                f"*(__global any_{_type(target.dtype, target.lanes)} *)({target.value.name} + ({place})) = {text};"
            )
        else:
            self.line(f"vstore{target.lanes}({text}, 0, {target.value.name} + ({place}));")

    def control(self, statement: Statement) -> None:
        match statement:
            case For(counter, start, stop, body, step):
                first, last = self.texts([start, stop])
                name, compare = self.name(counter), "<" if step > 0 else ">"
                self._braces(f"for ({name} = {bare(first)}; {name} {compare} {last}; {name} += {step})", body)
            case Loop(body):
                self._braces("for (;;)", body)
            case If(condition, then, otherwise, rare):
                test = bare(self.texts([condition])[0])
                self._braces(f"if (__builtin_expect({test}, 0))" if rare and self._for_cpu else f"if ({test})", then)
                if otherwise:
                    self.lines.pop()
                    self._braces("} else", otherwise)
            case AtomicAdd(target, value):
                index, term = self.texts([target.args[0], value])
                dtype = target.dtype
                add = (
                    f"add_{_type(dtype)}" if dtype.kind == "f" else "atomic_add" if dtype.itemsize == 4 else "atom_add"
                )
                self.line(f"{add}({target.value.name} + {index}, {bare(term)});")
            case Jump(keyword):
                self.line(f"{keyword};")
            case Fail(code):
                self.line(f"atomic_cmpxchg(fault, 0, fault_offset + {code});")  # a later fault may be this one's effect
                self.line("return;")
            case Barrier():
                self.line("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")

    def _braces(self, head: str, body: Sequence[Statement]) -> None:
        self.line(f"{head} {{")
        self.block(body)
        self.line("}")
