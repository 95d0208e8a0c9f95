"""A step's programs, kept by the arguments that they were made for, and handed to executors."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from taskgraph.device import DeviceArray, DeviceView, Unsupported, unaliased
from taskgraph.device.steps import Fit, Generated, Stage, Target
from taskgraph.graph.op import Op
from taskgraph.graph.outputs import Outline
from taskgraph.steps import programs
from taskgraph.steps.backends import opencl
from taskgraph.steps.fusing.calls import as_list, call_traced, value_of
from taskgraph.steps.numbers import VARYING
from taskgraph.steps.programs import Array, Launch, Layouts, Program
from taskgraph.steps.refusals import StepError
from taskgraph.steps.scalar.expressions import host_parts, part_dtypes
from taskgraph.steps.scalar.ufuncs import is_supported
from taskgraph.steps.statements import Function
from taskgraph.steps.statics import Mutable, key_of
from taskgraph.steps.surroundings import Surroundings

if TYPE_CHECKING:
    from taskgraph.steps.backends.host import HostRunner

ARRAYS = (np.ndarray, DeviceArray, DeviceView, Outline)
_MOST_SIGNATURES = 256
_MOST_VARIANTS = 8  # of one signature, for different values of the numbers that the body looks at


class Step:
    """`translate` makes a program from the body's own arguments, which are the first `count` of the operator's."""

    def __init__(
        self,
        op: Op,
        count: int,
        translate: Callable[[Sequence[Any]], Program],
        body: Callable[..., Any] | None,
    ) -> None:
        self._name, self._parameters, self._count = op.name, op.parameters, count
        self._translate, self._body, self._reference = translate, body, op.reference
        self._written = [position for position, (_, access) in enumerate(op.parameters) if access]
        self._programs: OrderedDict[Hashable, list[Program]] = OrderedDict()
        self.composes = body is not None  # a fused step can be traced inside another; a kernel can't
        self.remake: Callable[[], Op] | None = None  # makes the operator again, in another process
        self._op, self._surroundings, self._version = op, Surroundings(), object()
        self._lock = threading.RLock()

    def version(self) -> object:
        """The same object until something that the body reads, such as a global, changes and the programs go."""
        if self._surroundings.has_changed():
            with self._lock:
                self._programs, self._surroundings, self._version = OrderedDict(), Surroundings(), object()
                self._op.revision += 1
        return self._version

    def program(self, arguments: Sequence[Any]) -> Program:
        try:
            key = tuple(
                [(x.shape, x.dtype) if isinstance(x, ARRAYS) else _argument_key(x) for x in arguments[: self._count]]
            )
        except Mutable:
            key = None  # `_described` says which argument it is
        for program in self._programs.get(key, ()):
            if not program.guards or all(repr(formula(arguments)) == seen for formula, seen in program.guards.items()):
                return program
        self.version()  # so that all the programs are of one version
        described = [self._described(*each) for each in enumerate(arguments[: self._count])]
        program = self._translate(described)
        with self._lock:
            self._surroundings = self._surroundings.including(
                [self._op, *(x for x in described if type(x) is not Array)]
            )
            self._programs[key] = [program, *self._programs.get(key, ())][:_MOST_VARIANTS]
            if len(self._programs) > _MOST_SIGNATURES:
                self._programs.popitem(last=False)
        return program

    def _to_launch(self, arguments: Sequence[Any]) -> Program:
        """Generated code trusts its outputs' sizes, which an `out=` rule or an earlier version may have given."""
        program = self.program(arguments)
        for position, result in enumerate(program.results, self._count):
            if (output := Array(arguments[position].shape, arguments[position].dtype)) != result:
                raise StepError(
                    f"{self._name}: it returns a {result.dtype} array of shape {result.shape}, "
                    f"but its output is a {output.dtype} array of shape {output.shape}"
                )
        return program

    def _described(self, position: int, value: Any) -> Any:
        label = f"{self._name}: {self._parameters[position].name!r}"
        if isinstance(value, (*ARRAYS, np.number)) and not is_supported(value.dtype):
            kinds = "booleans, integers, and floats and complex numbers of up to 64 bits a part"
            raise StepError(f"{label} has dtype {value.dtype}, and a step takes {kinds}")
        if isinstance(value, ARRAYS):
            return Array(value.shape, value.dtype.newbyteorder("="))
        try:
            key_of(value)
        except Mutable as error:
            (culprit,) = error.args
            if hasattr(culprit, "__array__") and culprit is value:
                raise StepError(f"{label} is a {type(value).__name__}; pass a NumPy array") from None
            raise StepError(
                f"{label} {'is' if culprit is value else 'holds'} a {type(culprit).__name__}, which could change "
                "unseen; pass each array as an argument, and settings as numbers, tuples or a frozen dataclass"
            ) from None
        return value

    def call(self, op: Op, arguments: Sequence[Any]) -> Any:
        """What calling the operator does. It runs the body, on stand-ins too if another step is being traced."""
        if any(hasattr(type(value), "stands_in") for value in arguments):
            return call_traced(op, self._body, self._count, arguments)
        outputs = arguments[self._count :]
        if self._body is not None and outputs and all(output is None for output in outputs):  # so nothing is traced
            own = unaliased(op, op.converted(arguments))[: self._count]
            return value_of([_unshared(result, own) for result in as_list(self._body(*own), len(outputs))])
        bound, value = op.bind(arguments, checked=False)
        self._reference(*unaliased(op, bound))
        return value

    def check(self, arguments: Sequence[Any]) -> None:
        for position in self.program(arguments).contiguous:
            name = self._parameters[position].name
            if not arguments[position].flags.c_contiguous:
                raise StepError(
                    f"{self._name}: {name!r} is written and reshaped, but isn't contiguous, so NumPy's reshape may be "
                    "a copy; pass a contiguous array, or index it as it is"
                )

    def check_numbers(self, arguments: Sequence[Any]) -> None:
        """Raises what a launch would as it works out its numbers, such as a ZeroDivisionError."""
        for formula, dtype in self.program(arguments).numbers:
            host_parts(formula(arguments), dtype)

    def statics(self, arguments: Sequence[Any]) -> Hashable:
        others = [x for x in arguments[: self._count] if not isinstance(x, ARRAYS)]
        return (tuple(self.program(arguments).guards.values()), *map(_argument_key, others)) if others else ()

    def for_host(self, arguments: Sequence[Any]) -> "HostRunner":
        runner = self._runner(arguments)
        if any(type(argument) is DeviceArray for argument in arguments):  # a simulated device is building its kernel
            runner.warm_up()
        return runner

    def _runner(self, arguments: Sequence[Any]) -> "HostRunner":
        program = self._to_launch(arguments)
        if program.runner is None:
            from taskgraph.steps.backends.host import HostRunner  # it imports numba

            program.runner = HostRunner(program, self._written, self._reference)
        return program.runner  # type: ignore[no-any-return]

    def for_opencl(self, target: Target, arguments: Sequence[Any]) -> Generated:
        for (name, _), value in zip(self._parameters, arguments, strict=True):
            if isinstance(value, ARRAYS) and not value.dtype.isnative:
                raise Unsupported(f"{name!r} isn't in the machine's byte order; convert it with astype")
        program = self._to_launch(arguments)
        if target not in program.generated:
            program.generated[target] = _generate(program, target)
        return program.generated[target]

    def source(self, kind: str, arguments: Sequence[Any]) -> str:
        return self.for_opencl(Target(), arguments).source if kind == "gpu" else self._runner(arguments).source()


