"""Teaches numba the structs and arrays of `structs`. They are bare pointers, so using one counts no references."""

import operator
from collections.abc import Callable
from typing import Annotated, Any, Protocol, TypeVar, get_args, get_origin

from llvmlite import ir
from numba import types
from numba.core import imputils
from numba.core.pythonapi import NativeValue
from numba.core.typeconv import Conversion
from numba.core.typing import templates
from numba.extending import intrinsic, models, register_model, typeof_impl, unbox

from taskgraph.core.structs import Array, Atomic, Byte, Inline, Int32, Struct, StructClass, bits

S = TypeVar("S", bound=Struct)

WORD = ir.IntType(64)
BYTES = ir.IntType(8).as_pointer()


class Pointer(types.Type):
    def can_convert_from(self, typingctx: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Integer) else None


class StructPointer(Pointer):
    def __init__(self, struct: type[Struct]) -> None:
        self.struct = struct
        super().__init__(struct.__name__)


class ArrayPointer(Pointer):
    def __init__(self, element: Any, inline: bool) -> None:
        self.element, self.inline = element, inline
        super().__init__(f"{'Inline' if inline else 'Array'}[{value_type(element)}:{bits(element)}]")


class AtomicPointer(Pointer):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Atomic{width}")


class StructName(types.Dummy):
    def __init__(self, struct: type[Struct]) -> None:
        self.struct = struct
        super().__init__(f"type[{struct.__name__}]")


for _type in (StructPointer, ArrayPointer, AtomicPointer, StructName):
    register_model(_type)(models.OpaqueModel)
typeof_impl.register(StructClass)(lambda struct, context: StructName(struct))


def value_type(annotation: Any) -> Any:
    """The type that compiled code sees for a field or a parameter."""
    base = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    if base is Atomic:
        return AtomicPointer(bits(annotation))
    if isinstance(base, StructClass):
        return StructPointer(base)  # type: ignore[arg-type]
    if get_origin(base) in (Array, Inline):
        return ArrayPointer(get_args(base)[0], get_origin(base) is Inline)
    return {int: types.int64, float: types.float64, bool: types.boolean, None: types.void}[base]


def signature_of(function: Callable[..., Any]) -> Any:
    """From the annotations. Here an Int32 stays narrow, as C expects."""
    *parameters, result = (types.int32 if a is Int32 else value_type(a) for a in function.__annotations__.values())
    return result(*parameters)


def _stored_type(annotation: Any) -> Any:
    if annotation is float:
        return ir.DoubleType()
    return BYTES if isinstance(value_type(annotation), Pointer) else ir.IntType(bits(annotation))


def _load(builder: Any, address: Any, annotation: Any) -> Any:
    if isinstance(value_type(annotation), AtomicPointer):
        return address  # an atomic is used where it lies
    value = builder.load(builder.bitcast(address, _stored_type(annotation).as_pointer()))
    if bits(annotation) == 64:
        return value
    return builder.zext(value, WORD) if annotation is Byte else builder.sext(value, WORD)


def _store(builder: Any, address: Any, annotation: Any, value: Any) -> None:
    if isinstance(value_type(annotation), AtomicPointer):
        raise TypeError("an atomic is written with store()")
    if bits(annotation) != 64:
        value = builder.trunc(value, _stored_type(annotation))
    builder.store(value, builder.bitcast(address, value.type.as_pointer()))


def _field_address(builder: Any, pointer: Any, struct: type[Struct], name: str) -> Any:
    return builder.gep(pointer, [WORD(getattr(struct.C, name).offset)])


def _element_address(builder: Any, pointer: Any, array: ArrayPointer, index: Any) -> Any:
    size = array.element.SIZE if array.inline else bits(array.element) // 8
    return builder.gep(pointer, [builder.mul(index, WORD(size))])


@templates.infer_getattr
class _FieldTypes(templates.AttributeTemplate):
    key = StructPointer

    def generic_resolve(self, pointer: StructPointer, name: str) -> Any:
        return value_type(pointer.struct.FIELDS[name]) if name in pointer.struct.FIELDS else None


@imputils.lower_getattr_generic(StructPointer)
def _get_field(context: Any, builder: Any, pointer_type: StructPointer, pointer: Any, name: str) -> Any:
    struct = pointer_type.struct
    return _load(builder, _field_address(builder, pointer, struct, name), struct.FIELDS[name])


@imputils.lower_setattr_generic(StructPointer)
def _set_field(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    struct = signature.args[0].struct
    value = context.cast(builder, args[1], signature.args[1], value_type(struct.FIELDS[name]))
    _store(builder, _field_address(builder, args[0], struct, name), struct.FIELDS[name], value)


@templates.infer_global(operator.getitem)
class _GetElementType(templates.AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        if isinstance(args[0], ArrayPointer):
            return value_type(args[0].element)(args[0], types.int64)
        return None


@templates.infer_global(operator.setitem)
class _SetElementType(templates.AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        if isinstance(args[0], ArrayPointer):
            return types.void(args[0], types.int64, value_type(args[0].element))
        return None


@imputils.lower_builtin(operator.getitem, ArrayPointer, types.int64)
def _get_element(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = signature.args[0]
    address = _element_address(builder, args[0], array, args[1])
    return address if array.inline else _load(builder, address, array.element)


@imputils.lower_builtin(operator.setitem, ArrayPointer, types.int64, types.Any)
def _set_element(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = signature.args[0]
    _store(builder, _element_address(builder, args[0], array, args[1]), array.element, args[2])
    return context.get_dummy_value()


@imputils.lower_cast(types.Integer, Pointer)
def _from_address(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return builder.inttoptr(context.cast(builder, value, source, types.int64), BYTES)


@unbox(Pointer)
def _from_python(pointer_type: Pointer, number: Any, c: Any) -> Any:
    return NativeValue(c.builder.inttoptr(c.pyapi.long_as_longlong(number), BYTES))


@intrinsic
def _view(typingctx: Any, name: StructName, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], BYTES)

    return StructPointer(name.struct)(name, types.int64), emit


@intrinsic
def _address_of(typingctx: Any, pointer: Pointer) -> Any:
    return types.int64(pointer), lambda context, builder, signature, args: builder.ptrtoint(args[0], WORD)


@intrinsic
def _size_of(typingctx: Any, name: StructName) -> Any:
    return types.int64(name), lambda *_: WORD(name.struct.SIZE)


class _View(Protocol):
    def __call__(self, struct: type[S], address: int, /) -> S: ...


view: _View = _view
address_of: Callable[[Struct | Array[Any]], int] = _address_of
size_of: Callable[[type[Struct]], int] = _size_of
