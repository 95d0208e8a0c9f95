"""A finished run as DOT text: where each task ran and for how long, its copies, the failures and the critical path."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from taskgraph.formats.dot import colour, opening, save
from taskgraph.formats.groups import group_tasks
from taskgraph.formats.text import counted, duration, exact, label, shortened, size
from taskgraph.observe.analysis import COPIES
from taskgraph.observe.record import Record

MOST_TASKS = 100  # drawn one by one, unless the caller says otherwise
_CRITICAL = 'color="#b45309", penwidth=2.6, tg_critical=true'
_COPY_WORDS = {"h2d": "uploaded", "d2h": "downloaded", "d2d": "copied"}


def to_dot(record: Record, group: bool | None = None) -> str:
    return "\n".join(_Drawing(record).statements(record.tasks.count > MOST_TASKS if group is None else group))


def render(record: Record, path: str | os.PathLike[str], group: bool | None = None) -> Path:
    return save(to_dot(record, group), path)


class _Drawing:
    def __init__(self, record: Record) -> None:
        self._record, self._tasks, self._analysis = record, record.tasks, record.analysis
        self._labels = {device.name: device.label for device in record.devices}
        self._critical = set(self._analysis.critical_nodes)
        self._copies: dict[int, list[tuple[str, int, int]]] = {}
        for span in record.spans:
            if span.kind in COPIES:
                self._copies.setdefault(span.task, []).append((span.kind, span.nbytes, span.end_ns - span.start_ns))

    def statements(self, grouped: bool) -> Iterator[str]:
        yield from self._grouped() if grouped else self._one_by_one()
        yield "}\n"

    def _opening(self, *notes: str) -> Iterator[str]:
        record = self._record
        time = f" after {duration(record.end_ns - record.start_ns)}" if record.traced else ""
        return opening(record.name, record.outcome + time, *notes, view="run")

    def _one_by_one(self) -> Iterator[str]:
        tasks = self._tasks
        yield from self._opening()
        for task, name in enumerate(tasks.names):
            yield f"  t{task} [tg_name={exact(name)}, tg_state={tasks.states[task]}, {self._box(name, [task])}];"
        ids = {task: f"t{task}" for task in range(tasks.count)}
        for node in reversed(tasks.order):  # a join that leads to no task isn't worth drawing
            if node >= tasks.count and any(after in ids for after in tasks.successors[node]):
                ids[node] = f"j{node - tasks.count}"
                yield f"  {ids[node]} [tg_kind=join, shape=point, width=0.1];"
        critical = set(pairwise(self._analysis.critical_nodes))
        for node, tail in ids.items():
            for after in tasks.successors[node]:
                if after in ids:
                    yield f"  {tail} -> {ids[after]}{f' [{_CRITICAL}]' if (node, after) in critical else ''};"

    def _grouped(self) -> Iterator[str]:
        tasks, analysis = self._tasks, self._analysis
        # Failures get boxes of their own, so that one among thousands shows.
        places = [
            (span and span.device, state == "failed") for span, state in zip(analysis.last, tasks.states, strict=True)
        ]
        groups = group_tasks(tasks.names, tasks.functions, places, tasks.successors)
        yield from self._opening(groups.caption())
        for number, (title, members) in enumerate(zip(groups.titles, groups.members, strict=True)):
            yield f"  g{number} [tg_count={len(members)}, {self._box(title, members)}];"
        critical = set(pairwise(groups.of_task[task] for task in analysis.critical_path))
        for (tail, head), count in groups.edges.items():
            marks = [f"label={label(f' {count:,}' if count > 1 else '')}", *[_CRITICAL] * ((tail, head) in critical)]
            yield f"  g{tail} -> g{head} [{', '.join(marks)}];"

    def _box(self, title: str, members: Sequence[int]) -> str:
        tasks = self._tasks
        states = Counter(tasks.states[task] for task in members)
        spans = [span for task in members if (span := self._analysis.last[task]) is not None]
        devices = list(dict.fromkeys(span.device for span in spans))
        lines = [title if len(members) == 1 else f"{title} \N{MULTIPLICATION SIGN} {len(members):,}"]
        if spans:
            total = sum(self._analysis.duration[task] for task in members)
            each = f", {duration(total / len(spans))} each" if len(spans) > 1 else ""
            lines.append(f"{', '.join(self._labels[name] for name in devices)}: {duration(total)}{each}")
        lines += self._copy_lines(members)
        if retries := sum(tasks.retries.get(task, 0) for task in members):
            lines.append(counted(retries, "retry", "retries"))
        lines += (state if len(members) == 1 else f"{n:,} {state}" for state, n in states.items() if state != "done")
        lines += [shortened(tasks.errors[task], 90) for task in members if task in tasks.errors][:1]

        style = f'fillcolor="{colour({name.partition(":")[0] for name in devices})}"'
        if "failed" in states:
            style = 'fillcolor="#f8b4b4", fontcolor="#7f1d1d"'
        elif "done" not in states:
            style = 'style="rounded,dashed", fontcolor="#777777"'
        elif all(task in tasks.inputs for task in members):
            style = 'shape=ellipse, fillcolor="#eeeeee"'
        if any(task in self._critical for task in members):
            style += f", {_CRITICAL}"
        return f"label={label(*lines)}, {style}"

    def _copy_lines(self, members: Sequence[int]) -> Iterator[str]:
        copies = [copy for task in members for copy in self._copies.get(task, ())]
        for kind, word in _COPY_WORDS.items():
            if alike := [copy for copy in copies if copy[0] == kind]:
                yield f"{word} {size(sum(copy[1] for copy in alike))} in {duration(sum(copy[2] for copy in alike))}"
