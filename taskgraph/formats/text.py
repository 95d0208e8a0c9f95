"""Users' text inside DOT.

A label is for reading: it is shortened and wrapped, and what can't be drawn is spelled out. A data attribute is for
loading: it is exact, with the characters that DOT treats specially percent-encoded, as in a URL.
"""

import re
import unicodedata
from urllib.parse import quote

_LINE = 48
_LONGEST = 5 * _LINE
_PIECE = 2000  # Graphviz refuses a quoted string of over 16 KiB, but joins strings with "+"
_SPECIAL = re.compile('["%&\\\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]')


def label(*texts: str) -> str:
    """A quoted label that shows each text as written, starting on a line of its own."""
    lines = []
    for text in texts:
        if len(text) > _LONGEST:
            text = f"{text[: _LONGEST - _LINE]}…{text[-(_LINE - 1) :]}"
        if not text.isprintable():
            text = "".join(map(_visible, text))
        lines += [text[i : i + _LINE] for i in range(0, len(text), _LINE)]
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def _visible(character: str) -> str:
    hidden = unicodedata.category(character) in ("Cc", "Cs", "Cn", "Zl", "Zp")
    return character.encode("unicode_escape").decode() if hidden else character


def exact(text: str) -> str:
    """A quoted string from which `urllib.parse.unquote(s, errors="surrogatepass")` recovers the text."""
    text = _SPECIAL.sub(lambda match: quote(match[0], errors="surrogatepass"), text)
    return " + ".join(f'"{text[i : i + _PIECE]}"' for i in range(0, len(text) or 1, _PIECE))
