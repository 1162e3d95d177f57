"""The host's tools, as functions in `builtins`."""

from __future__ import annotations

import _thread
import builtins

from . import imports
from .channel import LINE_LIMIT, Channel, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class ToolError(Exception):
    """A tool failed, or could not be called."""

    __module__ = "builtins"


class Tools:
    def __init__(self, channel: Channel, main_scope: dict[str, object]) -> None:
        # Held between cells, when nobody would answer: a background thread's call waits for the next cell.
        self.paused = _thread.allocate_lock()
        self._channel = channel
        self._last_id = 0
        self._main_scope = main_scope
        self._offered: list[tuple[dict[str, object], str, object]] = []

    def offer(self, names: str) -> None:
        """Replaces the tools on offer with those in a comma-separated list."""
        while self._offered:
            scope, name, tool = self._offered.pop()
            if scope.get(name) is tool:
                del scope[name]
        for name in filter(None, names.split(",")):
            # Replacing `open` or `sum` in `builtins` would break every library, and the driver.
            scope = self._main_scope if name in vars(builtins) else vars(builtins)
            scope[name] = self._function(name)
            self._offered.append((scope, name, scope[name]))
        if self._offered:
            imports.standard("json")  # Not at the first call, which may race with another thread's imports.
            vars(builtins)["ToolError"] = ToolError

    def _function(self, name: str) -> Callable[..., object]:
        def tool(*args: object, **kwargs: object) -> object:
            return self._call(name, args, kwargs)

        tool.__name__ = tool.__qualname__ = name
        tool.__module__ = "builtins"
        return tool

    def _call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if not self._channel.is_usable():
            raise ToolError(f"{name}: only the main process can call a tool")
        with self.paused:
            pass
        with self._channel.reading:
            self._last_id += 1
            line = encode({"call": name, "id": self._last_id, "args": args, "kwargs": kwargs})
            if len(line) > LINE_LIMIT:
                raise ToolError(f"{name}: the arguments exceed 16 MiB")
            self._channel.send(line)
            kind, text = self._await_answer(name)
        if kind == b"error":
            raise ToolError(text)
        return text if kind == b"text" else imports.standard("json").loads(text)

    def _await_answer(self, name: str) -> tuple[bytes, str]:
        try:
            while self._channel.peek()[0] != b"cell":
                kind, call_id, payload = self._channel.receive()
                if call_id == b"%d" % self._last_id:
                    return kind, payload.decode(errors="replace")
        except EOFError as error:
            return b"error", f"{name}: {error}"
        return b"error", f"{name}: the cell ended before the answer came"
