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
from taskgraph.formats.groups import group_tasks
from taskgraph.formats.labels import Labels
from taskgraph.formats.placeholder import Placeholder
from taskgraph.formats.text import exact, label, size
from taskgraph.graph.graph import Graph
from taskgraph.graph.op import Op
from taskgraph.graph.table import Table, function_name, given

FORMAT_VERSION = 1
INSTALL_HINT = "Install Graphviz: `apt install graphviz`, `brew install graphviz` or `conda install graphviz`."

_COLOURS = {
    "cpu": "#cfe2f7",
    "gpu": "#c9e9c0",
    "npu": "#fdd5a5",
    "fpga": "#ddcdf2",
    "dsp": "#faf0a8",
    "cluster": "#f9cfdf",
    "process": "#e6e0c8",
}
_OTHER_KIND = "#bde8e3"
_INPUT = 'shape=ellipse, fillcolor="#eeeeee"'
_EDGE_STYLES = {
    "value": "",
    "inferred": ', style=dashed, color="#c0392b", fontcolor="#c0392b"',
    "order": ", style=dotted",
}
_TEXT = ("dot", "gv")
_FEW = 3  # lines in a label, and copies of one label on the inferred edges into a task
_MAX_USES = 16  # of each task, tried for the label of an inferred edge: a task may have thousands

# A notebook asks for a picture of whatever a cell returns, so it must never wait long for one.
_INLINE_TASKS, _INLINE_EDGES, _INLINE_SECONDS = 300, 600, 10


def to_dot(graph: Graph, group: bool = False) -> str:
    return "\n".join((_grouped_statements if group else _statements)(graph, Edges(graph)))


def render(graph: Graph, path: str | os.PathLike[str], group: bool | None = None) -> Path:
    """Unless told, it groups the picture of a large graph, but never its text, which a program may load."""
    if group is None:
        group = len(graph) > _INLINE_TASKS and _extension(Path(path)) not in _TEXT
    return save(to_dot(graph, group), path)


def save(text: str, path: str | os.PathLike[str]) -> Path:
    """The file is written only once the picture is complete."""
    path = Path(path)
    extension = _extension(path)
    path.write_bytes(text.encode() if extension in _TEXT else draw(text, extension))
    return path


def _extension(path: Path) -> str:
    extension = path.suffix[1:].lower()
    if not extension.isalnum():
        raise ValueError(f"can't tell a picture format from {str(path)!r}; end it in .svg, .png, .pdf or .dot")
    return extension


def to_svg(graph: Graph) -> str | None:
    """None if there is no `dot`, or the graph is too large to take in at a glance."""
    if len(graph) > _INLINE_TASKS or shutil.which("dot") is None:
        return None
    edges = Edges(graph)
    if len(edges.kinds) > _INLINE_EDGES:
        return None
    try:
        return draw("\n".join(_statements(graph, edges)), "svg", _INLINE_SECONDS).decode()
    except (RuntimeError, subprocess.TimeoutExpired):
        return None


def draw(text: str, extension: str, timeout: float | None = None) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise RuntimeError(f"drawing a graph needs the `dot` program, which is not on PATH. {INSTALL_HINT}")
    dot = subprocess.run([program, f"-T{extension}"], input=text.encode(), capture_output=True, timeout=timeout)
    if dot.returncode:
        complaint = dot.stderr.decode(errors="replace").strip() or f"exit status {dot.returncode}"
        raise RuntimeError(f"dot couldn't draw the graph as {extension!r}: {complaint}")
    return dot.stdout


def opening(name: str, *notes: str, view: str = "") -> Iterator[str]:
    """A `view` marks a drawing whose nodes aren't simply the graph's tasks."""
    yield "digraph taskgraph {"
    yield f"  graph [tg_version={FORMAT_VERSION}, tg_name={exact(name)}, label={label(name, *notes)},"
    yield f'         {f"tg_view={view}, " if view else ""}labelloc=t, fontname="Helvetica"];'
    yield '  node [shape=box, style="rounded,filled", color="#555555", fontname="Helvetica", fontsize=11];'
    yield '  edge [color="#555555", fontname="Helvetica", fontsize=9, arrowsize=0.7];'


def colour(kinds: set[str]) -> str:
    """White, unless there is just one kind of device."""
    return _COLOURS.get(next(iter(kinds)), _OTHER_KIND) if len(kinds) == 1 else "#ffffff"


def _grouped_statements(graph: Graph, edges: Edges) -> Iterator[str]:
    table, tasks = graph._table, range(len(graph))
    successors: list[list[int]] = [[] for _ in range(len(tasks) + edges.joins)]
    for before, after in edges.kinds:
        successors[before].append(after)
    functions = ["input" if fn is given else function_name(fn) for fn in map(table.function, tasks)]
    places = [table.options_of(task).on for task in tasks]
    groups = group_tasks([table.name(task) for task in tasks], functions, places, successors)
    yield from opening(graph.name, groups.caption(), view="grouped")
    for number, (title, members) in enumerate(zip(groups.titles, groups.members, strict=True)):
        kinds = set().union(*(_kinds(table, task) for task in members))
        on = dict.fromkeys(device for task in members for device in places[task] or ())
        count = f" \N{MULTIPLICATION SIGN} {len(members):,}" if len(members) > 1 else ""
        style = _INPUT if all(table.function(task) is given for task in members) else f'fillcolor="{colour(kinds)}"'
        yield f"  g{number} [label={label(title + count, ' | '.join(on))}, tg_count={len(members)}, {style}];"
    for (tail, head), waiting in groups.edges.items():
        yield f"  g{tail} -> g{head} [label={label(f' {waiting:,}' if waiting > 1 else '')}];"
    yield "}\n"


def _kinds(table: Table, task: int) -> set[str]:
    kinds = {device.partition(":")[0] for device in table.options_of(task).on or ()}
    return kinds if kinds or isinstance(table.function(task), Op) else {"cpu"}


def _statements(graph: Graph, edges: Edges) -> Iterator[str]:
    table, tasks = graph._table, len(graph)
    yield from opening(graph.name)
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
    sample = {after: before for before, after in inferred if before < tasks <= after}  # one source of each join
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
    title = function.title if isinstance(function, Placeholder) and function.title not in name else ""
    yield f"label={label(title, name, ' | '.join(options.on or ()))}"
    yield f"tg_name={exact(name)}"
    if function is given:
        yield f"tg_kind=input, {_INPUT}"
        return
    yield f'fillcolor="{colour(_kinds(table, task))}"'
    if options.on:
        yield f"tg_on={exact(','.join(options.on))}"
    if options.cost is not None:
        cost = options.cost if isinstance(options.cost, float) else {str(k): v for k, v in options.cost.items()}
        yield f"tg_cost={exact(json.dumps(cost))}"
    if options.priority:
        yield f'tg_priority="{options.priority if type(options.priority) is int else float(options.priority)}"'
