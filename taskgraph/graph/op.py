"""Operators: one function, several implementations.

The Python body is the reference. A call is checked in two steps, the same wherever it runs: `arrange` puts the
arguments in order when a task is added, and `bind` checks the values and allocates the outputs when it is ready.
Neither reads an array's contents, which may be on a device, except for a 0-d array that is passed as a number.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from taskgraph.access import Access
from taskgraph.callables import defers_its_body, layers, signature
from taskgraph.device import Parameter, unaliased
from taskgraph.errors import GraphError
from taskgraph.graph import subclasses
from taskgraph.graph.libraries import array_of, for_operator
from taskgraph.graph.outputs import Outline, layouts
from taskgraph.graph.parameters import In, InOut, Out, interpret

__all__ = ["In", "InOut", "Op", "Out", "defined", "op"]

_REQUIRED = inspect.Parameter.empty
_registering = threading.Lock()

defined: "weakref.WeakValueDictionary[str, Op]" = weakref.WeakValueDictionary()  # the newest of each name


class Op:
    """What `@op` makes of a function. Calling it runs the reference now, and returns what it wrote."""

    __name__: str
    __qualname__: str
    step: Any = None  # what generates its kernels from its body, if anything does
    plain: Callable[..., Any] | None = None  # if it stands for a NumPy function: the call to make on the CPU
    gives_scalars = False  # like that function, it gives a NumPy scalar in place of a 0-d array

    def __init__(
        self, function: Callable[..., Any], out: Callable[..., Any] | None = None, listed: bool = True
    ) -> None:
        if not callable(function):
            raise TypeError(f"@op takes a function, not {type(function).__name__}")
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.__name__ = self.__qualname__ = self.name
        functools.update_wrapper(self, function, updated=())
        self.builtin = str(self.__module__).startswith("taskgraph.ops.")
        self.revision = 0  # counts changes of code, so that a cached choice of kernel can tell that it is stale
        self._implementations: dict[str, tuple[Any, ...]] = {}
        self._rule = out

        declared = list(signature(function).parameters.values())
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in declared):
            raise TypeError(f"{self.name}: an operator has a fixed list of parameters, without *args or **kwargs")
        meanings = [interpret(p.annotation, function) for p in declared]
        self.accesses: tuple[Access | None, ...] = tuple(access for access, _ in meanings)
        self.parameters = tuple(Parameter(p.name, access) for p, access in zip(declared, self.accesses, strict=True))
        self.reference = _by_position(self._finishing(function), declared)

        self._outputs = self._positions(Access.WRITE)
        self._inputs = self._positions(Access.READ, Access.UPDATE)
        self._written = self._positions(Access.WRITE, Access.UPDATE)
        self._shown_to_rule = self._positions(Access.READ, Access.UPDATE, None)
        self.converters = tuple((i, meanings[i][1]) for i in self._positions(None))
        self.number_positions = tuple(i for i, convert in self.converters if convert not in (None, np.dtype))
        self.value_positions = self._outputs or self._written
        self._defaults = [p.default for p in declared]
        for position in self._outputs:
            self._defaults[position] = _REQUIRED if out is None else None
        if out is not None and not callable(out):
            raise TypeError(f"{self.name}: out= takes a function of the operator's inputs, not {type(out).__name__}")
        if out is not None and not self._outputs:
            raise TypeError(f"{self.name}: out= describes outputs, but no parameter is annotated tg.Out")
        if listed:
            defined[self.name] = self

    def _positions(self, *accesses: Access | None) -> tuple[int, ...]:
        return tuple(i for i, access in enumerate(self.accesses) if access in accesses)

    def _finishing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Refuses a function that would return before its body has run, and so leave the outputs unwritten."""
        problem = f"{self.name}: an operator is a plain function; one with `async` or `yield` would never run its body"
        if defers_its_body(function):
            raise TypeError(problem)
        if not any(map(defers_its_body, layers(function))):
            return function

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> None:
            """Only the result tells whether the wrapper of such a function runs it to its end."""
            result = function(*args, **kwargs)
            if isinstance(result, Coroutine):
                result.close()
            if isinstance(result, Awaitable | Iterator | AsyncIterator):
                raise TypeError(problem)

        return checked

    def register(self, kind: str, implementation: Any) -> None:
        """Adds an implementation for a kind of device. The newest one that fits a call's arguments runs it."""
        if not isinstance(kind, str) or not kind or ":" in kind:
            raise ValueError(f'{self.name}: register takes a kind of device, such as "gpu", not {kind!r}')
        if kind == "cpu" and not callable(implementation):
            raise TypeError(f'{self.name}: a "cpu" implementation is a function, not {type(implementation).__name__}')
        if implementation is None or isinstance(implementation, str | bytes):
            raise TypeError(
                f"{self.name}: an implementation is a function or a kernel, such as opencl.Kernel(source), "
                f"not {type(implementation).__name__}"
            )
        if callable(implementation):
            implementation = self._finishing(implementation)
        with _registering:
            self._implementations[kind] = (implementation, *self.implementations(kind))
            self.revision += 1

    def implementations(self, kind: str) -> Sequence[Any]:
        """What was registered for a kind of device, newest first."""
        return self._implementations.get(kind, ())

    @property
    def kinds(self) -> Sequence[str]:
        """The kinds of device that something was registered for."""
        return tuple(self._implementations)

    def arrange(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Sequence[Any]:
        """Every argument by position, with defaults filled in and None for an output left off. Looks at no value."""
        count = len(self._defaults)
        if len(args) == count and not kwargs:
            return args
        if len(args) > count:
            raise GraphError(f"{self._signature()} takes {count} arguments, not {len(args)}")
        arguments = [*args, *self._defaults[len(args) :]]
        if kwargs:
            names = [parameter.name for parameter in self.parameters]
            for name, value in kwargs.items():
                if name not in names:
                    raise GraphError(f"{self._signature()} has no parameter {name!r}")
                if names.index(name) < len(args):
                    raise GraphError(f"{self._signature()} got {name!r} twice")
                arguments[names.index(name)] = value
        for position in range(len(args), count):
            if arguments[position] is _REQUIRED:
                raise GraphError(self._missing(position))
        return tuple(arguments)

    def converted(self, arguments: Sequence[Any]) -> list[Any]:
        """Checks and converts arranged values."""
        bound = list(arguments)
        for position in self._inputs:
            if not isinstance(bound[position], ndarray):
                bound[position] = self._as_array(position, arguments)
        for position, convert in self.converters:
            if isinstance(bound[position], ndarray):
                bound[position] = self._as_number(position, bound[position])
            if convert is not None:
                try:
                    bound[position] = convert(bound[position])
                except (TypeError, OverflowError) as error:
                    raise type(error)(f"{self._label(position)}: {error}") from None
        for position in self._written:
            array = bound[position]
            if array is None:
                if self._rule is None:
                    raise GraphError(self._missing(position))
                continue
            if not isinstance(array, ndarray):
                bound[position] = array = self._viewed(position, array)
            if not array.flags.writeable:
                raise GraphError(f"{self._label(position)} is written, but the array is read-only")
        return bound

    def bind(self, arguments: Sequence[Any], checked: bool = True) -> tuple[list[Any], Any]:
        """Converts arranged values, and allocates outputs left off. Returns them, and the call's value.

        If `checked`, a step also refuses what its generated code couldn't do.
        """
        results = bound = self.converted(arguments)
        self.fit_outputs(bound, np.empty)
        if self.step is not None and checked and not self.builtin:
            self.step.check(bound)
        for position in self._inputs:
            if type(bound[position]) is not ndarray and isinstance(bound[position], ndarray):
                results = self._outputs_of_subclasses(arguments, bound)
                break
        positions = self.value_positions
        if len(positions) == 1:
            return bound, results[positions[0]]
        return bound, tuple(results[i] for i in positions) or None

    def _outputs_of_subclasses(self, arguments: Sequence[Any], bound: list[Any]) -> list[Any]:
        """Gives the outputs that were left off the inputs' class. Returns `bound` as the caller is to see it."""
        inputs = {
            self._label(position): bound[position] for position in self._inputs if isinstance(bound[position], ndarray)
        }
        results = list(bound)
        for position in self._outputs:
            if arguments[position] is None:
                bound[position], results[position] = subclasses.new_output(inputs, bound[position], self.builtin)
        return results

    def fit_outputs(self, bound: list[Any], empty: Callable[..., Any]) -> None:
        """Checks the outputs against `out=`, and makes those left off with `empty(shape, dtype)`."""
        if (rule := self._rule) is None:
            return
        shown = []
        for position in self._shown_to_rule:
            value = bound[position]
            shown.append(Outline(value.shape, value.dtype) if isinstance(value, ndarray) else value)
        try:
            wanted = layouts(rule(*shown), len(self._outputs))
        except Exception as error:
            error.add_note(f"while working out the output of {self.name}({', '.join(map(repr, shown))})")
            raise
        for index, position in enumerate(self._outputs):
            shape, dtype = wanted[index]
            array = bound[position]
            if array is None:
                bound[position] = empty(shape, dtype)
            elif array.shape != shape:
                raise ValueError(f"{self._label(position)} must have shape {shape}, not {array.shape}")
            elif array.dtype != dtype:
                raise TypeError(f"{self._label(position)} must have dtype {dtype}, not {array.dtype}")

    def _as_array(self, position: int, arguments: Sequence[Any]) -> Any:
        """A number that is only read counts as a 0-d array. As in NumPy, a Python number adopts the others' dtype."""
        value = arguments[position]
        if self.accesses[position] is Access.READ:
            if self.step is not None and not self.builtin:  # its body sees a number as the number that it is
                view = None if self.plain else for_operator(value, self._label(position))
                return value if view is None else view
            if isinstance(value, np.number | np.bool_):
                return np.asarray(value)
            if isinstance(value, int | float | complex):
                others = [x if (view := array_of(x := arguments[i])) is None else view for i in self._inputs]
                dtypes = [x.dtype for x in others if isinstance(x, ndarray | np.generic) and x.dtype.kind in "biufc"]
                return np.asarray(value, np.result_type(value, *dtypes))
        return self._viewed(position, value)

    def _viewed(self, position: int, value: Any) -> NDArray[Any]:
        """Another library's array is used in place, through a NumPy view."""
        view = for_operator(value, self._label(position))
        if view is None:
            raise self._not_an_array(position, value)
        return view

    def _as_number(self, position: int, array: NDArray[Any]) -> Any:
        if array.ndim or position not in self.number_positions:
            raise TypeError(f"{self._label(position)} got an array, but isn't annotated tg.In, tg.Out or tg.InOut")
        return array[()]

    def _not_an_array(self, position: int, value: Any) -> TypeError:
        return TypeError(f"{self._label(position)} must be a NumPy array, not {type(value).__name__}")

    def _missing(self, position: int) -> str:
        hint = ": pass an array, or give @op an out= rule" if position in self._outputs else ""
        return f"{self._signature()} is missing {self.parameters[position].name!r}{hint}"

    def _label(self, position: int) -> str:
        return f"{self.name}: {self.parameters[position].name!r}"

    def _signature(self) -> str:
        return f"{self.name}({', '.join(parameter.name for parameter in self.parameters)})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.step is not None:
            return self.step.call(self, self.arrange(args, kwargs))
        arguments, value = self.bind(self.arrange(args, kwargs))
        self.reference(*unaliased(self, arguments))
        return value

    def source(self, kind: str, /, *args: Any, **kwargs: Any) -> str:
        """The generated code for these arguments: OpenCL C for "gpu", and Python for numba for any other kind."""
        if self.step is None:
            raise TypeError(f"{self.name} has no generated code; only an operator made by @tg.fuse or @tg.kernel has")
        self.refresh()
        return str(self.step.source(kind, self.bind(self.arrange(args, kwargs))[0]))

    def refresh(self) -> object:
        """Has a step notice changes to its globals. Returns an object that stays the same until there is one."""
        return self.step.version() if self.step is not None and not self.builtin else None

    def __reduce__(self) -> str:
        """By name, like a function."""
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<op {self._signature()}>"


def _by_position(function: Callable[..., Any], declared: Sequence[inspect.Parameter]) -> Callable[..., Any]:
    keywords = [p.name for p in declared if p.kind is p.KEYWORD_ONLY]
    if not keywords:
        return function
    split = len(declared) - len(keywords)
    return lambda *values: function(*values[:split], **dict(zip(keywords, values[split:], strict=True)))


@overload
def op(function: Callable[..., Any], /, *, out: Callable[..., Any] | None = None) -> Op: ...
@overload
def op(*, out: Callable[..., Any] | None = None) -> Callable[[Callable[..., Any]], Op]: ...
def op(function: Callable[..., Any] | None = None, /, *, out: Callable[..., Any] | None = None) -> Any:
    """Makes an operator of a function whose arrays are annotated `In`, `Out` or `InOut`.

    `out` lets callers leave the outputs off. It takes the other arguments, with only `.shape` and `.dtype` for arrays,
    and returns one of those arrays or `(shape, dtype)`; for outputs that differ, a tuple of these.
    """
    return functools.partial(Op, out=out) if function is None else Op(function, out)
