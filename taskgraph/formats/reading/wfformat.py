"""WfFormat, the JSON in which WfCommons publishes runs of real workflows: versions 1.4 and 1.5.

A task's cost is its recorded runtime. An edge carries the files that its parent writes and its child reads. Tasks are
known by `id`, since names repeat; only files of version 1.4 may link them by name.
"""

import math
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from taskgraph.errors import GraphError
from taskgraph.formats.reading import limits
from taskgraph.formats.reading.json_syntax import parse
from taskgraph.formats.reading.parsed import ParsedGraph, quoted
from taskgraph.graph.options import DEFAULTS, Options

Object = dict[str, Any]

_OF_WORKFLOWS = ("schemaVersion", "workflow", "specification", "execution", "tasks", "files", "id", "name")
_OF_TASKS = ("category", "command", "program", "runtime", "runtimeInSeconds", "parents", "children")
_OF_FILES = ("inputFiles", "outputFiles", "sizeInBytes", "path", "link")
_KEPT = frozenset([*_OF_WORKFLOWS, *_OF_TASKS, *_OF_FILES])  # every key that is read below


class _Task(NamedTuple):
    name: str
    title: str
    seconds: float | None
    parents: list[str]
    children: list[str]
    reads: set[str]
    writes: dict[str, float | None]  # bytes, by file


def read_wfformat(text: str, default_name: str) -> ParsedGraph:
    document = parse(text, _KEPT)
    if not isinstance(document, dict) or not isinstance(document.get("workflow"), dict):
        raise GraphError('it is JSON, but not WfFormat: it has no "workflow" object')
    _check_version(document.get("schemaVersion"))
    workflow = document["workflow"]
    tasks = list(_tasks_1_5(workflow) if "specification" in workflow else _tasks_1_4(workflow))
    name = document.get("name")
    options = [DEFAULTS if task.seconds is None else Options(cost=task.seconds) for task in tasks]
    name = name if name and isinstance(name, str) else default_name
    return ParsedGraph(
        name, [task.name for task in tasks], [task.title for task in tasks], options, edges=_edges(tasks)
    )


def _check_version(version: Any) -> None:
    """Before 1.4 sizes had other units. A later 1.x is read for as long as it has the fields of 1.5."""
    minor = re.fullmatch(r"1\.([0-9]{1,3})(\.[0-9]+)?", str(version).strip())
    if version is not None and not (minor and int(minor[1]) >= 4):
        raise GraphError(
            f"it is in version {quoted(version)} of WfFormat, and taskgraph reads 1.4 and 1.5; "
            "WfCommons has a script that migrates older files"
        )


def _tasks_1_5(workflow: Object) -> Iterator[_Task]:
    specification = _object(workflow["specification"], '"specification"')
    sizes = {
        _key(file, "id", "a file"): _amount(file, "sizeInBytes", "file")
        for file in _objects(specification, "files", '"specification"')
    }
    records = _task_records(specification, '"specification"')
    names = _unique([_key(record, "id", f"task number {number}") for number, record in enumerate(records, 1)])
    executions = _objects(_object(workflow.get("execution") or {}, '"execution"'), "tasks", '"execution"')
    executed = _unique([_key(record, "id", 'a task of "execution"') for record in executions])
    if unknown := set(executed).difference(names):
        raise GraphError(f'"execution" has a task {quoted(min(unknown))}, which "specification" lacks')
    runs = dict(zip(executed, executions, strict=True))
    for name, record in zip(names, records, strict=True):
        parents, children, reads, writes = (
            _references(record, key) for key in ("parents", "children", "inputFiles", "outputFiles")
        )
        run, written = runs.get(name, {}), {file: sizes.get(file) for file in writes}
        seconds = _amount(run, "runtimeInSeconds", "task")
        yield _Task(name, _work(name, record, run), seconds, parents, children, set(reads), written)


