"""`tg.load`: the content of a file, not its name, says which format it is in."""

import os
from pathlib import Path

from taskgraph.errors import GraphError
from taskgraph.formats.reading import limits
from taskgraph.formats.reading.wfformat import read_wfformat
from taskgraph.graph.graph import Graph


def load(path: str | os.PathLike[str]) -> Graph:
    """The graph in a WfFormat file. Its tasks have the file's names and costs, and do nothing when run."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
        if len(data) > limits.FILE_BYTES:
            raise limits.too_many("bytes", limits.FILE_BYTES)
        return read_wfformat(data.decode("utf-8-sig"), path.stem).graph()
    except GraphError as error:
        raise type(error)(f"{path}: {error}") from None
