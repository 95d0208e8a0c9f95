import json
import tracemalloc

import pytest

import taskgraph as tg
from taskgraph.formats.reading import json_syntax, limits
from tests.formats.reading.views import costs, sample, sizes

#  a --x,y--> b --z--> d     x is 10 bytes, y 200 and z 3,000
#  a --y----> c -----> d
TASKS = [  # id, seconds, parents, reads, writes
    ("d", 4, ["b", "c"], ["z"], []),
    ("a", 1.5, [], ["raw"], ["x", "y"]),
    ("b", 0, ["a"], ["x", "y", "y", "raw"], ["z"]),
    ("c", 3, ["a"], ["y"], []),
]
BYTES = {"raw": 1, "x": 10, "y": 200, "z": 3000}
COSTS = {"d": 4, "a": 1.5, "b": 0, "c": 3}
SIZES = {("a", "b"): 210, ("a", "c"): 200, ("b", "d"): 3000, ("c", "d"): 0}


def version_1_5():
    tasks = [{"id": t[0], "name": "same", "parents": t[2], "inputFiles": t[3], "outputFiles": t[4]} for t in TASKS]
    files = [{"id": name, "sizeInBytes": size} for name, size in BYTES.items()]
    execution = {"tasks": [{"id": t[0], "runtimeInSeconds": t[1]} for t in reversed(TASKS)]}
    workflow = {"specification": {"tasks": tasks, "files": files}, "execution": execution}
    return {"name": "flow", "schemaVersion": "1.5", "workflow": workflow}


def version_1_4(linked_by):
    tasks = []
    for number, (key, seconds, parents, reads, writes) in enumerate(TASKS):
        files = [
            {"name": name, "sizeInBytes": BYTES[name], "link": link}
            for link, names in (("input", reads), ("output", writes))
            for name in names
        ]
        names = {"id": key, "name": "same"} if linked_by == "id" else {"id": f"ID{number}", "name": key}
        tasks.append({**names, "runtimeInSeconds": seconds, "parents": parents, "files": files})
    return {"name": "flow", "schemaVersion": "1.4", "workflow": {"tasks": tasks}}


