"""Calling C from compiled code. Functions are linked by name, not by address, so that the code can be cached."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from taskgraph.core.pointers import WORD, signature_of

F = TypeVar("F", bound=Callable[..., Any])


def c_function(name: str, library: Any = ctypes.pythonapi) -> Callable[[F], F]:
    """Binds a declaration to a C function. Pointers, sizes and `long long` are `int`; a C `int` is `Int32`."""

    def bind(declaration: F) -> F:
        # Our own symbol: numba declares some of these too, with other types.
        symbol = f"taskgraph_{declaration.__name__}"
        binding.add_symbol(symbol, ctypes.cast(library[name], ctypes.c_void_p).value)
        return cast(F, types.ExternalFunction(symbol, signature_of(declaration)))

    return bind


def c_address(name: str, address: int) -> Callable[[], int]:
    """A function, for compiled code, that returns an address which differs from process to process."""
    symbol = f"taskgraph_{name}"
    binding.add_symbol(symbol, address)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        variable = builder.module.globals.get(symbol) or ir.GlobalVariable(builder.module, WORD, symbol)
        return builder.ptrtoint(variable, WORD)

    return cast(Callable[[], int], intrinsic(lambda typingctx: (types.int64(), emit)))
