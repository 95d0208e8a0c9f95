"""WfFormat's JSON, parsed in memory that follows the size of its graph.

Python's parser builds every value before anything can look at one, at up to 25 times the bytes of its text. So the
brackets and commas are counted first, and a file with far more values than its tasks could need is refused unparsed.
"""

import json
import re
from typing import Any

import numpy as np

from taskgraph.errors import GraphError
from taskgraph.formats.reading import limits
from taskgraph.formats.text import counted

_TASKS = b"\1"  # stands for the string "tasks" while the text is scanned
_TASKS_LEVEL = 128  # plus the depth, which is less
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}",' + _TASKS))
_SCANNED_AT_ONCE = 1 << 20


def parse(text: str, kept: frozenset[str]) -> Any:
    """Objects have only the keys in `kept`. All that are left empty are one dict, which must not be changed."""
    _check_size(text)
    empty: dict[str, Any] = {}

    def trimmed(members: dict[str, Any]) -> dict[str, Any]:
        if not kept.issuperset(members):
            members = {key: value for key, value in members.items() if key in kept}
        return members or empty

    try:
        return json.loads(text, strict=False, object_hook=trimmed)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if text.startswith(("//", "/*", "#"), error.pos):
            cause = "JSON has no comments"
        elif text.startswith(("]", "}"), error.pos) and text[: error.pos].rstrip().endswith(","):
            cause = "the comma before this bracket has nothing after it"
        raise GraphError(f"line {error.lineno}, column {error.colno}: broken JSON: {cause}") from None
    except ValueError:
        raise GraphError("it holds a number with thousands of digits") from None


def _check_size(text: str) -> None:
    values, levels = _scan(text)
    tasks = 0
    for depth in (2, 3):  # of the key "tasks" in versions 1.4 and 1.5; its list ends at a comma that is no deeper
        for found in re.finditer(b"%c[^\0-%c]*" % (_TASKS_LEVEL + depth, depth), levels):
            tasks = max(tasks, levels.count(depth + 1, *found.span()) + 1)
    if tasks > limits.TASKS:
        raise limits.too_many("tasks", limits.TASKS)
    if values > (most := limits.JSON_VALUES + limits.JSON_VALUES_PER_TASK * tasks):
        raise limits.too_many(f"JSON values for {counted(tasks, 'task')}", most)


def _scan(text: str) -> tuple[int, bytearray]:
    """The number of values, and a byte for the depth of each comma and each "tasks", in order.

    Deep nesting is refused here, since the parser recurses, and how deep it may go depends on the version of Python.
    """
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.replace(b'"tasks"', _TASKS).translate(None, _NOT_STRUCTURE), np.uint8)
    values = depth = quotes = 0
    levels = bytearray()
    for start in range(0, len(marks), _SCANNED_AT_ONCE):
        part = marks[start : start + _SCANNED_AT_ONCE]
        is_quote = part == ord('"')
        part = part[(quotes + np.cumsum(is_quote, dtype=np.uint8)) % 2 == 0]  # outside strings
        quotes = (quotes + int(np.count_nonzero(is_quote))) % 2
        opens, closes = (part == ord("[")) | (part == ord("{")), (part == ord("]")) | (part == ord("}"))
        depths = depth + np.cumsum(opens.astype(np.int8) - closes, dtype=np.int32)
        if depths.max(initial=0) > limits.DEPTH:
            raise limits.too_many("levels of nesting", limits.DEPTH)
        depth = int(depths[-1]) if len(depths) else depth
        commas, keys = part == ord(","), part == ord(_TASKS)
        values += int(np.count_nonzero(commas | opens))
        levels += (depths.clip(0) + _TASKS_LEVEL * keys)[commas | keys].astype(np.uint8).tobytes()
    return values, levels
