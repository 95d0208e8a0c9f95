"""Text for people: sizes, durations and counts, and users' own text made safe to show or to put in DOT.

DOT holds users' text in two ways. A *label* is for reading: it is shortened and wrapped, and what can't be drawn is
spelled out. An *exact* attribute is for loading: the characters that DOT treats specially are percent-encoded.
"""

import re
import unicodedata
from urllib.parse import quote

_LINE = 48
_LONGEST = 5 * _LINE
_PIECE = 2000  # Graphviz refuses a quoted string of over 16 KiB, but joins strings with "+"
_REORDERING = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"  # would turn round the text that follows
_SPECIAL = re.compile('["%&\\\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]')


def label(*texts: str) -> str:
    """A quoted label that shows each text as written, starting on a line of its own."""
    lines = []
    for text in texts:
        text = shortened(text)
        lines += [text[i : i + _LINE] for i in range(0, len(text), _LINE)]
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def shortened(text: str, longest: int = _LONGEST) -> str:
    """`visible`, and without its middle if it is too long."""
    if len(text) > longest:
        tail = longest // 5
        text = f"{text[: longest - tail]}…{text[-(tail - 1) :]}"
    return visible(text)


def visible(text: str) -> str:
    """With control characters, and whatever else can't be shown, spelled out."""
    return text if text.isprintable() else "".join(map(_visible, text))


def duration(ns: float) -> str:
    """To three figures."""
    for unit, scale in ("ns", 1), ("µs", 1e3), ("ms", 1e6), ("s", 1e9):
        if ns / scale < 999.5:
            return f"{ns / scale:.3g} {unit}"
    return f"{ns / 1e9:,.0f} s"


def size(nbytes: int) -> str:
    amount = float(nbytes)
    for unit in "B", "KiB", "MiB", "GiB":
        if amount < 1024:
            return f"{round(amount, 1):g} {unit}"
        amount /= 1024
    return f"{amount:,.1f} TiB"


def message_of(error: BaseException) -> str:
    """`str(error)`, or nothing if that raises."""
    try:
        return str(error)
    except Exception:
        return ""


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _visible(character: str) -> str:
    hidden = unicodedata.category(character) in ("Cc", "Cs", "Cn", "Zl", "Zp") or character in _REORDERING
    return character.encode("unicode_escape").decode() if hidden else character


def exact(text: str) -> str:
    """A quoted string from which `urllib.parse.unquote(s, errors="surrogatepass")` recovers the text."""
    text = _SPECIAL.sub(lambda match: quote(match[0], errors="surrogatepass"), text)
    return " + ".join(f'"{text[i : i + _PIECE]}"' for i in range(0, len(text) or 1, _PIECE))
