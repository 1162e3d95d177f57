"""Which nodes a fleet can use now, and how busy each is."""

import dataclasses
import logging
import threading
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .._errors import RequestError, ThawError, UnreachableError
from .._options import Fields
from ._node import Node, fetch

_LOOK_AGAIN_SECONDS = 10
_STOP_SECONDS = 30
# Calls on pinned sandboxes must not queue behind each other. The actor bounds its one-shot runs itself.
_CONCURRENT_CALLS = 10_000

_log = logging.getLogger("thaw.ray")


@dataclasses.dataclass(eq=False)
class Member:
    id: str
    actor: Any
    running: int = 0


class Members:
    """Any thread may use this."""

    def __init__(self, size: int, resource: str | None, options: Fields) -> None:
        self._size, self._resource, self._options = size, resource, options
        self._lock = threading.RLock()
        self._ready: dict[str, Member] = {}
        self._starting: dict[Any, Member] = {}  # By the reference to its start.
        self._refused: dict[str, ThawError] = {}  # Those whose first start failed, which are not tried again.
        self._known: set[str] = set()
        self._looked = -float("inf")
        self._closed = False

    def ready(self, wait_for_all: bool = False) -> list[Member]:
        """Takes in nodes that have joined or come back. Waits only if none is ready, and raises if none can be."""
        with self._lock:
            if self._closed:
                raise ThawError("the fleet is closed")
            if not self._ready or time.monotonic() - self._looked > _LOOK_AGAIN_SECONDS:
                self._look()
            while self._starting:
                patience = None if wait_for_all or not self._ready else 0
                started, _ = ray.wait(list(self._starting), timeout=patience)
                if not started:
                    break
                self._admit(started[0])
            if not self._ready:
                raise self._why_none()
            return list(self._ready.values())

    def _look(self) -> None:
        self._looked = time.monotonic()
        taken = {*self._ready, *self._refused, *(member.id for member in self._starting.values())}
        for node in ray.nodes():
            fits = self._resource is None or self._resource in node["Resources"]
            if node["Alive"] and fits and node["NodeID"] not in taken:
                placement = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                kind = ray.remote(num_cpus=0, max_concurrency=_CONCURRENT_CALLS, scheduling_strategy=placement)(Node)
                actor = kind.remote(self._size, self._options)
                self._starting[actor.start.remote()] = Member(node["NodeID"], actor)

    def _admit(self, start: Any) -> None:
        member = self._starting.pop(start)
        try:
            fetch(start, member.id)
        except ThawError as error:
            ray.kill(member.actor)
            if member.id not in self._known:
                # With Ray's own words for an actor that could not start, as where thaw is not installed.
                self._refused[member.id] = type(error)(f"{error}: {error.__cause__}") if error.__cause__ else error
                _log.warning("leaving out the node %s: %s", member.id, self._refused[member.id])
        else:
            self._known.add(member.id)
            self._ready[member.id] = member

    def _why_none(self) -> ThawError:
        if self._known:
            return UnreachableError("every node of the fleet is lost")
        if not self._refused:
            return RequestError(f"no node has the resource {self._resource!r}; give it with `ray start --resources`")
        error = next(iter(self._refused.values()))
        return type(error)(f"no node can run sandboxes: {error}")

    def claim(self) -> Member | None:
        """A turn on the least busy node, if any has one free."""
        with self._lock:
            member = min(self.ready(), key=lambda each: each.running)
            if member.running >= self._size:
                return None
            member.running += 1
            return member

    def release(self, member: Member) -> None:
        with self._lock:
            member.running -= 1

    def lose(self, member: Member) -> None:
        """Its actor, if that still lives, ends with the last sandbox that is pinned to it."""
        with self._lock:
            if self._ready.get(member.id) is member:
                del self._ready[member.id]
                _log.warning("the node %s is lost; its requests run again on others", member.id)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            members = [*self._ready.values(), *self._starting.values()]
            self._ready, self._starting = {}, {}
        if members and ray.is_initialized():
            stops = [member.actor.stop.remote() for member in members]
            ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
            for member in members:
                ray.kill(member.actor)
