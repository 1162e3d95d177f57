"""The `run` message: a command, its working folder and its environment."""

from __future__ import annotations

import os
import socket
from typing import NamedTuple

_HEADER_FIELDS = 3
_READ_SIZE = 1 << 16


class Request(NamedTuple):
    folder: bytes
    argv: list[str]
    environment: dict[bytes, bytes]


def receive(fd: int) -> Request:
    """Takes not a byte more than the message: a `cell` behind it must outlast an exec."""
    connection = socket.SocketType(fileno=fd)
    try:
        _, count, folder = _take_fields(connection, _HEADER_FIELDS)
        *argv, _, count, _ = _take_fields(connection, int(count) + _HEADER_FIELDS)
        variables = [field.partition(b"=") for field in _take_fields(connection, int(count))]
    finally:
        connection.detach()
    return Request(folder, list(map(os.fsdecode, argv)), {name: value for name, _, value in variables if name})


def peek(fd: int) -> bytes:
    """The start of what has come behind the request, which the init sends with it."""
    connection = socket.SocketType(fileno=fd)
    try:
        return connection.recv(_READ_SIZE, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return b""
    finally:
        connection.detach()


def echo(request: Request) -> Request:
    """Sends a small request to this process itself, for a rehearsal."""
    fields = [b"run", b"%d" % len(request.argv), request.folder, *map(os.fsencode, request.argv)]
    fields += [b"env", b"%d" % len(request.environment), b"", *map(b"=".join, request.environment.items())]
    near, far = socket.socketpair()
    with near, far:
        near.sendall(b"\0".join(fields) + b"\0")
        return receive(far.fileno())


def _take_fields(connection: socket.SocketType, count: int) -> list[bytes]:
    taken = b""
    while missing := count - taken.count(0):
        waiting = connection.recv(_READ_SIZE, socket.MSG_PEEK)
        if not waiting:
            raise EOFError
        parts = waiting.split(b"\0", missing)
        surplus = len(parts[-1]) if len(parts) > missing else 0
        taken += connection.recv(len(waiting) - surplus)
    return taken.split(b"\0")[:-1]
