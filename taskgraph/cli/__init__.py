"""The `taskgraph` command.

To add a subcommand, write a module with `configure(parser)` and `run(options) -> exit status`, and list it in
`_COMMANDS`. The first line of the module's docstring is its help. A subcommand imports the runtime only inside `run`,
so that `--help` doesn't wait for numba.
"""

import argparse
import contextlib
import io
import sys
from collections.abc import Sequence

from taskgraph import __version__
from taskgraph.cli import demo, devices, dot, script, simulate, top
from taskgraph.cli.terminal import CommandError, announce_compiling, console, print_error

__all__ = ["main"]

_COMMANDS = {"demo": demo, "devices": devices, "run": script, "dot": dot, "simulate": simulate, "top": top}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="taskgraph", description="Run graphs of tasks across CPUs and accelerators.")
    parser.add_argument("--version", action="version", version=f"taskgraph {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=module.run)
        module.configure(command)
    options = parser.parse_args(arguments)
    if "run" not in options:
        parser.print_help()
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal's encoding lacks
    try:
        # A script's standard error is its own, unless a person is watching it.
        is_silent = options.run is script.run and not console(stderr=True).is_terminal
        with contextlib.nullcontext() if is_silent else announce_compiling():
            return int(options.run(options))
    except (CommandError, ImportError, OSError) as error:
        print_error(str(error))
        return 2
    except KeyboardInterrupt:
        print_error("interrupted")
        return 130
