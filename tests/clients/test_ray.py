"""Ray listens on every address and may look for a cloud's metadata, so it gets a network namespace of its own."""

import os
import socket
import subprocess
import sys
import tempfile
import urllib.parse
from pathlib import Path

from relay import relay


def test_a_cluster_of_two_nodes(served):
    port = urllib.parse.urlsplit(served.url).port
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    cases = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-x", "--durations=0"]
    # Short, since Ray keeps sockets below it.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        env = {
            **os.environ,
            "SERVER_SOCKET": f"{folder}/server",
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Takes loopback as the node's address, on Linux too.
        }
        with relay(
            socket.create_server(env["SERVER_SOCKET"], family=socket.AF_UNIX), socket.AF_INET, ("127.0.0.1", port)
        ):
            subprocess.run(
                [*unshare, *cases, Path(__file__).with_name("ray_cases.py")], env=env, check=True, timeout=900
            )
