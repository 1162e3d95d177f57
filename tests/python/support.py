"""These tests run twice: in process where there is KVM, and with THAW_URL against a server."""

import contextlib
import io
import os
import re
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ON_A_SERVER = bool(os.environ.get("THAW_URL"))
PATIENCE = 60


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.1)


def run_examples(page, scope):
    """Runs a page's Python blocks in one scope. Each `print` has to give what its comment says."""
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    for block in blocks:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(block, page, "exec"), scope)
        expected = re.findall(r"^ *print\(.*\)  # (.*)$", block, re.MULTILINE)
        assert printed.getvalue().splitlines() == expected, f"{block}\nprinted {printed.getvalue()!r}"
