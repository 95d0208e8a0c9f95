"""Every Python snippet in the docs runs. A page's snippets share their names, as in one session."""

import re
import sys
import types

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {page: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S) for page in PAGES}


@pytest.mark.parametrize("page", [page for page in PAGES if SNIPPETS[page]], ids=lambda page: page.name)
def test_the_snippets_run(page, request, tmp_path, monkeypatch):
    source = "\n".join(SNIPPETS[page])
    if re.search(r'opencl|OpenCL|"gpu', source):
        request.getfixturevalue("opencl")
    if ".render(" in source:
        request.getfixturevalue("dot_program")
    monkeypatch.chdir(tmp_path)
    script, module = tmp_path / "page.py", types.ModuleType("page")
    script.write_text(source, "utf-8")
    monkeypatch.setitem(sys.modules, "page", module)
    exec(compile(source, script, "exec"), vars(module))
