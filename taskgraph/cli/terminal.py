"""Terminal output.

Names of files, tasks and devices come from the user, and may contain markup, emoji codes or control sequences. All
output goes through this module, which prints them literally.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from taskgraph.compiling import on_first_compile

_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling of many scripts


class CommandError(Exception):
    """The command can't go on, for a reason that the user can put right."""


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled out."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp") and c not in _JOINERS else c
        for c in text
    )


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(line: str = "", style: str | None = None) -> None:
    console().print(printable(line), style=style, soft_wrap=True)


def print_error(line: str) -> None:
    console(stderr=True).print(f"taskgraph: {printable(line)}", style="red", soft_wrap=True)


def announce_compiling() -> AbstractContextManager[None]:
    """Within the block, explains the wait the first time that machine code isn't found in the cache."""
    line = "taskgraph: compiling for this machine, which takes some seconds; later runs use the cached result"
    return on_first_compile(lambda: console(stderr=True).print(line, style="dim", soft_wrap=True))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)


def progress_bars() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console(), refresh_per_second=5, redirect_stderr=console(stderr=True).is_terminal)


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} GiB"
