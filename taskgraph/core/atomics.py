"""Atomic operations, as LLVM instructions with the memory orderings of C11."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, imputils
from numba.core.typing import templates
from numba.extending import intrinsic

from taskgraph.core.pointers import WORD, AtomicPointer

RELAXED, ACQUIRE, RELEASE, ACQ_REL, SEQ_CST = range(5)
_LLVM_ORDERS = ("monotonic", "acquire", "release", "acq_rel", "seq_cst")
_ORDERS_ON_FAILURE = {"release": "monotonic", "acq_rel": "acquire"}  # a failed compare_exchange stores nothing


def _widened(builder: Any, value: Any) -> Any:
    return value if value.type == WORD else builder.sext(value, WORD)


def _load(builder: Any, width: int, address: Any, order: str) -> Any:
    return _widened(builder, builder.load_atomic(address, order, width // 8))


def _store(builder: Any, width: int, address: Any, order: str, value: Any) -> None:
    builder.store_atomic(value, address, order, width // 8)


def _compare_exchange(builder: Any, width: int, address: Any, order: str, expected: Any, value: Any) -> Any:
    outcome = builder.cmpxchg(address, expected, value, order, _ORDERS_ON_FAILURE.get(order, order))
    return builder.extract_value(outcome, 1)


def _read_modify_write(operation: str) -> Callable[..., Any]:
    def emit(builder: Any, width: int, address: Any, order: str, value: Any) -> Any:
        return _widened(builder, builder.atomic_rmw(operation, address, value, order))

    return emit


_METHODS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "load": (types.int64, _load),
    "store": (types.void, _store),
    "compare_exchange": (types.boolean, _compare_exchange),
    "exchange": (types.int64, _read_modify_write("xchg")),
    "fetch_add": (types.int64, _read_modify_write("add")),
    "fetch_and": (types.int64, _read_modify_write("and")),
    "fetch_or": (types.int64, _read_modify_write("or")),
}


def _define(name: str, result: Any, emit: Callable[..., Any]) -> Any:
    class Method(templates.AbstractTemplate):
        key = f"atomic.{name}"
        prefer_literal = True  # the ordering is part of the instruction

        def generic(self, args: Any, kws: Any) -> Any:
            *values, order = args
            if not isinstance(order, types.IntegerLiteral):
                return None
            return templates.signature(result, *[types.int64] * len(values), order, recvr=self.this)

    @imputils.lower_builtin(Method.key, AtomicPointer, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = ir.IntType(signature.args[0].width)
        values = [value if stored == WORD else builder.trunc(value, stored) for value in args[1:-1]]
        order = _LLVM_ORDERS[signature.args[-1].literal_value]
        outcome = emit(builder, stored.width, builder.bitcast(args[0], stored.as_pointer()), order, *values)
        return context.get_dummy_value() if outcome is None else outcome

    return Method


_TEMPLATES = {name: _define(name, *definition) for name, definition in _METHODS.items()}


@templates.infer_getattr
class _MethodTypes(templates.AttributeTemplate):
    key = AtomicPointer

    def generic_resolve(self, atomic: AtomicPointer, name: str) -> Any:
        return types.BoundFunction(_TEMPLATES[name], atomic) if name in _TEMPLATES else None


@intrinsic(prefer_literal=True)
def _fence(typingctx: Any, order: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence(_LLVM_ORDERS[order.literal_value])
        return context.get_dummy_value()

    return (types.void(order), emit) if isinstance(order, types.IntegerLiteral) else None


@intrinsic
def _pause(typingctx: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        machine = builder.module.triple.partition("-")[0]  # under emulation, platform.machine() names the host
        name, hints = "llvm.donothing", []
        if machine == "x86_64":
            name = "llvm.x86.sse2.pause"
        elif machine in ("aarch64", "arm64"):
            name, hints = "llvm.aarch64.hint", [ir.IntType(32)(1)]  # YIELD
        hint_type = ir.FunctionType(ir.VoidType(), [hint.type for hint in hints])
        builder.call(cgutils.get_or_insert_function(builder.module, hint_type, name), hints)
        return context.get_dummy_value()

    return types.void(), emit


@intrinsic
def _prefetch_for_write(typingctx: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        small = ir.IntType(32)
        hint_type = ir.FunctionType(ir.VoidType(), [args[0].type, small, small, small])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [args[0].type], hint_type)
        builder.call(hint, [args[0], small(1), small(3), small(1)])  # to write, into every cache, as data
        return context.get_dummy_value()

    return types.void(pointer), emit


prefetch_for_write: Callable[[Any], None] = _prefetch_for_write
fence: Callable[[int], None] = _fence
pause: Callable[[], None] = _pause  # tells the processor that this is a spin loop
