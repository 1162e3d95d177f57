"""A pool on each node, and requests spread over them."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Generator, Iterable
from typing import Any, Self, Unpack

import ray

from .._errors import RequestError, ThawError, UnreachableError
from .._options import Fields, HostPath, RunOptions, SandboxOptions, Size, count, given
from .._pool import LOOK_AHEAD, Request, arguments_of, each_of
from .._result import Result, invalid_request
from ._members import Member, Members
from ._node import fetch, portable
from ._pinned import PinnedSandbox

# How soon a turn is seen that another thread, or a new node, has freed.
_POLL_SECONDS = 0.05


@dataclasses.dataclass
class _Task:
    arguments: Fields
    tries: int = 0
    result: Result | None = None


class _Batch:
    """The requests of one `map` that have been read and not yet yielded."""

    def __init__(self, members: Members, tries: int) -> None:
        self._members, self._tries = members, tries
        self.in_order: collections.deque[_Task] = collections.deque()
        self.unsent: collections.deque[_Task] = collections.deque()
        self._running: dict[Any, tuple[_Task, Member]] = {}

    def add(self, request: Request) -> None:
        try:
            self.unsent.append(task := _Task(portable(arguments_of(request))))
        except RequestError as error:
            task = _Task({}, result=invalid_request(error))
        self.in_order.append(task)

    def send(self) -> None:
        while self.unsent and (member := self._members.claim()):
            task = self.unsent.popleft()
            task.tries += 1
            try:
                self._running[member.actor.run.remote(task.arguments)] = task, member
            except BaseException:  # A tool cannot be pickled, say.
                self._members.release(member)
                raise

    def collect(self, timeout: float) -> None:
        if not self._running:
            time.sleep(timeout)
            return
        ray.wait(list(self._running), timeout=timeout)
        for reference in ray.wait(list(self._running), num_returns=len(self._running), timeout=0)[0]:
            task, member = self._running.pop(reference)
            self._members.release(member)
            try:
                task.result = fetch(reference, member.id)
            except RequestError as error:
                task.result = invalid_request(error)
            except ThawError as error:  # Whatever the node's trouble is, it has to start anew to get more.
                self._members.lose(member)
                self._run_again(task, error)

    def _run_again(self, task: _Task, error: ThawError) -> None:
        if task.tries < self._tries:
            self.unsent.appendleft(task)
        else:
            reason = f"its node failed on each of {task.tries} tries: {error}"
            task.result = Result({"status": "vm_failure", "failure": {"reason": reason, "console": ""}})

    def close(self) -> None:
        for reference, (_, member) in self._running.items():
            self._members.release(member)
            if ray.is_initialized():
                ray.cancel(reference)


class Fleet:
    """Keeps a `thaw.Pool` of `size` on each node of a Ray cluster, or on each that has the custom `resource`.

    A node runs its sandboxes in process, or on the `thaw serve` that `url` or its own THAW_URL names. One that cannot
    is left out, with a warning. A request whose node is lost runs again on another, up to `tries` times in all.
    """

    def __init__(
        self,
        size: int = 4,
        *,
        resource: str | None = None,
        tries: int = 3,
        pool_memory: Size | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        chosen = portable(given({**options, "pool_memory": pool_memory}, SandboxOptions, "pool_memory"))
        self.size, self._tries = count("size", size), count("tries", tries)
        if not ray.is_initialized():
            raise RequestError("Ray is not connected; call ray.init first")
        self._members = Members(size, resource, chosen)
        self._members.ready(wait_for_all=True)

    @property
    def nodes(self) -> list[str]:
        """Ray's ids of those that take requests."""
        return [member.id for member in self._members.ready()]

    def run(self, code: str | HostPath | None = None, **options: Unpack[RunOptions]) -> Result:
        """As `thaw.run`, on the least busy node."""
        [result] = self.map([{"code": code, **given(options, RunOptions)}])
        if result.status == "invalid_request" and result.error:
            raise RequestError(result.error.message)
        return result

    def map(self, requests: Iterable[Request]) -> Generator[Result, None, None]:
        """As `Pool.map`. Each node runs up to `size` at once, and a request is read only when its turn is near."""
        unread = iter(each_of(requests))
        is_read = False
        with contextlib.closing(_Batch(self._members, self._tries)) as batch:
            while batch.in_order or not is_read:
                batch.send()
                room = len(self._members.ready()) * self.size * LOOK_AHEAD
                while not is_read and not batch.unsent and len(batch.in_order) < room:
                    try:
                        batch.add(next(unread))
                    except StopIteration:
                        is_read = True
                    batch.send()
                if batch.in_order and batch.in_order[0].result is None:
                    batch.collect(_POLL_SECONDS)
                while batch.in_order and (result := batch.in_order[0].result):
                    batch.in_order.popleft()
                    yield result

    def sandbox(self, *, node: str | None = None, **options: Unpack[SandboxOptions]) -> PinnedSandbox:
        """On the given node, or else on the one that holds the fewest. The options replace the fleet's."""
        chosen = portable(given(options, SandboxOptions))
        members = [member for member in self._members.ready() if node in (None, member.id)]
        if not members:
            raise RequestError(f"the fleet has no node {node!r}")
        held = {}
        for member, answer in [(member, member.actor.held.remote()) for member in members]:
            try:
                held[member] = fetch(answer, member.id)
            except UnreachableError:
                self._members.lose(member)
        if not held:
            raise UnreachableError("every node that could hold the sandbox is lost")
        member = min(held, key=held.__getitem__)
        return PinnedSandbox(member.id, member.actor, fetch(member.actor.create.remote(chosen), member.id))

    def close(self) -> None:
        """Ends its runs, its pools and its pinned sandboxes."""
        self._members.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
