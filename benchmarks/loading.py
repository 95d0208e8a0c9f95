"""`tg.load` against the DOT parsers that it could have used. They only parse; ours also builds the graph."""

import random
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import taskgraph as tg
from benchmarks.harness import Bench, Missing, expect_equal, section, timed


def _as_daggen_writes(tasks: int) -> str:
    rng, lines = random.Random(0), []
    for task in range(tasks):
        lines.append(f'{task} [size="{rng.randrange(10**10)}", alpha="0.10"]')
        lines += (f'{before} -> {task} [size ="33554432"]' for before in rng.sample(range(task), min(task, 2)))
    return "digraph G {\n" + "\n".join(lines) + "\n}\n"


def _taskgraph(path: Path) -> int:
    return len(tg.load(path))


def _pydot(path: Path) -> int:
    import pydot

    return len(pydot.graph_from_dot_file(path)[0].get_nodes())


def _pygraphviz(path: Path) -> int:
    import pygraphviz

    graph = pygraphviz.AGraph(str(path))
    sizes = [item.attr["size"] for item in (*graph.nodes_iter(), *graph.edges_iter())]
    return len(sizes) - graph.number_of_edges()


@section
def dot(bench: Bench) -> None:
    """A file like daggen's, with two edges a task."""
    tasks = bench.size(500, quick=10)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.dot")
        path.write_text(_as_daggen_writes(tasks))
        contenders = {
            name: timed(partial(read, path), check=lambda found: expect_equal(found, tasks))
            if find_spec(name)
            else Missing(f"install it with `pip install {name}`")
            for name, read in {"taskgraph": _taskgraph, "pydot": _pydot, "pygraphviz": _pygraphviz}.items()
        }
        result = bench.compare("daggen", contenders, count=tasks, unit="task", rounds=3)
    for peer in "pydot", "pygraphviz":
        bench.ratio(f"speed of taskgraph over {peer}", result.speedup("taskgraph", over=peer))
