"""The files that a kernel's source includes.

Builds are cached by their text and options, here and in drivers, and neither changes when a header is edited. So a
source that includes files gets a closing comment with their fingerprint. The search is wider than the preprocessor's:
it ignores `#if`, and takes every file that a name could mean. A file too many costs only a build.
"""

import hashlib
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

_INCLUDE = re.compile(r'(?:#[ \t]*include(?:_next)?\b|__has_include\s*\()[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)?')
_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


class Headers(NamedTuple):
    texts: dict[Path, str]
    complete: bool  # False if a macro names a header, which could then be any file

    def fingerprint(self) -> str:
        """A comment for the end of the source, or nothing if it includes no file."""
        if not self.complete:
            return f"\n// headers {os.urandom(16).hex()}\n"
        # With the times, a header that is edited and then restored doesn't bring back a build made in between.
        state = [(path, path.stat().st_mtime_ns, text) for path, text in self.texts.items()]
        return f"\n// headers {hashlib.sha256(repr(state).encode()).hexdigest()}\n" if state else ""

    def options(self) -> str:
        """Puts pyopencl's headers on the include path if they may be needed: a path with spaces upsets some drivers."""
        folder = _pyopencl_folder()
        if folder is None or (self.complete and not any(path.is_relative_to(folder) for path in self.texts)):
            return ""
        return f' -I "{folder.as_posix()}"' if " " in str(folder) else f" -I {folder.as_posix()}"


def find(source: str, options: str) -> Headers:
    """All that `source` may include, directly or through other headers."""
    folders = [Path(), *map(Path, _values("-I", options)), *filter(None, [_pyopencl_folder()])]
    forced = "".join(f'#include "{name}"\n' for name in _values("-include", options))
    texts: dict[Path, str] = {}
    complete = True
    unread = [(Path(), forced + source)]
    while unread:
        beside, text = unread.pop()
        for quoted, bracketed in _INCLUDE.findall(without_comments(text)):
            complete &= bool(name := quoted or bracketed)
            for candidate in (folder / name for folder in (beside, *folders)):
                if os.path.isfile(candidate) and (path := candidate.resolve()) not in texts:
                    texts[path] = _text(path) if os.access(path, os.R_OK) else ""
                    unread.append((candidate.parent, texts[path]))
    return Headers(texts, complete)


def read_source(path: Path) -> str:
    """The file's text, with the headers beside it named in full: not every driver takes an `-I` with spaces in it."""

    def located(match: re.Match[str]) -> str:
        header = path.parent / match[2]
        return f'{match[1]}"{header.as_posix()}"' if header.is_file() else match[0]

    return re.sub(r'(#[ \t]*include[ \t]*)"([^"\n]+)"', located, _text(path))


def without_comments(text: str) -> str:
    return _COMMENT.sub(lambda match: match[1] or " ", text.replace("\\\n", ""))


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")  # old comments are often in Latin-1


def _values(flag: str, options: str) -> list[str]:
    """What follows each use of a compiler's flag, with or without a space."""
    return [quoted or bare for quoted, bare in re.findall(rf'(?<!\S){flag}\s*(?:"([^"]*)"|(\S+))', options)]


def _pyopencl_folder() -> Path | None:
    """Found without importing pyopencl."""
    spec = find_spec("pyopencl")
    return Path(spec.origin).with_name("cl").resolve() if spec and spec.origin else None
