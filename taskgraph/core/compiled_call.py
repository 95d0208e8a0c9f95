"""Calling one `@njit` task through its trampoline. It needs no GIL."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from taskgraph.core.jit import inlined
from taskgraph.core.pointers import BYTES, WORD
from taskgraph.core.state import COMPILED, MAX_COMPILED_OPERANDS, Run
from taskgraph.core.structs import Array
from taskgraph.core.system import stack_words

TRAMPOLINE = ir.FunctionType(WORD, [WORD, BYTES])  # (the function's address, its arguments) -> 0, or 1 if it raised


@intrinsic
def _jump(typingctx: Any, trampoline: Any, function: Any, words: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], TRAMPOLINE.as_pointer()), args[1:])

    return types.int64(trampoline, function, words), emit


jump: Callable[[int, int, Array[int]], int] = _jump


@inlined
def call_compiled(run: Run, task: int) -> bool:
    """Returns False if the function raised; the exception is then this thread's current one."""
    program = run.program
    call = program.call_of[task]
    words = stack_words(MAX_COMPILED_OPERANDS)
    count = 0
    if program.first_of_group[call] >= 0:
        words[0] = task - program.first_of_group[call]
        count = 1
    position, end = program.operand_bounds[call], program.operand_bounds[call + 1]
    while position < end:
        operand = program.operands[position]
        words[count] = run.scalars[operand] if operand >= 0 else program.constant_words[~operand]
        count += 1
        position += 1
    if jump(program.trampolines[call], program.machine_code[call], words) != 0:
        return False
    if program.kinds[task] != COMPILED:
        run.scalars[task] = words[0]
    return True
