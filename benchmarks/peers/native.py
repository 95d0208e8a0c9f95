"""Builds a C++ peer on first use, into a cache outside the source tree, and talks to it.

A peer times itself, so neither its start-up nor the pipe is counted. Between requests it is blocked on its input and
its workers are asleep, so it takes nothing from the contender whose turn it is.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

COMPILER = "g++"
FLAGS = ("-O2", "-std=c++20", "-DNDEBUG", "-pthread")
SOURCES = Path(__file__).parent
_SYSTEM_HEADERS = (Path("/usr/local/include"), Path("/usr/include"))


class NotInstalled(Exception):
    """A peer's library or the compiler isn't there. The message says how to get it."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "taskgraph-benchmarks"


def library_prefix() -> Path:
    """The conda environment that holds the peers' libraries."""
    return cache_folder() / "peers"


def _options_of(packages: Sequence[str]) -> list[str]:
    """The compiler's options for the first of these that pkg-config knows."""
    for package in packages if shutil.which("pkg-config") else ():
        found = subprocess.run(["pkg-config", "--cflags", "--libs", package], capture_output=True, text=True)
        if found.returncode == 0:
            return shlex.split(found.stdout)
    return []


def build(name: str, *, header: str, packages: Sequence[str] = ()) -> Path:
    """The program made from NAME.cpp. `header` is the library's own, and shows whether the library is installed.

    A library that must be linked gives its names in pkg-config as `packages`.
    """
    linking = _options_of(packages)
    options = [*FLAGS, f"-I{library_prefix() / 'include'}", *linking]
    folders = [*(Path(option[2:]) for option in options if option.startswith("-I")), *_SYSTEM_HEADERS]
    found = next((folder / header for folder in folders if (folder / header).exists()), None)
    if found is None or (packages and not linking) or not shutil.which(COMPILER):
        raise NotInstalled("install it with `python -m benchmarks.peers`")
    source = SOURCES / f"{name}.cpp"
    compiler = subprocess.run([COMPILER, "--version"], check=True, capture_output=True, text=True).stdout
    key = hashlib.sha256(repr((compiler, options)).encode())
    for path in (source, found, *sorted(SOURCES.glob("*.hpp"))):
        key.update(path.read_bytes())
    program = cache_folder() / f"{name}-{key.hexdigest()[:16]}"
    if not program.exists():
        cache_folder().mkdir(parents=True, exist_ok=True)
        # Moved into place once whole, so an interrupted build leaves nothing that looks finished.
        with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
            subprocess.run([COMPILER, source, "-o", Path(folder, name), *options], check=True)
            Path(folder, name).replace(program)
    return program


class Peer:
    """A running peer, which answers each line of request with one line."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self.pid = process.pid

    def ask(self, *words: object) -> str:
        assert self._process.stdin and self._process.stdout
        print(*words, file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return answer.strip()
        raise RuntimeError(f"the peer ended with status {self._process.wait()} when asked for {words[0]!r}")


def _environment() -> dict[str, str]:
    """Keeps StarPU to its defaults, its files in the cache folder, and its search for hardware off the network.

    It finds the cores with hwloc, whose plugins look for graphics cards by connecting to X servers. So hwloc, and the
    OpenCL loader too, are pointed at a folder with nothing in it.
    """
    nothing = cache_folder() / "empty"
    nothing.mkdir(parents=True, exist_ok=True)
    return {name: value for name, value in os.environ.items() if not name.startswith(("STARPU_", "OCL_ICD_"))} | {
        "STARPU_HOME": str(cache_folder()),
        "STARPU_PERF_MODEL_DIR": str(cache_folder() / "starpu-calibration"),
        "STARPU_SILENT": "1",
        "HWLOC_PLUGINS_PATH": str(nothing),
        "HWLOC_COMPONENTS": "-gl,-opencl",  # where they are built in
        "OCL_ICD_VENDORS": str(nothing),
    }


@contextmanager
def running(program: Path, *arguments: object, environment: dict[str, str] | None = None) -> Iterator[Peer]:
    command = [str(each) for each in (program, *arguments)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment or _environment()) as process:
        try:
            yield Peer(process)
        finally:
            process.kill()
