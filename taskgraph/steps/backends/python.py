"""Prints a function as Python for numba.

It takes the `id` of each array, one array of sizes, and its numbers, and returns 0 or the code of a `Fail`. Numba
widens small integers in every operation, so each result is converted back; LLVM then undoes the widening.
"""

from collections.abc import Sequence

import numpy as np

from taskgraph.steps.backends.printer import Printer, bare
from taskgraph.steps.scalar.expressions import BOOL, F64, I64, DType, Expr
from taskgraph.steps.statements import Fail, For, Function, If, Jump, Loop, Statement

_HEADER = "import math\n\nimport numpy as np\n\nfrom taskgraph.steps.backends import intrinsics as ll\n\n\n"
_CALLS = {
    **{f"a{name}": f"np.arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **{name: f"math.{name}" for name in ("erf", "erfc", "ldexp", "lgamma")},
    **{name: f"ll.{name}" for name in ("cbrt", "fma", "tgamma")},
    "pow": "np.power",
}


def source(function: Function) -> str:
    return _HEADER + _FunctionPrinter(function).text()


def _type(dtype: DType) -> str:
    return "np.bool_" if dtype == BOOL else f"np.{dtype.name}"


def _literal(value: np.generic) -> str:
    text = repr(value.item()).replace("inf", "np.inf").replace("nan", "np.nan")
    if value.dtype in (BOOL, I64, F64):
        return f"({text})" if text.startswith("-") else text
    return f"{_type(value.dtype)}({text})"


class _FunctionPrinter(Printer):
    def text(self) -> str:
        function = self.function
        identities = [f"{pointer.name}_id" for pointer in function.arguments]
        self.line(f"def {function.name}({', '.join([*identities, 'sizes', *self.numbers.values()])}):")
        with self.indented():
            for pointer in function.arguments:
                self.line(f"{pointer.name} = ll.pointer({pointer.name}_id, {_type(pointer.stored)})")
            for pointer in function.owned:
                self.line(f"{pointer.name} = ll.scratch({pointer.length * pointer.width}, {_type(pointer.stored)})")
            for index, name in enumerate(function.sizes):
                self.line(f"{name} = sizes[{index}]")
        self.block(function.body)
        return "\n".join([*self.lines, "    return 0\n"])

    def operation(self, expr: Expr, args: list[str]) -> str:
        dtype, listed = expr.dtype, ", ".join(map(bare, args))
        match expr.op:
            case "constant":
                return _literal(expr.value)
            case "load":
                return f"{expr.value.name}[{listed}]"
            case "call":
                return f"{_CALLS.get(expr.value, f'np.{expr.value}')}({listed})"
            case "loop":
                return f"ll.{expr.value}({listed})"
            case "convert":
                return f"{_type(dtype)}({listed})"
            case "reinterpret":
                return f"ll.reinterpret({listed}, {_type(dtype)})"
            case "select" | "//" | "%" | "fold":
                names = {"//": "quotient", "%": "remainder", "fold": "add" if expr.value == "+" else "multiply"}
                return f"ll.{names.get(expr.op, expr.op)}({listed})"
            case "negate":
                return f"(-{args[0]})"
            case "not":
                text = f"({'not ' if dtype == BOOL else '~'}{args[0]})"
            case _:
                text = f"({args[0]} {expr.op} {args[1]})"
        return f"{_type(dtype)}{text}" if dtype.kind in "iu" and dtype.itemsize < 8 else text

    def define(self, name: str, expr: Expr, text: str) -> None:
        self.line(f"{name} = {text}")

    def put(self, target: Expr, place: str, value: Expr, text: str) -> None:
        self.line(f"{target.value.name}[{place}] = {text}" if target.op == "load" else f"{place} = {text}")

    def control(self, statement: Statement) -> None:
        match statement:
            case For(counter, start, stop, body, step):
                bounds = [*map(bare, self.texts([start, stop])), *[str(step)] * (step != 1)]
                self._suite(f"for {self.name(counter)} in range({', '.join(bounds)})", body)
            case Loop(body):
                self._suite("while True", body)
            case If(condition, then, otherwise):
                self._suite(f"if {bare(self.texts([condition])[0])}", then)
                if otherwise:
                    self._suite("else", otherwise)
            case Jump(keyword):
                self.line(keyword)
            case Fail(code):
                self.line(f"return {code}")
            case _:
                raise AssertionError(f"one thread needs no {statement}")

    def _suite(self, head: str, body: Sequence[Statement]) -> None:
        self.line(f"{head}:")
        before = len(self.lines)
        self.block(body)
        if len(self.lines) == before:
            self.line("    pass")
