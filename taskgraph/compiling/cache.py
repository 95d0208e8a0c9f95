"""Keeps numba's machine code on disk.

numba's own `cache=True` falls short in three ways. It watches only the function's file, so it misses an edit to a
callee. It raises when a cache file is damaged or can't be written, in every later process too. And it trusts whichever
data file its index names, although a crash, or two processes saving at once, can leave other code under that name.

So an entry here carries a checksum, a digest of the sources and its own signature. An entry that fails any of those
is a miss, and is compiled and saved again. The cache can cost time, but never a result.
"""

import contextlib
import functools
import hashlib
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core import caching


class _CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    def save(self, key: Any, data: Any) -> None:
        entry = self._dump((self._version, self._source_stamp, key, data))
        super().save(key, (zlib.crc32(entry), entry))

    def load(self, key: Any) -> Any:
        checksum, entry = super().load(key) or (None, b"")
        if checksum != zlib.crc32(entry):  # LLVM would abort on damaged code, or run it
            return None
        *label, data = pickle.loads(entry)
        return data if label == [self._version, self._source_stamp, key] else None

    def _load_index(self) -> Any:
        try:
            return dict(super()._load_index())
        except Exception:  # unpickling damaged bytes can raise anything; the next save replaces them
            return {}


class Cache(caching.FunctionCache):  # type: ignore[misc]
    def __init__(
        self, function: Callable[..., Any], sources: tuple[Path, ...], freestanding: bool, on_miss: Callable[[], None]
    ) -> None:
        super().__init__(function)
        stamp = _digest(sources) if sources else self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)
        self._freestanding, self._on_miss = freestanding, on_miss

    def load_overload(self, signature: Any, context: Any) -> Any:
        if not self._freestanding:
            context.refresh()  # the first time, this imports most of numba, and SciPy if that is installed
        result = None
        with contextlib.suppress(Exception):
            result = self._load_overload(signature, context)
        if result is None:
            self._on_miss()
        return result

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            self._save_overload(signature, result)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            super().flush()


@functools.cache
def _digest(files: tuple[Path, ...]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
