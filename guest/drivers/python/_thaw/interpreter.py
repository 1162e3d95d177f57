"""Runs cells, one after another, in a `__main__` that lasts."""

from __future__ import annotations
import __future__

import _ast
import builtins
import os
import sys

from . import errors, imports, main_module, recursion, sources
from .channel import Channel
from .display import Display
from .seeds import Seeds
from .tools import Tools

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from types import CodeType, FrameType
    from typing import Any, NoReturn

    from .set_up import Preloaded
else:
    import _signal as signal

_IS_COROUTINE = 0x80  # inspect.CO_COROUTINE, without the import.
_FRAMES_TO_A_CELL = 4  # From `serve`: `_run`, `_attempt`, `_evaluate` and its comprehension.


class Interpreter:
    def __init__(self, channel: Channel, preloaded: Preloaded | None = None) -> None:
        self._channel = channel
        self._preloaded = preloaded
        self._interruptible = False
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.signal(signal.SIGURG, lambda *_: None)  # With this, the init wakes us to act on an interrupt.
        self._scope = vars(main_module.install())
        sys.argv = [""]
        sys.path.insert(0, "")
        imports.standard("json")  # Now, while no thread of the user's can be importing.
        self._tools = Tools(channel, self._scope)
        self._display = Display(channel)
        self._seeds = Seeds()
        self._flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self._count = 0
        self._loop: Any = None
        vars(builtins)["display"] = self._display.display
        _make_system_interruptible()
        imports.expect_user_packages()

    def serve(self) -> NoReturn:
        recursion.discount_driver(_FRAMES_TO_A_CELL)
        self._tools.paused.acquire()
        while True:
            tool_names, code = self._next_cell()
            self._tools.offer(tool_names)
            self._tools.paused.release()
            status = self._run(code)
            self._tools.paused.acquire()
            self._channel.send_end_mark(status)

    def _next_cell(self) -> tuple[str, str]:
        with self._channel.reading:
            while self._channel.is_usable():
                try:
                    kind, tool_names, code = self._channel.receive()
                except (EOFError, OSError):
                    break
                if kind == b"env":
                    os.environb[tool_names] = code
                if kind == b"cd":
                    self._attempt(os.chdir, code)
                if kind == b"copied":
                    self._attempt(self._seeds.renew)
                if kind == b"cell":  # Anything else answers a call that was interrupted.
                    return tool_names.decode(), code.decode("utf-8-sig", "replace")
        os._exit(0)

    def _on_interrupt(self, _number: int, frame: FrameType | None) -> None:
        if self._loop is not None and not self._loop.is_closed() and _is_loop_itself(frame):
            # Raising here could lose the wake-up of a task, or leave the loop half started or half stopped.
            self._loop.call_soon_threadsafe(self._interrupt_cell, self._count)
        else:
            self._interrupt_cell(self._count)

    def _interrupt_cell(self, number: int) -> None:
        if self._interruptible and number == self._count:
            raise KeyboardInterrupt

    def _run(self, code: str) -> int:
        self._count += 1
        # Not in angle brackets: Python shows no lines for such a name.
        source = sources.Source(f"cell-{self._count}", code)
        sources.register_fileless(source)
        if self._preloaded is not None:
            self._preloaded.before_cell(code)
        failure = self._attempt(self._evaluate, source)
        if self._preloaded is not None:
            self._preloaded.after_cell(code)
        if self._channel.in_forked_child():
            _end_forked_child(failure)
        if isinstance(failure, SystemExit) and failure.code in (None, 0):
            failure = None
        if not isinstance(failure, KeyboardInterrupt):
            late_failure = self._attempt(self._display.show_figures)
            failure = late_failure if failure is None else failure
        if isinstance(self._attempt(self._display.close_figures), KeyboardInterrupt):
            self._attempt(
                self._display.close_figures
            )  # The init repeats its signal, and the next cell would show them.
        if failure is not None:
            _start_at_cell(failure, source)
            errors.report(self._channel, failure, source)
        self._attempt(_flush)
        return int(failure is not None)

    def _attempt(self, action: Any, *args: object) -> BaseException | None:
        """The only place where an interrupt raises."""
        try:
            try:
                self._interruptible = True
                action(*args)
            finally:
                self._interruptible = False
                signal.signal(signal.SIGINT, self._on_interrupt)  # The cell may have put its own there.
        except BaseException as error:
            return error
        return None

    def _evaluate(self, source: sources.Source) -> None:
        text = source.get_source()
        tree: Any = compile(text, source.name, "exec", self._flags | _ast.PyCF_ONLY_AST, dont_inherit=True)
        last = tree.body.pop() if tree.body and _is_shown(tree.body[-1], source) else None
        # Both parts are compiled first, so that a cell with a syntax error does nothing.
        parts = [compile(tree, source.name, "exec", self._flags, dont_inherit=True)]
        self._flags |= parts[0].co_flags & __future__.annotations.compiler_flag
        if last is not None:
            parts.append(compile(_ast.Expression(last.value), source.name, "eval", self._flags, dont_inherit=True))
        if any(part.co_flags & _IS_COROUTINE for part in parts):
            value = self._wait_for(parts)
        else:
            value = [eval(part, self._scope) for part in parts].pop()
        if value is not None:
            vars(builtins)["_"] = value
            self._display.display(value)

    async def _execute_in_loop(self, parts: list[CodeType]) -> object:
        """Even a part that awaits nothing needs the loop: it may create the task that the other awaits."""
        for part in parts:
            value = eval(part, self._scope)
            if part.co_flags & _IS_COROUTINE:
                value = await value
        return value

    def _wait_for(self, parts: list[CodeType]) -> object:
        """The loop lasts, for later cells' sake, but runs only here: other cells can still call `asyncio.run`."""
        asyncio = imports.standard("asyncio")
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        # One turn first: an interrupt may have left a stop in the queue, which would end this cell's run.
        self._loop.stop()
        self._loop.run_forever()
        task = self._loop.create_task(self._execute_in_loop(parts))
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.cancel():  # Interrupted: it must not resume during a later cell.
                self._loop.run_until_complete(asyncio.wait([task], timeout=0.1))
            if task.done() and not task.cancelled():
                task.exception()  # Or asyncio would log an interrupt as never retrieved.


