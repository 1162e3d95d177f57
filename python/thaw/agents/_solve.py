"""Generate, execute, verify."""

import contextlib
import dataclasses
import json
import os
import re
import textwrap
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Unpack

from .. import _threads
from .._call import Source, files_of, reading, tools_of
from .._display import printable, shorten
from .._errors import RequestError, ThawError, UnreachableError
from .._options import Fields, HostPath, SandboxOptions, Time, count, given, seconds
from .._result import Result
from .._sandbox import run

RECORD_VERSION = 1
_FEEDBACK_LIMIT = 4000

_INSTRUCTIONS = """\
Do the task by writing one Python program. Answer with the whole program in one ```python block.
It runs in a fresh Linux machine, with the task's files in its working folder. Print the answer, and save any table or \
plot in that folder.
If it fails, you are told why in JSON. Then answer with the whole program again, mended."""

_BLOCK = re.compile(r"^[ \t]*(`{3,})[ \t]*(\w*)[^\n`]*\n(.*?)^[ \t]*\1", re.DOTALL | re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Attempt:
    reply: str
    code: str | None  # None if the reply had none.
    result: Result | None  # None if the code did not run to a result.
    feedback: dict[str, Any] | None  # What was wrong, as the model is told it. None if nothing was.
    seconds: float


@dataclasses.dataclass(frozen=True)
class Solution:
    stop: Literal["solved", "tries", "budget"]
    attempts: list[Attempt]

    @property
    def result(self) -> Result | None:
        """The one that passed, if one did."""
        return self.attempts[-1].result if self.stop == "solved" else None


def _ask(base_url: str, api_key: str | None, body: Fields, timeout: float) -> str:
    import http.client
    import urllib.error
    import urllib.request

    url = base_url.rstrip("/") + "/chat/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    if api_key:
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    try:
        with urllib.request.urlopen(request, timeout=timeout) as response:
            answer = response.read()
    except urllib.error.HTTPError as error:
        with error:
            reason = error.read(500).decode(errors="replace")
        raise ThawError(f"{url} answered {error.code}: {printable(reason)}") from None
    except (OSError, http.client.HTTPException) as error:
        raise UnreachableError(f"cannot reach {url}: {getattr(error, 'reason', error)}") from None
    try:
        return str(json.loads(answer)["choices"][0]["message"].get("content") or "")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ThawError(f"{url} did not answer with a chat completion: {answer[:200]!r}") from None


def _code_in(reply: str) -> str | None:
    """The last block of Python, since a model may quote or draft before it answers."""
    blocks = [(language.lower(), code) for _, language, code in _BLOCK.findall(reply)]
    named = [code for language, code in blocks if language in ("python", "python3", "py")]
    codes = named or [code for language, code in blocks if not language]
    return textwrap.dedent(codes[-1]) if codes else None


def _preview(name: str, source: Source, size: int, secrets: Iterable[str]) -> str:
    hidden = [os.fsencode(line.strip()) for secret in secrets for line in secret.splitlines() if line.strip()]
    if isinstance(source, Path):
        if source.is_dir():
            return f"{name}/ is a folder."
        with reading(source), source.open("rb") as file:
            source = file.read(size + 1 + max(map(len, hidden), default=0))
    # At their own length, so that the cut stays where it is.
    for text in sorted(hidden, key=len, reverse=True):
        source = source.replace(text, b"*" * len(text))
    if not size or b"\0" in source[:size]:
        return f"{name} is a file."
    return f"{name} {'begins' if len(source) > size else 'holds'}:\n{source[:size].decode(errors='replace')}"


def _prompt(task: str, options: Fields, preview: int) -> str:
    secrets = options.get("secrets", {}).values()
    parts = [task, *(_preview(name, source, preview, secrets) for name, source in options["files"].items())]
    for name, tool in options["tools"].items():
        import inspect

        try:
            signature = str(inspect.signature(tool))
        except ValueError:
            signature = "(...)"
        parts.append(f"The program can call {name}{signature} without an import. {inspect.getdoc(tool) or ''}")
    return "\n\n".join(parts)


def _returns_only_objections(function: Callable[..., object]) -> bool:
    """Whether None means that it has none. From any other function, None may mean that nothing matched."""
    import dis
    import itertools

    declared = str(getattr(function, "__annotations__", {}).get("return")).removeprefix("typing.")
    if declared in ("str | None", "Optional[str]"):
        return True
    code = getattr(function, "__code__", None)
    steps = list(dis.get_instructions(code)) if code else []
    ends = {step.offset for step in steps if step.opname == "RETURN_VALUE"}
    returned = [step for step in steps if step.opname == "RETURN_CONST"] + [
        last
        for last, step in itertools.pairwise(steps)
        if step.offset in ends or (step.opname == "JUMP_FORWARD" and step.argval in ends)
    ]
    return bool(returned) and all(
        step.opname == "BUILD_STRING"
        or (
            step.opname.endswith("_CONST") and (step.argval is None or step.argval is False or type(step.argval) is str)
        )
        for step in returned
    )


def _feedback(result: Result, verify: Callable[[Result], object] | None) -> Fields | None:
    problem = result.problem
    if problem is None and verify is not None:
        try:
            verdict = verify(result)
        except AssertionError as refusal:
            verdict = str(refusal) or False
        if not isinstance(verdict, str | None) and isinstance(verdict, Iterable | Awaitable):
            raise TypeError(f"verify returned a {type(verdict).__name__}; return true, false or the reason as a string")
        if isinstance(verdict, str) or not (verdict or (verdict is None and _returns_only_objections(verify))):
            problem = f"it ran, but its result is wrong{f': {verdict}' if verdict else ''}"
    if problem is None:
        return None
    error = result.error and dataclasses.asdict(result.error)
    if error:
        error["message"] = shorten(error["message"], _FEEDBACK_LIMIT)
        del error["traceback"]  # Standard error ends with it.
    return {
        "problem": shorten(problem, _FEEDBACK_LIMIT),
        "status": result.status,
        "exit_code": result.exit_code,
        "error": error,
        "stdout": shorten(result.stdout, _FEEDBACK_LIMIT),
        "stderr": shorten(result.stderr, _FEEDBACK_LIMIT),
        "files_written": list(result.artifacts)[:50],
    }


@contextlib.contextmanager
def _recorder(path: str | HostPath | None, task: str, model: str) -> Iterator[Callable[[int, Attempt], None]]:
    """Opens the file first, so that a bad path costs no call to the model."""
    if path is None:
        yield lambda number, attempt: None
        return
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError as error:
        raise RequestError(f"record: cannot write {os.fspath(path)!r}: {error.strerror}") from None

    def keep(number: int, attempt: Attempt) -> None:
        line = {"version": RECORD_VERSION, "task": task, "model": model, "attempt": number, **vars(attempt)}
        print(json.dumps({**line, "result": attempt.result and attempt.result.json}), file=file, flush=True)

    with open(descriptor, "w") as file:
        yield keep


def _attempt(reply: str, options: Fields, left: float) -> tuple[str | None, Result | None, Fields | None]:
    """The code, and its result or else why there is none."""
    code = _code_in(reply)
    if code is None:
        return None, None, {"problem": "the answer has no whole ```python block"}
    scope = _threads.Scope()
    try:
        return code, _threads.on_a_thread(lambda: scope.run(run, code, **options), left), None
    except TimeoutError:
        return code, None, {"problem": "the time budget ran out"}
    finally:
        scope.cancel()


def solve(
    task: str,
    *,
    model: str,
    base_url: str,
    api_key: str | None = None,
    verify: Callable[[Result], object] | None = None,
    tries: int = 3,
    budget: Time = 300,
    record: str | HostPath | None = None,
    preview: int = 1000,
    **options: Unpack[SandboxOptions],
) -> Solution:
    """Has a model at an OpenAI-compatible endpoint write a program, runs it, and tells the model what went wrong.

    Each try has a fresh sandbox. `verify` gets each result that is `ok`, and passes it by returning a true value
    that is no string. A string is the reason for a refusal. None passes only from a function that asserts, returns
    nothing but texts, or is annotated `-> str | None`. The model sees the first `preview` bytes of each file. Each
    attempt is added to the file `record` as a line of JSON.
    """
    deadline = time.monotonic() + seconds("budget", budget)
    chosen = given(options, SandboxOptions)
    chosen.update(files=files_of(chosen.get("files", {})), tools=tools_of(chosen.get("tools", {})))
    if not base_url.startswith(("http://", "https://")):
        raise RequestError(f"base_url: {base_url!r} does not start with http:// or https://")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise RequestError("api_key: it holds a line break, or another character that no header can")
    messages = [
        {"role": "system", "content": _INSTRUCTIONS},
        {"role": "user", "content": _prompt(task, chosen, preview)},
    ]
    attempts: list[Attempt] = []

    def left() -> float:
        return max(deadline - time.monotonic(), 0)

    def generate() -> str:
        # The socket's own time limit only ends a wait that has been given up.
        return _ask(base_url, api_key, {"model": model, "messages": messages}, left() + 1)

    with _recorder(record, task, model) as keep:
        while len(attempts) < count("tries", tries) and left():
            _threads.raise_if_cancelled()
            began = time.monotonic()
            try:
                reply = _threads.on_a_thread(generate, left())
            except TimeoutError:
                break
            code, result, feedback = _attempt(reply, chosen, left())
            feedback = _feedback(result, verify) if result else feedback
            attempts.append(Attempt(reply, code, result, feedback, time.monotonic() - began))
            keep(len(attempts), attempts[-1])
            if feedback is None:
                return Solution("solved", attempts)
            messages.append({"role": "assistant", "content": reply})
            messages.append({"role": "user", "content": json.dumps(feedback, ensure_ascii=False)})
    return Solution("tries" if len(attempts) == tries and left() else "budget", attempts)
