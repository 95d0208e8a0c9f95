"""To and from networkx, which is imported only when one of these is called."""

from typing import TYPE_CHECKING

from taskgraph.errors import CycleError, GraphError
from taskgraph.formats.edges import Edges
from taskgraph.graph.graph import Graph
from taskgraph.graph.table import given

if TYPE_CHECKING:
    import networkx


def to_networkx(graph: Graph) -> "networkx.DiGraph":
    """A task's predecessors start with its Task arguments, in order, as `from_networkx` expects."""
    import networkx

    table, result = graph._table, networkx.DiGraph(name=graph.name)
    names = [table.name(task) for task in range(len(table))]
    for task, name in enumerate(names):
        options = table.options_of(task)
        cost = dict(options.cost) if isinstance(options.cost, dict) else options.cost
        result.add_node(name, fn=table.function(task), on=options.on, cost=cost, priority=options.priority)
    for edge, kind in Edges(graph).between_tasks().items():
        result.add_edge(names[edge[0]], names[edge[1]], kind=kind, nbytes=table.edge_bytes.get(edge, 0))
    return result


def from_networkx(G: "networkx.DiGraph", fn: str = "fn") -> Graph:
    """A graph with a task named `str(node)` for each node of `G`.

    The task calls the node's attribute `fn` with the values of its predecessors, in the order of `G.predecessors`.
    """
    import networkx

    if not isinstance(G, networkx.DiGraph):
        raise GraphError(f"from_networkx takes a directed networkx graph, not a {type(G).__name__}")
    named: dict[str, object] = {}
    for node, attributes in G.nodes(data=True):
        if fn not in attributes:
            raise GraphError(f"node {node!r} has no attribute {fn!r} to call")
        if not callable(attributes[fn]):
            raise GraphError(f"node {node!r} has a {type(attributes[fn]).__name__} as {fn!r}, which can't be called")
        if (first := named.setdefault(str(node), node)) is not node:
            raise GraphError(f"nodes {first!r} and {node!r} would both be named {str(node)!r}; relabel one")

    position = {node: i for i, node in enumerate(G)}
    try:
        order = list(networkx.lexicographical_topological_sort(G, key=position.__getitem__))
    except networkx.NetworkXUnfeasible:
        ring = [str(edge[0]) for edge in networkx.find_cycle(G)]
        raise CycleError(f"these tasks wait for each other: {' -> '.join(map(repr, [*ring, ring[0]]))}") from None

    graph, tasks = Graph(str(G.name) or "graph"), {}
    for node in order:
        function = G.nodes[node][fn]
        if function is given and not G.in_degree(node):
            tasks[node] = graph.input(str(node))
        else:
            tasks[node] = graph.add(function, *[tasks[before] for before in G.predecessors(node)], name=str(node))
    return graph
