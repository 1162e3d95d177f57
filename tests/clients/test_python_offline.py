"""What the Python package does before any sandbox exists, and with what a hostile one sends."""

import ast
import base64
import graphlib
import html.parser
import pickle
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import thaw


@pytest.fixture
def nobody():
    """Options for a port of ours on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield {"url": f"http://127.0.0.1:{held.getsockname()[1]}", "key": "key"}


@pytest.mark.parametrize(
    ("code", "options", "cause"),
    [
        (None, {}, "nothing to run"),
        ("1", {"files": "data.csv"}, "give a list of paths"),
        ("1", {"files": ["/no/such/file"]}, "cannot read '/no/such/file': No such file"),
        ("1", {"files": ["/etc/passwd", "/etc/../etc/passwd"]}, "two are called 'passwd'"),
        ("1", {"files": ["/dev/null"]}, "not a file or a folder"),
        ("1", {"files": {"a/": ""}}, "not a file's name"),
        ("1", {"files": {"a": 1}}, "a: found int"),
        ("1", {"stdin": "\ud800"}, "stdin: .* surrogates"),
        ("1", {"tools": [lambda: 1]}, "'<lambda>' is no identifier"),
        ("1", {"tools": len}, "give a list of functions"),
        ("1", {"timeout": float("nan")}, "timeout: nan is not a usable time"),
        ("1", {"env": {"A": object()}}, "not JSON serializable"),
        ("1", {"url": "127.0.0.1:1"}, "give a server's address"),
        ("1", {"url": "http://127.0.0.1:port"}, "give a server's address"),
        ("1", {"key": "a\r\nHost: b"}, "needs its key, on one line"),
        ("1", {"home": "/tmp"}, "home: on a server, only its operator"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_sent(nobody, code, options, cause):
    with pytest.raises(thaw.RequestError, match=cause):
        thaw.run(code, **{**nobody, **options})


def test_a_misspelt_or_misplaced_keyword(nobody):
    with pytest.raises(TypeError, match="did you mean 'timeout'"):
        thaw.run("1", timout=1)
    with pytest.raises(TypeError, match="'memory'; give it to the sandbox or the pool"):
        thaw.Pool(**nobody).run("1", memory="1G")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_a_script_that_is_not_utf8(nobody, tmp_path, encoding):
    (tmp_path / "job.py").write_text("print('é')", encoding)
    with pytest.raises(thaw.RequestError, match=r"job\.py' is not UTF-8"):
        thaw.run(tmp_path / "job.py", **nobody)


def test_a_link_in_a_folder_does_not_leave_the_machine(nobody, tmp_path):
    (tmp_path / "link").symlink_to("/etc/passwd")
    with pytest.raises(thaw.RequestError, match="link' is a link"):
        thaw.run("1", files=[tmp_path], **nobody)


def test_a_server_that_is_not_there(nobody):
    with pytest.raises(thaw.UnreachableError, match=nobody["url"] + ".*refused"):
        thaw.run("1", **nobody)


def answering(*answers):
    """Options for a server that gives these raw answers, one for each connection."""
    door = socket.create_server(("127.0.0.1", 0))

    def serve():
        with door:
            for answer in answers:
                with door.accept()[0] as client:
                    client.sendall(b"HTTP/1.1 " + answer)
                    client.shutdown(socket.SHUT_WR)
                    while client.recv(4096):
                        pass

    threading.Thread(target=serve, daemon=True).start()
    return {"url": f"http://127.0.0.1:{door.getsockname()[1]}", "key": "key"}


BUSY = b'429 Busy\r\n\r\n{"code": 429, "message": "full"}'


@pytest.mark.parametrize(
    ("answer", "kind", "cause"),
    [
        (b'200 OK\r\n\r\n{"stdout_base64": ""}\n{"resu', thaw.UnreachableError, "hung up before the result"),
        (b"200 OK\r\n\r\n<html>\n", thaw.ThawError, "did not answer as thaw does"),
        (b"502 Bad Gateway\r\n\r\n\x1b[2J", thaw.UnreachableError, r"answered 502, and not as thaw does: \\x1b"),
        (BUSY, thaw.BusyError, "full"),
    ],
)
def test_a_server_that_fails(answer, kind, cause):
    with pytest.raises(kind, match=cause):
        thaw.run("1", **answering(answer))


def test_a_pool_waits_for_a_busy_server():
    with thaw.Pool(**answering(BUSY, BUSY, b'200 OK\r\n\r\n{"result": {"status": "timeout"}}\n')) as pool:
        assert pool.run("1").status == "timeout"


def test_importing_loads_nothing_heavy(importable):
    code = "import sys, thaw, thaw.agents; print({'ctypes', 'asyncio', 'http.client'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


ATTACK = "\"'></pre></table></div><script>alert(1)</script><img src=x onerror=alert(1)>\x1b[2J"


def hostile_result():
    png = base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()
    tables = [
        f'<table onclick="x()"><tr><td colspan="2" rowspan=\'1" onload="x()\' style="x">cell{ATTACK}',
        f"<table><tr><td><style>{ATTACK}</style><svg><a href='javascript:x()'>&lt;script&gt;",
        "<table><![bad[",
    ]
    values = [{"text/plain": ATTACK, "text/html": table} for table in tables]
    values += [{"image/png": png + ATTACK}, {"image/png": png}, {"image/svg+xml": ATTACK}, {"image/jpeg": "é"}]
    return thaw.Result(
        {
            "status": "exited",
            "exit_code": 1,
            "stdout": ATTACK,
            "stderr": ATTACK,
            "results": values,
            "error": {"type": ATTACK, "message": ATTACK, "traceback": ATTACK},
            "artifacts": [{"path": ATTACK, "size": 1, "mime": ATTACK, "data_base64": png}],
        }
    )


def test_no_markup_of_the_guests_reaches_a_notebook():
    seen, open_tags = set(), []

    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attrs):
            seen.update(f"{tag} {name}={value}" for name, value in attrs if (tag, name) != ("pre", "style"))
            assert tag in ("div", "pre", "small", "img", "table", "tr", "td")
            if tag != "img":
                open_tags.append(tag)

        def handle_endtag(self, tag):
            assert open_tags.pop() == tag

    Reader().feed(hostile_result()._repr_html_())
    assert (seen, open_tags) == ({"td colspan=2", "img src=data:image/png;base64,iVBORw0KGgo="}, [])


def test_a_guest_cannot_steer_the_terminal_through_an_exception():
    with pytest.raises(thaw.RunError) as caught:
        hostile_result().check()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert "\x1b" not in str(copy) + repr(copy.result)
    assert copy.result.stdout == ATTACK


def test_no_module_imports_one_that_imports_it():
    package = Path(thaw.__file__).parent
    imports = {}
    for file in package.rglob("*.py"):
        imports[file] = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                imports[file] |= {file.parents[node.level - 1] / f"{name}.py" for name in names}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index(package / "_errors.py") < order.index(package / "_result.py")
    assert all(file.exists() for file in order)
