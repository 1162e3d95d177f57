"""Inspect's sandbox provider `thaw`: `Task(..., sandbox="thaw")`, or `inspect eval --sandbox thaw`."""

import contextlib
import errno
import math
import os
import posixpath
import secrets
import tomllib
from collections.abc import Iterator
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

from . import aio
from ._call import as_bytes
from ._errors import RequestError, ThawError
from ._result import Result

__all__ = ["ThawConfig", "ThawSandboxEnvironment"]

# More goes as a file, since a server bounds a request's size.
_INLINE_INPUT = 1 << 20
_USUAL_OUTPUT = 10 << 20
_FROM_FILE = 'input=$1; shift; exec "$@" <"$input"'
# As a process would write it: thaw's own writes replace a read-only file, and set its mode.
_WRITE = 'PATH=/usr/bin:/bin; case $1 in ?*/*) mkdir -p -- "${1%/*}" || exit;; esac; exec tee -- "$1" >/dev/null'
_FILE_ERRORS = (errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ENOENT, errno.ENOSPC, errno.EROFS)


class ThawConfig(BaseModel):
    """As `thaw.Sandbox` takes them. Inspect writes this to its logs, so a server's key comes from THAW_API_KEY."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    image: str | None = None
    saved: str | None = None
    memory: str | None = None
    disk: str | None = None
    cpus: int | None = None
    processes: int | None = None
    timeout: float | str | None = None  # For a command that has none of its own. By default there is none.
    user: str | None = None
    workdir: str | None = None
    allow: tuple[str, ...] | None = None
    mounts: tuple[str, ...] | None = None
    url: str | None = None


def _read_config(config: object) -> ThawConfig:
    if config is None or isinstance(config, ThawConfig):
        return config or ThawConfig()
    if not isinstance(config, str):
        raise RequestError(f"thaw's configuration is a ThawConfig or a TOML file, not {type(config).__name__}")
    try:
        with open(config, encoding="utf-8-sig") as file:
            return ThawConfig(**tomllib.loads(file.read()))
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot use {config!r} as thaw's configuration, in TOML: {error}") from None


@contextlib.contextmanager
def _available() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except ThawError as error:
        raise SandboxUnavailableError(str(error)) from error


def _exit_code(result: Result) -> int:
    return result.exit_code if result.exit_code is not None else 128 + (result.signal or 0)


@sandboxenv(name="thaw")
class ThawSandboxEnvironment(SandboxEnvironment):
    """Each sample has a virtual machine of its own, which `sandbox` is."""

    def __init__(self, sandbox: aio.Sandbox, workdir: str | None = None) -> None:
        super().__init__()
        self._workdir = workdir or ""
        self.sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        return ["thaw.toml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> ThawConfig:
        return ThawConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init(cls, task_name: str, config: object) -> None:
        _read_config(config)

    @classmethod
    async def sample_init(cls, task_name: str, config: object, metadata: dict[str, str]) -> dict[str, Any]:
        options = {"timeout": math.inf, **_read_config(config).model_dump(exclude_none=True)}
        return {"default": cls(await aio.Sandbox(**options), options.get("workdir"))}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: object, environments: dict[str, Any], interrupted: bool
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).sandbox.close()

    async def _account(self, user: str | None) -> tuple[str | None, dict[str, str]]:
        """The user as thaw takes it, and its variables. thaw itself knows only two by name."""
        if user is None or user in ("user", "root") or user.replace(":", "").isdecimal():
            return user, {}
        for line in (await self.sandbox.read_file("/etc/passwd")).decode(errors="replace").splitlines():
            if len(parts := line.split(":")) == 7 and parts[0] == user:
                return f"{parts[2]}:{parts[3]}", {"USER": user, "HOME": parts[5]}
        raise SandboxUserUnsupportedError(f"the sandbox has no user {user!r}")

    async def _run(
        self, command: list[str], stdin: bytes, user: str | None, env: dict[str, str], **options: Any
    ) -> Result:
        with _available():
            account, variables = await self._account(user)
            options.update(user=account, env={**variables, **env}, artifact_limit=0)
            if len(stdin) <= _INLINE_INPUT:
                result = await self.sandbox.run(command=command, stdin=stdin, **options)
            else:
                staged = f"/tmp/.thaw-input-{secrets.token_hex(8)}"
                await self.sandbox.write_file(staged, stdin, user=account)
                result = await self.sandbox.run(
                    command=["/bin/sh", "-c", _FROM_FILE, "sh", staged, *command], **options
                )
                await self.sandbox.run(command=["/bin/rm", "-f", staged], user=account)
        if result.status == "vm_failure":
            raise SandboxUnavailableError(result.problem)
        return result

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> Any:
        # The usual limit is thaw's too. Asking for it could be refused by a server that has a lower one.
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        limits = {"timeout": timeout or None, "output_limit": None if most == _USUAL_OUTPUT else most}
        cwd = posixpath.join(self._workdir, cwd) if cwd else None
        result = await self._run(cmd, as_bytes("input", input or b""), user, env or {}, workdir=cwd, **limits)
        if result.status == "timeout":
            output = result.stdout + result.stderr
            raise SandboxTimeoutError(
                f"Command timed out after {timeout or result.metrics.wall_ms // 1000} seconds", output, reason="command"
            )
        if result.stdout_truncated or result.stderr_truncated:
            output = result.stdout + result.stderr
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, output)
        if result.exit_code == 126 and result.stderr == f"thaw: {cmd[0]}: {os.strerror(errno.EACCES)}\n":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        note = "" if result.status in ("exited", "signaled") else f"thaw: {result.problem}\n"
        return ExecResult(result.ok, _exit_code(result), result.stdout, result.stderr + note)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        command = ["/bin/sh", "-c", _WRITE, "sh", file]
        result = await self._run(command, as_bytes(file, contents), user, {"LC_ALL": "C"})
        if not result.ok:
            reason = result.stderr.strip()
            number = next((each for each in _FILE_ERRORS if reason.endswith(os.strerror(each))), None)
            raise OSError(number or errno.EIO, os.strerror(number) if number else reason or result.problem, file)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...
    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        try:
            with _available():
                account, _ = await self._account(user)
                data = await self.sandbox.read_file(
                    file, user=account, limit=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
                )
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
        return data.decode() if text else data
