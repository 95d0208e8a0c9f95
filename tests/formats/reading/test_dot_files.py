import random
import subprocess
import tracemalloc
from collections import Counter

import pytest

import taskgraph as tg
from taskgraph.formats.reading import limits
from taskgraph.formats.reading.dot_syntax import parse
from tests.formats.reading.views import costs, sample, sizes


@pytest.mark.parametrize(
    ("body", "names", "edges"),
    [
        ("", "", ""),
        ("a -> b -> c; d", "a b c d", "a>b b>c"),
        ("a -> {b c} -> d", "a b c d", "a>b a>c b>d c>d"),
        ("a, b -> c, d", "a b c d", "a>c a>d b>c b>d"),
        ("subgraph s {a -> b} c -> subgraph s {d}", "a b c d", "a>b c>a c>b c>d"),
        ("subgraph cluster_0 {label=x; subgraph {a}} -> b", "a b", "a>b"),
        ('a:p:ne -> b:"q r"; b:s -> c', "a b c", "a>b b>c"),
        ('a [shape=record, label="<p> x|{y -> z|\\"]}"]', "a", ""),
        ('a [label=<<table><tr><td port="p">x -&gt; "y</td></tr></table>>]; <b>', "a b", ""),
        ("-12->-.5->3.", "-12 -.5 3.", "-12>-.5 -.5>3."),
        ('"a" + /* and */ "b"\n+ "c" -> abc2; "abc"', "abc abc2", "abc>abc2"),
        ('"a\\\nb" -> "q\\"" -> "s\\\\"', 'ab q" s\\\\', 'ab>q" q">s\\\\'),
        ('// a -> b\n# 1 "x"\n/* c\n -> d */ "//" -> "/*"', "// /*", "//>/*"),
        ('NODE [a=b]; Edge [] [c=d; e=f,]; "node" -> nodes', "node nodes", "node>nodes"),
        ('rankdir=LR; size="7,5"; 下駄 -> é', "下駄 é", "下駄>é"),
        ("\xa0a\xa0->\u3000b\xa0;", "a b", "a>b"),
        ('"" -> "\\"\\""', '""\' ""', '""\'>""'),
    ],
)
def test_the_language(load, body, names, edges):
    g = load(f"/* first */ DiGraph {{\n{body}\n}}")
    assert [task.name for task in g] == names.split()
    assert sorted(map(">".join, sizes(g))) == sorted(edges.split())


def test_sizes_are_flops_and_bytes(load):
    text = 'digraph G { 1 [size="2000000000", alpha="0.1"] 2 [size=5e8] 1 -> 2 [size ="10.6"] 2 -> 3 [size="-1."] }'
    g = load(text)
    assert (g.name, costs(g)) == ("G", {"1": 2, "2": 0.5, "3": None})
    assert sizes(g) == {("1", "2"): 11, ("2", "3"): 0}
    assert costs(load(text, flops=1e8))["1"] == 20
    with pytest.raises(ValueError, match="flops must be"):
        load(text, flops=0)


def test_defaults_reach_what_is_new_in_their_scope(load):
    g = load("digraph { a; node [size=1]; b; a; subgraph s { node [size=2]; c; b } d; subgraph s { e } }", flops=1)
    assert costs(g) == {"a": None, "b": 1, "c": 2, "d": 1, "e": 2}


def test_repeated_edges_add_up_unless_they_are_one_edge(load):
    body = "digraph { a -> b [size=1]; a -> b [size=2]; a -> c [size=4, key=k]; a -> c [size=8, key=k] }"
    assert sizes(load(body)) == {("a", "b"): 3, ("a", "c"): 8}
    assert sizes(load(f"strict {body}")) == {("a", "b"): 2, ("a", "c"): 8}


def test_a_drawing_with_sizes_in_inches_loads_with_a_warning(load):
    with pytest.warns(UserWarning, match="line 2: size='7,5'"):
        assert costs(load('digraph {\nnode [size="7,5"]; a }')) == {"a": None}


def test_labels_are_kept_for_pictures(load):
    g = load(r'digraph { 1 [label="x\ny"] 2 [label=<<b>p &amp; q</b>>] 3 [shape=record label="<f> m|{n}"] }')
    assert all(f'label="{text}"' in g.to_dot() for text in (r"x y\n1", r"p &amp; q\n2", r"m n\n3"))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "latin-1", "cp1252"])
@pytest.mark.parametrize("charset", ["", "charset=latin1"])
def test_encodings_and_line_ends(load, encoding, newline, charset):
    text = f'digraph {{ {charset} // note\n"caf\\\né" -> ü\n}}\n'.replace("\n", newline)
    assert sizes(load(text.encode(encoding))) == {("café", "ü"): 0}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("charset", ["", "charset=big5", 'charset="koi8-r"'])
