"""The cases in tests/python, on both of the package's paths."""

import subprocess
import sys

import pytest
from support import ROOT

import thaw

DISCOVER = ["-m", "unittest", "discover", "-v", "-s", str(ROOT / "tests/python")]


def test_on_a_server(served, monkeypatch):
    monkeypatch.setenv("THAW_PREFIX", "/nowhere")  # So that any use of the native parts fails.
    subprocess.run([sys.executable, *DISCOVER], check=True, timeout=900)


def test_a_wrong_key_is_named(served):
    with pytest.raises(thaw.ThawError, match="refused the key"):
        thaw.run("1", key="wrong")


def test_in_process(kvm_host, importable, monkeypatch):
    monkeypatch.delenv("THAW_URL", raising=False)
    subprocess.run([*kvm_host(), "/usr/bin/python3", *DISCOVER], cwd=ROOT, check=True, timeout=900)
