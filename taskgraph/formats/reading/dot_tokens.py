"""DOT's words and marks, read one at a time, by the rules of Graphviz's own scanner."""

import re

from taskgraph.errors import GraphError
from taskgraph.formats.reading.parsed import quoted

# The kinds of token. A keyword or a mark is its own kind.
ID, END = "a name", "the end of the file"

_KEYWORDS = frozenset(["strict", "graph", "digraph", "subgraph", "node", "edge"])
_LETTER = r"[^\x00-/:-@\[-^`{-\x7f\s]"  # or digit; all of Unicode beyond ASCII counts
_TOKEN = re.compile(
    rf"""[\s\ufeff]*+ (?: (?: //[^\n]*+ | \#[^\n]*+ | /\*.*?\*/ ) [\s\ufeff]*+ )*+
    (?: (?P<mark> [][{{}}=;,:+] | -> | -- )
      | (?P<number> -? (?: [0-9]++ \.? [0-9]*+ | \.[0-9]++ ) (?: [eE][-+]?[0-9]++ )? ) (?P<glued> (?:{_LETTER}|\.)++ )?
      | (?P<word> {_LETTER}++ (?: [^\S\x00-\x7f]++ {_LETTER}++ )* )
      | (?P<string> " [^"\\]*+ (?: \\. [^"\\]*+ )*+ " )
      | (?P<other> /\* | . | \Z ) )""",
    re.VERBOSE | re.DOTALL,
)
# Most of a file is attributes of this form, and one match for each is three times as fast as its four tokens.
_PLAIN_ATTRIBUTE = re.compile(
    r"""\s*+ (\w++) [ ]?=[ ]? (?: "([^"\\]*+)" | ([A-Za-z_]\w*+ | [0-9]++) ) (?: , | (?=\]) | (?=[ ]\w) )""",
    re.VERBOSE | re.ASCII,
)
_ESCAPE = re.compile(r'\\[\\"\n]')
_UNESCAPED = {'\\"': '"', "\\\n": "", "\\\\": "\\\\"}
_ANGLE = re.compile("[<>]")
# What word processors and input methods put in place of DOT's marks. To Graphviz they are all letters.
_LOOKALIKE = re.compile(
    r"""(?P<arrow> [\u2190-\u21ff\u2794-\u27be\u27f0-\u27ff\u2900-\u297f\u2b00-\u2b0d\u2b95\u2010-\u2015\u2212] )
      | (?P<quote> [\u2018-\u201f\xab\xbb\uff02] )
      | (?P<wide> [\uff0c\uff0d\uff1b\uff1d\uff1e\uff3b\uff3d\uff5b\uff5d] )""",
    re.VERBOSE,
)
_INSTEAD = {"arrow": "write '->' for an edge", "quote": 'write straight quotes (")', "wide": "write the ASCII mark"}

Attributes = dict[str, tuple[str, int]]  # each value, and where in the text it is


class Html(str):
    """A string that was written in angle brackets."""


class Tokens:
    """`kind`, `value` and `start` describe the next token, which has not been taken yet."""

    kind: str
    value: str
    start: int
    warning = ""  # about the first unquoted name that holds a lookalike

    def __init__(self, text: str) -> None:
        self.text, self._end = text, 0
        self.advance()

    def advance(self) -> None:
        self._scan()
        if self._joinable:
            start, pieces = self.start, [self.value]
            while (plus := self._match()).lastgroup == "mark" and plus["mark"] == "+":
                self._end = plus.end()
                self._scan()
                if not self._joinable:
                    raise self.expected("a quoted string after '+'")
                pieces.append(self.value)
            if len(pieces) > 1:
                self.start, self.value = start, "".join(pieces)

    def skip(self, kind: str) -> bool:
        if found := self.kind == kind:
            self.advance()
        return found

    def take(self, kind: str, wanted: str = "") -> str:
        if self.kind != kind:
            raise self.expected(wanted or (kind if kind == ID else repr(kind)))
        value = self.value
        self.advance()
        return value

    def attributes(self, kept: frozenset[str]) -> Attributes:
        """Takes any number of lists in square brackets."""
        found: Attributes = {}
        while self.kind == "[":
            opening = self.start
            while plain := _PLAIN_ATTRIBUTE.match(self.text, self._end):
                self._end = plain.end()
                if plain[1] in kept:
                    found[plain[1]] = plain[3] or plain[2], plain.start(1)
            self.advance()
            while not self.skip("]"):
                if self.kind != ID:
                    raise self.expected(f"an attribute, or the ']' for the '[' on line {line_of(self.text, opening)}")
                start, key = self.start, self.take(ID)
                if not self.skip("="):
                    raise self.expected(f"'=' after the attribute {quoted(key)}")
                if self.kind != ID:
                    raise self.expected(f"a value for {quoted(key)}")
                value = self.take(ID)
                if key in kept:
                    found[key] = value, start
                if self.kind in ",;":
                    self.advance()
        return found

    def expected(self, wanted: str) -> GraphError:
        found = END if self.kind == END else quoted(str(self.value))
        hint = "; put a keyword in quotes to use it as a name" if self.kind in _KEYWORDS else ""
        return self.error(f"expected {wanted}, but found {found}{hint}")

    def error(self, cause: str) -> GraphError:
        cause = f"{cause} ({self.warning})" if self.warning else cause
        return error_at(self.text, min(self.start, len(self.text.rstrip())), cause)

    def _note_lookalike(self) -> None:
        if not self.warning and (found := _LOOKALIKE.search(self.value)):
            advice = f"{_INSTEAD[found.lastgroup or '']}, or put the name in quotes"
            self.warning = f"line {line_of(self.text, self.start)}: {found[0]!r} is read as part of a name; {advice}"

    def _match(self) -> re.Match[str]:
        match = _TOKEN.match(self.text, self._end)
        assert match  # the last alternative takes anything
        return match

    def _scan(self) -> None:
        match = self._match()
        group = match.lastgroup or ""
        self.value = value = match[group]
        self.start, self._end = match.span(group)
        self.kind, self._joinable = ID, False
        if group == "mark":
            self.kind = value
        elif group == "word":
            if value.lower() in _KEYWORDS:
                self.kind = value.lower()
            elif not value.isascii():
                self._note_lookalike()
        elif group == "string":
            self._joinable = True
            self.value = (
                _ESCAPE.sub(lambda escape: _UNESCAPED[escape[0]], value[1:-1]) if "\\" in value else value[1:-1]
            )
        elif group == "glued":  # Graphviz would warn, and make two nodes of it
            self._note_lookalike()
            raise self.error(f"{quoted(match['number'] + value)} starts as a number but isn't one; put it in quotes")
        elif group == "other":
            self._scan_other()

    def _scan_other(self) -> None:
        if not self.value:
            self.kind = END
            return
        if self.value == "<":
            depth = 0
            for angle in _ANGLE.finditer(self.text, self.start):
                depth += 1 if angle[0] == "<" else -1
                if not depth:
                    self.value, self._joinable = Html(self.text[self._end : angle.start()]), True
                    self._end = angle.end()
                    return
        if unclosed := {'"': "quoted string", "/*": "comment", "<": "HTML string"}.get(self.value):
            raise self.error(f"the {unclosed} that starts here is never closed")
        if self.value == "\x1b":
            raise self.error("the file holds a terminal's colour codes; save it again without them")
        raise self.error(f"unexpected {self.value!r}; a name or a value that holds one must be in double quotes")


def line_of(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def error_at(text: str, position: int, cause: str) -> GraphError:
    return GraphError(f"line {line_of(text, position)}: {cause}")
