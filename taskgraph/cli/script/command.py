"""`taskgraph run`. The script gets the arguments, search path and exit status that `python FILE.py` would give it."""

import argparse
import builtins
import contextlib
import os
import sys
import threading
import types
from pathlib import Path

from taskgraph.cli.terminal import CommandError, print_error

_WITH_PATH = ("--trace", "--report")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--top] [--trace PATH] [--report PATH] FILE.py [ARGUMENTS]"
    parser.add_argument("--top", action="store_true", help="show devices, queues, memory and throughput as it runs")
    parser.add_argument("--trace", metavar="PATH", help="write a Chrome trace of all its runs")
    parser.add_argument("--report", metavar="PATH", help="write an HTML report of its longest run")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="FILE.py", help="the script, and its arguments")


def run(options: argparse.Namespace) -> int:
    script, *arguments = _script_and_arguments(options)
    if not os.path.isfile(script):
        raise CommandError(f"there is no file {script}")
    trace, report = (_destination(path, script) for path in (options.trace, options.report))
    if trace is not None and trace == report:
        raise CommandError("--trace and --report need different files")

    from taskgraph.cli.script.collector import Collector
    from taskgraph.cli.script.display import displayed
    from taskgraph.observe.monitor.discovery import CAN_ATTACH
    from taskgraph.observe.monitor.server import publish
    from taskgraph.observe.monitor.watch import make_watchable
    from taskgraph.runtime.runtime import on_new_runtime

    collector, process = Collector(), os.getpid()
    on_new_runtime.append(publish if CAN_ATTACH else make_watchable)
    if trace or report:
        on_new_runtime.append(collector.follow)
    with displayed() if options.top else contextlib.nullcontext():
        status = _run_script(script, arguments)
    if (trace or report) and os.getpid() == process:  # a child that the script forked may come this far too
        try:
            collector.write(trace, report)
        except OSError as error:
            print_error(str(error))
            return status or 2
    return status


def _script_and_arguments(options: argparse.Namespace) -> list[str]:
    """Our options may follow the script's name, up to a `--`, but only if none of them came before it."""
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise CommandError("name the script to run, as in `taskgraph run --top FILE.py`")
    if options.top or options.trace is not None or options.report is not None:
        return list(words)
    kept, rest = [words[0]], iter(words[1:])
    for word in rest:
        name, equals, value = word.partition("=")
        if word == "--":
            kept += rest
        elif word == "--top":
            options.top = True
        elif name in _WITH_PATH:
            value = value if equals else next(rest, "")
            if not value or (value.startswith("--") and not equals):
                raise CommandError(f"{name} needs a path. If it is the script's own option, put -- before it")
            setattr(options, name[2:], value)
        else:
            kept.append(word)
    return kept


def _destination(path: str | None, script: str) -> Path | None:
    """Resolves and checks an output path now, because the script may run for long and change the working folder."""
    if path is None:
        return None
    destination = Path(path).resolve()
    if destination.suffix == ".py" or (destination.exists() and destination.samefile(script)):
        raise CommandError(f"{path} is a script, and would be overwritten; name a file for the output")
    if destination.is_dir() or not destination.parent.is_dir():
        raise CommandError(f"{path} must name a file in a folder that exists")
    if not os.access(destination if destination.exists() else destination.parent, os.W_OK):
        raise CommandError(f"{path} can't be written")
    return destination


def _run_script(script: str, arguments: list[str]) -> int:
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    try:
        status = _status_of(os.path.abspath(script))
        threading._shutdown()  # type: ignore[attr-defined]  # joins the script's threads, as Python would
    except KeyboardInterrupt:
        return 130
    return status


def _status_of(path: str) -> int:
    try:
        # runpy would restore `__main__` afterwards, but the script's threads and exit handlers may still need it.
        module = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(module).update(__file__=path, __builtins__=builtins)
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
