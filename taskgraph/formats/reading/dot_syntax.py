"""DOT's statements, resolved into nodes and edges as Graphviz resolves them.

Defaults reach what is first mentioned after them, in their subgraph and those inside it. A subgraph at an end of an
edge stands for all its nodes, also those from where it was opened before. Ports are read and dropped.
"""

from array import array
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import NamedTuple

from taskgraph.formats.reading import limits
from taskgraph.formats.reading.dot_tokens import END, ID, Attributes, Tokens, line_of


class Edge(NamedTuple):
    tail: int
    head: int
    attributes: Attributes
    position: int


@dataclass
class Digraph:
    """Nodes and edges may share one dict of attributes, so none is ever changed."""

    name: str = ""
    attributes: Attributes = field(default_factory=dict)
    nodes: dict[str, int] = field(default_factory=dict)
    node_attributes: list[Attributes] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    warning: str = ""  # a warning about text that probably doesn't mean what its writer thought


_NO_DEFAULTS: dict[str, Attributes] = {"node": {}, "edge": {}}


class _Scope:
    """The graph, or a subgraph.

    A node belongs to every subgraph around it, so a set for each would multiply memory by the depth. Instead the parser
    lists each mention of a node once, and a subgraph keeps the stretches of that list during which it was open. Only a
    subgraph at an end of an edge gathers its members, and then there are at least as many edges.
    """

    __slots__ = ("defaults", "depth", "members", "own", "stretches")

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.own = self.defaults = _NO_DEFAULTS  # the second includes those that it inherits
        self.stretches: list[slice] = []  # not yet gathered
        self.members: dict[int, None] = {}

    def __bool__(self) -> bool:
        return bool(self.stretches or self.members)


_End = list[int] | _Scope


def parse(text: str, kept: frozenset[str]) -> Digraph:
    """Only the attributes named in `kept` are kept."""
    return _Parser(Tokens(text), kept | {"key"}).file()


