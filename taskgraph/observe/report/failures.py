"""What went wrong in a run: its errors with their tracebacks, and the tasks that didn't finish."""

import re
import traceback
from collections.abc import Hashable, Iterator, Sequence

from taskgraph.formats.text import counted, message_of, shortened
from taskgraph.observe.record import Record
from taskgraph.observe.report.markup import MOST_ROWS, table, task_link, text
from taskgraph.observe.tasks import Tasks

_MESSAGE_LINES, _TRACEBACK_LINES = 60, 300
_LONGEST_LINE = 1000


def errors(record: Record) -> Iterator[str]:
    """Errors that are alike are shown once, so that thousands of them don't hide a different one."""
    alike: dict[Hashable, list[BaseException]] = {}
    for error in record.errors:
        alike.setdefault(_origin(error), []).append(error)
    groups = list(alike.values())
    for number, (error, *others) in enumerate(groups[:MOST_ROWS]):
        yield f'<div class="error"><h3>{text(_summary(error), 400)}</h3>'
        yield from (f"<p>{text(note, _LONGEST_LINE)}</p>" for note in _clipped(_notes(error), MOST_ROWS))
        if error.__cause__ is not None:
            yield f"<p>caused by {text(_summary(error.__cause__), 400)}</p>"
        lines = [line for part in traceback.format_exception(error) for line in _clipped(_lines(part), _MESSAGE_LINES)]
        shown = "\n".join(text(line, _LONGEST_LINE) for line in _clipped(lines, _TRACEBACK_LINES))
        yield f"<details{'' if number else ' open'}><summary>Traceback</summary><pre>{shown}</pre></details>"
        if others:
            yield f'<p class="note">And {counted(len(others), "more error")} like it.</p>'
        yield "</div>"
    if left_out := sum(map(len, groups[MOST_ROWS:])):
        yield f'<p class="note">And {counted(left_out, "more error")}.</p>'


def unfinished(record: Record) -> Iterator[str]:
    tasks, why, rows, left_out = record.tasks, reasons(record.tasks), [], []
    for state in sorted({tasks.states[task] for task in why}, key=lambda each: (each == "cancelled", each)):
        members = [task for task in why if tasks.states[task] == state]
        for task in members[:MOST_ROWS]:
            name = task_link(task, tasks.names[task]) if record.spans else text(tasks.names[task], 100)
            rows.append([name, state, text(why[task], 160)])
        if len(members) > MOST_ROWS:
            left_out.append(f"{len(members) - MOST_ROWS:,} more {state}")
    yield table(["Task", "State", "Why"], rows)
    if left_out:
        hint = " The timeline's search finds each by name." if record.spans else ""
        yield f'<p class="note">And {", ".join(left_out)}.{hint}</p>'


def reasons(tasks: Tasks) -> dict[int, str]:
    """For each task that isn't done, why not."""
    waiting_for: dict[int, int] = {}  # for each node, a failed task that it depends on
    for node in tasks.order if tasks.errors else ():
        if (failed := node if node in tasks.errors else waiting_for.get(node)) is not None:
            for after in tasks.successors[node]:
                waiting_for.setdefault(after, failed)

    def reason(task: int) -> str:
        if task in tasks.errors:
            return tasks.errors[task].partition("\n")[0]
        if tasks.states[task] == "failed":
            return "The graph that it continued as failed."
        if task in waiting_for:
            return f"It needs '{shortened(tasks.names[waiting_for[task]], 60)}', which failed."
        return "The run was stopped first."

    return {task: reason(task) for task, state in enumerate(tasks.states) if state != "done"}


def _origin(error: BaseException) -> Hashable:
    """Errors are alike if one line raised them, with the same words. Their numbers may differ."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return type(error), re.sub(r"\d+", "0", _summary(error)), *frames[-1:]


def _summary(error: BaseException) -> str:
    first, *rest = message_of(error).strip().split("\n", 1)
    return f"{type(error).__name__}{': ' if first else ''}{first}{' …' if rest else ''}"


def _notes(error: BaseException) -> list[str]:
    """The exception's notes. The one from taskgraph names the task, its device, and the line that added it."""
    notes = getattr(error, "__notes__", None)
    return [note for note in notes if isinstance(note, str)] if isinstance(notes, list) else []


def _lines(part: str) -> list[str]:
    return part.removesuffix("\n").expandtabs(4).split("\n")


def _clipped(lines: Sequence[str], most: int) -> Sequence[str]:
    """Both ends are kept: a compiler's log starts with the cause, and a traceback ends with it."""
    if len(lines) <= most + 1:
        return lines
    return [*lines[: most // 2], f"… {len(lines) - most:,} lines left out …", *lines[-(most // 2) :]]
