"""Every Python snippet in the docs runs, and every link leads somewhere. A page's snippets share their names."""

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


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{names[:i].count(name)}" if name in names[:i] else name for i, name in enumerate(names)}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_resolve(page):
    links = re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', re.sub(r"`[^`\n]*`", "", prose(page)))
    files = re.findall(r"`((?:examples|executors|tests|benchmarks)/[\w/.]+)`", prose(page))
    assert [link for link in links if not resolves(page, link)] == []
    assert [file for file in files if not (ROOT / file).exists()] == []
