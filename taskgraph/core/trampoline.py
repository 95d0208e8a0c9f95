"""Calling a user's `@njit` function from a worker, with no GIL and no Python objects.

This is the one module that depends on how numba calls its own functions. A *trampoline* is compiled for each signature:
it takes a function's address and one word per argument, makes the call, and leaves the result in the first word. If the
first one fails a self-test, none is used, and every function gets an ordinary call instead.
"""

import ctypes
import functools
import struct
import sys
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from llvmlite import ir
from numba import typeof, types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from taskgraph.compiling import jit
from taskgraph.core import state
from taskgraph.core.compiled_call import TRAMPOLINE
from taskgraph.core.pointers import BYTES, WORD

# Narrower results would change on their way through Python (a float32 becomes a float), so they aren't forwarded.
RESULT_TYPES = {
    state.COMPILED: types.none,
    state.COMPILED_INT: types.int64,
    state.COMPILED_FLOAT: types.float64,
    state.COMPILED_BOOL: types.boolean,
}
_KINDS = {result: kind for kind, result in RESULT_TYPES.items()}
_SCALAR_TYPES = {np.dtype(code).type: typeof(np.dtype(code).type(0)) for code in "?bhiqlBHIQLfd"}
_array_types: dict[tuple[Any, ...], Any] = {}


class Packed(NamedTuple):
    type: Any
    word: int
    keep_alive: Any = None


class Target(NamedTuple):
    kind: int
    trampoline: int
    machine_code: int


_WARNS_IF_ASKED = 1 << 31  # whether it is writeable, as the results of np.broadcast_arrays do
_targets: WeakKeyDictionary[Any, Target] = WeakKeyDictionary()  # by library: asking LLVM takes longer than a small run


def pack(value: Any, address_of: Callable[[Any], int]) -> Packed | None:
    """A constant as a trampoline takes it, or None if it can't."""
    kind = type(value)
    if kind is int:
        return Packed(types.int64, value) if -(2**63) <= value < 2**63 else None
    if kind is float:
        return Packed(types.float64, struct.unpack("q", struct.pack("d", value))[0])
    if kind is np.ndarray:
        return _pack_array(value, address_of(value))
    if kind is bool:
        return Packed(types.boolean, value)
    if value is None:
        return Packed(types.none, 0)
    if kind in _SCALAR_TYPES:
        return Packed(_SCALAR_TYPES[kind], int.from_bytes(value.tobytes().ljust(8, b"\0"), sys.byteorder, signed=True))
    return None


def _pack_array(value: np.ndarray[Any, Any], address: int) -> Packed | None:
    if value.dtype.kind not in "biufc":  # there is no end to the other dtypes, so they aren't remembered
        return None
    key = (value.dtype, value.ndim, value.flags.num)
    try:
        kind = _array_types[key]
    except KeyError:  # numba.typeof takes microseconds
        kind = _array_types[key] = _type_of_array(value)
    if kind is None:
        return None
    description = array("q", (address, id(value)) + value.shape + value.strides)  # noqa: RUF005  (it is quicker)
    return tuple.__new__(Packed, (kind, description.buffer_info()[0], description))


def _type_of_array(value: np.ndarray[Any, Any]) -> Any:
    dtype, flags = value.dtype, value.flags
    fits = dtype.char not in "egG" and dtype.isnative and flags.aligned
    return typeof(value) if fits and not flags.num & _WARNS_IF_ASKED else None


def target_of(dispatcher: Any, argument_types: tuple[Any, ...]) -> Target | None:
    """Compiles the function if need be. None if it needs an ordinary call, which is also how its errors surface."""
    return _target_of(dispatcher, argument_types) if _self_test_passes() else None


def _target_of(dispatcher: Any, argument_types: tuple[Any, ...]) -> Target | None:
    try:
        if (result := dispatcher.overloads.get(argument_types)) is None:
            dispatcher.compile(argument_types)
            result = dispatcher.overloads[argument_types]
        if (known := _targets.get(result.library)) is not None:
            return known
        kind = _KINDS.get(types.unliteral(result.signature.return_type))
        if kind is None or result.objectmode:
            return None
        address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
        if not address:
            return None
        trampoline = _trampoline(result.signature.return_type, argument_types)[0]
        return _targets.setdefault(result.library, Target(kind, trampoline, address))
    except Exception:
        return None


