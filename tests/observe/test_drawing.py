import json
import subprocess
import time

import numpy as np
import pytest

import taskgraph as tg
from executors import CPUExecutor, NPUExecutor
from taskgraph.formats.groups import MOST_EDGES, MOST_GROUPS
from tests.helpers import cpu, inc, nothing, same, throw
from tests.observe.made_up import HOSTILE


def drawn(dot_program, text):
    """The boxes by the first line of their labels, and the edges by pairs of those."""
    dot = subprocess.run([dot_program, "-Tjson"], input=text.encode(), capture_output=True, timeout=60)
    assert (dot.returncode, dot.stderr) == (0, b"")
    drawing = json.loads(dot.stdout)
    for node in drawing.setdefault("objects", []):
        node["lines"] = [op["text"] for op in node.get("_ldraw_", ()) if "text" in op] or [node["name"]]
    titles = [node["lines"][0].replace("\N{MULTIPLICATION SIGN}", "x") for node in drawing["objects"]]
    edges = {(titles[edge["tail"]], titles[edge["head"]]): edge for edge in drawing.get("edges", [])}
    return dict(zip(titles, drawing["objects"], strict=True)), edges


def test_a_run_shows_its_times_copies_failures_and_critical_path(dot_program, tmp_path):
    g = tg.Graph()
    relu = g.add(tg.ops.relu, np.ones(1024, np.float32), on="npu", name="relu")
    slow, quick = g.add(time.sleep, 0.2, after=[relu], name="slow"), g.add(nothing, relu, name="quick")
    g.add(nothing, g.add(throw, ValueError("bad <b>"), slow, quick, name="broken", retries=1), name="never")
    with tg.Runtime(CPUExecutor(threads=2), NPUExecutor(), trace=True) as rt:
        run = rt.submit(g, keep_going=True)
    boxes, edges = drawn(dot_program, run.to_dot())
    assert [line.split(" in ")[0] for line in boxes["relu"]["lines"][2:]] == ["uploaded 4 KiB", "downloaded 4 KiB"]
    assert boxes["relu"]["lines"][1].startswith("npu:0 (simulated): ")
    assert boxes["broken"]["lines"][2:] == ["1 retry", "failed", "ValueError: bad <b>"]
    assert boxes["never"]["lines"] == ["never", "skipped"]
    assert set(edges) == set(g.to_networkx().edges)
    assert {pair for pair, edge in edges.items() if "tg_critical" in edge} == {("relu", "slow"), ("slow", "broken")}
    assert run.render(tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_an_untraced_run_shows_states_and_any_name(dot_program):
    g = tg.Graph(HOSTILE[4])
    for name in HOSTILE:
        g.add(throw, ValueError(name), name=name)
    with cpu() as rt:
        run = rt.submit(g, keep_going=True)
    boxes, _ = drawn(dot_program, run.to_dot())
    assert [box["tg_state"] for box in boxes.values()] == ["failed"] * len(HOSTILE)
    assert {HOSTILE[0], HOSTILE[1], HOSTILE[3]} <= set(boxes)
    assert len(drawn(dot_program, run.to_dot(group=True))[0]) == len(HOSTILE)
    assert drawn(dot_program, tg.run(tg.Graph()).to_dot(group=True)) == ({}, {})


def test_one_failure_among_thousands_gets_a_box(dot_program):
    g = tg.Graph()
    for i in range(2000):
        g.add(inc, g.add(inc, None if i == 777 else i, name=f"first {i}"), name=f"second {i}")
    with cpu(trace=True) as rt:
        run = rt.submit(g, keep_going=True)
    boxes, edges = drawn(dot_program, run.to_dot())
    assert set(edges) == {("first x 1,999", "second x 1,999"), ("first 777", "second 777")}
    assert boxes["first 777"]["lines"][2] == "failed"


def test_a_graph_is_grouped_by_stage_through_joins(dot_program):
    a, g = np.zeros(4), tg.Graph()
    g.add_many(nothing, 500, tg.update(a))
    for _ in range(400):
        g.add(same, a)
    g.add_many(nothing, 300, tg.update(a))
    boxes, edges = drawn(dot_program, g.to_dot(group=True))
    assert list(boxes) == ["nothing x 500", "same x 400", "nothing x 300"]
    assert edges["nothing x 500", "same x 400"]["label"].strip() == "400"
    assert edges["same x 400", "nothing x 300"]["label"].strip() == "300"


def test_only_the_picture_of_a_large_graph_is_grouped_unasked(dot_program, tmp_path):
    g = tg.Graph()
    chain = g.add_many(nothing, 20_000, edges=(np.arange(19_999), np.arange(1, 20_000)))
    g.edge(chain[-1], chain[0])  # a cycle can still be drawn
    assert "20,000 tasks in 1 group" in g.render(tmp_path / "g.svg").read_text()
    assert "t19999 " in g.render(tmp_path / "g.dot").read_text()


@pytest.mark.parametrize("functions", [1, 300])
def test_a_graph_with_no_pattern_still_makes_few_boxes(functions):
    rng, g = np.random.default_rng(0), tg.Graph()
    kinds = [type(f"f{i}", (), {}) for i in range(functions)]
    for i in range(3000):
        sources = [g[f"task {j:x}z"] for j in (rng.integers(i, size=3).tolist() if i else ())]
        g.add(kinds[i % functions], *sources, name=f"task {i:x}z")
    text = g.to_dot(group=True)
    assert sum(int(piece.split(",")[0]) for piece in text.split("tg_count=")[1:]) == 3000
    assert text.count("tg_count=") <= MOST_GROUPS
    assert text.count(" -> ") <= MOST_EDGES
    assert ("minor edges left out" in text.replace("\\n", "")) == (functions > 1)
