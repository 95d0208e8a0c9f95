import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_first_program_prints_what_it_says(opencl, capsys):
    (program,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    exec(program, {})
    assert capsys.readouterr().out.split() == re.findall(r"print\(.*# (.*)", program)


def test_every_page_is_in_the_table_or_linked_from_the_api_reference():
    in_table = re.findall(r"\]\(docs/(.*?)\)", README.split("## Documentation")[1])
    in_reference = re.findall(r"\]\((reference/.*?\.md)", (DOCS / "api.md").read_text("utf-8"))
    assert {DOCS / page for page in in_table + in_reference} == set(DOCS.rglob("*.md"))


def test_every_example_is_listed():
    listed = re.findall(r"^\| \[(\w+\.py)\]", (DOCS / "learn/examples.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(example.name for example in ROOT.glob("examples/*.py"))
