"""What a DOT file's nodes and edges mean as tasks.

A node is a task, named by its id. `size` is work in flops on a node and bytes on an edge, as daggen and SimGrid write
it. The `tg_` attributes that `Graph.to_dot` writes take precedence. All the rest is about drawing, and is ignored.
"""

import html
import json
import math
import re
import warnings
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import unquote

from taskgraph.errors import GraphError
from taskgraph.formats.dot import FORMAT_VERSION
from taskgraph.formats.reading import limits
from taskgraph.formats.reading.dot_syntax import Digraph, parse
from taskgraph.formats.reading.dot_tokens import Attributes, Html, error_at, line_of
from taskgraph.formats.reading.parsed import ParsedGraph, quoted
from taskgraph.graph.options import DEFAULTS, Options, checked_options

T = TypeVar("T")

_OURS = ("tg_version", "tg_view", "tg_name", "tg_kind", "tg_on", "tg_cost", "tg_priority", "tg_nbytes")
_KEPT = frozenset(["charset", "size", "label", "xlabel", "shape", *_OURS])
_NUMBER = re.compile(r"\s*[-+]?([0-9]++\.?|\.[0-9])[0-9]*+([eE][-+]?[0-9]+)?\s*")
_LONGEST_LABEL = 4000  # characters, markup included


def read_dot(in_charset: Callable[[str], str], default_name: str, flops: float) -> ParsedGraph:
    """`in_charset` gives the file's text. Its own `charset` is known only once it has been parsed without one."""
    text = in_charset("")
    digraph = parse(text, _KEPT)
    if "charset" in digraph.attributes and (meant := in_charset(digraph.attributes["charset"][0])) != text:
        text, digraph = meant, parse(meant, _KEPT)
    if digraph.warning:
        warnings.warn(digraph.warning, stacklevel=5)
    return _Reader(text, digraph, flops).parsed(default_name)


