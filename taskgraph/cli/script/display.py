"""The monitor of `taskgraph run --top`. It draws on standard error, below whatever the script prints."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live

from taskgraph.cli.dashboard import dashboard
from taskgraph.observe.monitor.watch import Watch

INTERVAL_SECONDS = 0.5
_CLOSED_RUNTIMES = 4  # in the summary


@contextlib.contextmanager
def displayed() -> Iterator[None]:
    """Shows a live dashboard if standard error is a terminal, and always ends with the means over the whole time."""
    console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False)
    watch, stop, process = Watch(_CLOSED_RUNTIMES), threading.Event(), os.getpid()
    # Output that goes to a file or a pipe must arrive there untouched.
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())

    def refresh() -> None:
        before = None
        while not stop.wait(INTERVAL_SECONDS):
            now = watch.snapshot()
            now["runtimes"] = [runtime for runtime in now["runtimes"] if runtime["open"]] or now["runtimes"][-1:]
            live.update(dashboard(now, before), refresh=True)
            before = now

    thread = threading.Thread(target=refresh, name="taskgraph top", daemon=True)
    if is_live := sys.stderr.isatty():
        live.start()
        thread.start()
    try:
        yield
    finally:
        if os.getpid() == process:
            if is_live:
                stop.set()
                thread.join()
                live.stop()
            console.print(dashboard(watch.snapshot(), None))
            watch.close()
