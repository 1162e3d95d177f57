"""Carries connections from one listening socket to another address."""

import contextlib
import socket
import threading


def _pump(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _carry(client, family, address):
    with client, socket.socket(family) as far:
        far.connect(address)
        back = threading.Thread(target=_pump, args=(far, client), daemon=True)
        back.start()
        _pump(client, far)
        back.join()


@contextlib.contextmanager
def relay(door, family, address):
    def serve():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=_carry, args=(door.accept()[0], family, address), daemon=True).start()

    with door:
        threading.Thread(target=serve, daemon=True).start()
        yield
        door.shutdown(socket.SHUT_RDWR)
