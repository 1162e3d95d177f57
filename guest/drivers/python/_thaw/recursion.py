"""Keeps the driver's frames from counting against the user's recursion limit."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_LARGEST_LIMIT = 2**31 - 1
_COST_OF_EXEC = int(sys.version_info < (3, 12))  # Calls into C counted as well.


def discount_driver(frames_to_come: int = 0) -> None:
    """Raises the limit by the caller's depth, and hides that from the two functions that deal with it."""
    extra = frames_to_come + _COST_OF_EXEC
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        extra, frame = extra + 1, frame.f_back
    get_limit, set_limit = sys.getrecursionlimit, sys.setrecursionlimit

    def getrecursionlimit() -> int:
        return get_limit() - extra

    def setrecursionlimit(limit: int, /) -> None:
        is_plain = isinstance(limit, int) and 0 < limit <= _LARGEST_LIMIT - extra
        set_limit(limit + extra if is_plain else limit)

    setrecursionlimit(get_limit())
    vars(sys).update(getrecursionlimit=getrecursionlimit, setrecursionlimit=setrecursionlimit)
