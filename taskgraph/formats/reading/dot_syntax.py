"""DOT's statements, resolved into nodes and edges as Graphviz resolves them.

Defaults reach what is first mentioned after them, in their subgraph and those inside it. A subgraph at an end of an
edge stands for all its nodes, also those from where it was opened before. Ports are read and dropped.
"""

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


class _Scope:
    def __init__(self, parent: "_Scope | None") -> None:
        self.parent = parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.members: dict[int, None] = {}
        self.subgraphs: dict[str, _Scope] = {}
        self.own: dict[str, Attributes] = {"node": {}, "edge": {}}
        self.defaults = dict(self.own)  # with those that it inherits


def parse(text: str, kept: frozenset[str]) -> Digraph:
    """Only the attributes named in `kept` are kept."""
    return _Parser(Tokens(text), kept | {"key"}).file()


class _Parser:
    def __init__(self, tokens: Tokens, kept: frozenset[str]) -> None:
        self.tokens, self.kept, self.graph = tokens, kept, Digraph()
        self.strict = False
        self.known_edges: dict[tuple[int, int, str], int] = {}
        self.edges_written = 0

    def file(self) -> Digraph:
        tokens = self.tokens
        self.strict = tokens.skip("strict")
        if tokens.kind == "graph":
            raise tokens.error("the graph is undirected, so it gives its tasks no order; write 'digraph' and '->'")
        tokens.take("digraph", "DOT's 'digraph', or WfFormat's '{'")
        if tokens.kind == ID:
            self.graph.name = str(tokens.take(ID))
        self._body(_Scope(None))
        tokens.skip(";")
        if tokens.kind in ("strict", "graph", "digraph"):
            raise tokens.error("a second graph starts here; give each a file of its own")
        tokens.take(END, "nothing after the graph's last '}'")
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
                scope.own[kind] = scope.own[kind] | attributes
                scope.defaults[kind] = scope.defaults[kind] | attributes
            elif scope.parent is None:
                self.graph.attributes |= attributes
            return

        if kind == ID:
            name = tokens.take(ID)
            if tokens.skip("="):
                value = tokens.take(ID, "a value")
                if scope.parent is None and name in self.kept:
                    self.graph.attributes[name] = value, start
                return
            ends = [self._nodes(scope, name)]
        else:
            ends = [self._subgraph(scope, "a statement")]
        arrows = []
        while tokens.kind == "->":
            arrows.append(tokens.start)
            tokens.advance()
            named = tokens.kind == ID
            ends.append(self._nodes(scope, tokens.take(ID)) if named else self._subgraph(scope, "a node after '->'"))
        if tokens.kind == "--":
            raise tokens.error("'--' is an undirected edge, which gives its tasks no order; write '->'")
        attributes = tokens.attributes(self.kept)
        if arrows:
            for (tails, heads), arrow in zip(pairwise(ends), arrows, strict=True):
                self._connect(tails, heads, scope.defaults["edge"], attributes, arrow)
        elif attributes and kind == ID:
            for node in ends[0]:
                self.graph.node_attributes[node] = self.graph.node_attributes[node] | attributes

    def _nodes(self, scope: _Scope, first: str) -> Collection[int]:
        nodes = [self._node(scope, first)]
        while self.tokens.skip(","):
            nodes.append(self._node(scope, self.tokens.take(ID, "a node after ','")))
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
        while scope.parent is not None and node not in scope.members:
            scope.members[node] = None
            scope = scope.parent
        return node

    def _subgraph(self, parent: _Scope, wanted: str) -> Collection[int]:
        tokens, scope = self.tokens, _Scope(parent)
        if scope.depth > limits.DEPTH:
            raise tokens.error(str(limits.too_many("levels of nesting", limits.DEPTH)))
        if tokens.kind != "{":
            tokens.take("subgraph", wanted)
            if tokens.kind == ID:
                scope = parent.subgraphs.setdefault(tokens.take(ID), scope)
        scope.defaults = {kind: parent.defaults[kind] | own for kind, own in scope.own.items()}
        self._body(scope)
        return scope.members

    def _connect(
        self, tails: Collection[int], heads: Collection[int], defaults: Attributes, given: Attributes, position: int
    ) -> None:
        """An edge that is repeated in a strict graph, or with the same `key`, is the same edge."""
        if not (tails and heads):
            return
        self.edges_written += len(tails) * len(heads)
        if self.edges_written > limits.EDGES:
            raise self.tokens.error(str(limits.too_many("edges", limits.EDGES)))
        edges, attributes = self.graph.edges, defaults | given if given else defaults
        key = "" if self.strict else given["key"][0] if "key" in given else None
        for tail, head in product(tails, heads):
            number = len(edges) if key is None else self.known_edges.setdefault((tail, head, key), len(edges))
            if number == len(edges):
                edges.append(Edge(tail, head, attributes, position))
            else:
                edges[number] = edges[number]._replace(attributes=edges[number].attributes | given)
