"""Each example checks its own result."""

import ast
import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs(path, request, tmp_path, monkeypatch, capsys):
    if "opencl" in path.read_text(encoding="utf-8"):
        request.getfixturevalue("opencl")
    if "LocalCluster" in path.read_text(encoding="utf-8"):  # its processes import the main module
        pytest.importorskip("distributed")
        child = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True, timeout=110)
        assert child.returncode == 0 and child.stdout, child.stderr
        return
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_imports_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in ("taskgraph", "executors"):
            assert not node.module.startswith("taskgraph.cli")
            module = importlib.import_module(node.module)
            packages = {child.name for child in Path(module.__file__).parent.iterdir()}
            assert hasattr(module, "__path__") and {alias.name for alias in node.names} <= {*module.__all__, *packages}
