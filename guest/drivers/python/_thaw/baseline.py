"""Decides whether the warm interpreter would act as a fresh `python3` does."""

from __future__ import annotations

import os
import site
import sys

# Read by the loader, the C library or Python at start-up, or by a preloaded package at import.
START_UP_NAMES = frozenset(b"DISPLAY GCONV_PATH HOME LANG LANGUAGE LOCPATH PATH TZ TZDIR WAYLAND_DISPLAY".split())
START_UP_PREFIXES = (
    *(b"PYTHON", b"_PYTHON", b"__PYVENV", b"SETUPTOOLS_", b"LD_", b"LC_", b"GLIBC_", b"MALLOC_", b"OPENSSL_", b"XDG_"),
    *(b"NPY_", b"NUMPY_", b"OMP_", b"GOMP_", b"OPENBLAS_", b"GOTO", b"MKL_", b"BLIS_", b"GFORTRAN_", b"NUMEXPR_"),
    *(b"PANDAS_", b"PYTZ_", b"MPL", b"MATPLOTLIB", b"FONTCONFIG_", b"FREETYPE_", b"PILLOW_", b"PYPARSING"),
)
_MODULE_ENDINGS = ("", "py", "pyc", "so")


class Baseline:
    """What the warm interpreter took from its surroundings while it started."""

    def __init__(self, environment: dict[bytes, bytes]) -> None:
        self._environment = environment
        self.modules = frozenset(name.partition(".")[0] for name in sys.modules) - {"__main__"}
        self._watched = sorted({*sys.path, *site.getsitepackages(), site.getusersitepackages(), "/etc/localtime"})
        matplotlib = sys.modules.get("matplotlib")
        self._reads_matplotlibrc = matplotlib is not None
        if matplotlib is not None:
            settings = matplotlib.get_configdir()
            self._watched += (settings, f"{settings}/stylelib", matplotlib.matplotlib_fname())
            self._watched.append(matplotlib.get_cachedir())
        self._versions = list(map(_version, self._watched))

    def holds_for(self, environment: dict[bytes, bytes], import_folder: str) -> bool:
        """Asked in the command's working folder."""
        return not (
            any(map(_is_read_at_start_up, self._changed_names(environment)))
            or self._is_shadowed_from(import_folder)
            or (self._reads_matplotlibrc and os.access("matplotlibrc", os.F_OK))
            or list(map(_version, self._watched)) != self._versions
        )

    def adopt(self, environment: dict[bytes, bytes]) -> None:
        for name in self._changed_names(environment):
            if name in environment:
                os.environb[name] = environment[name]
            else:
                os.environb.pop(name, None)

    def _changed_names(self, environment: dict[bytes, bytes]) -> list[bytes]:
        before = self._environment
        return [name for name in {**before, **environment} if before.get(name) != environment.get(name)]

    def _is_shadowed_from(self, folder: str) -> bool:
        try:
            names = os.listdir(folder)
        except OSError:
            return True
        for name in names:
            stem, _, ending = name.partition(".")
            if stem in self.modules and ending.rpartition(".")[2] in _MODULE_ENDINGS:
                return True
        return False


def _is_read_at_start_up(name: bytes) -> bool:
    return name in START_UP_NAMES or name.startswith(START_UP_PREFIXES)


def _version(path: str) -> int | None:
    """Installing or removing a package changes its parent folder's time."""
    return os.stat(path).st_mtime_ns if os.access(path, os.F_OK) else None
