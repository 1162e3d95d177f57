"""What the warm interpreter imports ahead of time, and the state in it that clones must not share."""

from __future__ import annotations

import importlib
import io
import sys
import time

from . import imports

# Not multiprocessing: its import draws a key and remembers the working folder.
_STANDARD_MODULES = """
    argparse ast base64 bisect collections collections.abc contextlib copy csv dataclasses datetime decimal enum
    fractions functools glob hashlib heapq itertools json linecache logging math operator pathlib pickle pprint queue
    random re shutil statistics string struct subprocess tempfile textwrap threading time traceback typing warnings
"""


def load_standard() -> None:
    for name in _STANDARD_MODULES.split():
        importlib.import_module(name)
    imports.standard("json")


def load_data() -> None:
    """Imports the data packages and uses them, since they import much of themselves only on first use."""
    numpy = importlib.import_module("numpy")
    pandas = importlib.import_module("pandas")
    importlib.import_module("matplotlib").use("Agg")
    pyplot = importlib.import_module("matplotlib.pyplot")

    table = pandas.read_csv(io.StringIO("day,kind,n\n2000-01-01,a,1.5\n2000-01-02,b,2\n"), parse_dates=["day"])
    for value in (table, table.describe(), table.groupby("kind").n.sum(), numpy.arange(4.0)):
        repr(value)
    table.to_csv()
    table.to_html()
    table.plot(y="n", title="n")
    pyplot.savefig(io.BytesIO(), format="png")
    pyplot.close("all")


def renew_state() -> None:
    """Runs after the snapshot is restored: whatever a fork hook renewed is the same again in every clone."""
    modules = sys.modules
    modules["random"].seed()
    if "numpy.random" in modules:
        modules["numpy.random"].seed()
    vars(modules["tempfile"]).update(tempdir=None, _name_sequence=None)
    log_state = vars(modules["logging"])
    log_state["_startTime"] = time.time_ns() if isinstance(log_state["_startTime"], int) else time.time()
    if "multiprocessing.process" in modules:  # Some versions of the data packages import it.
        process, os = modules["multiprocessing.process"], modules["os"]
        process.current_process().authkey = os.urandom(32)
        vars(process)["ORIGINAL_DIR"] = os.getcwd()
