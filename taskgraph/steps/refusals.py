"""Telling a user which line of theirs can't be a step, and what to write instead."""

import linecache
from pathlib import Path
from types import FrameType

import numpy as np

from taskgraph.device import Unsupported

_LIBRARIES = tuple(str(Path(file).parent / "_")[:-1] for file in (__file__, np.__file__))


class StepError(Unsupported):
    """The body uses something that generated code can't do."""


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_LIBRARIES)


def locate(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    return f"{file}:{line}" + (f": `{text}`" if text else "")
