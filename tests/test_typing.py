"""mypy and pyright know the types of results, and accept the docs' snippets and the examples."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.test_docs import SNIPPETS, name_of

RESULTS = """
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, assert_type

import taskgraph as tg


def halve(x: int) -> float: ...
def grow() -> tg.Task[str]: ...
def shrink(n: int) -> tg.Task[int] | int: ...
async def fetch() -> bytes: ...


async def main() -> None:
    g = tg.Graph()
    half = g.add(halve, 3, keep=True)
    assert_type(half, tg.Task[float])
    assert_type(g.add(grow), tg.Task[str])
    assert_type(g.add(shrink, 3), tg.Task[int])
    assert_type(g.add(fetch, on="asyncio", timeout=1), tg.Task[bytes])
    assert_type(g.add(fetch), tg.Task[Coroutine[Any, Any, bytes]])  # pyright: ignore[reportAssertTypeFailure]
    assert_type(g.input("x"), tg.Task[Any])
    g.add(halve, retry=1)  # type: ignore[call-overload]
    async with tg.Runtime() as rt:
        run = await rt.submit(g)
        assert_type(run[half], float)
        assert_type(run[[half, half]], list[float])
        assert_type(run[g.add_many(halve, 3)], list[float])
        assert_type(run["name"], Any)
        assert_type(run.future(half), Future[float])
        assert_type(run.future(), Future[tg.Run])
        assert_type(rt.futures().submit(halve, 3), Future[float])
        print(run.error.exceptions, run[[half, half[0], "name"]])
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    (folder / "results.py").write_text(RESULTS.replace(": ...", ":\n    raise NotImplementedError"))
    for page, snippets in SNIPPETS.items():
        if snippets:
            module = re.sub(r"\W", "_", name_of(page))
            (folder / f"page_{module}.py").write_text("\n".join(snippets), "utf-8")
    for example in (ROOT / "examples").glob("*.py"):
        shutil.copy(example, folder / f"example_{example.name}")
    return folder


def complaints(*command):
    done = subprocess.run([sys.executable, "-m", *map(str, command)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode in (0, 1) and re.search(r"source files|\d+ errors?,", done.stdout), done.stderr
    return re.findall(r".* error: .*", done.stdout)


@pytest.mark.timeout(300)
def test_mypy(programs):
    pytest.importorskip("mypy")
    # A page's snippets run as one program here, and so reuse names that a reader's programs wouldn't.
    lenient = ["--ignore-missing-imports", "--follow-imports=silent", "--allow-redefinition"]
    assert complaints("mypy", "--config-file=", f"--cache-dir={programs / 'cache'}", *lenient, programs) == []


@pytest.mark.timeout(300)
def test_pyright(programs):
    pytest.importorskip("pyright")
    (programs / "pyrightconfig.json").write_text(f'{{"extraPaths": ["{ROOT.as_posix()}"]}}')
    assert complaints("pyright", "--project", programs, "--pythonpath", sys.executable) == []
