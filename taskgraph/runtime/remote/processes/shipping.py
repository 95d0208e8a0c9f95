"""Pickling for a process that shares memory with this one. Large arrays go beside the pickle, not into it."""

import io
import marshal
import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskgraph.device.processes import Segment, segment_of
from taskgraph.graph.regions import address_of
from taskgraph.runtime.remote.packing import Pickler

LARGE = 1 << 15  # bytes, from which an array is worth placing
ALIGNMENT = 64

attached: dict[int, Segment] = {}  # in a worker: the parent's segments, by number
_classes_sent: weakref.WeakSet[type] = weakref.WeakSet()


class Overflow(BaseException):
    """An arena is over its limit. It is no Exception, so that a user's `__reduce__` lets it pass."""


class Arena:
    """Fills a segment from its start, for one batch."""

    def __init__(self, segment: Segment, limit: float = float("inf")) -> None:
        self.segment, self.end, self._limit = segment, 0, limit
        self.others: dict[int, Segment] = {}  # that the pickles refer to
        self.parcels: list[Parcel] = []  # that lie in some of those
        self.arrays = 0  # placed so far
        self._chunks: list[Any] = []
        self._pending = 0

    def take(self, nbytes: int, skew: int = 0) -> int:
        start = -(-self.end // ALIGNMENT) * ALIGNMENT + skew
        if start + nbytes > self._limit:
            raise Overflow
        self.segment.reach(start + nbytes)
        self.end = start + nbytes
        return start

    def place(self, array: NDArray[Any], skew: int = 0) -> NDArray[Any]:
        """A dense copy."""
        start = self.take(array.nbytes, skew)
        order: Any = "F" if array.flags.fnc else "C"
        copy: NDArray[Any] = np.ndarray(array.shape, array.dtype, self.segment.bytes(self.end), start, order=order)
        np.copyto(copy, array)
        self.arrays += 1
        return copy

    def put(self, data: bytes) -> int:
        start = self.take(len(data))
        self.segment.memory[start : self.end] = data
        return start

    def write(self, chunk: Any) -> None:
        """For a `Packer`, so that a pickle that is too long is cut short."""
        self._chunks.append(chunk if type(chunk) is bytes else pickle.PickleBuffer(chunk).raw())
        self._pending += len(self._chunks[-1])
        if self.end + self._pending > self._limit:
            raise Overflow

    def written(self) -> bytes:
        chunks, self._chunks, self._pending = self._chunks, [], 0
        return b"".join(chunks)


class Parcel:
    """A pickle that is passed on unopened, and becomes its value in the worker that it is sent to."""

    __slots__ = ("data", "loan", "segments")

    def __init__(self, data: bytes, segments: Sequence[Segment] = (), loan: object = None) -> None:
        self.data, self.segments = data, segments
        self.loan = loan  # keeps a pooled segment from being reused


class Packer(Pickler):
    """In a worker, `shared` has the only segments that the parent is sure to have still."""

    def __init__(self, arena: Arena, shared: Mapping[int, Segment] | None = None) -> None:
        super().__init__(arena, pickle.HIGHEST_PROTOCOL)
        self.arena, self._shared = arena, shared
        self.is_plain = True  # the last pickle has only built-in types

    def pack(self, value: Any) -> bytes:
        self.is_plain = True
        try:
            self.dump(value)
        finally:
            self.clear_memo()
            data = self.arena.written()
        return data

    def placed(self, array: NDArray[Any]) -> NDArray[Any] | None:
        """The array's copy in the arena, if it should have one. NumPy's own pickles may change the order of bytes."""
        return self.arena.place(array) if array.nbytes >= LARGE or not array.dtype.isnative else None

    def reducer_override(self, value: Any) -> Any:
        self.is_plain = False
        kind = type(value)
        if kind is np.ndarray or kind is np.memmap:
            return NotImplemented if value.dtype.hasobject or not value.nbytes else self._reduce_array(value)
        if kind is CodeType:  # cloudpickle would drop the file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        if kind is Parcel:
            self.arena.parcels.append(value)
            self.arena.others.update({segment.number: segment for segment in value.segments})
            return pickle.loads, (value.data,)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            _classes_sent.add(value)
        return reduced

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        writeable, found = array.flags.writeable, segment_of(array)
        if found and found[0].is_users and (self._shared is None or self._shared.get(found[0].number) is found[0]):
            self.arena.others[found[0].number] = found[0]
        elif (copy := self.placed(array)) is not None:
            array, found = copy, segment_of(copy)
        else:
            return NotImplemented
        assert found is not None
        segment, memory = found
        offset = address_of(array) - address_of(memory)
        return view, (segment.number, len(memory), offset, array.shape, array.dtype, array.strides, writeable)


def view(number: int, *layout: Any) -> Any:
    return _view(attached[number], *layout)


def _view(segment: Segment, size: int, offset: int, shape: Any, dtype: Any, strides: Any, writeable: bool) -> Any:
    array: NDArray[Any] = np.ndarray(shape, dtype, segment.bytes(size), offset, strides)
    array.flags.writeable = writeable
    return array


class Unpacker(pickle.Unpickler):
    """Opens a worker's result in the parent. `originals` are the objects that the task was given to write."""

    def __init__(self, data: bytes, segments: Mapping[int, Segment], originals: Sequence[Any] = ()) -> None:
        super().__init__(io.BytesIO(data))
        self._segments, self._originals = segments, originals

    def persistent_load(self, reference: Any) -> Any:
        """An original's position, and with that the layout if it is a new view of that array."""
        if type(reference) is int:
            return self._originals[reference]
        at, offset, shape, dtype, strides = reference
        return np.ndarray(shape, dtype, self._originals[at].ravel("K").view(np.uint8), offset, strides)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is view:
            return _owning(self._segments)
        return _sparing_ours(found) if name == "_class_setstate" else found


def _owning(segments: Mapping[int, Segment]) -> Callable[..., NDArray[Any]]:
    """The outbox will be reused, so its arrays are copied out."""

    def array_in(number: int, *layout: Any) -> Any:
        array = _view(segments[number], *layout)
        if segments[number].is_users:
            return array
        copy = array.copy("K")
        copy.flags.writeable = array.flags.writeable
        return copy

    return array_in


def _sparing_ours(set_state: Callable[[type, Any], Any]) -> Callable[[type, Any], Any]:
    """When a script's class comes back, cloudpickle would replace its methods with copies that have other globals."""
    return lambda cls, state: cls if cls in _classes_sent else set_state(cls, state)
