"""Runs untrusted code in KVM microVMs, in this process or on a `thaw serve`.

import thaw
print(thaw.run("print(6 * 7)").stdout)

`thaw.aio` has the same for asyncio. `thaw.agents`, `thaw.smolagents`, `thaw.inspect` and `thaw.ray` build on it.
"""

from ._errors import (
    BusyError,
    CapacityError,
    GuestError,
    HostError,
    NotFoundError,
    RequestError,
    RevertedWarning,
    ThawError,
    UnreachableError,
)
from ._options import CellOptions, FreshRunOptions, RunOptions, SandboxOptions
from ._pool import Pool
from ._result import Artifact, CodeError, Metrics, Result, RunError
from ._sandbox import Sandbox, run

__all__ = [
    "Artifact",
    "BusyError",
    "CapacityError",
    "CellOptions",
    "CodeError",
    "FreshRunOptions",
    "GuestError",
    "HostError",
    "Metrics",
    "NotFoundError",
    "Pool",
    "RequestError",
    "Result",
    "RevertedWarning",
    "RunError",
    "RunOptions",
    "Sandbox",
    "SandboxOptions",
    "ThawError",
    "UnreachableError",
    "run",
]
