"""Structs with named fields, shared between Python and compiled code.

A `Struct` subclass declares its fields with annotations. Compiled code holds a pointer to one and uses the fields as
attributes; Python sees the same memory through ctypes, where every pointer field is an address.

    int, float        64 bits
    Int32, Byte       narrower in memory, and 64 bits once loaded
    Atomic, Atomic32  see `atomics`
    Isolated          an Atomic with a cache line to itself
    SomeStruct        a pointer to that struct
    Array[X]          a pointer to consecutive X
    Inline[Struct]    a pointer to consecutive structs
"""

import ctypes
from typing import Annotated, Any, ClassVar, Generic, TypeVar, get_origin

T = TypeVar("T")

CACHE_LINE = 64


class Atomic:
    """An integer that threads share. `atomics` implements these methods; each takes a memory ordering."""

    def load(self, order: int) -> int:
        raise NotImplementedError

    def store(self, value: int, order: int) -> None:
        raise NotImplementedError

    def exchange(self, value: int, order: int) -> int:
        raise NotImplementedError

    def compare_exchange(self, expected: int, value: int, order: int) -> bool:
        raise NotImplementedError

    def fetch_add(self, value: int, order: int) -> int:
        raise NotImplementedError

    def fetch_and(self, value: int, order: int) -> int:
        raise NotImplementedError

    def fetch_or(self, value: int, order: int) -> int:
        raise NotImplementedError


Int32 = Annotated[int, 32]
Byte = Annotated[int, 8]
Atomic32 = Annotated[Atomic, 32]
Isolated = Annotated[Atomic, 64, "isolated"]


class Array(Generic[T]):
    """Indexing is unchecked, and negative indices don't wrap."""

    def __getitem__(self, index: int) -> T:
        raise NotImplementedError

    def __setitem__(self, index: int, value: T) -> None:
        raise NotImplementedError


class Inline(Array[T]):
    pass


class StructClass(type):
    """Lets compiled code name a struct, as in `view(Deque, address)`."""


class Struct(metaclass=StructClass):
    C: ClassVar[Any]  # the ctypes twin: `Deque.C(mask=7)` owns new memory, `Deque.C.from_address(a)` borrows
    SIZE: ClassVar[int]
    FIELDS: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        cls.FIELDS = dict(cls.__annotations__)
        members: list[tuple[str, Any]] = []
        for name, annotation in cls.FIELDS.items():
            member = (name, _ctype(annotation))
            if annotation is Isolated:  # padded on both sides, so the struct needs no special alignment
                padding = ctypes.c_char * (CACHE_LINE - 8)
                members += [(f"_before_{name}", padding), member, (f"_after_{name}", padding)]
            else:
                members.append(member)
        cls.C = type(cls.__name__, (ctypes.Structure,), {"_fields_": members})
        cls.SIZE = ctypes.sizeof(cls.C)


def bits(annotation: Any) -> int:
    return int(annotation.__metadata__[0]) if get_origin(annotation) is Annotated else 64


def _ctype(annotation: Any) -> Any:
    if annotation is float:
        return ctypes.c_double
    return {8: ctypes.c_uint8, 32: ctypes.c_int32, 64: ctypes.c_int64}[bits(annotation)]
