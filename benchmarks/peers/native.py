"""Builds a C++ peer on first use, into a cache outside the source tree, and talks to it.

A peer times itself, so neither its start-up nor the pipe is counted. Between requests it is blocked on its input and
its workers are asleep, so it takes nothing from the contender whose turn it is.
"""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

COMPILER = "g++"
FLAGS = ("-O2", "-std=c++20", "-DNDEBUG", "-pthread")
SOURCES = Path(__file__).parent


class NotInstalled(Exception):
    """A peer's library or the compiler isn't there. The message says how to get it."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "taskgraph-benchmarks"


def library_prefix() -> Path:
    """The conda environment that holds the peers' libraries."""
    return cache_folder() / "peers"


def build(name: str, *, header: str, link: Sequence[str] = ()) -> Path:
    """The program made from NAME.cpp. `header` is the library's own, and shows whether the library is installed."""
    include = library_prefix() / "include"
    if not (include / header).exists():
        raise NotInstalled("install it with `python -m benchmarks.peers`")
    if not shutil.which(COMPILER):
        raise NotInstalled(f"it needs {COMPILER}")
    source = SOURCES / f"{name}.cpp"
    options = [*FLAGS, f"-I{include}", *link]
    compiler = subprocess.run([COMPILER, "--version"], check=True, capture_output=True, text=True).stdout
    key = hashlib.sha256(repr((compiler, options)).encode())
    for path in (source, include / header, *sorted(SOURCES.glob("*.hpp"))):
        key.update(path.read_bytes())
    program = cache_folder() / f"{name}-{key.hexdigest()[:16]}"
    if not program.exists():
        # Moved into place once whole, so an interrupted build leaves nothing that looks finished.
        with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
            subprocess.run([COMPILER, source, "-o", Path(folder, name), *options], check=True)
            Path(folder, name).replace(program)
    return program


class Peer:
    """A running peer, which answers each line of request with one line."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def ask(self, *words: object) -> str:
        assert self._process.stdin and self._process.stdout
        print(*words, file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return answer.strip()
        raise RuntimeError(f"the peer ended with status {self._process.wait()} when asked for {words[0]!r}")


@contextmanager
def running(program: Path, *arguments: object) -> Iterator[Peer]:
    command = [str(each) for each in (program, *arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Peer(process)
        finally:
            process.kill()
