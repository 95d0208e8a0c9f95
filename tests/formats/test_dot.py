import itertools
import json
import operator
import subprocess
import xml.etree.ElementTree as ET
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

import taskgraph as tg


def nothing(*args):
    pass


def drawn(dot_program, graph):
    """What Graphviz makes of a graph: itself, its tasks by name, and its edges by pair of names."""
    dot = subprocess.run([dot_program, "-Tjson"], input=graph.to_dot().encode(), capture_output=True, timeout=60)
    assert (dot.returncode, dot.stderr) == (0, b"")
    drawing = json.loads(dot.stdout)
    objects = drawing.get("objects", [])
    names = [unquote(node.get("tg_name") or node["name"], errors="surrogatepass") for node in objects]
    edges = {(names[edge["tail"]], names[edge["head"]]): edge for edge in drawing.get("edges", [])}
    return drawing, dict(zip(names, objects, strict=True)), edges


def shown(item):
    return "".join(op.get("text", "") for op in item.get("_ldraw_", ())).strip()


def chain(names):
    g, previous = tg.Graph(names[0]), ()
    for name in names:
        previous = (g.add(nothing, *previous, name=name),)
    return g


AWKWARD = ['say "hi"', "gpu:0", "C:\\new\\Note", "end\\", "<b>x</b>", "p->q;", "{l|r}", "node", "größe 数据"]
AWKWARD += ["&amp;", "&#65;&lt;", "a & b", "100%", "%41", "\\N\\G\\l", "t0", "// no", "x" * 47 + '\\"&' * 20]


def test_names_are_shown_as_written(dot_program):
    drawing, nodes, edges = drawn(dot_program, chain(AWKWARD))
    assert [shown(nodes[name]) for name in AWKWARD] == AWKWARD
    assert set(edges) == set(itertools.pairwise(AWKWARD))
    assert shown(drawing) == unquote(drawing["tg_name"]) == AWKWARD[0]
    svg = ET.fromstring(chain(AWKWARD)._repr_svg_())
    assert {text.text for text in svg.iterfind(".//{*}text")} >= set(AWKWARD[:-1])


def test_names_that_cannot_be_drawn_are_spelled_out_and_kept_exactly(dot_program):
    names = ["a\nb", "\0\x1b[31m", "\udc80", "\uffff", "start" + "数%" * 20_000 + "end"]
    _, nodes, _ = drawn(dot_program, chain(names))
    assert list(nodes) == names
    assert [shown(nodes[name]) for name in names[:4]] == ["a\\nb", "\\x00\\x1b[31m", "\\udc80", "\\uffff"]
    long = shown(nodes[names[4]])
    assert len(long) == 240 and long.startswith("start") and long.endswith("end")
    assert ET.fromstring(chain(names)._repr_svg_()).tag.endswith("svg")


def test_tasks_are_coloured_by_kind_of_device(dot_program):
    g, x = tg.Graph(), np.ones(4, np.float32)
    for on in "cpu", "gpu", "gpu:1", "npu", "fpga", "tpu", ("gpu", "npu"), None:
        g.add(tg.ops.relu, x, on=on, name=str(on))
    g.add(nothing, name="plain")
    colour = {name: node["fillcolor"] for name, node in drawn(dot_program, g)[1].items()}
    assert len({colour[name] for name in ("cpu", "gpu", "npu", "fpga", "tpu", "None")}) == 6
    assert (colour["gpu:1"], colour["plain"], colour["('gpu', 'npu')"]) == (
        colour["gpu"],
        colour["cpu"],
        colour["None"],
    )


