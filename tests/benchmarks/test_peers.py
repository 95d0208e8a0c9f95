import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.peers import launch, native


def test_starpu_keeps_its_files_in_the_cache_and_holds_no_socket_or_plugin(tmp_path, monkeypatch):
    try:
        program = launch.BUILDS["StarPU"]()
    except native.NotInstalled as error:
        pytest.skip(f"StarPU is missing: {error}")
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "STARPU_HOME", "STARPU_PERF_MODEL_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    with native.running(program, 2) as peer:
        assert peer.ask("version").startswith("StarPU 1.")
        assert "/hwloc_" not in Path(f"/proc/{peer.pid}/maps").read_text()
        opened = [os.readlink(each) for each in Path(f"/proc/{peer.pid}/fd").iterdir() if int(each.name) > 2]
        assert not [each for each in opened if each.startswith("socket:")]
    assert os.listdir(tmp_path) == ["XDG_CACHE_HOME"]
    assert any(native.cache_folder().glob("starpu-calibration/bus/*"))


def test_the_installer_needs_only_the_standard_library_and_names_all_that_it_lacks(tmp_path):
    result = subprocess.run(
        [sys.executable, "-S", "-m", "benchmarks.peers"],
        cwd=Path(__file__).parents[2],
        env={"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "libstarpu-dev" in result.stderr
    assert "micromamba" in result.stderr