def test_a_byte_order_mark_decides(load, encoding, charset):
    assert list(costs(load(f"\ufeffdigraph {{ {charset} Δt }}".encode(encoding)))) == ["Δt"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("charset", ["", "charset=latin1"])
def test_a_wide_encoding_needs_no_mark(load, encoding, charset):
    assert list(costs(load(f"digraph {{ {charset} Δt }}".encode(encoding)))) == ["Δt"]


def test_a_byte_that_windows_leaves_unused_changes_no_other(load):
    assert list(costs(load(b'digraph { "\x80\x81" }'))) == ["€\x81"]


@pytest.mark.parametrize(
    ("name", "encoding"), [("Δt", "utf-8"), ("µ", "utf-8"), ("5 € \u2013 œ", "cp1252"), ("é\x81", "latin-1")]
)
def test_an_encoding_is_never_guessed(load, name, encoding):
    assert list(costs(load(f'digraph {{ "{name}" }}'.encode(encoding)))) == [name]


@pytest.mark.filterwarnings("error")  # read as Latin-1, the last name has a quotation mark
@pytest.mark.parametrize("wrapping", ["{}", "```dot\n{}\n```"])
def test_big5(load, wrapping):
    text = wrapping.format('digraph { charset="big-5"; "中文"; 姻 }')
    assert list(costs(load(text.encode("big5")))) == ["中文", "姻"]


@pytest.mark.parametrize(
    "log",
    [
        "[2024-01-01T00:00:00.000+0000] {dagbag.py:538} INFO - Filling up the DagBag",
        "[\x1b[34m2024-01-01\x1b[0m] {\x1b[34mdagbag.py:\x1b[0m538} INFO\x1b[0m - it's \"ready",
        "{'samples': ['a', 'b']}",
        '{"level": "info", "message": "writing a digraph"}',
        '{"level": "info", "workflow": "nightly"}',
        "{dagbag.py:538} INFO - workflow: nightly",
        "Building DAG of jobs...",
        "Graph has 2 nodes",
    ],
)
def test_log_lines_before_the_graph_are_skipped(load, log):
    with pytest.warns(UserWarning, match="the graph starts on line 3; the text before it") as caught:
        assert sizes(load(f"{log}\n\ndigraph flow {{\na -> b\n}}\n")) == {("a", "b"): 0}
    assert caught[0].filename.endswith("conftest.py")
    with pytest.warns(UserWarning), pytest.raises(tg.GraphError, match="line 3: expected a node"):
        load(f"{log}\nstrict digraph {{\na -> }}")
    with pytest.warns(UserWarning), pytest.raises(tg.GraphError, match="line 2: the graph is undirected"):
        load(f"{log}\ngraph g {{ a -- b }}")


@pytest.mark.filterwarnings("error")
def test_a_graph_in_a_comment_is_not_taken_for_the_start(load):
    assert list(costs(load("/* it was\ndigraph { old }\n*/\ndigraph { new }"))) == ["new"]


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("a → b", "'→' is read as part of a name; write '->'"),
        ("a⟶b", "write '->'"),
        ("a — b", "write '->'"),
        ("“load data” -> b", "'“' is read as part of a name; write straight quotes"),
        ("a [label=\u2018x\u2019]", "straight quotes"),
        ("a -> b\uff1b", "ASCII mark"),
    ],
)
def test_marks_from_a_word_processor_are_pointed_out_once(load, body, advice):
    with pytest.warns(UserWarning, match=f"line 2: .*{advice}") as caught:
        load(f"digraph {{\n{body}\n{body} }}")
    assert [warning.filename.endswith("conftest.py") for warning in caught] == [True]


