"""A fork of the warm interpreter that waits for one command and stands in for it, or executes it if in doubt."""

from __future__ import annotations

import errno
import gc
import os
import signal
import stat
import sys
from typing import NoReturn

from . import preload, script, set_up, sources
from .baseline import Baseline
from .channel import FD, Channel
from .interpreter import Interpreter
from .quick_exit import QuickExit
from .request import Request, echo, peek, receive

_REHEARSAL = b"print(1, file=__import__('io').StringIO()); print(end='')"
_DATA_REHEARSAL = b"import numpy, pandas; str(pandas.DataFrame({'a': numpy.arange(100)}).a.sum())"


def set_oom_score(score: bytes) -> None:
    try:
        fd = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
    except OSError:
        return  # Only a preference among victims, so not worth failing for.
    try:
        os.write(fd, score)
    except OSError:
        return
    finally:
        os.close(fd)


class Spare:
    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._channel = Channel()
        self._launcher = list(getattr(sys, "orig_argv", ["python3"])[:1])
        self._driver_folder = os.path.dirname(sys.argv[0])
        # The stream objects were made for pipes, and have remembered that.
        self._streams_fit = not any(os.isatty(fd) or stat.S_ISREG(os.fstat(fd).st_mode) for fd in range(3))

    def rehearse(self) -> None:
        """Goes through the motions of a run, so that the pages it needs are already this process's own."""
        code = _DATA_REHEARSAL if "pandas" in sys.modules else _REHEARSAL
        argv = [*self._launcher, "-u", f"{self._driver_folder}/run.py", "--code", code.decode()]
        request = echo(Request(b".", argv, dict(os.environb)))
        self._can_stand_in(request)
        self._baseline.adopt(request.environment)
        preload.renew_state()
        gc.freeze()
        leaving = QuickExit(self._channel)
        for content in (_REHEARSAL, code):
            source = sources.Source(script.CODE_NAME, content)
            source.get_source()
            exec(source.compile(), {})
        leaving.teardown_matters()

    def run(self) -> NoReturn:
        gc.freeze()
        leaving = QuickExit(self._channel)
        try:
            self._channel.send_end_mark(0)
            request = receive(FD)
        except (EOFError, OSError):
            os._exit(0)
        if f"{self._driver_folder}/cells.py" not in request.argv[:3]:  # The init sets an interpreter's own.
            set_oom_score(b"0")
        try:
            os.chdir(request.folder)
        except OSError as error:
            _fail(request.folder, error, 126)
        if not self._can_stand_in(request):
            _execute(request)

        self._baseline.adopt(request.environment)
        preload.renew_state()
        sys.orig_argv = request.argv
        if len(request.argv) == 3:
            Interpreter(self._channel, set_up.Preloaded(self._baseline.modules)).serve()
        leaving.exit_with(script.run(self._channel, request.argv[3:]))

    def _can_stand_in(self, request: Request) -> bool:
        command, arguments = request.argv[:3], request.argv[3:]
        if not self._streams_fit or command[:2] not in (["python3", "-u"], [*self._launcher, "-u"]):
            return False
        if command[2:] == [f"{self._driver_folder}/run.py"] and script.is_valid(arguments):
            folder = script.import_folder(arguments)
            source = os.fsencode(arguments[1]) if arguments[0] == "--code" else set_up.read(arguments[1])
            return self._baseline.holds_for(request.environment, folder) and not set_up.prepares_imports(source, folder)
        if command[2:] == [f"{self._driver_folder}/cells.py"] and not arguments:
            return self._baseline.holds_for(request.environment, ".") and not set_up.prepares_imports(peek(FD), ".")
        return False


def _execute(request: Request) -> NoReturn:
    os.set_inheritable(FD, True)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(request.argv[0], request.argv, request.environment)
    except OSError as error:
        _fail(os.fsencode(request.argv[0]), error, 127 if error.errno == errno.ENOENT else 126)


def _fail(subject: bytes, error: OSError, status: int) -> NoReturn:
    os.write(2, b"thaw: %s: %s\n" % (subject, str(error.strerror).encode()))
    os._exit(status)