def _generate(program: Program, target: Target) -> Generated:
    functions, stages, temporaries, faults = program.for_device(target)
    if not stages:  # the arrays are empty, but a task still ends with a launch
        functions = [Function("nothing", [])]
        stages = [programs.Stage(functions, lambda _: Launch(functions[0], {}, (0,), (1,)))]
    if not target.has_double and opencl.uses_double(functions):
        raise Unsupported("the device has no float64; use float32")
    for dtype in (dtype for function in functions for dtype in function.atomics):
        if dtype.itemsize < 4 or (dtype.itemsize == 8 and not target.has_long_atomics):
            raise Unsupported("iterations add to the same elements, which needs an array of int32 or float32 here")
    fits = [
        Stage(
            [each.name for each in variants],
            partial(_fit, program, launch),
            faults if variants[0].uses_fault_word else None,
        )
        for variants, launch in stages
    ]
    return Generated(opencl.source(functions, target.is_cpu), fits, temporaries, not program.dense)


def _unshared(result: Any, inputs: Sequence[Any]) -> Any:
    """A task's value is an array of its own, even where the body returns a number or a view of an argument."""
    shared = any(isinstance(x, np.ndarray) and np.may_share_memory(x, result) for x in inputs)
    return np.array(result, subok=True, copy=shared or None)


def _argument_key(value: Any) -> Any:
    """A number is known by its type, since its value is an argument of the code."""
    return type(value) if type(value) in VARYING else key_of(value)


def _fit(program: Program, stage: Callable[[Layouts], Launch], arguments: Sequence[Any]) -> Fit:
    function, sizes, grid, group = stage({p: _layout(arguments[p], array) for p, array in program.arrays.items()})
    numbers = opencl.packed_sizes([sizes[name] for name in function.sizes])
    for (formula, dtype), part in (each.value for each in function.numbers):
        numbers.append(host_parts(formula(arguments), dtype)[part].tobytes())
    positions = [pointer.position for pointer in function.arguments if pointer.position is not None]
    return Fit(function.name, positions, numbers, grid, group)


def _layout(argument: Any, array: Array) -> tuple[int, tuple[int, ...]]:
    if type(argument) is not DeviceView:
        return array.dense()
    size = part_dtypes(array.dtype)[0].itemsize
    moving = [stride for stride, length in zip(argument.strides, array.shape, strict=True) if length > 1]
    if any(nbytes % size for nbytes in (argument.offset, *moving)):
        raise Unsupported(f"a view of {array.dtype} isn't aligned to its elements; pass a copy")
    return argument.offset // size, tuple(stride // size for stride in argument.strides)
