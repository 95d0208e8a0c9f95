"""The compiled loops that play a tape: one enqueues its instructions, one collects their events, and one does both.

They need neither Python nor the GIL. OpenCL's entry points come as a table of addresses, so the machine code can be
cached on disk. Every argument is an address or a count, since numba takes longer to unbox an array than a driver takes
to set a kernel's argument.
"""

import threading
from array import array
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from executors.opencl.loader import entry_point
from taskgraph.device import jit_callee, jit_entry

# An instruction is a row of words: its code, the number of its command, and up to six operands.
ROW = 8
SET_BUFFER = 0  # kernel, index, buffer
SET_BYTES = 1  # kernel, index, size, address of the bytes (0 for local memory)
KERNEL = 2  # kernel, dimensions, address of the grid, address of the group or 0
WRITE = 3  # buffer, offset, size, anchor, address
READ = 4  # likewise
COPY = 5  # source, target, source offset, target offset, size
COPY_BOX = 6  # source, target, address of both origins, the box and both pairs of pitches
PUBLISH = 7  # buffer, size
MARKER = 8
READ_FAULT = 9  # the handle of the buffer in which kernels report faults

_NAMES = (
    *("SetKernelArg", "EnqueueNDRangeKernel", "EnqueueWriteBuffer", "EnqueueReadBuffer", "EnqueueCopyBuffer"),
    *("EnqueueCopyBufferRect", "EnqueueMapBuffer", "EnqueueUnmapMemObject", "EnqueueMarkerWithWaitList"),
    *("EnqueueBarrierWithWaitList", "GetEventInfo", "GetEventProfilingInfo", "ReleaseEvent", "Flush", "WaitForEvents"),
)
_SET, _KERNEL, _WRITE, _READ, _COPY, _BOX, _MAP, _UNMAP, _MARKER, _BARRIER = range(10)
_INFO, _TIME, _RELEASE, _FLUSH, _WAIT = range(10, 15)
_STATUS, _START, _END, _MAP_READ = 0x11D3, 0x1282, 0x1283, 1

# A playback's own words: these, then an event for each command, and then a copy of the fault word for each pass.
ENQUEUED, COLLECTED, SCRATCH, EVENTS = range(4)

# The control words of `run`. It is given the addresses of two playbacks' words, how many passes each has room for, and
# the commands in a pass. It leaves the driver's refusal, the status of a failed event, a kernel's fault, and the
# commands that the last pass enqueued.
STATE, OTHER_STATE, BURST, LENGTH, REFUSAL, STATUS, KERNEL_FAULT, LAST_PASS = range(8)


@cache
def entry_points() -> "array[int] | None":
    """None if the loader lacks one."""
    addresses = [entry_point(f"cl{name}") or 0 for name in _NAMES]
    return array("q", addresses) if all(addresses) else None


@intrinsic
def _word(typingctx: Any, address: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], ir.IntType(64).as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _set_word(typingctx: Any, address: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], builder.gep(builder.inttoptr(args[0], ir.IntType(64).as_pointer()), [args[1]]))

    return types.none(types.int64, types.int64, types.int64), generate


@intrinsic
def _call(typingctx: Any, functions: Any, index: Any, values: Any) -> Any:
    """Calls a C function of the table. A `cl_uint` has a register or a stack slot of its own in these signatures, on
    every 64-bit ABI, so each argument is passed as a word."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        pointer = ir.FunctionType(word, [word] * len(values)).as_pointer()
        function = builder.load(builder.gep(builder.inttoptr(args[0], pointer.as_pointer()), [args[1]]))
        return builder.call(function, [builder.extract_value(args[2], at) for at in range(len(values))])

    return types.int64(types.int64, types.int64, types.UniTuple(types.int64, len(values))), generate


@intrinsic
def _cl_int(typingctx: Any, word: Any) -> Any:
    """The `cl_int` in the low half of a word."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sext(builder.trunc(args[0], ir.IntType(32)), ir.IntType(64))

    return types.int64(types.int64), generate


word: Any = _word
set_word: Any = _set_word
call: Any = _call
cl_int: Any = _cl_int


@jit_callee
def _enqueue(
    cl: int,
    queue: int,
    rows: int,
    count: int,
    buffers: int,
    shifts: int,
    waits: int,
    wait_count: int,
    state: int,
    fault: int,
) -> int:
    """Adds the commands' events to those in `state`. Returns 0, or the driver's error for the first command that it
    refused. No later command is enqueued. The fault word is read to the address `fault`."""
    earlier = word(state, ENQUEUED)
    error = cl_int(call(cl, _BARRIER, (queue, wait_count, waits, 0))) if wait_count else 0
    for row in range(rows, rows + 8 * ROW * count, 8 * ROW):
        if error != 0:
            break
        code, command = word(row, 0), earlier + word(row, 1)
        a, b, c, d, e = word(row, 2), word(row, 3), word(row, 4), word(row, 5), word(row, 6)
        event = state + 8 * (EVENTS + command)
        if code == SET_BUFFER:
            result = call(cl, _SET, (a, b, 8, buffers + 8 * c))
        elif code == SET_BYTES:
            result = call(cl, _SET, (a, b, c, d))
        elif code == KERNEL:
            result = call(cl, _KERNEL, (queue, a, b, 0, c, d, 0, 0, event))
        elif code == WRITE or code == READ:  # noqa: SIM109
            function = _WRITE if code == WRITE else _READ
            result = call(cl, function, (queue, word(buffers, a), 0, b, c, e + word(shifts, d), 0, 0, event))
        elif code == COPY:
            result = call(cl, _COPY, (queue, word(buffers, a), word(buffers, b), c, d, e, 0, 0, event))
        elif code == COPY_BOX:
            places = queue, word(buffers, a), word(buffers, b), c, c + 24, c + 48
            result = call(cl, _BOX, (*places, word(c, 9), word(c, 10), word(c, 11), word(c, 12), 0, 0, event))
        elif code == PUBLISH:
            mapped = call(cl, _MAP, (queue, word(buffers, a), 0, _MAP_READ, 0, b, 0, 0, 0, state + 8 * SCRATCH))
            result = word(state, SCRATCH)
            if cl_int(result) == 0:
                result = call(cl, _UNMAP, (queue, word(buffers, a), mapped, 0, 0, event))
        elif code == READ_FAULT:
            result = call(cl, _READ, (queue, a, 0, 0, 4, fault, 0, 0, event))
        else:
            result = call(cl, _MARKER, (queue, 0, 0, event))
        error = cl_int(result)
        if error == 0 and code >= KERNEL:
            set_word(state, ENQUEUED, command + 1)
            if command == 0:  # the device starts while the rest is enqueued
                call(cl, _FLUSH, (queue,))
    call(cl, _FLUSH, (queue,))
    return error


