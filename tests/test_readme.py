import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_first_program_prints_what_it_says(capsys):
    (program,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    exec(program, {})
    assert capsys.readouterr().out.split() == re.findall(r"print\(.*# (.*)", program)


def test_the_table_lists_every_page_of_the_docs():
    listed = re.findall(r"\]\((docs/.*?)\)", README.split("## Documentation")[1])
    assert {ROOT / page for page in listed} == set((ROOT / "docs").rglob("*.md"))
