"""What the commands that read a graph from a file have in common."""

import argparse
import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import taskgraph as tg
from taskgraph.cli.terminal import CommandError, complain


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a DOT or WfFormat file")
    parser.add_argument(
        "--flops", type=float, metavar="RATE", help="the size= of a DOT node that takes a second (default: 1e9)"
    )


def load(options: argparse.Namespace) -> tg.Graph:
    return tg.load(options.file) if options.flops is None else tg.load(options.file, flops=options.flops)


def check_outputs(source: Path, *outputs: Path | None) -> None:
    """Before the work, so that none of it is lost."""
    paths = [path for path in outputs if path is not None]
    for path in paths:
        if path.exists() and source.exists() and path.samefile(source):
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
                complain(f"warning: {message}")
