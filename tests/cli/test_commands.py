import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from PIL import Image

import taskgraph as tg
from taskgraph.cli import main
from taskgraph.cli.demo.pipeline import Item, build_graph
from taskgraph.cli.demo.samples import make_samples

OUTPUT = Path("taskgraph-demo")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def photos(count, folder="photos"):
    return make_samples(Path(folder), count, 24, 32)


def test_the_demo_uses_every_device_and_cleans_its_samples(opencl, dot_program, capsys, monkeypatch):
    monkeypatch.setattr("taskgraph.cli.demo.command.make_samples", partial(make_samples, height=240, width=320))
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert "12 of 12 images matched NumPy" in out
    assert re.search(r"npu:0 \(simulated\) +[1-9]", out)
    outputs = {"input", "images", "graph.dot", "graph.svg", "trace.json", "report.html"}
    assert {path.name for path in OUTPUT.iterdir()} == outputs
    events = json.loads((OUTPUT / "trace.json").read_text())["traceEvents"]
    computed = [event["args"]["device"] for event in events if event.get("cat") == "compute"]
    assert len(computed) == 12 * 6 and set(computed) >= {"cpu:0", "gpu:0", "npu:0", "fpga:0"}
    before, after = (np.asarray(Image.open(OUTPUT / folder / "hills-01.png"), float) for folder in ("input", "images"))
    assert np.abs(np.diff(after, axis=1)).mean() < np.abs(np.diff(before, axis=1)).mean() / 3


def test_damaged_files_are_reported_and_the_rest_finished(capsys):
    png, jpeg = photos(2)
    damaged = {"a.png": b"", "b.jpg": b"<html>", "c.png": png.read_bytes()[:500], "d.jpg": jpeg.read_bytes()[:800]}
    for name, data in damaged.items():
        Path("photos", name).write_bytes(data)
    assert main(["demo", "photos"]) == 1
    out, err = capsys.readouterr()
    assert re.findall(r"skipped photos.(\S+):", err) == list(damaged)
    assert "2 of 2 images matched" in out
    assert sorted(os.listdir(OUTPUT / "images")) == ["hills-01.png", "hills-02.png"]


def test_a_wrong_kernel_fails_the_check(monkeypatch, capsys):
    photos(8)
    monkeypatch.setattr(tg.ops.enhance, "_implementations", {})
    tg.ops.enhance.register("cpu", lambda image, out: out.fill(0.5))
    assert main(["demo", "photos"]) == 1
    assert re.search(r"differs from NumPy's result \(\S+, then cpu:0\)", capsys.readouterr().err)


def test_existing_files_are_never_replaced(capsys):
    originals = {path: path.read_bytes() for path in photos(2, OUTPUT / "images")}
    assert main(["demo", str(OUTPUT / "images")]) == 0
    assert len(os.listdir("taskgraph-demo-2/images")) == 2
    assert main(["demo", str(OUTPUT / "images"), "--output", str(OUTPUT)]) == 2
    assert "new or empty folder" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in (OUTPUT / "images").iterdir()} == originals


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid some of these names")
def test_file_names_stay_text(capsys):
    folder = Path("[bold]:smile:")
    names = ["\x1b[2J.png", "\\x1b[2J.png", os.fsdecode(b"caf\xe9.png"), '"<b>数据\n.png']
    for path, name in zip(photos(4, folder), names, strict=True):
        path.rename(folder / name)
    (folder / "[red]\x1b[0m.jpg").touch()
    assert main(["demo", str(folder)]) == 1
    assert r"skipped [bold]:smile:/[red]\x1b[0m.jpg: the file is empty" in capsys.readouterr().err
    assert sorted(os.listdir(OUTPUT / "images")) == sorted(names)


def test_a_missing_or_empty_folder_is_refused_before_anything_is_written(capsys):
    assert (main(["demo", "absent"]), main(["demo", "."])) == (2, 2)
    err = capsys.readouterr().err
    assert "there is no folder absent" in err and "no PNG or JPEG files" in err
    assert not os.listdir()


def test_an_image_waits_for_the_one_a_window_earlier():
    graph = build_graph([Item(Path(name), name) for name in "abcde"], Path(), window=2).to_networkx()
    assert {name for name in nx.ancestors(graph, "load e") if name.startswith("store")} == {"store a", "store c"}


def test_without_opencl_or_dot_the_demo_runs_and_says_what_to_install(tmp_path):
    photos(3)
    # Hiding pyopencl's platforms works with every loader, which no environment variable does.
    program = (
        "import pyopencl, runpy; pyopencl.get_platforms = list; runpy.run_module('taskgraph', run_name='__main__')"
    )
    environment = {**os.environ, "PATH": str(tmp_path), "PYTHONPATH": str(Path(tg.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-c", program, "demo", "photos"], env=environment, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    for words in ["3 of 3 images matched", "GPU is left out", "pocl-opencl-icd", "apt install graphviz"]:
        assert words in done.stdout
    assert (OUTPUT / "graph.dot").exists()


def test_devices_says_which_are_simulated(opencl, capsys):
    assert main(["devices"]) == 0
    out = capsys.readouterr().out
    for row in ["cpu:0 +real", "gpu:0 +(real|OpenCL on CPU)", "npu:0 +simulated", "fpga:0 +simulated"]:
        assert re.search(row, out)
