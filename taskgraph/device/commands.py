"""The commands that device work is lowered to, and the optional interface for issuing many of them at once.

A command holds no buffer and no host array, so one list of commands serves run after run. Each `buffer` is an index
into a table of buffers, and each host array is a place in one of a few *anchor* arrays. Both tables come with the run.
None of this is part of the public executor contract yet.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from taskgraph.device.executor import DeviceArray, Job, Patch


class HostArray(NamedTuple):
    anchor: int
    address: int  # when the command was made; a run adds the distance that the anchor has moved since
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    is_contiguous: bool


class Upload(NamedTuple):
    source: HostArray
    target: DeviceArray
    offset: int  # of the array in its buffer


class Download(NamedTuple):
    source: DeviceArray
    offset: int
    target: HostArray


class Publish(NamedTuple):
    """Shows the host what kernels wrote to a buffer that is the host's own memory."""

    source: DeviceArray
    target: HostArray


class Copy(NamedTuple):
    source: Patch
    target: Patch
    box: tuple[int, int, int]


class PeerCopy(NamedTuple):
    peer: Any  # the executor that has the source
    source: DeviceArray
    source_offset: int
    target: DeviceArray
    target_offset: int


class Launch(NamedTuple):
    kernel: Any
    arguments: Sequence[Any]


class Load(NamedTuple):
    kernel: Any


Command: TypeAlias = Upload | Download | Publish | Copy | PeerCopy | Launch | Load


class Playback(Job):
    """The job of a tape. With an `error`, the first `completed` commands still ended well, and no later one ran."""

    __slots__ = ()
    completed: int
    times: Any  # if it was timed: an array with each command's start and end, as in `start_ns`

    def waiter(self) -> Any:
        """An object whose `wait` blocks without the GIL until the job has ended; None if it isn't enqueued yet."""


class Recorder(Protocol):
    """Issues consecutive commands, in order, as one job."""

    attended: bool  # a thread will wait for the playbacks, so their ends needn't ring the doorbell

    def takes(self, command: Command) -> bool: ...

    def record(self, commands: Sequence[Command]) -> Any:
        """A tape. Raises what launching the commands would raise for their arguments."""

    def table(self, buffers: Sequence[Any]) -> Any:
        """The table of buffers as `play` takes it. Other devices' buffers are None."""

    def play(self, tape: Any, table: Any, shifts: Sequence[int], after: Sequence[Job], timed: bool) -> Playback:
        """`shifts` has the distance that each anchor has moved."""

    def run(self, tape: Any, table: Any, shifts: Sequence[int], loop: Any) -> tuple[int, Job | None]:
        """Plays a tape and waits for it, with no other job in flight. `loop` is an array of four words: the most
        passes, the address and size of bytes that end the loop once one isn't zero, and the address of a byte that
        stops it. Returns the whole passes, and a failed playback if one more was begun."""
