"""The pieces of HTML that the page is made of. Users' text enters only through `text`."""

import html
from collections.abc import Iterable, Sequence

from taskgraph.formats.text import shortened

MOST_ROWS = 12


def text(content: str, longest: int = 240) -> str:
    return html.escape(shortened(content, longest))


def section(name: str, title: str, parts: Iterable[str]) -> str:
    return f'<section class="card" id="{name}"><h2>{title}</h2>\n' + "\n".join(parts) + "</section>"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML."""
    head = "".join(f"<th>{text(heading)}</th>" for heading in headings)
    body = "\n".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def task_link(task: int, name: str) -> str:
    """Selects the task on the timeline."""
    return f'<button class="link" data-task="{task}">{text(name, 100)}</button>'