@pytest.mark.filterwarnings("error")
def test_the_same_marks_are_fine_in_strings_and_comments(load):
    assert sizes(load('digraph { "a → b" -> "“c”" [label=<→>] // d → e\n}')) == {("a → b", "“c”"): 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "the file is empty"),
        ("\nstrict graph { a -- b }", "line 2: the graph is undirected"),
        ("digraph {\na -- b }", "line 2: '--' is an undirected edge"),
        ("digraph {\r\n\r\na -> ; }", "line 3: expected a node after '->', but found ';'"),
        ("digraph {\n{ a\nb\n\n", "line 3: expected the '}' for the '{' on line 2"),
        ("digraph {\na [x=y\n}", r"line 3: expected an attribute, or the '\]' for the '\[' on line 2"),
        ("digraph {\na [x] }", "line 2: expected '=' after the attribute 'x'"),
        ('digraph {\n"a\n}', "line 2: the quoted string that starts here is never closed"),
        ("digraph {\n/* a\n}", "line 2: the comment"),
        ("digraph {\na [label=<<b>]}", "line 2: the HTML string"),
        ('digraph {\n"a" + b }', "line 2: expected a quoted string after"),
        ("digraph {\nmy-task }", "line 2: unexpected '-'"),
        ("\x1b[1mdigraph {}", "line 1: the file holds a terminal's colour codes"),
        ("```dot\ndigraph {\n-> }\n```\n", "line 3: expected a statement"),
        ("digraph {\n2nd }", "line 2: '2nd' starts as a number"),
        ("digraph {\na -> node }", "line 2: .* put a keyword in quotes"),
        ("digraph {}\ndigraph {}", "line 2: a second graph"),
        ("digraph {}\n}", "line 2: expected nothing after"),
        ('digraph { a [size=1]\nb [size="1,5"] }', "line 2: can't use size='1,5'"),
        ('digraph {\na [size="1e999"] }', "line 2: can't use size"),
        ('digraph {\na -> b [size="1e30"] }', "line 2: the edge 'a' -> 'b' carries more than"),
        ('digraph {\na [tg_cost="__import__(1)"] }', "line 2: can't use tg_cost"),
        ('digraph {\na [tg_cost="{%22gpu%22: -1}"] }', "line 2: can't use tg_cost"),
        ('digraph {\na [tg_on="a b"] }', "line 2: can't use tg_on"),
        ("digraph { a\nb [tg_name=a] }", "line 2: two nodes are both named 'a'"),
        ("digraph { j [tg_kind=join]; j -> a }", "no edge leads to the join 'j'"),
        ("digraph {\ntg_version=2 }", "line 2: it is in version 2 .* upgrade taskgraph"),
        ("print('hello')", "line 1: expected DOT's 'digraph', or WfFormat's '{', but found 'print'"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
        (b"\xef\xbb\xbf", "the file is empty"),
        (b"\xef\xbb\xbfdigraph {\n\xe9 }", "line 2: the file says that it is utf-8"),
        ("\ufeffdigraph {\na }".encode("utf-16-le")[:-1], "line 2: the file says that it is utf-16"),
        ("[2024-01-01] ERROR - no such workflow", "not WfFormat, .* no DOT 'digraph'"),
        ("digraph {\na \u2013> b }", "line 2: unexpected '>'.* write '->'"),
        ("digraph {\n1→2 }", "line 2: '1→2' starts as a number.* write '->'"),
        ("digraph {\na [label=“x y”] }", "line 2: expected '='.* straight quotes"),
        (b"\x1f\x8b\x08\0", "compressed"),
        (b"digraph { charset=utf8\n\xe9 }", "line 2: the file says that it is utf-8"),
        (b'digraph { charset="koi8-r"\n\xe9 }', "charset 'koi8-r'"),
    ],
)
def test_a_fault_is_named_with_its_line(load, text, message):
    with pytest.raises(tg.GraphError, match=f"sample: .*{message}"):
        load(text)


def test_a_cycle_is_spelled_out(load):
    with pytest.raises(tg.CycleError, match=r"line 3: .* 'a' -> 'b' -> 'c' -> 'a'$"):
        load("digraph { after; before -> a -> b\nb -> c -> after\nc -> a }")
    with pytest.raises(tg.CycleError, match="'a' -> 'a'"):
        load("digraph { a -> a }")
    with pytest.raises(tg.CycleError, match=r"'11' -> \(4,988 more\) -> '0'$"):
        load(f"digraph {{ {' -> '.join(map(str, range(5000)))} -> 0 }}")


def test_limits(load, tmp_path, monkeypatch):
    assert len(load("digraph {" + "{" * limits.DEPTH + "a" + "}" * limits.DEPTH + "}")) == 1
    with pytest.raises(tg.GraphError, match="more than 100 levels"):
        load("digraph {" + "a -> {" * 100_000)
    with pytest.raises(tg.GraphError, match="more than 5,000,000 edges"):
        load("digraph {{ {{{0}}} -> {{{0}}} }}".format(" ".join(map(str, range(2300)))))
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(tg.GraphError, match="more than 134,217,728 bytes"):
        tg.load(tmp_path / "huge")
    monkeypatch.setattr(limits, "TASKS", 2)
    with pytest.raises(tg.GraphError, match="more than 2 nodes"):
        load("digraph { a b c }")
    with pytest.raises(tg.GraphError, match="more than 2 nodes in one list"):
        load("digraph { a, a, a }")
    monkeypatch.setattr(limits, "SUBGRAPHS", 2)
    with pytest.raises(tg.GraphError, match="more than 2 named subgraphs"):
        load("digraph { subgraph a {} subgraph b {} subgraph c {} }")
    monkeypatch.setattr(limits, "EDGES", 2)
    with pytest.raises(tg.GraphError, match="line 1: it has more than 2 edges"):
        load("digraph { a -> a -> a -> a\n-> a }")