@pytest.mark.parametrize("document", [version_1_5(), version_1_4("id"), version_1_4("name")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_runtimes_are_costs_and_shared_files_are_bytes(load, document, encoding):
    g = load(json.dumps(document, indent=1).replace("\n", "\r\n").encode(encoding))
    assert (g.name, costs(g), sizes(g)) == ("flow", COSTS, SIZES)


def test_a_markdown_fence_and_the_older_name_for_runtimes(load):
    text = json.dumps(version_1_4("id")).replace("runtimeInSeconds", "runtime")
    assert costs(load(f"```json\n{text}\n```\n")) == COSTS


def test_with_no_parents_at_all_the_files_give_the_edges(load):
    document = version_1_4("name")
    tasks = document["workflow"]["tasks"]
    tasks[:] = [task | {"parents": [], "id": "same"} for task in [*tasks[1:], tasks[0]]]
    assert sizes(load(json.dumps(document))) == {edge: nbytes for edge, nbytes in SIZES.items() if nbytes}


def test_files_of_one_name_in_two_folders_differ(load):
    document = version_1_4("id")
    document["workflow"]["tasks"][3]["files"][0]["path"] = "/elsewhere/"
    assert sizes(load(json.dumps(document))) == SIZES | {("a", "c"): 0}


def test_a_specification_alone_has_edges_from_either_end_and_no_costs(load):
    tasks = [{"id": "a", "children": ["b", "c"]}, {"id": "b", "parents": ["a"]}, {"id": "c", "parents": None}]
    g = load(json.dumps({"workflow": {"specification": {"tasks": tasks}}}))
    assert (g.name, costs(g), sizes(g)) == ("sample", dict.fromkeys("abc"), {("a", "b"): 0, ("a", "c"): 0})


def test_a_file_with_no_size_is_pointed_out(load):
    with pytest.warns(UserWarning, match="such as 'z', have no size"):
        g = load(json.dumps(version_1_5()).replace(', "sizeInBytes": 3000', ""))
    assert sizes(g)["b", "d"] == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"1.5"', '"1.3"', "version '1.3' of WfFormat"),
        ('"1.5"', '"2.0"', "version '2.0' of WfFormat"),
        ('{"name": "flow"', '// note\n{"name": "flow"', "line 1, column 1: broken JSON: JSON has no comments"),
        ('["b", "c"]', '["b", "c",]', "broken JSON: .*comma"),
        ('"workflow"', '"other"', "not WfFormat"),
        ('"flow",', '\n\n"flow"', "line 3, column 8: broken JSON: Expecting ','"),
        ('"id": "c", "name"', '"id": "b", "name"', "two tasks have the id 'b'"),
        ('"id": "c", "name"', '"name"', 'task number 4 needs a string as its "id"'),
        ('"id": "c", "runtime', '"id": "q", "runtime', "has a task 'q'"),
        ('["b", "c"]', '["b", "q"]', "task 'd' has the parent 'q'"),
        ('["b", "c"]', '"bc"', "\"parents\" of task 'd' must be a list"),
        (": 1.5", ": -1", "\"runtimeInSeconds\" of task 'a' must be a number"),
        (": 1.5", ": NaN", "must be a number"),
        (": 1.5", ": true", "must be a number"),
        (": 3000", ': "3,000"', "\"sizeInBytes\" of file 'z' must be a number"),
        (": 3000", ": " + "9" * 5000, "thousands of digits"),
        ('"flow"', "[" * 100_000, "more than 100 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_is_named(load, old, new, message):
    with pytest.raises(tg.GraphError, match=message):
        load(json.dumps(version_1_5()).replace(old, new))


def test_brackets_in_strings_are_not_nesting(load):
    name = '\\"' + "[" * 500 + "\\"
    assert load(json.dumps(version_1_5() | {"name": name})).name == name


def test_a_script_that_holds_dot_is_not_taken_for_the_graph(load):
    text = json.dumps(version_1_5() | {"description": "SCRIPT"}).replace("SCRIPT", "cat <<END\ndigraph { a }\nEND")
    assert costs(load(text)) == COSTS


@pytest.mark.parametrize("junk", ["{}", "[]", '{"id": 1}', '"ab"', "0.5"])
@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("[JUNK]", "not WfFormat"),
        ('{"runs": [JUNK]}', "not WfFormat"),
        ('{"workflow": "build", "runs": [JUNK]}', "more than 100 JSON values for 0 tasks"),
        ('{"workflow": {"tasks": [{"id": "a", "parents": [JUNK]}]}}', "more than 5,100 JSON values for 1 task"),
        ('{"workflow": {"tasks": [{"id": "a"}], "machines": [JUNK]}}', "JSON values for 1 task"),
        ('{"workflow": {"tasks": [JUNK]}}', "more than 1,000 tasks"),
        ('{"workflow": {"specification": {"tasks": [JUNK]}}}', "more than 1,000 tasks"),
    ],
)
def test_much_that_is_no_graph_is_refused_before_it_is_parsed(load, monkeypatch, junk, document, message):
    monkeypatch.setattr(limits, "JSON_VALUES", 100)
    monkeypatch.setattr(limits, "TASKS", 1000)
    monkeypatch.delattr(json_syntax, "json")
    with pytest.raises(tg.GraphError, match=message):
        load(document.replace("JUNK", ",".join([junk] * 6000)))


@pytest.mark.parametrize("document", [version_1_5(), version_1_4("id")])
@pytest.mark.parametrize("at_once", [1, 7, 1 << 20])
def test_tasks_are_counted_exactly_before_parsing(load, monkeypatch, document, at_once):
    text = json.dumps({"description": '"tasks": [1, 2, 3, 4, 5, \\', **document})
    monkeypatch.setattr(json_syntax, "_SCANNED_AT_ONCE", at_once)
    monkeypatch.setattr(limits, "JSON_VALUES", 0)
    monkeypatch.setattr(limits, "TASKS", 4)
    assert costs(load(text)) == COSTS
    monkeypatch.setattr(limits, "TASKS", 3)
    with pytest.raises(tg.GraphError, match="more than 3 tasks"):
        load(text)


def test_ignored_fields_are_not_kept():
    text = json.dumps({"tasks": [{"id": i, "samples": [{"at": 0.5}] * 200} for i in range(100)]})
    tracemalloc.start()
    try:
        document = json_syntax.parse(text, frozenset(["tasks", "id"]))
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert document == {"tasks": [{"id": i} for i in range(100)]} and held < len(text) / 2


def test_a_cycle(load):
    with pytest.raises(tg.CycleError, match=r"'d' -> 'a' -> '[bc]' -> 'd'"):
        load(json.dumps(version_1_5()).replace('"parents": []', '"parents": ["d"]'))


@pytest.mark.parametrize("make", [version_1_5, lambda: version_1_4("id")])
@pytest.mark.filterwarnings("ignore:.*have no size")
def test_any_value_anywhere_loads_or_is_refused(load, make):
    document, outcomes = make(), set()
    containers = [document]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            original = container[key]
            for container[key] in None, -1, 10**400, "", [[]], {"id": {}}:
                try:
                    outcomes.add(type(load(json.dumps(document))))
                except tg.GraphError:
                    outcomes.add(tg.GraphError)
            container[key] = original
            if isinstance(original, dict | list):
                containers.append(original)
    assert outcomes == {tg.Graph, tg.GraphError}


@pytest.mark.parametrize(
    ("name", "tasks", "edges"),
    [
        ("1000genome-chameleon-2ch-100k-001", 52, 76),
        ("cycles-chameleon-1l-1c-9p-001", 67, 97),
        ("epigenomics-chameleon-hep-1seq-100k-001", 41, 48),
        ("seismology-chameleon-1000p-001", 1001, 1000),
        ("soykb-chameleon-10fastq-10ch-001", 96, 194),
    ],
)
def test_real_workflows(load, name, tasks, edges):
    path = sample(f"workflows/{name}.json")
    g, recorded = tg.load(path), json.loads(path.read_bytes())["workflow"]["execution"]["tasks"]
    assert (len(g), len(sizes(g))) == (tasks, edges)
    assert costs(g) == {task["id"]: task["runtimeInSeconds"] for task in recorded}
    again = load(g.to_dot())
    assert (costs(again), sizes(again)) == (costs(g), sizes(g))
