"""The package's commands, each of which becomes the native one of its name."""

import contextlib
import os
import signal
import sys
from typing import NoReturn

from . import _install

_FAILED = 125


def _become(name: str) -> NoReturn:
    try:
        program = _install.prefix() / "bin" / name
        # Python ignores these two, and a program inherits that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execv(program, [str(program), *sys.argv[1:]])
    except (RuntimeError, OSError) as error:
        print(f"thaw: cannot run {name}: {error}", file=sys.stderr)
        sys.exit(_FAILED)


def _become_with_guest_files(name: str) -> NoReturn:
    # Many commands need none of the files, and the others name the one that they miss.
    with contextlib.suppress(RuntimeError):
        _install.ensure_guest_files()
    _become(name)


def main() -> NoReturn:
    _become_with_guest_files("thaw")


def with_kvm() -> NoReturn:
    # The emulated host sees the installation read-only, so the files have to be in place before it starts.
    _become_with_guest_files("thaw-with-kvm")


def setup() -> NoReturn:
    _become("thaw-setup")