class _Parser:
    def __init__(self, tokens: Tokens, kept: frozenset[str]) -> None:
        self.tokens, self.kept, self.graph = tokens, kept, Digraph()
        self.strict = False
        self.known_edges: dict[tuple[int, int, str], int] = {}
        self.edges_written = 0
        self.mentions = array("i")  # of nodes, inside subgraphs
        self.subgraphs: dict[tuple[_Scope, str], _Scope] = {}  # by parent and name

    def file(self) -> Digraph:
        tokens = self.tokens
        self.strict = tokens.skip("strict")
        if tokens.kind == "graph":
            raise tokens.error("the graph is undirected, so it gives its tasks no order; write 'digraph' and '->'")
        tokens.take("digraph", "DOT's 'digraph', or WfFormat's '{'")
        if tokens.kind == ID:
            self.graph.name = str(tokens.take(ID))
        self._body(_Scope(0))
        tokens.skip(";")
        if tokens.kind in ("strict", "graph", "digraph"):
            raise tokens.error("a second graph starts here; give each a file of its own")
        tokens.take(END, "nothing after the graph's last '}'")
        self.graph.warning = tokens.warning
        return self.graph

    def _body(self, scope: _Scope) -> None:
        tokens, opening = self.tokens, self.tokens.start
        tokens.take("{")
        while tokens.kind != "}":
            if tokens.kind == END:
                raise tokens.expected(f"the '}}' for the '{{' on line {line_of(tokens.text, opening)}")
            if not tokens.skip(";"):
                self._statement(scope)
        tokens.advance()

    def _statement(self, scope: _Scope) -> None:
        tokens, kind, start = self.tokens, self.tokens.kind, self.tokens.start
        if kind in ("graph", "node", "edge"):
            tokens.advance()
            if tokens.kind != "[":
                raise tokens.error(f"expected '[' after the keyword {kind!r}; put it in quotes to use it as a name")
            attributes = tokens.attributes(self.kept)
            if kind != "graph":
                scope.own = scope.own | {kind: scope.own[kind] | attributes}
                scope.defaults = scope.defaults | {kind: scope.defaults[kind] | attributes}
            elif not scope.depth:
                self.graph.attributes |= attributes
            return

        nodes: list[int] = []
        if kind == ID:
            name = tokens.take(ID)
            if tokens.skip("="):
                value = tokens.take(ID, "a value")
                if not scope.depth and name in self.kept:
                    self.graph.attributes[name] = value, start
                return
            nodes = self._nodes(scope, name)
        ends: list[_End] = [nodes or self._subgraph(scope, "a statement")]
        arrows = []
        while tokens.kind == "->":
            arrows.append(tokens.start)
            self._check_edges(len(arrows))
            tokens.advance()
            named = tokens.kind == ID
            ends.append(self._nodes(scope, tokens.take(ID)) if named else self._subgraph(scope, "a node after '->'"))
        if tokens.kind == "--":
            raise tokens.error("'--' is an undirected edge, which gives its tasks no order; write '->'")
        attributes = tokens.attributes(self.kept)
        if arrows:
            for (tails, heads), arrow in zip(pairwise(ends), arrows, strict=True):
                self._connect(tails, heads, scope.defaults["edge"], attributes, arrow)
        elif attributes:
            for node in nodes:
                self.graph.node_attributes[node] = self.graph.node_attributes[node] | attributes

    def _nodes(self, scope: _Scope, first: str) -> list[int]:
        nodes = [self._node(scope, first)]
        while self.tokens.skip(","):
            nodes.append(self._node(scope, self.tokens.take(ID, "a node after ','")))
            if len(nodes) > limits.TASKS:
                raise self.tokens.error(str(limits.too_many("nodes in one list", limits.TASKS)))
        return nodes

    def _node(self, scope: _Scope, name: str) -> int:
        graph, tokens = self.graph, self.tokens
        if tokens.skip(":"):
            tokens.take(ID, "a port after ':'")
            if tokens.skip(":"):
                tokens.take(ID, "a compass point after ':'")
        node = graph.nodes.get(name)
        if node is None:
            node = graph.nodes[str(name)] = len(graph.nodes)
            if node >= limits.TASKS:
                raise tokens.error(str(limits.too_many("nodes", limits.TASKS)))
            graph.node_attributes.append(scope.defaults["node"])
        if scope.depth:
            self.mentions.append(node)
        return node

    def _subgraph(self, parent: _Scope, wanted: str) -> _Scope:
        tokens, scope = self.tokens, _Scope(parent.depth + 1)
        if scope.depth > limits.DEPTH:
            raise tokens.error(str(limits.too_many("levels of nesting", limits.DEPTH)))
        if tokens.kind != "{":
            tokens.take("subgraph", wanted)
            if tokens.kind == ID:
                scope = self.subgraphs.setdefault((parent, tokens.take(ID)), scope)
                if len(self.subgraphs) > limits.SUBGRAPHS:
                    raise tokens.error(str(limits.too_many("named subgraphs", limits.SUBGRAPHS)))
        scope.defaults = {kind: parent.defaults[kind] | own for kind, own in scope.own.items()}
        start = len(self.mentions)
        self._body(scope)
        scope.defaults = _NO_DEFAULTS  # they are worked out again if it is reopened
        if len(self.mentions) > start:
            scope.stretches.append(slice(start, len(self.mentions)))
        return scope

    def _members(self, end: _End) -> Collection[int]:
        if isinstance(end, list):
            return end
        for stretch in end.stretches:
            end.members |= dict.fromkeys(self.mentions[stretch])
        end.stretches.clear()
        return end.members

    def _check_edges(self, more: int) -> None:
        if self.edges_written + more > limits.EDGES:
            raise self.tokens.error(str(limits.too_many("edges", limits.EDGES)))

    def _connect(self, left: _End, right: _End, defaults: Attributes, given: Attributes, position: int) -> None:
        """An edge that is repeated in a strict graph, or with the same `key`, is the same edge."""
        if not (left and right):
            return
        tails, heads = self._members(left), self._members(right)
        self._check_edges(len(tails) * len(heads))
        self.edges_written += len(tails) * len(heads)
        edges, attributes = self.graph.edges, defaults | given if given else defaults
        key = "" if self.strict else given["key"][0] if "key" in given else None
        for tail, head in product(tails, heads):
            number = len(edges) if key is None else self.known_edges.setdefault((tail, head, key), len(edges))
            if number == len(edges):
                edges.append(Edge(tail, head, attributes, position))
            else:
                edges[number] = edges[number]._replace(attributes=edges[number].attributes | given)
