"""Telling a user which line of theirs can't be a step, and what to write instead."""

import linecache
import os
import sys
from collections.abc import Mapping
from typing import Any

from taskgraph.device import Unsupported

_LIBRARIES = ("numba.", "numpy.", "scipy.", "taskgraph.steps.")
_STANDARD_FOLDER = os.path.dirname(os.__file__)


class StepError(Unsupported):
    """The body uses something that generated code can't do."""


def is_users(module: Mapping[str, Any]) -> bool:
    """Takes a module's globals. A user's module may have the name of a standard one, such as `wave`."""
    name = f"{module.get('__name__')}."
    if name.partition(".")[0] in sys.stdlib_module_names:
        return not str(module.get("__file__", _STANDARD_FOLDER)).startswith(_STANDARD_FOLDER)
    return not name.startswith(_LIBRARIES)


def locate(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    return f"{file}:{line}" + (f": `{text}`" if text else "")
