"""What the package raises. Whatever becomes of a command is no error, but part of its result."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._result import Result


class ThawError(Exception):
    """The host or the server has failed, or the sandbox has gone."""

    __module__ = "thaw"


class RequestError(ThawError, ValueError):
    """An argument cannot be used."""

    __module__ = "thaw"


class BusyError(ThawError):
    """The server is at one of its limits, and has not started the request."""

    __module__ = "thaw"


class UnreachableError(ThawError):
    """The server or the node cannot be reached, or has gone in the middle of a request."""

    __module__ = "thaw"


class RunError(ThawError):
    """From `Result.check`."""

    __module__ = "thaw"

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message, result)  # Both, so that it can be pickled.
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])
