"""The socket to the host.

KeyboardInterrupt can strike between any two bytecodes. So each system call is made from inside `map`, which hands
its result to a container before Python code runs again, and no byte is lost or sent twice.
"""

from __future__ import annotations

import _thread
import os

from . import imports

FD = 60
LINE_LIMIT = 16 << 20
_FIELDS = 3
_READ_SIZE = 1 << 16


def encode(message: object) -> bytes:
    line: str = imports.standard("json").dumps(message, allow_nan=False, default=_plain)
    return line.encode("ascii") + b"\n"


def _plain(value: object) -> object:
    """Lets numpy's and pandas's numbers and arrays pass as JSON."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")


class Channel:
    """Any thread may send. Only the holder of `reading` may read, once there are threads."""

    def __init__(self) -> None:
        self.reading = _thread.allocate_lock()
        self._writing = _thread.RLock()
        self._pid = os.getpid()
        self._received = bytearray()
        self._outgoing: tuple[bytes, list[int]] = (b"", [])
        self._identity = _identify()
        if self._identity is not None:
            os.set_inheritable(FD, False)

    def in_forked_child(self) -> bool:
        return os.getpid() != self._pid

    def is_usable(self) -> bool:
        """False in a forked child, and once the code has closed the descriptor or put a file of its own there."""
        return not self.in_forked_child() and self._identity is not None and _identify() == self._identity

    def send(self, data: bytes) -> None:
        if self.is_usable():
            with self._writing:
                self._finish_sending()  # An interrupt may have left half a line.
                self._outgoing = (data, [])
                self._finish_sending()

    def send_end_mark(self, status: int) -> None:
        self.send(bytes((0, status)))

    def peek(self) -> list[bytes]:
        """Waits for a message and leaves it unread. Raises EOFError if the host has gone."""
        fields: list[bytes] = []
        start = searched = 0
        while len(fields) < _FIELDS:
            end = self._received.find(0, searched)
            if end < 0:
                searched = len(self._received)
                any(map(self._received.extend, map(os.read, (FD,), (_READ_SIZE,))))
                if len(self._received) == searched:
                    raise EOFError("the host closed the channel")
            else:
                fields.append(bytes(self._received[start:end]))
                start = searched = end + 1
        return fields

    def receive(self) -> list[bytes]:
        fields = self.peek()
        del self._received[: sum(map(len, fields)) + _FIELDS]
        return fields

    def _finish_sending(self) -> None:
        data, counts = self._outgoing
        while sum(counts) < len(data):
            counts.extend(map(os.write, (FD,), (memoryview(data)[sum(counts) :],)))
        self._outgoing = (b"", [])


def _identify() -> tuple[int, int] | None:
    try:
        status = os.fstat(FD)
    except OSError:
        return None
    return status.st_dev, status.st_ino
