"""Finds thaw's native parts, and the files that guests are made from."""

import contextlib
import hashlib
import os
import subprocess
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_GUEST_FILES = ("vmlinux", "initrd", "default.erofs")


def _has_library(folder: Path) -> bool:
    return (folder / "lib/libthaw.so").exists()


def prefix() -> Path:
    """The folder with bin, lib/libthaw.so and share/thaw: $THAW_PREFIX, the package's own, or the checkout's build."""
    if given := os.environ.get("THAW_PREFIX"):
        if not _has_library(Path(given)):
            raise RuntimeError(f"THAW_PREFIX is {given!r}, which has no lib/libthaw.so; correct it, or unset it")
        return Path(given).absolute()
    for folder in (_PACKAGE / "_native", _PACKAGE.parent.parent / "build"):
        if _has_library(folder):
            return folder
    raise RuntimeError(
        "thaw's native parts are missing; install the package with pip, run scripts/setup in its checkout, "
        "or point THAW_PREFIX at an installation"
    )


def _renew_digest(asset: Path) -> None:
    """An installer may write a digest before its file. libthaw would then read the whole file at each start."""
    stated = asset.with_name(asset.name + ".sha256")
    with contextlib.suppress(OSError):
        if int(stated.stat().st_mtime) >= int(asset.stat().st_mtime) or not os.access(stated, os.W_OK):
            return
        digest = hashlib.sha256()
        with asset.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        if stated.read_text().strip() == digest.hexdigest():
            stated.touch()


def ensure_guest_files() -> None:
    """Takes missing guest files from the build cache. Building them needs root, so that is left to `thaw-setup`."""
    root = prefix()
    assets = [root / "share/thaw" / name for name in _GUEST_FILES]
    setup = root / "bin/thaw-setup"
    if not all(map(Path.exists, assets)) and setup.exists():
        subprocess.run([setup, "--from-cache"], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if missing := [asset.name for asset in assets if not asset.exists()]:
        remedy = "thaw-setup" if setup.exists() else "scripts/setup"
        raise RuntimeError(
            f"{root / 'share/thaw'} lacks {' and '.join(missing)}; run {remedy} once to build what is missing"
        )
    for asset in assets:
        _renew_digest(asset)
