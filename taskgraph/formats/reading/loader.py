"""`tg.load`: the content of a file, not its name, says which format it is in."""

import math
import os
import re
import warnings
from numbers import Real
from pathlib import Path
from typing import BinaryIO

from taskgraph.errors import GraphError
from taskgraph.formats.reading import limits
from taskgraph.formats.reading.dot import read_dot
from taskgraph.formats.reading.encoding import decode
from taskgraph.formats.reading.parsed import ParsedGraph, quoted
from taskgraph.formats.reading.wfformat import read_wfformat
from taskgraph.graph.graph import Graph

FLOPS = 1e9
_COMMENTS = r"(?:\s++|//[^\n]*+|#[^\n]*+|/\*.*?\*/)*+"
_JSON = re.compile(_COMMENTS + r"([{\[])", re.DOTALL)  # skips comments, so that the JSON parser can report them
_WORKFLOW = re.compile(r"""workflow["'\u201d]?\s*+:""")  # wrong quotes too, for the JSON parser to report
_WORKFLOW_OBJECT = re.compile(r'"workflow"\s*+:\s*+\{')
_HEADER = r'(?:strict\s++)?(?:digraph\b|graph\b\s*+(?:\w++|"[^"\n]*+")?\s*+\{)'
_DOT = re.compile(rf"{_COMMENTS}(?:strict\b|{_HEADER})", re.DOTALL | re.IGNORECASE)
_LATER_DOT = re.compile(rf"\n[ \t]*+(?={_HEADER})", re.IGNORECASE)


def load(path: str | os.PathLike[str], *, flops: float = FLOPS) -> Graph:
    """The graph in a DOT or WfFormat file. Its tasks have the file's names and costs, and do nothing when run.

    `flops` is the work done in a second, which turns the `size` of a DOT node into a cost.
    """
    if isinstance(path, str) and re.match(r"\s*((strict\s+)?digraph\b[^{]*)?\{.*\n", path):
        raise ValueError("load takes the path of a file, not its text")
    with Path(path).open("rb") as file:
        return load_from(file, Path(path), flops)


def load_from(file: BinaryIO, path: Path, flops: float = FLOPS) -> Graph:
    """`path` names the file in messages, and names a graph that has no name of its own."""
    if not isinstance(flops, Real) or not 0 < flops < math.inf:
        raise ValueError(f"flops must be a finite number above 0, not {flops!r}")
    try:
        return _parse(_read(file), path.stem, float(flops)).graph()
    except GraphError as error:
        hint = " (loading never runs Python; save the graph with g.render('graph.dot'))" if path.suffix == ".py" else ""
        raise type(error)(f"{path}: {error}{hint}") from None


def _parse(data: bytes, default_name: str, flops: float) -> ParsedGraph:
    text = _unfenced(decode(data))
    if not text or text.isspace():
        raise GraphError("the file is empty")
    bracket, start = _JSON.match(text), _end_of_log(text)
    # A workflow's scripts may hold DOT, and a log before DOT may speak of workflows.
    if bracket and bracket[1] == "{" and (_WORKFLOW_OBJECT if start else _WORKFLOW).search(text):
        return read_wfformat(text, default_name)
    if start:
        first = quoted(text[:start].strip().partition("\n")[0])
        line = text.count("\n", 0, start) + 1
        warnings.warn(f"the graph starts on line {line}; the text before it, from {first}, is ignored", stacklevel=4)
    elif bracket:
        raise GraphError("it is not WfFormat, which is an object with a \"workflow\" in it, and has no DOT 'digraph'")

    def in_charset(charset: str) -> str:
        decoded = _unfenced(decode(data, charset)) if charset else text
        end = _end_of_log(decoded)
        return "\n" * decoded.count("\n", 0, end) + decoded[end:]

    return read_dot(in_charset, default_name, flops)


def _end_of_log(text: str) -> int:
    """Workflow tools print log lines before their DOT. Returns where the DOT starts, or 0 if there are none."""
    later = None if _DOT.match(text) else _LATER_DOT.search(text)
    return later.end() if later else 0


def _unfenced(text: str) -> str:
    """Without the Markdown fence that comes along when a graph is copied from a page. Lines keep their numbers."""
    if (fence := re.match(r"(\s*+)```[\w ]*+(?=\n)", text)) and text.rstrip().endswith("\n```"):
        return fence[1] + text.rstrip()[fence.end() : -3]
    return text


def _read(file: BinaryIO) -> bytes:
    size = os.fstat(file.fileno()).st_size  # 0 for a pipe
    if size > limits.FILE_BYTES or len(data := file.read(limits.FILE_BYTES + 1)) > limits.FILE_BYTES:
        raise limits.too_many("bytes", limits.FILE_BYTES)
    return data
