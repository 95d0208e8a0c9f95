"""Compiling with numba, and keeping the machine code on disk: for the core, the planner and the CPU's kernels.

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
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def jit(function: Callable[..., Any], sources: Sequence[Path] | None = None, **options: Any) -> Any:
    """`numba.njit(function, **options)`, cached until one of `sources` changes.

    `sources` must cover all that the function calls, and defaults to the Python files in the function's own folder.
    """
    import numba  # here, because a program that only builds a graph does without it

    dispatcher = numba.jit(function, **{"nopython": True, **options})
    if dispatcher is not function:  # as it is under NUMBA_DISABLE_JIT
        files = sources_beside(function.__code__.co_filename) if sources is None else tuple(sources)
        with contextlib.suppress(RuntimeError, OSError):  # nowhere to write, so each process compiles
            dispatcher._cache = _cache_class()(function, _digest(files) if files else None)
    return dispatcher


@functools.cache
def sources_beside(file: str) -> tuple[Path, ...]:
    return tuple(sorted(Path(file).parent.glob("*.py"))) if Path(file).is_file() else ()


@functools.cache
def _digest(files: tuple[Path, ...]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def _cache_class() -> Any:
    from numba.core import caching

    class CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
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
        def __init__(self, function: Callable[..., Any], digest: str | None) -> None:
            super().__init__(function)
            stamp = digest or self._impl.locator.get_source_stamp()
            self._cache_file = CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

        def _guard_against_spurious_io_errors(self) -> Any:
            """numba loads and saves inside this."""
            return contextlib.suppress(Exception)

        def flush(self) -> None:
            with contextlib.suppress(OSError):
                super().flush()

    return Cache
