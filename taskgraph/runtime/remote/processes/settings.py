"""What a task on a thread would see of its process, and a worker would otherwise have from the time that it started."""

import contextlib
import os
import sys
from contextvars import Context
from typing import Any, NamedTuple

import numpy as np


class Settings(NamedTuple):
    folder: str | None
    path: list[str]
    environment: dict[bytes, bytes]
    errstate: dict[str, Any]


UNKNOWN = Settings(None, [], {}, {})
_USUAL_ERRSTATE: Any = Context().run(np.geterr)


def current(context: Context, last: Settings) -> Settings:
    """Returns `last` itself if nothing has changed."""
    try:
        folder = os.getcwd()
    except OSError:
        folder = None
    errstate: Any = context.copy().run(np.geterr) if context else _USUAL_ERRSTATE
    environment = os.environ._data  # type: ignore[attr-defined]  # decoding it would double a round trip
    if (folder, sys.path, environment, errstate) == last[:]:
        return last
    return Settings(folder, sys.path[:], environment.copy(), errstate)


def adopt(settings: Settings, last: Settings) -> None:
    if settings.folder is not None:
        with contextlib.suppress(OSError):
            os.chdir(settings.folder)
    sys.path[:] = settings.path
    for name in last.environment.keys() - settings.environment.keys():
        os.environb.pop(name, None)
    os.environb.update(settings.environment)
    np.seterr(**settings.errstate)