@functools.cache
@global_compiler_lock
def _trampoline(result_type: Any, argument_types: tuple[Any, ...]) -> tuple[int, Any]:
    """Its address, and the library that owns it."""
    context = cpu_target.target_context
    name = f"taskgraph_trampoline_{_trampoline.cache_info().misses}"
    library = context.codegen().create_library(name)
    module = library.create_ir_module(name)
    function = ir.Function(module, TRAMPOLINE, name)
    builder = ir.IRBuilder(function.append_basic_block())
    words = builder.bitcast(function.args[1], WORD.as_pointer())
    callee_type = context.call_conv.get_function_type(result_type, argument_types)
    with context.push_code_library(library):
        arguments = [_unpack(context, builder, kind, words, i) for i, kind in enumerate(argument_types)]
        callee = builder.inttoptr(function.args[0], callee_type.as_pointer())
        status, result = context.call_conv.call_function(builder, callee, result_type, argument_types, arguments)
        with cgutils.if_unlikely(builder, status.is_error):
            _raise_in_this_thread(context, builder, status)
            builder.ret(WORD(1))
    if result_type != types.none:
        result = builder.bitcast(result, WORD) if result_type == types.float64 else builder.zext(result, WORD)
        builder.store(result, words)
    builder.ret(WORD(0))
    library.add_ir_module(module)
    return library.get_pointer_to_function(name), library


def _word_at(builder: Any, words: Any, index: int) -> Any:
    return builder.gep(words, [WORD(index)])


def _unpack(context: Any, builder: Any, kind: Any, words: Any, index: int) -> Any:
    if kind == types.none:
        return context.get_dummy_value()
    if not isinstance(kind, types.Array):
        stored = context.get_data_type(kind).as_pointer()
        return context.unpack_value(builder, kind, builder.bitcast(_word_at(builder, words, index), stored))
    description = builder.inttoptr(builder.load(_word_at(builder, words, index)), WORD.as_pointer())
    data, parent, *extents = (builder.load(_word_at(builder, description, i)) for i in range(2 + 2 * kind.ndim))
    view = context.make_array(kind)(context, builder)
    context.populate_array(
        view,
        data=builder.inttoptr(data, view.data.type),
        shape=extents[: kind.ndim],
        strides=extents[kind.ndim :],
        itemsize=context.get_abi_sizeof(context.get_data_type(kind.dtype)),
        meminfo=None,
        parent=builder.inttoptr(parent, BYTES),
    )
    return view._getvalue()


def _raise_in_this_thread(context: Any, builder: Any, status: Any) -> None:
    """numba's code for this may return early with an object, so it gets a function of its own."""
    raiser_type = ir.FunctionType(BYTES, [status.code.type, status.excinfoptr.type])
    raiser = ir.Function(builder.module, raiser_type, "raise_status")
    raiser.linkage = "internal"
    inner = ir.IRBuilder(raiser.append_basic_block())
    context.call_conv.raise_error(
        inner, context.get_python_api(inner), context.call_conv._get_return_status(inner, *raiser.args)
    )
    inner.ret(BYTES(None))
    python = context.get_python_api(builder)
    gil = python.gil_ensure()
    builder.call(raiser, [status.code, status.excinfoptr])
    python.gil_release(gil)


def _probe(index: int, scale: float, cells: Any) -> float:
    if index < 0:
        raise IndexError("probe")
    return float(cells[index, 1] * scale)


@functools.cache
def _self_test_passes() -> bool:
    cells = np.arange(12.0).reshape(3, 4)[:, ::2]
    packed = [item for item in (pack(x, lambda a: a.ctypes.data) for x in (2, 0.5, cells)) if item is not None]
    target = _target_of(jit(_probe), tuple(item.type for item in packed))
    if target is None:
        return False
    jump = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(target.trampoline)

    def call(arguments: Sequence[int]) -> float:
        words = array("q", arguments)
        jump(target.machine_code, words.buffer_info()[0])
        return memoryview(words).cast("B").cast("d")[0]

    if call([item.word for item in packed]) != _probe(2, 0.5, cells):
        return False
    try:
        call([-1, packed[1].word, packed[2].word])
    except Exception as error:
        return type(error) is IndexError
    return False
