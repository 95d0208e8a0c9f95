"""Recording from compiled code.

A recorder is a small array, because an array is something that workers can pass to a compiled task. It holds the
address of the function to call, so the task's own machine code holds none and can be cached. It also holds a seal made
from its own address: a copy, which wouldn't keep the runtime's memory alive, is refused like any other array.
"""

import ctypes
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload
from numpy.typing import NDArray

from taskgraph.core.pointers import WORD

_SEAL = 0x7461_736B_6772_6170
_LENGTH = 4  # the seal, the function, the pool and the type
_REFUSAL = "the first argument of record_event must come from rt.events.recorder(), and not be a copy"
_SIGNATURE = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 5)


def new_recorder(function: int, pool: int, code: int, owner: object) -> NDArray[np.int64]:
    words: Any = (ctypes.c_int64 * _LENGTH)(0, function, pool, code)
    words[0], words.owner = ctypes.addressof(words) ^ _SEAL, owner
    recorder = np.frombuffer(words, np.int64)
    recorder.flags.writeable = False
    return recorder


def record_event(recorder: NDArray[np.int64], a: int = 0, b: int = 0, c: int = 0) -> None:
    """Records an event whose payload is three 64-bit integers. An `@njit` task can call this, and needs no GIL."""
    is_array = type(recorder) is np.ndarray and recorder.dtype == np.int64 and recorder.shape == (_LENGTH,)
    if not (is_array and recorder.flags.c_contiguous and recorder[0] == recorder.ctypes.data ^ _SEAL):
        raise ValueError(_REFUSAL)
    _, function, pool, code = recorder.tolist()
    _SIGNATURE(function)(pool, code, *map(operator.index, (a, b, c)))


@intrinsic  # type: ignore[untyped-decorator]
def _call(typingctx: Any, recorder: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(recorder)(context, builder, args[0])
        with builder.if_then(builder.icmp_signed("!=", array.nitems, WORD(_LENGTH)), likely=False):
            context.call_conv.return_user_exc(builder, ValueError, (_REFUSAL,))
        seal, function, pool, code = (builder.load(builder.gep(array.data, [WORD(i)])) for i in range(_LENGTH))
        expected = builder.xor(builder.ptrtoint(array.data, WORD), WORD(_SEAL))
        with builder.if_then(builder.icmp_signed("!=", seal, expected), likely=False):
            context.call_conv.return_user_exc(builder, ValueError, (_REFUSAL,))
        function_type = ir.FunctionType(ir.VoidType(), [WORD] * 5)
        builder.call(builder.inttoptr(function, function_type.as_pointer()), [pool, code, *args[1:]])
        return context.get_dummy_value()

    return types.void(recorder, types.int64, types.int64, types.int64), emit


@overload(record_event)  # type: ignore[untyped-decorator]
def _compiled_record_event(recorder: Any, a: Any = 0, b: Any = 0, c: Any = 0) -> Any:
    if not (isinstance(recorder, types.Array) and recorder.dtype == types.int64 and recorder.layout == "C"):
        raise TypeError(_REFUSAL)
    for number in (a, b, c):
        if not isinstance(number, int | types.Omitted | types.Integer | types.Boolean):
            raise TypeError(f"record_event takes integers, not {number}")

    def implementation(recorder: Any, a: Any = 0, b: Any = 0, c: Any = 0) -> Any:
        _call(recorder, a, b, c)

    return implementation
