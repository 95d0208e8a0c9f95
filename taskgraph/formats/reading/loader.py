"""`tg.load`: the content of a file, not its name, says which format it is in."""

import math
import os
import re
from numbers import Real
from pathlib import Path

from taskgraph.errors import GraphError
from taskgraph.formats.reading import limits
from taskgraph.formats.reading.dot import read_dot
from taskgraph.formats.reading.encoding import decode
from taskgraph.formats.reading.wfformat import read_wfformat
from taskgraph.graph.graph import Graph

FLOPS = 1e9
_JSON = re.compile(r"(?:\s++|//[^\n]*+|#[^\n]*+|/\*.*?\*/)*+[{\[]", re.DOTALL)  # a comment is reported as JSON's fault


def load(path: str | os.PathLike[str], *, flops: float = FLOPS) -> Graph:
    """The graph in a DOT or WfFormat file. Its tasks have the file's names and costs, and do nothing when run.

    `flops` is the work done in a second, which turns the `size` of a DOT node into a cost.
    """
    if not isinstance(flops, Real) or not 0 < flops < math.inf:
        raise ValueError(f"flops must be a finite number above 0, not {flops!r}")
    if isinstance(path, str) and re.match(r"\s*((strict\s+)?digraph\b[^{]*)?\{.*\n", path):
        raise ValueError("load takes the path of a file, not its text")
    path = Path(path)
    try:
        data = _read(path)
        text = _unfenced(decode(data))
        if not text or text.isspace():
            raise GraphError("the file is empty")
        if _JSON.match(text):
            return read_wfformat(text, path.stem).graph()
        return read_dot(data, text, path.stem, float(flops)).graph()
    except GraphError as error:
        hint = " (loading never runs Python; save the graph with g.render('graph.dot'))" if path.suffix == ".py" else ""
        raise type(error)(f"{path}: {error}{hint}") from None


def _unfenced(text: str) -> str:
    """Without the Markdown fence that comes along when a graph is copied from a page. Lines keep their numbers."""
    if (fence := re.match(r"(\s*+)```[\w ]*+(?=\n)", text)) and text.rstrip().endswith("\n```"):
        return fence[1] + text.rstrip()[fence.end() : -3]
    return text


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe
        if size > limits.FILE_BYTES or len(data := file.read(limits.FILE_BYTES + 1)) > limits.FILE_BYTES:
            raise limits.too_many("bytes", limits.FILE_BYTES)
    return data
