"""The actor that a fleet keeps on each node, and what crosses to it."""

import asyncio
import os
import secrets
from pathlib import Path
from typing import Any

import ray

from .. import aio
from .._call import files_of, read_all, read_script
from .._errors import RequestError, ThawError, UnreachableError
from .._options import Fields
from .._result import Result


class Node:
    """Its methods are coroutines, so that cancelling one ends its command."""

    def __init__(self, size: int, options: Fields) -> None:
        self._options = {name: value for name, value in options.items() if name != "pool_memory"}
        self._pool = aio.Pool(size, **options)
        self._turns = asyncio.Semaphore(size)
        self._sandboxes: dict[str, aio.Sandbox] = {}

    async def start(self) -> None:
        """Proves that the node can run sandboxes, and builds its template before any request waits for that."""
        await (await (await self._pool).take()).close()

    async def run(self, arguments: Fields) -> Result:
        async with self._turns:
            return await self._pool.run(**arguments)

    async def create(self, options: Fields) -> str:
        return self._keep(await aio.Sandbox(**{**self._options, **options}))

    async def use(self, key: str, method: str, arguments: Fields) -> object:
        if key not in self._sandboxes:
            raise ThawError("the sandbox is closed")
        value = await getattr(self._sandboxes[key], method)(**arguments)
        return [self._keep(copy) for copy in value] if method == "fork" else value

    async def release(self, key: str) -> None:
        if sandbox := self._sandboxes.pop(key, None):
            await sandbox.close()

    async def held(self) -> int:
        return len(self._sandboxes)

    async def stop(self) -> None:
        await asyncio.gather(self._pool.close(), *map(self.release, list(self._sandboxes)))

    def _keep(self, sandbox: aio.Sandbox) -> str:
        key = secrets.token_hex(8)
        self._sandboxes[key] = sandbox
        return key


def portable(arguments: Fields) -> Fields:
    """A path means the caller's file, which the node may not have."""
    arguments = dict(arguments)
    if "on_stdout" in arguments or "on_stderr" in arguments:
        raise RequestError("on_stdout, on_stderr: a fleet does not stream output; it is in the result")
    if "files" in arguments:
        arguments["files"] = read_all(files_of(arguments["files"]))
    if isinstance(script := arguments.get("code"), os.PathLike):
        arguments["code"] = read_script(script)
        arguments.setdefault("lang", _LANGUAGES.get(Path(script).suffix))
    return arguments


_LANGUAGES = {".py": "python", ".sh": "bash", ".bash": "bash", ".js": "js", ".mjs": "js", ".cjs": "js"}


def fetch(reference: Any, node_id: str) -> Any:
    """Raises what the node raised, without Ray's wrapping. Ctrl-C ends the command."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except (
        ray.exceptions.RayActorError,
        ray.exceptions.ObjectLostError,
        ray.exceptions.ActorUnschedulableError,
    ) as error:
        raise UnreachableError(f"the node {node_id} is lost") from error
    except KeyboardInterrupt:
        ray.cancel(reference)
        raise
