"""A file's bytes as text, with "\\n" for every kind of line end.

A byte-order mark decides, or the zeros that UTF-16 and UTF-32 put in a first character, and then DOT's `charset`.
Otherwise a file is UTF-8 if it can be, and Latin-1 if not, as in Graphviz. Latin-1 is taken as Windows extends it, with
letters and punctuation in place of unused control codes.
"""

import json

from taskgraph.errors import GraphError
from taskgraph.formats.reading.parsed import quoted

_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9")
_USUAL = ["utf-8", "windows-1252", "latin-1"]
_LATIN_1 = ("latin1", "latin-1", "l1", "iso-8859-1", "iso_8859-1", "iso8859-1", "iso-ir-100", "windows-1252", "cp1252")
_WINDOWS = {code: bytes([code]).decode("cp1252", "ignore") or chr(code) for code in range(0x80, 0xA0)}
# The encodings to try for each of DOT's charsets. A Latin-1 file that is also UTF-8 has been saved again by an editor.
_CHARSETS = dict.fromkeys(["", *_LATIN_1], _USUAL)
_CHARSETS |= {"utf-8": ["utf-8"], "utf8": ["utf-8"], "big-5": ["big5"], "big5": ["big5"]}


def decode(data: bytes, charset: str = "") -> str:
    from bs4.dammit import UnicodeDammit

    if data.startswith(_ARCHIVES):
        raise GraphError("it is compressed; unpack it first")
    if not data.strip(b"\xef\xbb\xbf\xfe\xff"):  # at most a byte-order mark, for which the library would log a warning
        return ""
    if (wide := json.detect_encoding(data)).endswith(("-le", "-be")):  # it has those zeros, but no mark
        data = "\ufeff".encode(wide) + data
    encodings = _CHARSETS.get(charset.lower(), ["utf-8"])
    decoded = UnicodeDammit(data, user_encodings=encodings)
    mark = decoded.detector.sniffed_encoding
    if decoded.original_encoding not in ([mark] if mark else encodings):  # the library has gone on to guess
        if not mark and charset.lower() not in _CHARSETS:
            raise GraphError(f"its charset {quoted(charset)} is not one of DOT's; save it as UTF-8")
        claimed = mark or encodings[0]
        line = _line_of(_with_newlines(data.decode(claimed, "replace")), "\ufffd")
        raise GraphError(f"line {line}: the file says that it is {claimed}, but isn't")
    text = _with_newlines(decoded.unicode_markup or "")
    if decoded.original_encoding == "latin-1":  # it has a byte that Windows leaves unused, which changes no other
        text = text.translate(_WINDOWS)
    text = text.rstrip("\0\x1a")  # a C string's end, or the mark that DOS's `copy` adds
    if "\0" in text:
        raise GraphError(f"line {_line_of(text, chr(0))}: a zero byte: this is not a text file")
    return text.lstrip("\ufeff")


def _line_of(text: str, character: str) -> int:
    return text.count("\n", 0, text.find(character)) + 1


def _with_newlines(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
