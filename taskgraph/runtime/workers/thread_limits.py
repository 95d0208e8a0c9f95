"""Keeping BLAS and OpenMP from starting a thread for each core inside each of several workers.

Where a library's limit belongs to a thread, workers set their own, and the user's threads never notice. Where it
belongs to the process, it is lowered while any run is in flight and then put back. A limit is never raised.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController


class _Limit(NamedTuple):
    get: Callable[[], int | None]
    set: Callable[[int], Any]


class ThreadLimits:
    def __init__(self) -> None:
        self.per_thread: dict[str, _Limit] = {}  # by the library's path
        self._per_process: dict[str, _Limit] = {}
        self._modules = 0
        self._users: set[object] = set()  # the pools that have a run in flight
        self._lowered: list[tuple[Any, Any, int, int]] = []  # a limit's getter and setter; from, to
        self._lock = threading.RLock()

    def refresh(self) -> None:
        """Looking for libraries takes milliseconds, so it is done only when something has been imported."""
        if (modules := len(sys.modules)) == self._modules:
            return
        per_thread: dict[str, _Limit] = {}
        per_process: dict[str, _Limit] = {}
        for library in ThreadpoolController().lib_controllers:
            if _follows_openmp(library):
                continue
            found = per_thread if _is_per_thread(library) else per_process
            known = self.per_thread.get(library.filepath) or self._per_process.get(library.filepath)
            found[library.filepath] = known or _limit_of(library)
        self.per_thread, self._per_process, self._modules = per_thread, per_process, modules

    def limit_this_thread(self, most: int) -> None:
        for limit in self.per_thread.values():
            if (limit.get() or 0) > most:
                limit.set(most)

    def enter(self, user: object, most: int) -> None:
        with self._lock:
            self._users.add(user)
            for get_limit, set_limit in self._per_process.values():
                if (current := get_limit() or 0) > most:
                    self._lowered.append((get_limit, set_limit, current, most))
                    set_limit(most)

    def leave(self, user: object) -> None:
        """May be called again, if Ctrl-C cut it short."""
        with self._lock:
            self._users.discard(user)
            while self._lowered and not self._users:
                get_limit, set_limit, original, ours = self._lowered[-1]
                if get_limit() == ours:  # otherwise the user has set it since
                    set_limit(original)
                del self._lowered[-1]

    def after_fork(self) -> None:
        self._lock, self._users = threading.RLock(), set()
        self.leave(None)


def _follows_openmp(library: Any) -> bool:
    """Such an OpenBLAS asks its OpenMP library, which is limited in its own right, before every call.

    Older versions of threadpoolctl, such as 3.5, would limit it through a call that affects the whole process.
    """
    return bool(library.internal_api == "openblas" and library.threading_layer == "openmp")


def _is_per_thread(library: Any) -> bool:
    """MSVC's OpenMP, `vcomp`, follows version 2.0 of the standard, which has one limit for the process."""
    return bool(library.internal_api == "mkl" or (library.user_api == "openmp" and library.prefix != "vcomp"))


def _limit_of(library: Any) -> _Limit:
    if library.internal_api == "mkl":
        return _Limit(library.get_num_threads, library.dynlib.MKL_Set_Num_Threads_Local)
    if library.internal_api == "openblas":
        # threadpoolctl lets only one thread set this, and a run may end on any. These calls also keep the GIL.
        for name in (
            f"{prefix}openblas_%s_num_threads{end}" for prefix in ("", "scipy_") for end in ("", "64_", "_64")
        ):
            if hasattr(library.dynlib, name % "get"):
                dynlib = ctypes.PyDLL(library.filepath, handle=library.dynlib._handle)
                return _Limit(dynlib[name % "get"], dynlib[name % "set"])
    return _Limit(library.get_num_threads, library.set_num_threads)


thread_limits = ThreadLimits()
