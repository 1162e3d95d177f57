"""One-shot Python runs, cold and from a spare, against the real `python3 FILE`."""

from __future__ import annotations

import os
from collections.abc import Sequence

from fake_init import PYTHON_RUN, DriverTest, Outcome

SCRIPTS: dict[str, str | bytes] = {
    "identity": "import sys; print(__name__, __file__, __spec__, sys.argv, sys.orig_argv, sys.path, list(globals()))",
    "stdin and atexit": "import atexit, sys; atexit.register(print, 'last'); print(input()); sys.exit(4)",
    "thread": "import threading, time; threading.Thread(target=lambda: (time.sleep(0.05), print('late'))).start()",
    "thread fails": "import threading\nthreading.Thread(target=lambda: 1 / 0).start()",
    "exit with text": "import sys; sys.exit('no good')",
    "exit with a large number": "raise SystemExit(-257)",
    "interrupt": "import atexit; atexit.register(print, 'last')\nraise KeyboardInterrupt",
    "suggestion": "value = 1\nprint(valeu)",
    "chain": "try:\n    {}['a']\nexcept KeyError as e:\n    raise ExceptionGroup('g', [ValueError(1)]) from e",
    "hook": "import sys\nsys.excepthook = lambda *a: print(a[0], a[2].tb_lineno, sys.exc_info())\n1 / 0",
    "hook fails": "import sys\nsys.excepthook = lambda *a: [][0]\n1 / 0",
    "hook exits": "import sys\nsys.excepthook = lambda *a: sys.exit(7)\n1 / 0",
    "finalizer": "class A:\n    def __del__(self): print('gone', word)\nword = 'now'\na = A()",
    "generator": "def g():\n    try: yield\n    finally: print('closed')\nit = g(); next(it)",
    "unclosed file": "def f(): pass\nout = open(1, 'w', closefd=False); out.write('kept')",
    "frozen file": "import gc; out = open(1, 'w', closefd=False); out.write('kept'); gc.freeze()",
    "recursion": "import sys\ndef f(n):\n    try: return f(n + 1)\n    except RecursionError: return n\n"
    "print(f(0), sys.getrecursionlimit()); sys.setrecursionlimit(50); print(f(0), sys.getrecursionlimit())",
    "replaced stdout": "import io, sys; sys.stdout = io.TextIOWrapper(sys.stdout.buffer); print('kept')",
    "closed stdout": "import sys; sys.stdout.close()",
    "closed channel": "import os; os.closerange(3, 100); print(1); 1 / 0",
    "fork": "import os\nif os.fork() == 0: raise SystemExit(3)\nprint(os.wait()[1])",
    "source": "import inspect\nclass A:\n    def f(s): pass\nprint(inspect.getsource(A), inspect.getsource(A.f))",
    "warning": "import warnings\nwarnings.warn('careful')",
    "syntax": "a = 1\nb = = 2\n",
    "late syntax": "print(1)\nreturn 2\n",
    "indentation": "if 1:\nprint(1)\n",
    "windows": "\ufeffprint('é', '''a\r\nb''')\r\n1 / 0",
    "coding": b"# coding: latin-1\nprint('\xe9'); 1 / 0\n",
    "empty": "",
}

POOLS = """
import multiprocessing, os
HERE = os.path.dirname(__file__)
def square(n): return n * n, HERE == os.getcwd()
def nest():
    child = multiprocessing.get_context("spawn").Process(target=square, args=[1])
    child.start(); child.join(); print(child.exitcode)
if __name__ == "__main__":
    for method in ("fork", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool: print(pool.map(square, [3]))
    multiprocessing.get_context("spawn").Process(target=nest).start()
"""


