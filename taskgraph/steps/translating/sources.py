"""Finding a function's syntax tree, and what its free names mean."""

import ast
import builtins
import copy
import dis
import inspect
import textwrap
from collections.abc import Callable, Container, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from taskgraph.steps.refusals import StepError

_ARITHMETIC = ("BINARY_OP", "COMPARE_OP", "LOAD_CONST", "LOAD_SMALL_INT")


class Definition(NamedTuple):
    function: FunctionType
    tree: ast.FunctionDef  # with the line numbers of its file

    @property
    def file(self) -> str:
        return self.function.__code__.co_filename

    @property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)

    def is_local(self, name: str) -> bool:
        return name in self.function.__code__.co_varnames

    def free(self, name: str) -> Any:
        """Raises `KeyError`, or `ValueError` for a closure's variable that isn't set yet."""
        function: Any = self.function
        if name in function.__code__.co_freevars:
            return (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents
        return function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]


def definition_of(function: Callable[..., Any]) -> Definition:
    function = getattr(function, "py_func", function)  # under @njit
    name = getattr(function, "__name__", type(function).__name__)
    if not isinstance(function, FunctionType) or name == "<lambda>" or hasattr(function, "__wrapped__"):
        raise StepError(f"{name}: a kernel and its helpers are plain functions, written with def and not wrapped")
    try:
        lines, first = inspect.getsourcelines(function)
    except OSError:
        raise StepError(f"{name}: a kernel is made from source code, so write it in a file or a notebook") from None
    # Under an `if`, since a comment or a string may be indented less than the function is.
    statement = ast.parse("if 1:\n" + textwrap.indent("".join(lines), " ")).body[0]
    assert isinstance(statement, ast.If)
    tree = ast.increment_lineno(statement.body[0], first - 2)
    if not isinstance(tree, ast.FunctionDef) or not _matches(tree, function.__code__):
        raise StepError(f"{name}: its source file has changed since it was imported; import it again")
    return Definition(function, tree)


def _matches(tree: ast.FunctionDef, code: CodeType) -> bool:
    """Compiled by itself, a function looks up names in other ways, so only its numbers and operators are compared."""

    def gist(code: CodeType) -> Any:
        steps = [each for each in dis.get_instructions(code) if each.opname in _ARITHMETIC]
        words = {each.argrepr or repr(each.argval) for each in steps if not isinstance(each.argval, str | CodeType)}
        operators = {each.argrepr for each in steps if each.opname.endswith("_OP")}
        return code.co_name, code.co_argcount, words - {"None"}, operators

    if any(isinstance(each, ast.Assert | ast.Nonlocal) for each in ast.walk(tree)):  # it will be refused for those
        return tree.name == code.co_name
    bare = copy.copy(tree)
    bare.decorator_list, bare.type_params = [], []  # type: ignore[attr-defined,unused-ignore]
    module = compile(ast.Module([bare], []), code.co_filename, "exec", dont_inherit=True)
    return any(type(each) is CodeType and gist(each) == gist(code) for each in module.co_consts)


def assigned_in(statements: Sequence[ast.stmt], arrays: Container[str]) -> list[str]:
    """`total += x` doesn't assign to `total` if that is among `arrays`."""
    nodes = [each for statement in statements for each in ast.walk(statement)]
    updated = [each.target for each in nodes if isinstance(each, ast.AugAssign)]
    names = (each for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
    return list(dict.fromkeys(name.id for name in names if not (name.id in arrays and name in updated)))
