"""Run by test_ray.py, in order, on one real cluster. Its two nodes reach the same server."""

import fcntl
import os
import socket
import struct
import time

import pytest
import ray
import ray.cluster_utils
from relay import relay
from support import run_examples, wait_until

import thaw
from thaw.ray import Fleet

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


@pytest.fixture(scope="module")
def cluster():
    assert "SERVER_SOCKET" in os.environ, "these need the namespace that test_ray.py makes"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    door = socket.create_server(("127.0.0.1", 0))
    os.environ["THAW_URL"] = f"http://127.0.0.1:{door.getsockname()[1]}"
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1"}
    with relay(door, socket.AF_UNIX, os.environ["SERVER_SOCKET"]):
        made = ray.cluster_utils.Cluster(enable_token_auth=False)
        try:
            made.add_node(**node, include_dashboard=False)
            made.second = made.add_node(**node, resources={"kvm": 1})
            del os.environ["THAW_URL"]  # It is the nodes' own.
            ray.init(address=made.address, _node_ip_address="127.0.0.1")
            yield made
        finally:
            ray.shutdown()
            made.shutdown()


def test_the_manual(cluster):
    run_examples("ray.md", {})


def test_nodes_that_cannot_serve_are_named(cluster):
    with pytest.raises(thaw.RequestError, match="no node has the resource 'gpu'"):
        Fleet(resource="gpu")
    with pytest.raises(thaw.ThawError, match=r"no node can run sandboxes: .*refused the key"):
        Fleet(resource="kvm", key="wrong")


@pytest.fixture(scope="module")
def fleet(cluster):
    with Fleet(size=2, tools={"node": lambda: ray.get_runtime_context().get_node_id()}, timeout=600) as made:
        yield made


def test_a_pinned_sandbox_stays_on_its_node(fleet, tmp_path):
    (tmp_path / "job.sh").write_text("cat note")
    with fleet.sandbox() as first, fleet.sandbox() as second:
        assert sorted([first.node, second.node]) == sorted(fleet.nodes)
        second.write_file("note", "noted")
        [copy] = second.fork()
        with copy:
            assert copy.run(tmp_path / "job.sh").stdout == "noted"
        task = ray.remote(lambda sandbox: sandbox.eval("node()").text)
        assert ray.get(task.remote(second)) == repr(second.node)
        with pytest.raises(FileNotFoundError):
            first.read_file("note")
    with pytest.raises(thaw.ThawError, match="closed"):
        first.eval("1")
    with pytest.raises(thaw.RequestError, match="cobol"):
        fleet.run("1", lang="cobol")


def test_closing_a_map_ends_its_requests(fleet, tmp_path):
    beat = tmp_path / "beat"
    endless = {"code": "import time\nwhile True: beat(); time.sleep(0.1)", "tools": {"beat": lambda: beat.touch()}}
    first = {"code": "while not seen(): pass", "tools": {"seen": lambda: beat.exists()}}
    results = fleet.map([first, endless])
    assert next(results).ok
    results.close()
    wait_until(lambda: time.time() - beat.stat().st_mtime > 2)


def test_a_lost_nodes_requests_run_again(cluster, fleet, tmp_path):
    head, doomed = cluster.head_node.node_id, cluster.second.node_id
    pinned = fleet.sandbox(node=doomed)

    def arrive(number):
        """On the node. Whatever reaches the doomed one is still running when that is stopped."""
        here = ray.get_runtime_context().get_node_id()
        (tmp_path / f"{number} {here}").touch()
        time.sleep(600 if here == doomed else 0)

    def stuck():
        return sorted(int(path.name.split()[0]) for path in tmp_path.glob(f"* {doomed}"))

    def requests():
        for number in range(12):
            if number == 7:
                # Four have a place, and the seventh can only be asked for once two have ended.
                assert len(list(tmp_path.glob(f"* {head}"))) >= 2
                wait_until(lambda: len(stuck()) == 2)
                cluster.remove_node(cluster.second, allow_graceful=False)
            yield {"code": f"arrive({number}); print({number}, node())", "tools": [arrive]}

    assert [result.stdout for result in fleet.map(requests())] == [f"{number} {head}\n" for number in range(12)]
    assert len(stuck()) == 2
    assert fleet.nodes == [head]
    with pytest.raises(thaw.UnreachableError, match=doomed):
        pinned.eval("1")
