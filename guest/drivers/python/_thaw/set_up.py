"""Code that prepares its imports, by `sys.path` or a variable, has to get what a fresh `python3` would import."""

from __future__ import annotations

import builtins
import os
import re
import sys
from importlib.machinery import PathFinder
from typing import Any

from .baseline import START_UP_NAMES, START_UP_PREFIXES

# An entry at the end of the path hides nothing.
_CHANGES_PATH = re.compile(rb"\bsys\.path\b(?!\.append\b)|\bfrom\s+sys\s+import\b[^\n]*\bpath\b|\bpath\.insert\b")
_NAMES_A_VARIABLE = re.compile(
    rb"\b(?:%s)\b|\b(?:%s)" % (b"|".join(START_UP_NAMES - {b"HOME", b"PATH"}), b"|".join(START_UP_PREFIXES))
)
_IMPORTS = re.compile(rb"\b(?:from|import)\s+([\w.]+(?:\s*,\s*[\w.]+)*)")
_MOST_FILES = 50


def prepares_imports(source: bytes, folder: str) -> bool:
    """Whether it, or a module in `folder` that it leads to, may do so. In doubt, it does."""
    waiting = [source]
    seen: set[str] = set()
    while waiting:
        text = waiting.pop()
        if b"path" in text and _CHANGES_PATH.search(text):
            return True
        if b"load_dotenv" in text or ((b"environ" in text or b"putenv" in text) and _NAMES_A_VARIABLE.search(text)):
            return True
        for name in _imported_by(text):
            stem = os.path.join(folder, *os.fsdecode(name).split("."))
            for path in {f"{stem}.py", f"{stem}/__init__.py", f"{os.path.dirname(stem)}/__init__.py"} - seen:
                if os.path.isfile(path):
                    seen.add(path)
                    waiting.append(read(path))
        if len(seen) > _MOST_FILES:
            return True
    return False


def read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""  # Whoever runs it will say so.


def _imported_by(text: bytes) -> list[bytes]:
    found = _IMPORTS.findall(text) if b"import" in text else ()
    return [name.strip() for names in found for name in names.split(b",")]


class Preloaded:
    """An interpreter cannot start anew for a later cell. So a preloaded module that no cell has imported gives way to
    one that the path has come to offer."""

    def __init__(self, names: frozenset[str]) -> None:
        self._unused = set(names) - {"sys", "builtins", "os", "io", "abc", "stat", "site", "codecs", "encodings"}
        self._known = {*sys.path, ""}
        self._import = builtins.__import__

    def before_cell(self, code: str) -> None:
        self._give_way()
        if _CHANGES_PATH.search(code.encode(errors="replace")) and builtins.__import__ is self._import:
            vars(builtins)["__import__"] = self._checked_import

    def after_cell(self, code: str) -> None:
        if builtins.__import__ == self._checked_import:
            vars(builtins)["__import__"] = self._import
        self._unused -= {os.fsdecode(name).partition(".")[0] for name in _imported_by(code.encode(errors="replace"))}

    def _checked_import(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self._give_way()
        self._unused.discard(name.partition(".")[0])
        return self._import(name, *args, **kwargs)

    def _give_way(self) -> None:
        if all(not isinstance(entry, str) or entry in self._known for entry in sys.path):
            return
        self._known.update(entry for entry in sys.path if isinstance(entry, str))
        for name in list(self._unused):
            origin = getattr(sys.modules.get(name), "__file__", None)
            offered = PathFinder.find_spec(name) if origin else None
            if offered is not None and offered.origin not in (None, origin):
                self._unused.discard(name)
                for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                    del sys.modules[loaded]
