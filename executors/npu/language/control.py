"""What a kernel can ask about its core, and the flags and barriers that order its pipes."""

from executors.npu.chips import Chip
from executors.npu.language.core import Core, Signal, current
from executors.npu.language.faults import fault, whole
from executors.npu.language.pipes import NAMES, SCALAR, Pipe


def block_idx() -> int:
    """This core's number, from 0."""
    return current().index


def block_dim() -> int:
    """How many cores run the kernel."""
    return current().count


def chip() -> Chip:
    """The chip that the kernel is running on, to size its tiles by."""
    return current().chip


def scalar_work(cycles: int) -> None:
    """Charges the scalar unit for the kernel's own arithmetic, which the model can't see."""
    current().scalar_cycles += whole("cycles", cycles)


def set_flag(source: Pipe, target: Pipe, event_id: int = 0) -> None:
    """`source` sets the flag once its earlier instructions have completed. Nothing blocks."""
    core = current()
    core.send(_flag(core, source, target, event_id))


def wait_flag(source: Pipe, target: Pipe, event_id: int = 0) -> None:
    """`target` goes no further until the flag is set, and then clears it."""
    core = current()
    flag = _flag(core, source, target, event_id)
    core.wait(int(target), flag)


def pipe_barrier(pipe: Pipe | None = None) -> None:
    """The pipe's earlier instructions complete before its later ones start. With no pipe, all wait for all."""
    core = current()
    if pipe is not None:
        core.drain(_number(pipe))
        return
    for source in reversed(range(len(NAMES))):
        signal = Signal(f"{NAMES[source]} to reach the barrier", source)
        core.send(signal)
        core.wait(SCALAR, signal)


def _number(pipe: Pipe) -> int:
    if not isinstance(pipe, Pipe):
        raise fault("bad operand", f"expected a pipe, such as Pipe.MTE2, not {pipe!r}")
    return int(pipe)


def _flag(core: Core, source: Pipe, target: Pipe, event_id: int) -> Signal:
    key = _number(source), _number(target), whole("event_id", event_id, 0, 7)
    if key not in core.flags:
        if source is target:
            raise fault("bad operand", "a flag joins two different pipes; within one, use pipe_barrier")
        core.flags[key] = Signal(f"flag {event_id} from {NAMES[source]} to {NAMES[target]}", key[0])
    return core.flags[key]
