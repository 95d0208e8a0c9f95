"""Every Python snippet in the docs runs. A page's snippets share their names. `mkdocs build` checks the links."""

import re
import sys
import types

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SNIPPETS = {page: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S) for page in PAGES}


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


@pytest.mark.parametrize("page", [page for page in PAGES if SNIPPETS[page]], ids=name_of)
def test_the_snippets_run(page, request, tmp_path, monkeypatch):
    source = "\n".join(SNIPPETS[page])
    if re.search(r'opencl|OpenCL|"gpu', source):
        request.getfixturevalue("opencl")
    if ".render(" in source:
        request.getfixturevalue("dot_program")
    monkeypatch.chdir(tmp_path)
    script, module = tmp_path / "page.py", types.ModuleType("__main__")
    script.write_text(source, "utf-8")
    monkeypatch.setitem(sys.modules, "__main__", module)  # as in a script, so that worker processes get its functions
    exec(compile(source, script, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_files_that_are_named_without_a_link_exist(page):
    text = page.read_text("utf-8")
    files = [ROOT / path for path in re.findall(r"`((?:examples|executors|tests|benchmarks)/[\w/.]+)`", text)]
    files += [page.parent / path for path in re.findall(r'<img src="(.*?)"', text)]
    assert [file for file in files if not file.exists()] == []
