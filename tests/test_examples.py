"""Each example checks its own result."""

import ast
import importlib
import importlib.util
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import missing

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
EXTRA = "huggingface_hub", "safetensors", "skimage", "zarr"


def require_the_extra(path):
    source = path.read_text(encoding="utf-8")
    for package in EXTRA:
        is_used = f"import {package}" in source or f"from {package}" in source
        if is_used and importlib.util.find_spec(package) is None:
            missing(f"{package} is not installed; it is in the `examples` extra")
    if "hf_hub_download" in source:
        from huggingface_hub import errors, hf_hub_download

        try:
            hf_hub_download(runpy.run_path(str(path))["MODEL"], "model.safetensors")
        except errors.LocalEntryNotFoundError as error:
            missing(f"the model can't be downloaded: {error}")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs(path, request, tmp_path, monkeypatch, capsys):
    require_the_extra(path)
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