@pytest.mark.parametrize(("opening", "closing"), [("{", "}"), ("subgraph s {", "}"), ("{", "} -> {}")])
def test_nesting_takes_no_memory(opening, closing):
    def peak(depth):
        text = "digraph {" + opening * depth + " ".join(f"n{i}" for i in range(3000)) + closing * depth + "}"
        tracemalloc.start()
        try:
            assert len(parse(text, frozenset()).nodes) == 3000
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(limits.DEPTH - 1) < 1.5 * peak(0)


def random_body(rng, depth=0):
    def attributes():
        return rng.choice(["", "", f" [size={rng.randrange(9)}]", f' [x=y, size="{rng.randrange(9)}" + "0"][z=<<i>>]'])

    def end():
        if depth < 3 and rng.random() < 0.25:
            return f"{rng.choice(['', 'subgraph ', 'subgraph s ', 'subgraph t '])}{{ {random_body(rng, depth + 1)} }}"
        return rng.choice(["n{}", '"n{}"', "-{}", "n{}:p:w", "n{}, m"]).format(rng.randrange(8))

    statements = [
        f"{rng.choice(['node', 'edge'])} [size={rng.randrange(9)}]"
        if rng.random() < 0.2
        else " -> ".join(end() for _ in range(rng.randint(1, 3))) + attributes()
        for _ in range(rng.randrange(4 if depth else 8))
    ]
    return rng.choice([";", "\n", "; /* } */ "]).join(statements)


def test_random_files_mean_what_they_do_to_graphviz(dot_program):
    rng = random.Random(6)
    texts = [f"{rng.choice(['', 'strict'])} digraph {{ {random_body(rng)} }}" for _ in range(300)]
    program = (
        'N { print($.name, " ", $.size) } E { print($.tail.name, " ", $.head.name, " ", $.size) } END_G { print("=") }'
    )
    listed = subprocess.run(["gvpr", "-q", program], input="\n".join(texts), text=True, capture_output=True, check=True)
    for text, listing in zip(texts, listed.stdout.split("=\n")[:-1], strict=True):
        graph = parse(text, frozenset(["size"]))
        names = list(graph.nodes)
        found = [([name], attributes) for name, attributes in zip(names, graph.node_attributes, strict=True)]
        found += [([names[edge.tail], names[edge.head]], edge.attributes) for edge in graph.edges]
        lines = [" ".join([*ends, attributes.get("size", ("",))[0]]) for ends, attributes in found]
        assert Counter(lines) == Counter(listing.splitlines()), text


def test_a_damaged_file_loads_or_is_refused(load):
    g = tg.Graph()
    g.edge(g.input("x"), g.add(print, cost={"gpu": 1}, on="gpu", priority=2), nbytes=5)
    rng, original, refused = random.Random(7), g.to_dot().encode(), 0
    for _ in range(500):
        at = rng.randrange(len(original))
        try:
            load(original[:at] + rng.choice([b"", *(bytes([c]) for c in b'"<>{}[]=-%\\\xff9')]) + original[at + 1 :])
        except tg.GraphError:
            refused += 1
    assert 100 < refused < 500


@pytest.mark.parametrize(
    ("name", "nodes", "edges"),  # as Graphviz's `gc` counts them
    [
        ("daggen-30.dot", 30, 35),
        ("dask-array-sum.dot", 82, 90),
        ("graphviz-Latin1.gv", 1, 0),
        ("graphviz-clust.gv", 8, 9),
        ("graphviz-records.gv", 7, 7),
        ("nextflow-kmermaid.dot", 8, 6),
        ("snakemake-gmm-all.dot", 12, 12),
        ("starpu-lu-5x5.dot", 55, 110),
        ("taskflow-composition_static_2.dot", 9, 7),
        ("taskflow-wavefront_2.dot", 16, 24),
    ],
)
def test_the_files_of_real_tools(name, nodes, edges):
    path = sample(f"dot/{name}")
    written = parse(path.read_text("latin-1"), frozenset()).edges
    g = tg.load(path)
    assert (len(g), len(written)) == (nodes, edges)
    assert len(sizes(g)) == len({edge[:2] for edge in written})


@pytest.mark.parametrize("name", ["graphviz-japanese.gv", "taskflow-conditional-tasking-do-while.dot"])
def test_real_files_with_cycles(name):
    with pytest.raises(tg.CycleError):
        tg.load(sample(f"dot/{name}"))
