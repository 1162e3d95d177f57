"""The warm interpreter's own life: it loads once, then turns each order into a spare."""

from __future__ import annotations

import array
import gc
import os
import socket
import sys

from . import preload
from .baseline import Baseline
from .channel import FD, Channel
from .spare import Spare, set_oom_score

# Where an order's descriptors go. One more follows them, for the cgroup.
_DESTINATIONS = (0, 1, 2, FD)


def serve(with_data: bool) -> Spare:
    """Returns in each spare. The server itself exits when its channel closes."""
    channel = Channel()
    environment = dict(os.environb)
    preload.load_standard()
    if with_data:
        preload.load_data()
    baseline = Baseline(environment)
    set_oom_score(b"1000")  # Under memory pressure, lose the shortcut before any of the user's processes.
    orders = socket.socket(fileno=FD)
    gc.collect()
    gc.freeze()
    channel.send_end_mark(0)

    while True:
        order, fds = _receive_order(orders)
        if not order:
            os._exit(0)
        if len(fds) == len(_DESTINATIONS) + 1 and _fork_orphan():
            break
        for fd in fds:
            os.close(fd)

    orders.detach()
    try:
        _move_in(fds)
    except OSError as error:
        print(f"thaw: cannot set up a spare interpreter: {error}", file=sys.stderr)
        os._exit(1)
    spare = Spare(baseline)
    if order == b"R":
        spare.rehearse()
    return spare


def _receive_order(orders: socket.socket) -> tuple[bytes, list[int]]:
    fds = array.array("i")
    order, ancillary, _, _ = orders.recvmsg(1, socket.CMSG_SPACE((len(_DESTINATIONS) + 1) * fds.itemsize))
    for _, _, data in ancillary:
        fds.frombytes(data)
    return order, list(fds)


def _fork_orphan() -> bool:
    """True in a grandchild whose parent has been reaped. If a fork fails, the order's channel just closes."""
    reaped, announce = os.pipe()
    try:
        middle = os.fork()
    except OSError:
        middle = None
    if middle == 0:
        try:
            if os.fork() != 0:
                os._exit(0)
        except OSError:
            os._exit(1)
    elif middle is not None:
        os.waitpid(middle, 0)
    os.close(announce)
    if middle == 0:
        os.read(reaped, 1)
    os.close(reaped)
    return middle == 0


def _move_in(fds: list[int]) -> None:
    os.write(fds[-1], b"0")
    os.setsid()
    for index, destination in enumerate(_DESTINATIONS):
        os.dup2(fds[index], destination)
    os.closerange(3, FD)
    os.closerange(FD + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