def _tasks_1_4(workflow: Object) -> Iterator[_Task]:
    records = _task_records(workflow, '"workflow"')
    links = [(_references(record, "parents"), _references(record, "children")) for record in records]
    linked = {name for parents, children in links for name in parents + children}
    ids, names = ([_identifier(record.get(key)) for record in records] for key in ("id", "name"))
    faults = [(len(linked.difference(keys)), len(keys) - len(set(keys))) for keys in (ids, names)]
    key = "name" if None in ids or faults[1] < faults[0] else "id"
    writers: dict[str, str] = {}
    keys = _unique([_key(record, key, f"task number {number}") for number, record in enumerate(records, 1)], key)
    for name, record, (parents, children) in zip(keys, records, links, strict=True):
        reads, writes, owner = set(), {}, f"task {quoted(name)}"
        for file in _objects(record, "files", owner):
            # Nextflow's files share names, and differ in their folders.
            path = f"{file.get('path') or ''}".rstrip("/") + "/" + _key(file, "name", f"a file of {owner}").lstrip("/")
            link = str(file.get("link")).strip().lower()
            if link == "input":
                reads.add(path)
            elif link == "output":
                writes[path] = _amount(file, "sizeInBytes", "file")
            else:
                raise GraphError(f'a file of {owner} has the "link" {quoted(file.get("link"))}, not input or output')
        if not linked:  # then only the files give an order
            parents = [writers[path] for path in sorted(reads) if path in writers]
            writers |= dict.fromkeys(writes, name)
        seconds = _amount(record, "runtimeInSeconds" if "runtimeInSeconds" in record else "runtime", "task")
        yield _Task(name, _work(name, record, record), seconds, parents, children, reads, writes)


def _work(name: str, record: Object, run: Object) -> str:
    """What a task does. Nextflow says it in the name, and has a whole script as the program."""
    program = run["command"].get("program") if isinstance(run.get("command"), dict) else None
    titles = record.get("category"), record.get("name"), program
    return next((title for title in titles if isinstance(title, str) and title != name and "\n" not in title), "")


def _edges(tasks: list[_Task]) -> dict[tuple[int, int], int]:
    """An edge counts whichever of its ends lists it."""
    numbers = {task.name: number for number, task in enumerate(tasks)}
    edges: dict[tuple[int, int], int] = {}
    for number, task in enumerate(tasks):
        try:
            edges.update({(numbers[parent], number): 0 for parent in task.parents})
            edges.update({(number, numbers[child]): 0 for child in task.children})
        except KeyError as error:
            role, unknown = "parent" if error.args[0] in task.parents else "child", quoted(error.args[0])
            raise GraphError(f"task {quoted(task.name)} has the {role} {unknown}, which is no task's id") from None
        if len(edges) > limits.EDGES:
            raise limits.too_many("edges", limits.EDGES)
    unsized: set[str] = set()
    for before, after in edges:
        writes, reads = tasks[before].writes, tasks[after].reads
        shared = reads.intersection(writes) if len(writes) < len(reads) else [file for file in reads if file in writes]
        edges[before, after] = sum(round(writes[file] or 0) for file in shared)
        unsized.update(file for file in shared if writes[file] is None)
    if unsized:
        message = f"{len(unsized):,} of the files that pass between tasks, such as {quoted(min(unsized))}, have no size"
        warnings.warn(f"{message}; they count as empty", stacklevel=6)
    return edges


def _task_records(owner: Object, where: str) -> list[Object]:
    if owner.get("tasks") is None:
        raise GraphError(f'{where} has no "tasks"')
    return _objects(owner, "tasks", where)


def _object(value: Any, what: str) -> Object:
    if not isinstance(value, dict):
        raise GraphError(f"{what} must be an object, not {quoted(value)}")
    return value


def _objects(owner: Object, key: str, where: str) -> list[Object]:
    values = owner.get(key)
    if not isinstance(values, list | None):
        raise GraphError(f'the "{key}" of {where} must be a list, not {quoted(values)}')
    return [_object(value, f'each of the "{key}" of {where}') for value in values or ()]


def _identifier(value: Any) -> str | None:
    return str(value) if type(value) in (str, int) and value != "" else None


def _key(record: Object, key: str, what: str) -> str:
    if (value := _identifier(record.get(key))) is None:
        raise GraphError(f'{what} needs a string as its "{key}", not {quoted(record.get(key))}')
    return value


def _unique(keys: list[str], key: str = "id") -> list[str]:
    seen = set()
    for value in keys:
        if value in seen:
            raise GraphError(f"two tasks have the {key} {quoted(value)}")
        seen.add(value)
    return keys


def _references(record: Object, key: str) -> list[str]:
    values = [] if record.get(key) is None else record[key]
    if not isinstance(values, list) or not {str, int}.issuperset(map(type, values)):
        raise GraphError(f'the "{key}" of task {_title(record)} must be a list of ids, not {quoted(values)}')
    return list(map(str, values))


def _amount(record: Object, key: str, what: str) -> float | None:
    if (value := record.get(key)) is None:
        return None
    try:
        if type(value) in (int, float, str) and 0 <= float(value) < math.inf:
            return float(value)
    except (ValueError, OverflowError):
        pass
    raise GraphError(f'the "{key}" of {what} {_title(record)} must be a number, 0 or more, not {quoted(value)}')


def _title(record: Object) -> str:
    return quoted(record.get("id", record.get("name")))