class _Reader:
    def __init__(self, text: str, digraph: Digraph, flops: float) -> None:
        self.text, self.digraph, self.flops = text, digraph, flops
        self.ours = "tg_version" in digraph.attributes
        self.values: dict[int, Any] = {}  # by position, since a default is met once for every node or edge
        self.titles: dict[tuple[int, bool], str] = {}  # by the label's position, and whether it is a record's

    def parsed(self, default_name: str) -> ParsedGraph:
        self._check_version()
        self.sized = self._has_sizes()
        parsed = ParsedGraph(self.digraph.name or default_name)
        if "tg_name" in self.digraph.attributes:
            parsed.name = self._value(self.digraph.attributes, "tg_name", str) or ""
        numbers = self._add_nodes(parsed)
        for tail, head, attributes, position in self.digraph.edges:
            ends = numbers[tail], numbers[head]
            nbytes = self._value(attributes, "tg_nbytes", _whole)
            if nbytes is None:
                nbytes = round(self._size(attributes) or 0)
            if nbytes and min(ends) < 0:
                raise error_at(self.text, position, "an edge to or from a join can't carry bytes")
            parsed.edges[ends] = parsed.edges.get(ends, 0) + nbytes
        waiting = {after for _, after in parsed.edges}
        for node, number in zip(self.digraph.nodes, numbers, strict=True):
            if number < 0 and number not in waiting:
                raise GraphError(f"no edge leads to the join {quoted(node)}")

        def place(before: int, after: int) -> str:
            edge = next(e for e in self.digraph.edges if (numbers[e.tail], numbers[e.head]) == (before, after))
            return f"line {line_of(self.text, edge.position)}: "

        parsed.place = place
        return parsed

    def _check_version(self) -> None:
        attributes = self.digraph.attributes
        if (version := self._value(attributes, "tg_version", _whole) or 0) > FORMAT_VERSION:
            cause = f"it is in version {version} of taskgraph's DOT, and this taskgraph reads up to {FORMAT_VERSION}"
            raise error_at(self.text, attributes["tg_version"][1], f"{cause}; upgrade taskgraph")
        if view := self._value(attributes, "tg_view", str):
            cause = f"it is a drawing (tg_view={quoted(view)}), not the graph itself; save the graph with to_dot()"
            raise error_at(self.text, attributes["tg_view"][1], cause)

    def _has_sizes(self) -> bool:
        """A drawing may have sizes such as "7,5", which Graphviz ignores on nodes and edges; a workflow may not."""
        every = [*self.digraph.node_attributes, *(edge.attributes for edge in self.digraph.edges)]
        sizes = {attributes["size"] for attributes in every if attributes.get("size", ("",))[0]}
        if any(_NUMBER.fullmatch(value) for value, _ in sizes):
            return True
        if sizes:
            value, position = min(sizes, key=lambda size: size[1])
            cause = f"size={quoted(value)} is not a number of flops or bytes, so it is ignored"
            warnings.warn(str(error_at(self.text, position, cause)), stacklevel=7)
        return False

    def _add_nodes(self, parsed: ParsedGraph) -> list[int]:
        """Returns each node's number in `parsed`."""
        numbers, taken, nameless = [], set(), '""'
        while nameless in self.digraph.nodes:
            nameless += "'"
        for node, attributes in zip(self.digraph.nodes, self.digraph.node_attributes, strict=True):
            kind = self._value(attributes, "tg_kind", _node_kind)
            if kind == "join":
                numbers.append(~parsed.joins)
                parsed.joins += 1
                continue
            name = self._value(attributes, "tg_name", str) or node or nameless
            if name in taken:
                cause = f"two nodes are both named {quoted(name)}"
                raise (
                    error_at(self.text, attributes["tg_name"][1], cause)
                    if "tg_name" in attributes
                    else GraphError(cause)
                )
            taken.add(name)
            if kind == "input":
                parsed.inputs.add(len(parsed.names))
            numbers.append(len(parsed.names))
            parsed.names.append(name)
            parsed.titles.append("" if self.ours else self._title(attributes))
            parsed.options.append(self._options(attributes))
        return numbers

    def _options(self, attributes: Attributes) -> Options:
        on = self._value(attributes, "tg_on", _devices)
        priority = self._value(attributes, "tg_priority", _priority)
        cost = self._value(attributes, "tg_cost", _cost)
        if cost is None and (work := self._size(attributes)) is not None:
            cost = work / self.flops
            if cost == math.inf:
                raise error_at(self.text, attributes["size"][1], f"this size takes for ever at {self.flops:g} flops")
        return DEFAULTS if on is None and cost is None and not priority else Options(on, priority or 0, cost)

    def _size(self, attributes: Attributes) -> float | None:
        """SimGrid gives a negative size to a dependency that carries no data."""
        size = self._value(attributes, "size", _number) if self.sized else None
        return None if size is None else max(0.0, size)

    def _title(self, attributes: Attributes) -> str:
        for label, position in (attributes[key] for key in ("label", "xlabel") if key in attributes):
            if label:
                key = position, attributes.get("shape", ("",))[0] in ("record", "Mrecord")
                if key not in self.titles:
                    self.titles[key] = _plain(label, key[1])
                return self.titles[key]
        return ""

    def _value(self, attributes: Attributes, key: str, convert: Callable[[str], T]) -> T | None:
        """An empty value is no value: that is how Graphviz writes an attribute that is set only elsewhere."""
        if key not in attributes:
            return None
        value, position = attributes[key]
        try:
            if value and position not in self.values:
                self.values[position] = convert(unquote(str(value), errors="surrogatepass"))
            return self.values.get(position)
        except ValueError as error:
            raise error_at(self.text, position, f"can't use {key}={quoted(value)}: {error!s:.200}") from None


def _number(text: str) -> float:
    if not _NUMBER.fullmatch(text) or not math.isfinite(number := float(text)):
        raise ValueError("it must be a finite number, such as 1500 or 2.5e9, with no unit or comma")
    return number


def _whole(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,19}\s*", text) or int(text) > limits.EDGE_BYTES:
        raise ValueError("it must be a whole number, from 0 to 2**63 - 1")
    return int(text)


def _priority(text: str) -> float:
    number = _number(text)
    return int(text) if text.removeprefix("-").isdecimal() else number


def _node_kind(text: str) -> str:
    if text not in ("input", "join"):
        raise ValueError("it must be input or join")
    return text


def _devices(text: str) -> tuple[str, ...] | None:
    return checked_options([device.strip() for device in text.split(",")], 0, None, False, 0, None).on


def _cost(text: str) -> Any:
    if _NUMBER.fullmatch(text) and 0 <= float(text) < math.inf:
        return float(text)
    if text.count("[") + text.count("{") > limits.DEPTH or not text.lstrip().startswith("{"):
        raise ValueError("it must be seconds (0 or more), or a JSON object of them by kind of device")
    return checked_options(None, 0, json.loads(text, parse_int=float), False, 0, None).cost


def _plain(label: str, record: bool) -> str:
    """The words of a label, on one line."""
    text = label[:_LONGEST_LABEL]
    if isinstance(label, Html):
        text = re.sub(r"<[^<>]*(>|\Z)", " ", text)
    else:
        if record:
            text = re.sub(r"(\\.)|<[^<>]*>|[{|}]", lambda match: match[1] or " ", text)
        text = re.sub(r"\\(.)", lambda match: " " if match[1] in "nlrNG" else match[1], text)
    return " ".join(html.unescape(text).split())