def test_edges_are_labelled_with_their_data(dot_program):
    g, a, log = tg.Graph(), np.zeros((64, 64), np.float32), []
    fill = g.add(nothing, tg.write(a[:32]), tg.update(log), name="fill")
    positive = g.add(tg.ops.relu, a, name="relu")
    twice = g.add(tg.ops.add, positive, positive, name="add")
    g.add(nothing, twice[0, ::2], name="row")
    g.add(lambda n, items, *, key: None, 1, [fill], kwargs={"key": g.input("x")}, name="named")
    g.add(nothing, fill["k"][1:], name="item")
    g.add(nothing, tg.update(fill["k"][:2]), name="change")
    g.edge(positive, g.add(nothing, log, name="log"), nbytes=1536)
    assert {pair: (edge["tg_kind"], shown(edge)) for pair, edge in drawn(dot_program, g)[2].items()} == {
        ("fill", "relu"): ("inferred", "float32[32, 64] 8 KiB"),
        ("relu", "add"): ("value", "float32[64, 64] 16 KiB"),
        ("add", "row"): ("value", "[0, ::2] float32[32] 128 B"),
        ("fill", "named"): ("value", "items"),
        ("x", "named"): ("value", "key"),
        ("fill", "item"): ("value", "['k'][1:]"),
        ("fill", "change"): ("value", "['k'][:2]"),
        ("named", "change"): ("inferred", "fill['k'][:2]"),
        ("item", "change"): ("inferred", "fill['k'][:2]"),
        ("fill", "log"): ("inferred", "list"),
        ("relu", "log"): ("order", "1.5 KiB"),
    }


def test_attributes_carry_what_a_loader_needs(dot_program):
    g = tg.Graph()
    a = g.add(nothing, name="a", on=("gpu:1", "cpu"), cost={"gpu": 1e-7, "cpu": 2}, priority=-3)
    g.edge(a, g.add(nothing, name="b", cost=0.25, priority=np.float32(0.5)), nbytes=12345)
    drawing, nodes, edges = drawn(dot_program, g)
    assert (drawing["tg_version"], nodes["a"]["tg_on"], edges["a", "b"]["tg_nbytes"]) == ("1", "gpu:1,cpu", "12345")
    assert [json.loads(unquote(nodes[name]["tg_cost"])) for name in "ab"] == [{"gpu": 1e-7, "cpu": 2}, 0.25]
    assert [nodes[name]["tg_priority"] for name in "ab"] == ["-3", "0.5"]


def rows_then_columns(n):
    g, a = tg.Graph(), np.zeros((n, n))
    for line in *a, *a.T:
        g.add(nothing, tg.update(line))
    return g


def test_a_join_is_a_point_and_keeps_the_text_short(dot_program):
    shapes = [node["shape"] for node in drawn(dot_program, rows_then_columns(12))[1].values()]
    assert shapes == ["box"] * 24 + ["point"]
    assert rows_then_columns(300).to_dot().count("->") < 4 * 300


def test_faulty_and_empty_graphs_are_drawn(dot_program):
    g = chain(["a", "b"])
    g.edge(g["b"], g["a"])
    g.add(operator.neg, g.add(tg.ops.add, np.ones(2), np.ones(3), name="mismatch"), name="c")
    assert set(drawn(dot_program, g)[2]) == {("a", "b"), ("b", "a"), ("mismatch", "c")}
    assert drawn(dot_program, tg.Graph())[1] == {}


def test_render_takes_the_format_from_the_extension(dot_program, tmp_path):
    g = chain(["a", "b"])
    with Image.open(g.render(str(tmp_path / "g.PNG"))) as picture:
        assert picture.format == "PNG"
    assert ET.parse(g.render(tmp_path / "g.svg")).getroot().tag.endswith("svg")
    (tmp_path / "g.nope").write_text("precious")
    with pytest.raises(RuntimeError, match="nope"):
        g.render(tmp_path / "g.nope")
    with pytest.raises(ValueError, match="format"):
        g.render(tmp_path / "g")
    assert (tmp_path / "g.nope").read_text() == "precious"
    assert len(list(tmp_path.iterdir())) == 3


def test_without_dot_only_pictures_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    g = chain(["a"])
    with pytest.raises(RuntimeError, match="apt install graphviz"):
        g.render(tmp_path / "g.svg")
    assert g._repr_svg_() is None
    assert g.render(tmp_path / "g.dot").read_text() == g.to_dot()


def test_a_notebook_gets_no_picture_of_a_huge_graph(dot_program):
    g = tg.Graph()
    g.add_many(nothing, 1_000_000)
    assert g._repr_svg_() is None
