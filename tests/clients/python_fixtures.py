"""Fixtures for the Python package's tests. pytest.ini loads them."""

import os

import pytest
from scripted_endpoint import ScriptedEndpoint
from support import ROOT


@pytest.fixture
def importable(monkeypatch):
    """For child processes."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [ROOT / "python", ROOT / "tests/python"])))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


@pytest.fixture
def served(server, importable, monkeypatch):
    """Points the package at the server."""
    monkeypatch.setenv("THAW_URL", server.url)
    monkeypatch.setenv("THAW_API_KEY", server.key)
    return server


@pytest.fixture
def endpoint(monkeypatch):
    """Points every model's client at a scripted endpoint. Each would otherwise go to its vendor."""
    with ScriptedEndpoint() as scripted:
        for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
            monkeypatch.delenv(name)
        for vendor, url in [("OPENAI", scripted.url + "/v1"), ("ANTHROPIC", scripted.url)]:
            monkeypatch.setenv(f"{vendor}_BASE_URL", url)
            monkeypatch.setenv(f"{vendor}_API_KEY", "scripted-key")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "127.0.0.1")
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        yield scripted
