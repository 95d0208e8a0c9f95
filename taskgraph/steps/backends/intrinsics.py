"""The operations that generated Python needs and numba lacks, each a line of LLVM."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable


@intrinsic
def pointer(typing: Any, identity: Any, kind: Any) -> Any:
    """The data of the NumPy array that has this `id`, which is the first field after the object's header.

    Indexing a pointer, unlike an array, doesn't look for negative indices, so a loop over it can use vectors.
    """
    result = types.CPointer(kind.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        field = builder.add(args[0], args[0].type(object.__basicsize__))
        return builder.load(builder.inttoptr(field, context.get_value_type(result).as_pointer()))

    return result(identity, kind), emit


@intrinsic(prefer_literal=True)
def scratch(typing: Any, length: Any, kind: Any) -> Any:
    """Memory on the stack, which LLVM knows that no argument overlaps."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(kind.instance_type), length.literal_value)

    return types.CPointer(kind.instance_type)(length, kind), emit


@intrinsic
def reinterpret(typing: Any, value: Any, kind: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(kind.instance_type))

    return kind.instance_type(value, kind), emit


@intrinsic
def select(typing: Any, condition: Any, then: Any, otherwise: Any) -> Any:
    """A conditional expression would be two more blocks for numba to analyse."""
    kind = types.unliteral(then)
    return kind(types.boolean, kind, kind), lambda context, builder, signature, args: builder.select(*args)


def _binary(emit: Callable[[Any, Any, Any], Any]) -> Any:
    def typer(typing: Any, a: Any, b: Any) -> Any:
        kind = types.unliteral(a)
        return kind(kind, kind), lambda context, builder, signature, args: emit(builder, kind, args)

    return intrinsic(typer)


quotient = _binary(lambda builder, kind, args: (builder.sdiv if kind.signed else builder.udiv)(*args))
remainder = _binary(lambda builder, kind, args: (builder.srem if kind.signed else builder.urem)(*args))
# Only a reduction's own operation may be reordered. Numba's `fastmath` would allow it throughout the function.
add = _binary(lambda builder, kind, args: builder.fadd(*args, flags=("reassoc",)))
multiply = _binary(lambda builder, kind, args: builder.fmul(*args, flags=("reassoc",)))


def _from_c(name: str) -> Any:
    def typer(typing: Any, x: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            shape = ir.FunctionType(args[0].type, [args[0].type])
            return builder.call(
                cgutils.get_or_insert_function(builder.module, shape, name + "f" * (x.bitwidth == 32)), args
            )

        return x(x), emit

    return intrinsic(typer)


cbrt, tgamma = _from_c("cbrt"), _from_c("tgamma")


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where the processor can."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(builder.fmul(*args[:2], flags=("contract",)), args[2], flags=("contract",))

    return a(a, a, a), emit


@register_jitable
def gcd(a: Any, b: Any) -> Any:
    while b:
        a, b = b, a % b
    return a


@register_jitable
def integer_power(base: Any, exponent: Any) -> Any:
    power = one = types.uint64(1)
    while exponent:
        if exponent & one:
            power *= base
        base *= base
        exponent >>= one
    return power