@jit_callee
def _collect(cl: int, state: int, times: int) -> int:
    """OpenCL's status of the first command not to have ended well: after a failure, drivers may forget the rest or
    fake them. The events before it are released, and their ticks go to `times` unless that is 0."""
    for command in range(word(state, COLLECTED), word(state, ENQUEUED)):
        event = word(state, EVENTS + command)
        error = cl_int(call(cl, _INFO, (event, _STATUS, 4, state + 8 * SCRATCH, 0)))
        status: int = error if error != 0 else cl_int(word(state, SCRATCH))
        if status != 0:
            return status
        if times != 0:
            call(cl, _TIME, (event, _START, 8, times + 16 * command, 0))
            call(cl, _TIME, (event, _END, 8, times + 16 * command + 8, 0))
        call(cl, _RELEASE, (event,))
        set_word(state, COLLECTED, command + 1)
    return 0


@jit_callee
def _finish(cl: int, state: int) -> int:
    count = word(state, ENQUEUED)
    if count > word(state, COLLECTED):
        call(cl, _WAIT, (1, state + 8 * (EVENTS + count - 1)))
    return _collect(cl, state, 0)


@intrinsic
def _byte(typingctx: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], ir.IntType(8).as_pointer()), "monotonic", 1)

    return types.uint8(types.int64), generate


byte: Any = _byte


@jit_callee
def _reset(state: int) -> int:
    for index in range(EVENTS):
        set_word(state, index, 0)
    return state


@jit_callee
def _faults_of(state: int, control: int) -> int:
    return state + 8 * (EVENTS + word(control, BURST) * word(control, LENGTH))  # type: ignore[no-any-return]


@jit_callee
def _count_good_passes(state: int, control: int) -> int:
    """Those that have been collected, up to the first with a kernel's fault. That fault is left in `control`."""
    collected: int = word(state, COLLECTED) // word(control, LENGTH)
    for position in range(collected):
        fault = word(_faults_of(state, control), position)
        if fault != 0:
            set_word(control, KERNEL_FAULT, fault)
            return position
    return collected


def _run(cl: int, queue: int, rows: int, count: int, buffers: int, shifts: int, control: int, loop: int) -> int:
    """Plays a tape to its end, and again as `loop` asks. Returns the number of passes that ended well.

    `loop` has the most passes, the address and size of a flag that ends the loop once it isn't zero, and the address of
    a byte that stops it. With no flag to look at, a burst of passes is enqueued while the burst before it runs, so that
    the device never waits for this thread to wake.
    """
    most, flag, flag_size, stop = word(loop, 0), word(loop, 1), word(loop, 2), word(loop, 3)
    state, previous = _reset(word(control, STATE)), word(control, OTHER_STATE)
    burst = word(control, BURST) if flag == 0 else 1
    passes = good = refusal = status = earlier = 0
    set_word(control, KERNEL_FAULT, 0)
    is_over = False
    while not is_over:
        state, previous = _reset(previous), state
        first = passes
        while refusal == 0 and passes < first + burst and passes < most:
            earlier = word(state, ENQUEUED)
            fault = _faults_of(state, control) + 8 * (passes - first)
            refusal = _enqueue(cl, queue, rows, count, buffers, shifts, 0, 0, state, fault)
            passes += refusal == 0
        awaited = state if flag != 0 else previous
        status = _finish(cl, awaited)
        good += _count_good_passes(awaited, control)
        is_over = refusal != 0 or status != 0 or word(control, KERNEL_FAULT) != 0 or passes == most or byte(stop) != 0
        for address in range(flag, flag + flag_size):
            is_over |= byte(address) != 0
    if flag == 0 and status == 0:  # the last burst is still in flight
        status = _finish(cl, state)
        if word(control, KERNEL_FAULT) == 0:
            good += _count_good_passes(state, control)
    set_word(control, REFUSAL, refusal)
    set_word(control, STATUS, status)
    set_word(control, LAST_PASS, word(state, ENQUEUED) - earlier)
    return good


run = jit_entry(_run, nogil=True, freestanding=True)
enqueue = jit_entry(_enqueue, nogil=True, freestanding=True)
collect = jit_entry(_collect, nogil=True, freestanding=True)


_compiling = threading.Lock()  # each device is opened on a thread of its own


def compile_loops() -> bool:
    """Takes a second, the first time on a machine. False if numba is switched off."""
    if not hasattr(enqueue, "compile"):
        return False
    with _compiling:
        for loop, count in ((enqueue, 10), (collect, 3), (run, 8)):
            if not loop.signatures:
                loop.compile((types.int64,) * count)
                loop.disable_compile()
    return True
