"""A graph as DOT text, and as a picture.

Node ids are made up, so a task's name appears only inside quoted attributes. Those that start with `tg_` are for
programs, and `tg_version` changes if their meaning does. A join is drawn as a point, which keeps the text linear in
the size of the plan.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from taskgraph.formats.edges import Edge, Edges
from taskgraph.formats.labels import Labels, size
from taskgraph.formats.text import exact, label
from taskgraph.graph.graph import Graph
from taskgraph.graph.op import Op
from taskgraph.graph.table import Table, given

FORMAT_VERSION = 1
INSTALL_HINT = "Install Graphviz: `apt install graphviz`, `brew install graphviz` or `conda install graphviz`."

_COLOURS = {
    "cpu": "#cfe2f7",
    "gpu": "#c9e9c0",
    "npu": "#fdd5a5",
    "fpga": "#ddcdf2",
    "dsp": "#faf0a8",
    "cluster": "#f9cfdf",
}
_OTHER_KIND = "#bde8e3"
_EDGE_STYLES = {
    "value": "",
    "inferred": ', style=dashed, color="#c0392b", fontcolor="#c0392b"',
    "order": ", style=dotted",
}
_FEW = 3  # lines in a label, and copies of one label on the inferred edges into a task
_MAX_USES = 16  # of each task, tried for the label of an inferred edge: a task may have thousands

# A notebook asks for a picture of whatever a cell returns, so it must never wait long for one.
_INLINE_TASKS, _INLINE_EDGES, _INLINE_SECONDS = 300, 600, 10


def to_dot(graph: Graph) -> str:
    return "\n".join(_statements(graph, Edges(graph)))


def render(graph: Graph, path: str | os.PathLike[str]) -> Path:
    """The file is written only once the picture is complete."""
    path = Path(path)
    extension = path.suffix[1:].lower()
    if not extension.isalnum():
        raise ValueError(f"can't tell a picture format from {str(path)!r}; end it in .svg, .png, .pdf or .dot")
    text = to_dot(graph)
    path.write_bytes(text.encode() if extension in ("dot", "gv") else _draw(text, extension))
    return path


def to_svg(graph: Graph) -> str | None:
    """None if there is no `dot`, or the graph is too large to take in at a glance."""
    if len(graph) > _INLINE_TASKS or shutil.which("dot") is None:
        return None
    edges = Edges(graph)
    if len(edges.kinds) > _INLINE_EDGES:
        return None
    try:
        return _draw("\n".join(_statements(graph, edges)), "svg", _INLINE_SECONDS).decode()
    except (RuntimeError, subprocess.TimeoutExpired):
        return None


def _draw(text: str, extension: str, timeout: float | None = None) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise RuntimeError(f"drawing a graph needs the `dot` program, which is not on PATH. {INSTALL_HINT}")
    dot = subprocess.run([program, f"-T{extension}"], input=text.encode(), capture_output=True, timeout=timeout)
    if dot.returncode:
        complaint = dot.stderr.decode(errors="replace").strip() or f"exit status {dot.returncode}"
        raise RuntimeError(f"dot couldn't draw the graph as {extension!r}: {complaint}")
    return dot.stdout


def _statements(graph: Graph, edges: Edges) -> Iterator[str]:
    table, tasks = graph._table, len(graph)
    yield "digraph taskgraph {"
    yield f"  graph [tg_version={FORMAT_VERSION}, tg_name={exact(graph.name)}, label={label(graph.name)},"
    yield '         labelloc=t, fontname="Helvetica"];'
    yield '  node [shape=box, style="rounded,filled", color="#555555", fontname="Helvetica", fontsize=11];'
    yield '  edge [color="#555555", fontname="Helvetica", fontsize=9, arrowsize=0.7];'
    for task in range(tasks):
        yield f"  t{task} [{', '.join(_node_attributes(table, task))}];"
    for join in range(edges.joins):
        yield f"  j{join} [tg_kind=join, shape=point, width=0.1];"

    texts = _edge_texts(table, edges)
    for (before, after), kind in edges.kinds.items():
        lines = [text for text in texts.get((before, after), ()) if text]
        if len(lines) > _FEW:
            lines[_FEW - 1 :] = [f"and {len(lines) - _FEW + 1} more"]
        attributes = f"tg_kind={kind}{_EDGE_STYLES[kind]}"
        if nbytes := table.edge_bytes.get((before, after)):
            attributes += f", tg_nbytes={nbytes}"
            lines.append(size(nbytes))
        if lines:
            attributes += f", label={label(*(f' {line}' for line in lines))}"
        tail, head = (f"t{node}" if node < tasks else f"j{node - tasks}" for node in (before, after))
        yield f"  {tail} -> {head} [{attributes}];"
    yield "}\n"


def _edge_texts(table: Table, edges: Edges) -> dict[Edge, dict[str, None]]:
    """The distinct lines of each edge's label."""
    labels, tasks = Labels(table), len(table)
    texts: dict[Edge, dict[str, None]] = {}
    for call in range(len(table.functions)):
        for source, text in labels.operands(call):
            texts.setdefault((source, edges.entry(call)), {})[text] = None

    inferred = [edge for edge, kind in edges.kinds.items() if kind == "inferred"]
    sample = {after: before for before, after in inferred if before < tasks <= after}  # speaks for its join
    alike: dict[tuple[int, str], list[int]] = {}
    for before, after in inferred:
        if after < tasks or edges.is_entry(after):
            text = labels.shared(edges.uses(sample.get(before, before), _MAX_USES), edges.uses(after, _MAX_USES))
            alike.setdefault((after, text), []).append(before)
    for (after, text), sources in alike.items():
        for before in sources if len(sources) <= _FEW else sources[:1]:  # every label widens the picture
            texts[before, after] = {text: None}
    return texts


def _node_attributes(table: Table, task: int) -> Iterator[str]:
    name, function, options = table.name(task), table.function(task), table.options_of(task)
    yield f"label={label(name, ' | '.join(options.on or ()))}"
    yield f"tg_name={exact(name)}"
    if function is given:
        yield 'tg_kind=input, shape=ellipse, fillcolor="#eeeeee"'
        return
    kinds = {device.partition(":")[0] for device in options.on or ()}
    if not kinds and not isinstance(function, Op):
        kinds = {"cpu"}
    yield f'fillcolor="{_COLOURS.get(kinds.pop(), _OTHER_KIND) if len(kinds) == 1 else "#ffffff"}"'
    if options.on:
        yield f"tg_on={exact(','.join(options.on))}"
    if options.cost is not None:
        cost = options.cost if isinstance(options.cost, float) else {str(k): v for k, v in options.cost.items()}
        yield f"tg_cost={exact(json.dumps(cost))}"
    if options.priority:
        yield f'tg_priority="{options.priority if type(options.priority) is int else float(options.priority)}"'
