"""Watch a running program's devices, queues, memory and throughput."""

import argparse
import contextlib
import math
import time

from rich.live import Live

from taskgraph.cli.dashboard import dashboard
from taskgraph.cli.terminal import CommandError, console
from taskgraph.observe.monitor.client import Client
from taskgraph.observe.monitor.discovery import listening

_HOW = "Start it with `taskgraph run`, with TASKGRAPH_MONITOR=1, or with tg.Runtime(monitor=True)."
_FIRST_ANSWER_SECONDS = 60  # the process may have to compile the code that reads events
_ANSWER_SECONDS = 2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", nargs="?", type=int, metavar="PID", help="needed only if several processes opted in")
    parser.add_argument("--interval", type=float, default=0.5, metavar="SECONDS", help="between updates (0.5)")
    parser.add_argument("--once", action="store_true", help="print one screen and stop, as when output is piped")


def run(options: argparse.Namespace) -> int:
    if not 0.01 <= options.interval <= 3600 or math.isnan(options.interval):
        raise CommandError(f"--interval must be from 0.01 to 3600 seconds, not {options.interval}")
    pid = _chosen(options.pid)
    screen = console()
    with contextlib.closing(Client(pid)) as client:
        try:
            now = client.snapshot(_FIRST_ANSWER_SECONDS)
        except TimeoutError:
            raise CommandError(f"process {pid} doesn't answer; it may be stopped, or be holding the GIL") from None
        if now is None:
            raise CommandError(f"process {pid} has ended")
        once = options.once or not screen.is_terminal
        before, note, ended = None, "", False
        live = Live(dashboard(now, None), console=screen, screen=True, auto_refresh=False)
        with contextlib.suppress(KeyboardInterrupt), contextlib.nullcontext() if once else live:
            while not ended:
                if not once:
                    live.update(dashboard(now, before, note or "Ctrl-C leaves; the program goes on."), refresh=True)
                time.sleep(options.interval)
                try:
                    latest = client.snapshot(_ANSWER_SECONDS)
                except TimeoutError:
                    note, ended = "The process doesn't answer; it may be stopped, or be holding the GIL.", once
                    continue
                if latest is None:
                    note, ended = "The process has ended.", True
                else:
                    before, now, note, ended = now, latest, "", once
        screen.print(dashboard(now, before, note))
    return 0


def _chosen(pid: int | None) -> int:
    pids = listening()
    if pid is None and len(pids) == 1:
        return pids[0]
    if pid is not None and pid in pids:
        return pid
    if pid is not None:
        raise CommandError(f"process {pid} is not one of yours that opted in. {_HOW}")
    if not pids:
        raise CommandError(f"none of your processes has opted in. {_HOW}")
    raise CommandError(f"several processes have opted in, so name one: {', '.join(map(str, pids))}")
