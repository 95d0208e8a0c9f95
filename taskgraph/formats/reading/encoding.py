"""A file's bytes as text, with "\\n" for every kind of line end.

A byte-order mark decides, and then DOT's `charset`. Otherwise a file is UTF-8 if it can be, and Latin-1 if not, as in
Graphviz. Latin-1 is taken as Windows extends it, with letters and punctuation in place of unused control codes.
"""

import codecs
import json

from taskgraph.errors import GraphError
from taskgraph.formats.reading.outline import quoted

_LATIN_1 = ("latin1", "latin-1", "l1", "iso-8859-1", "iso_8859-1", "iso8859-1", "iso-ir-100", "windows-1252", "cp1252")
_WINDOWS = "".join(bytes([code]).decode("cp1252", "ignore") or chr(code) for code in range(256))
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9")


def decode(data: bytes) -> str:
    if data.startswith(_ARCHIVES):
        raise GraphError("it is compressed; unpack it first")
    encoding = json.detect_encoding(data)  # by the mark, or by the zeros in a first character that is ASCII
    if encoding == "utf-8" and not _is_utf_8(data):
        text = _with_newlines(codecs.charmap_decode(data, "strict", _WINDOWS)[0])
    else:
        text = _decoded(data, encoding)
    text = text.rstrip("\0\x1a")  # a C string's end, or the mark that DOS's `copy` adds
    if "\0" in text:
        raise GraphError(f"line {text.count(chr(10), 0, text.index(chr(0))) + 1}: a zero byte: this is not a text file")
    return text.lstrip("\ufeff")


def declared(data: bytes, charset: str) -> str | None:
    """The text in a charset that the file names, or None if `decode` already has it right."""
    charset = charset.lower()
    if not charset or data.isascii() or json.detect_encoding(data) != "utf-8":
        return None
    if charset in ("big-5", "big5"):
        return _decoded(data, "big5")
    if _is_utf_8(data) or charset in _LATIN_1:  # Latin-1 that is also UTF-8 has been saved again by an editor
        return None
    if charset in ("utf-8", "utf8"):
        return _decoded(data, "utf-8")
    raise GraphError(f"its charset {quoted(charset)} is not one of DOT's; save it as UTF-8")


def _is_utf_8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _decoded(data: bytes, encoding: str) -> str:
    try:
        return _with_newlines(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _with_newlines(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise GraphError(f"line {line}: the file says that it is {error.encoding}, but isn't: {error.reason}") from None


def _with_newlines(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
