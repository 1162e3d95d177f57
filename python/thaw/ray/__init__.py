"""Sandboxes on many machines. Ray finds the nodes, carries the requests, and says when a node is lost."""

from ._fleet import Fleet
from ._pinned import PinnedSandbox

__all__ = ["Fleet", "PinnedSandbox"]