class ColdRun(DriverTest):
    def launch(self, argv: Sequence[str], stdin: bytes = b"", **variables: str) -> Outcome:
        return self.start(argv, stdin, **variables).finish()

    def code(self, code: str, **variables: str) -> Outcome:
        return self.launch([*PYTHON_RUN, "--code", code], b"", **variables)

    def test_scripts_behave_as_under_python(self) -> None:
        for name, script in SCRIPTS.items():
            with self.subTest(name):
                self.write("__code__.py", script)
                real = self.start(["python3", "-u", "__code__.py", "a", "--b"], b"typed\n").finish()
                from_file = self.launch([*PYTHON_RUN, "--file", "__code__.py", "a", "--b"], b"typed\n")
                self.assertEqual(from_file.visible, real.visible)
                (self.folder / "__code__.py").unlink()
                from_code = self.launch([*PYTHON_RUN, "--code", os.fsdecode(script), "a", "--b"], b"typed\n")
                self.assertEqual(from_code.visible, real.visible)
                self.assertEqual(os.listdir(self.folder), [])

    def test_script_elsewhere_imports_from_its_own_folder(self) -> None:
        self.write("app/job.py", "import helper, sys; print(sys.path[0], __file__)")
        self.write("app/helper.py", "")
        (self.folder / "link.py").symlink_to("app/job.py")
        real = self.start(["python3", "./link.py"]).finish()
        self.assertEqual(self.launch([*PYTHON_RUN, "--file", "./link.py"]).visible, real.visible)

    def test_interpreter_options_count(self) -> None:
        argv = ["python3", "-u", "-I", "-O", PYTHON_RUN[2], "--code", "import sys; print(__debug__, sys.path[0][:4])"]
        self.assertEqual(self.launch(argv).stdout, "False /usr\n")

    def test_missing_file(self) -> None:
        outcome = self.launch([*PYTHON_RUN, "--file", "absent.py"])
        self.assertEqual(outcome.status, 2)
        self.assertIn("can't open file", outcome.stderr)

    def test_error_is_placed_in_the_users_code(self) -> None:
        for code, place in {
            "def half(n):\n    return n / 0\nhalf(1)": ("ZeroDivisionError", 2, 12),
            "import json\né = '🗺'; json.loads('')": ("JSONDecodeError", 2, 10),
            "a = 1\nb = = 2": ("SyntaxError", 2, 5),
            "éé = = 2": ("SyntaxError", 1, 6),
            "éé = 1; return": ("SyntaxError", 1, 9),
            "\neval('1 +')": ("SyntaxError", 2, 1),
            "def f(): f()\nf()": ("RecursionError", 1, 10),
        }.items():
            with self.subTest(code):
                outcome = self.code(code)
                self.assertEqual(outcome.place, place)
                self.assertEqual(outcome.error["traceback"], outcome.stderr)

    def test_bad_byte_is_a_syntax_error(self) -> None:
        for content in (b"print(1)\nprint(2)\0\n", b"print(1)\n# \xe9\n"):
            self.write("job.py", content)
            outcome = self.launch([*PYTHON_RUN, "--file", "job.py"])
            self.assertEqual((outcome.status, outcome.stdout, outcome.place), (1, "", ("SyntaxError", 2, None)))

    def test_huge_message_still_fits_a_line(self) -> None:
        outcome = self.code("import sys; sys.excepthook = lambda *_: 0; raise ValueError('🗺' * 2_000_000)")
        self.assertEqual(outcome.error["type"], "ValueError")

    def test_name_that_is_not_text_still_gets_reported(self) -> None:
        self.assertEqual(self.code(r"raise ValueError('a\udcff')").error["message"], r"a\udcff")
        self.assertEqual(self.code("echo(float('nan'))", THAW_TOOLS="echo").error["type"], "ValueError")

    def test_forked_child_reports_nothing(self) -> None:
        outcome = self.code("import os\nif os.fork() == 0: 1 / 0\nos.wait(); print('parent')")
        self.assertEqual((outcome.status, outcome.stdout, outcome.error), (0, "parent\n", {}))

    def test_commands_do_not_inherit_the_channel(self) -> None:
        self.assertNotIn("60", self.code("import os; os.system('ls /proc/self/fd')").stdout)

    def test_process_pools(self) -> None:
        self.assertEqual(self.code(POOLS).visible, (0, "[(9, True)]\n[(9, True)]\n0\n", ""))

    def test_users_modules_neither_break_nor_are_hidden(self) -> None:
        names = ["json", "re", "traceback", "linecache", "threading", "enum", "run", "cells", "_thaw"]
        for name in names:
            self.write(f"{name}.py", "print(__name__)")
        outcome = self.code(f"import {', '.join(names)}\nprint(echo(1))\n1 / 0", THAW_TOOLS="echo")
        self.assertEqual(outcome.stdout.splitlines(), [*names, "[[1], {}]"])
        self.assertEqual(outcome.place, ("ZeroDivisionError", 3, 1))
        self.assertEqual(self.code("import json, re\n1 / 0").place, ("ZeroDivisionError", 2, 1))

    def test_tools(self) -> None:
        code = "import os\nprint(echo(1, é=None), shout('é'), 'THAW_TOOLS' in os.environ)\nfail()"
        outcome = self.code(code, THAW_TOOLS="echo,shout,fail")
        self.assertEqual(outcome.stdout, "[[1], {'é': None}] É False\n")
        self.assertEqual((outcome.place, outcome.error["message"]), (("ToolError", 3, 1), "it broke"))
        self.assertNotIn("_thaw", outcome.stderr)

    def test_threads_take_turns_with_tools(self) -> None:
        code = """
from concurrent.futures import ThreadPoolExecutor
print(list(ThreadPoolExecutor(8).map(lambda n: echo(n)[0][0], range(50))) == list(range(50)))
"""
        self.assertEqual(self.code(code, THAW_TOOLS="echo").stdout, "True\n")


class WarmRun(ColdRun):
    def launch(self, argv: Sequence[str], stdin: bytes = b"", **variables: str) -> Outcome:
        spare = self.spare(stdin=stdin)
        spare.send_run(argv, self.folder, variables)
        return spare.finish()
