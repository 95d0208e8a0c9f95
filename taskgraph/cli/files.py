"""Arguments, loading and error handling shared by `taskgraph dot` and `taskgraph simulate`."""

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import taskgraph as tg
from taskgraph.cli.terminal import CommandError, print_error

STANDARD = "-"  # standard input or output; a file with this name is written ./-


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a DOT or WfFormat file, or - for standard input")
    parser.add_argument(
        "--flops", type=float, metavar="RATE", help="the size= of a DOT node that takes a second (default: 1e9)"
    )


def load(options: argparse.Namespace) -> tg.Graph:
    from taskgraph.formats.reading.loader import FLOPS, load_from

    flops = FLOPS if options.flops is None else options.flops
    if options.file == STANDARD:
        return load_from(_standard_input(), Path("stdin"), flops)
    return tg.load(Path(options.file), flops=flops)


def _standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise CommandError("standard input is closed")
    return sys.stdin.buffer


def check_outputs(file: str, *outputs: Path | None) -> None:
    """Refuses output paths that would overwrite the input or can't be written, before any time is spent."""
    source = os.stat(_standard_input().fileno() if file == STANDARD else file)
    paths = [path for path in outputs if path is not None]
    for path in paths:
        if path.exists() and os.path.samestat(path.stat(), source):
            raise CommandError(f"{path} is the file being read; choose another name")
        if path.is_dir() or not path.parent.is_dir():
            raise CommandError(f"can't write {path}: " + ("it is a folder" if path.is_dir() else "no such folder"))
    if len({path.resolve() for path in paths}) < len(paths):
        raise CommandError(f"{paths[0]} is named for two outputs")


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Shows the library's warnings and refusals as lines of text, without source code."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except ValueError as error:
            raise CommandError(str(error)) from None
        finally:
            for message in dict.fromkeys(str(warning.message) for warning in caught):
                print_error(f"warning: {message}")
