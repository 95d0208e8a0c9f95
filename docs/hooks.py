"""MkDocs sees only docs/, but the pages also link to the README and the examples. These hooks add both to the site."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
RELATIVE_LINK = re.compile(r'(\]\(|src=")(?!https?:)([^)"#\s]+)')


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    for example in sorted(ROOT.glob("examples/*.py")):
        listing = f"# {example.name}\n\n```python\n{example.read_text('utf-8')}```\n"
        files.append(File.generated(config, _on_site(f"examples/{example.name}"), content=listing))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Links are written for the repository. This points each one at the same file's place on the site."""
    if page.file.src_uri.startswith("examples/"):
        return markdown
    site_folder = posixpath.dirname(page.file.src_uri)
    repository_folder = "" if page.file.src_uri == "index.md" else f"docs/{site_folder}"

    def redirect(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(repository_folder, link[2]))
        return link[1] + posixpath.relpath(_on_site(target), site_folder or ".")

    return RELATIVE_LINK.sub(redirect, markdown)


def _on_site(path: str) -> str:
    """Where a file of the repository is on the site."""
    if path == "README.md":
        return "index.md"
    return re.sub(r"\.py$", ".md", path.removeprefix("docs/"))
