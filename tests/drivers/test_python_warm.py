"""What is particular to the warm interpreter: making spares, and knowing when not to be one."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from fake_init import HOME, PYTHON_CELLS, PYTHON_RUN, Driver, DriverTest, Outcome, warm_server

IS_WARM = "import sys; print('statistics' in sys.modules)"


class Spares(DriverTest):
    def code(self, code: str, *options: str, **variables: str) -> Outcome:
        spare = self.spare(*options)
        spare.send_run([*PYTHON_RUN, "--code", code], self.folder, variables)
        return spare.finish()

    def test_spare_stands_alone(self) -> None:
        for options, order in (((), b"S"), ((), b"R"), (("--data",), b"R")):
            spare = Driver()
            self.assertEqual(spare.start_as_spare(warm_server(*options), order), b"0")
            self.addCleanup(spare.close)
            process = Path(f"/proc/{spare.pid}")
            self.assertIn(f"PPid:\t{os.getpid()}\n", (process / "status").read_text())
            self.assertEqual(os.getsid(spare.pid), spare.pid)
            self.assertEqual(sorted(os.listdir(process / "fd")), ["0", "1", "2", "60"])
            self.assertEqual((process / "oom_score_adj").read_text(), "1000\n")

    def test_ordinary_code_ends_with_the_mark(self) -> None:
        outcome = self.code(f"{IS_WARM}\nwith open('out', 'w') as f: f.write('x')\nsys.exit(3)")
        self.assertEqual((outcome.marked, outcome.visible), (True, (3, "True\n", "")))

    def test_environment_is_taken(self) -> None:
        outcome = self.code(f"{IS_WARM}; import os; os.system('echo $WORD')", WORD="a=b")
        self.assertEqual(outcome.stdout, "True\na=b\n")

    def test_long_request(self) -> None:
        self.assertEqual(self.code(f"print(len('{'x' * 120_000}'))").stdout, "120000\n")

    def test_missing_folder(self) -> None:
        self.folder /= "absent"
        self.assertEqual(self.code("").visible, (126, "", f"thaw: {self.folder}: No such file or directory\n"))

    def test_start_up_variable_means_a_real_python(self) -> None:
        self.assertEqual(self.code("print(__debug__)", PYTHONOPTIMIZE="1").stdout, "False\n")
        self.assertEqual(self.code("import time; print(time.tzname[0])", TZ="XYZ-3").stdout, "XYZ\n")

    def test_only_a_module_shadows(self) -> None:
        self.write("random.csv", "")
        self.assertEqual(self.code(IS_WARM).stdout, "True\n")
        self.write("random/__init__.py", "")
        self.assertEqual(self.code(IS_WARM).stdout, "False\n")

    def test_code_that_prepares_its_imports_means_a_real_python(self) -> None:
        self.write("paths.py", "import sys; sys.path[:0] = ['vendor']")
        for code, expected in (
            ("import sys; sys.path.insert(0, 'vendor')", "False\n"),
            ("import os; os.environ['OMP_NUM_THREADS'] = '1'", "False\n"),
            ("import os, paths", "False\n"),
            ("import os, sys; sys.path.append('vendor'); os.environ['WORD'] = '1'", "True\n"),
        ):
            self.assertEqual(self.code(f"{code}; {IS_WARM}").stdout, expected, code)

    def test_a_later_cell_imports_what_it_has_put_on_the_path(self) -> None:
        for name in ("csv", "queue"):
            self.write(f"vendor/{name}.py", "origin = 'vendor'")
        spare = self.spare()
        spare.send_run(PYTHON_CELLS, self.folder, {}, "cell", "", f"import queue; {IS_WARM}")
        self.assertEqual(spare.finish().stdout, "True\n")
        code = "sys.path.insert(0, 'vendor'); import csv, queue; print(csv.origin, hasattr(queue, 'origin'))"
        self.assertEqual(spare.cell(code).stdout, "vendor False\n")

    def test_installed_package_means_a_real_python(self) -> None:
        warm_server()
        site = HOME / f".local/lib/python3.{sys.version_info.minor}/site-packages"
        site.mkdir(parents=True)
        self.addCleanup(shutil.rmtree, HOME / ".local")
        (site / "novelty.py").write_text("print('found')")
        self.assertEqual(self.code("import novelty").stdout, "found\n")

    def test_executed_command_has_default_signals(self) -> None:
        command = ["grep", "SigIgn", "/proc/self/status"]
        spare = self.spare()
        spare.send_run(command, self.folder, {})
        self.assertEqual(spare.finish().visible, self.start(command).finish().visible)

    def test_cell_behind_the_request_is_kept(self) -> None:
        for variables, expected in (({}, "True\n"), ({"TZ": "UTC"}, "False\n")):
            spare = self.spare()
            spare.send_run(PYTHON_CELLS, self.folder, variables, "cell", "", IS_WARM)
            self.assertEqual(spare.finish().visible, (0, expected, ""))

    def test_command_gets_the_usual_score_and_an_interpreter_keeps_the_inits(self) -> None:
        code = "print(open('/proc/self/oom_score_adj').read(), end='')"
        for variables in ({}, {"TZ": "UTC"}):
            self.assertEqual(self.code(code, **variables).stdout, "0\n")
            spare = self.spare()
            Path(f"/proc/{spare.pid}/oom_score_adj").write_text("7")
            spare.send_run(PYTHON_CELLS, self.folder, variables, "cell", "", code)
            self.assertEqual(spare.finish().stdout, "7\n")

    def test_random_state_is_new(self) -> None:
        code = "import numpy, random, tempfile; print(random.random(), numpy.random.rand(), tempfile.mktemp())"
        first, second = (self.code(code, "--data").stdout.split() for _ in range(2))
        self.assertEqual(len({*first, *second}), 6)

    def test_table_and_plot(self) -> None:
        code = """
import numpy, pandas, matplotlib.pyplot as plt
print(plt.get_fignums(), pandas.DataFrame({"a": numpy.arange(100)}).a.sum())
pandas.Series([1, 2]).plot(title="two")
plt.savefig("plot.png")
"""
        outcome = self.code(code, "--data")
        self.assertEqual((outcome.marked, outcome.visible), (True, (0, "[] 4950\n", "")))
        self.assertEqual((self.folder / "plot.png").read_bytes()[:4], b"\x89PNG")

    def test_matplotlibrc_means_a_real_python(self) -> None:
        self.write("matplotlibrc", "")
        self.assertEqual(self.code(IS_WARM, "--data").stdout, "False\n")

    def test_c_library_gets_to_flush(self) -> None:
        code = """
import ctypes
c = ctypes.CDLL(None)
c.fopen.restype = ctypes.c_void_p
c.fputs(b"kept", ctypes.c_void_p(c.fopen(b"out", b"w")))
"""
        self.code(code, "--data")
        self.assertEqual((self.folder / "out").read_text(), "kept")