def _is_loop_itself(frame: FrameType | None) -> bool:
    """Whether the event loop is between callbacks, with none of the user's code on the stack."""
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(("asyncio.", "selectors")):
        frame = frame.f_back
    return frame is not None and frame.f_code is Interpreter._wait_for.__code__


def _is_shown(statement: Any, source: sources.Source) -> bool:
    if not isinstance(statement, _ast.Expr):
        return False
    rest = source.line(statement.end_lineno or 0).encode()[statement.end_col_offset :]
    return not rest.lstrip().startswith(b";")


def _start_at_cell(error: BaseException, source: sources.Source) -> None:
    """Drops the event loop's frames, which lie between the driver and the cell."""
    frames = errors.entries(error)
    first = next((entry for entry in frames if entry.tb_frame.f_code.co_filename == source.name), None)
    BaseException.with_traceback(error, first)


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__, sys.stdout, sys.stderr):
        if stream is not None and not getattr(stream, "closed", False):
            stream.flush()


def _end_forked_child(failure: BaseException | None) -> NoReturn:
    status = int(failure is not None)
    try:
        if isinstance(failure, SystemExit):
            status = failure.code & 0xFF if isinstance(failure.code, int) else int(failure.code is not None)
        elif failure is not None:
            errors.hide_driver(failure)
            sources.call_with_lines(sys.excepthook, type(failure), failure, failure.__traceback__)
        _flush()
    finally:
        os._exit(status)


def _make_system_interruptible() -> None:
    """system(3) ignores SIGINT while it waits, so a timeout would end the command and let the cell go on."""
    run_command = os.system

    def system(command: Any) -> int:
        status = run_command(command)
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGINT:
            raise KeyboardInterrupt
        return status

    vars(os)["system"] = system
