"""No import cycle has more than four modules. Imports for type checkers, and those inside functions, count."""

import configparser
from fnmatch import fnmatchcase
from pathlib import Path

import grimp
import networkx as nx

MOST_MODULES = 4


def test_import_cycles_are_small():
    contracts = configparser.ConfigParser()
    contracts.read(Path(__file__).parents[1] / ".importlinter")
    conveniences = contracts["importlinter:contract:layers"]["ignored_imports"].strip().splitlines()
    imports = grimp.build_graph("taskgraph", "executors", cache_dir=None)
    edges = [
        (module, other) for module in imports.modules for other in imports.find_modules_directly_imported_by(module)
    ]
    graph = nx.DiGraph(edge for edge in edges if not any(fnmatchcase(" -> ".join(edge), each) for each in conveniences))
    assert len(graph) > 300
    assert [sorted(cycle) for cycle in nx.strongly_connected_components(graph) if len(cycle) > MOST_MODULES] == []
