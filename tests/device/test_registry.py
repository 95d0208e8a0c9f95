import subprocess
import sys
from pathlib import Path

import pytest

import executors
from taskgraph.device import registry

ROOT = Path(__file__).resolve().parents[2]


def test_built_in_kinds_load():
    assert registry.load("cpu") is executors.CPUExecutor
    assert registry.load("npu") is executors.NPUExecutor


def test_an_unknown_kind_lists_the_known_ones():
    with pytest.raises(LookupError, match=r"'tpu'.*cpu, gpu, npu, fpga"):
        registry.load("tpu")


def test_an_entry_point_adds_a_kind(tmp_path, monkeypatch):
    record = tmp_path / "toy-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[taskgraph.executors]\ntoy = executors.fpga:FPGAExecutor\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.knows("toy") and registry.load("toy") is executors.FPGAExecutor


def test_a_module_that_hides_ours_is_named_and_not_run(tmp_path):
    (tmp_path / "executors.py").write_text("print('imported')")
    code = f"import sys; sys.path.insert(1, {str(ROOT)!r}); from taskgraph.device import registry; registry.load('cpu')"
    child = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert "executors.py hides the `executors` package" in child.stderr
    assert not child.stdout
