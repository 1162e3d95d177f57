"""A sandbox that stays on the node that made it."""

import contextlib
from typing import Any, Self, Unpack

from .._call import read_all, source_of
from .._errors import UnreachableError
from .._options import CellOptions, Contents, HostPath, RunOptions, given
from .._result import Result
from .._sandbox import READ_LIMIT
from ._node import fetch, portable


class PinnedSandbox:
    """As `thaw.Sandbox`, from `Fleet.sandbox`. It can be passed to Ray's tasks and actors, and ends with its fleet.

    Its state cannot be made again elsewhere, so once its node is lost each call raises UnreachableError.
    """

    def __init__(self, node: str, actor: Any, key: str) -> None:
        self.node = node
        self._actor, self._key = actor, key

    def _use(self, method: str, **arguments: object) -> Any:
        return fetch(self._actor.use.remote(self._key, method, portable(arguments)), self.node)

    def run(self, code: str | HostPath | None = None, **options: Unpack[RunOptions]) -> Result:
        result: Result = self._use("run", code=code, **given(options, RunOptions))
        return result

    def eval(self, code: str, *, context: str = "default", **options: Unpack[CellOptions]) -> Result:
        result: Result = self._use("eval", code=code, context=context, **given(options, CellOptions))
        return result

    def read_file(self, path: str, *, user: str | None = None, limit: int = READ_LIMIT) -> bytes:
        data: bytes = self._use("read_file", path=path, user=user, limit=limit)
        return data

    def write_file(self, path: str, contents: Contents, *, user: str | None = None) -> None:
        for name, data in read_all({path: source_of(path, contents)}).items():
            self._use("write_file", path=name, contents=data, user=user)

    def fork(self, count: int = 1) -> list[Self]:
        """The copies are on the same node."""
        return [type(self)(self.node, self._actor, key) for key in self._use("fork", count=count)]

    def close(self) -> None:
        with contextlib.suppress(UnreachableError):
            fetch(self._actor.release.remote(self._key), self.node)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
