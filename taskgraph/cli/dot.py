"""Print a DOT or WfFormat file as taskgraph's DOT, or draw it."""

import argparse
import io
import os
import sys
from pathlib import Path

from taskgraph.cli import files
from taskgraph.cli.terminal import CommandError


def configure(parser: argparse.ArgumentParser) -> None:
    files.add_file_arguments(parser)
    parser.add_argument(
        "-o", "--output", default=files.STANDARD, metavar="PATH", help="write a .svg, .png, .pdf or .dot file"
    )
    parser.add_argument(
        "--group",
        action=argparse.BooleanOptionalAction,
        help="draw repeated tasks as one box (default: only in the picture of a large graph)",
    )


def run(options: argparse.Namespace) -> int:
    output = None if options.output == files.STANDARD else Path(options.output)
    files.check_outputs(options.file, output)
    with files.plain_messages():
        graph = files.load(options)
        if output is None:
            _print(graph.to_dot(bool(options.group)))
            return 0
        try:
            graph.render(output, options.group)
        except RuntimeError as error:  # Graphviz is missing, or refused
            raise CommandError(str(error)) from None
    return 0


def _print(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # DOT is UTF-8, whatever the terminal uses
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:  # a reader such as `head` closed the pipe; the flush at exit must not fail too
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
