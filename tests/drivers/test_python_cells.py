"""The Python cell interpreter, started cold and from a spare."""

from __future__ import annotations

import base64

from fake_init import PYTHON_CELLS, Driver, DriverTest


class Cells(DriverTest):
    def setUp(self) -> None:
        super().setUp()
        self.python = self.start(PYTHON_CELLS)

    def test_state_and_last_expression(self) -> None:
        self.assertEqual(self.python.cell("import os\nx = 20\nprint('hi')").visible, (0, "hi\n", ""))
        for code, texts in {"x + 1": ["21"], "'é' ;  # hush": [], "None": [], "": [], "x # ;": ["20"]}.items():
            self.assertEqual(self.python.cell(code).texts, texts)

    def test_error_is_placed_in_the_running_cell(self) -> None:
        self.python.cell("def half(n):\n    return n / 0")
        outcome = self.python.cell("\n\né = half(1)")
        self.assertEqual((outcome.status, outcome.place), (1, ("ZeroDivisionError", 3, 5)))
        self.assertIn("return n / 0", outcome.error["traceback"])
        self.assertNotIn("_thaw", outcome.error["traceback"])

    def test_cell_that_does_not_compile_does_nothing(self) -> None:
        for code, place in {"print(1)\nb = = 2": (2, 5), "print(1)\n(yield)": (2, 2)}.items():
            outcome = self.python.cell(code)
            self.assertEqual((outcome.stdout, outcome.place), ("", ("SyntaxError", *place)))

    def test_showing_a_value_does_not_change_it(self) -> None:
        self.python.cell("class Eager(dict):\n    def __getattr__(self, key): return self.setdefault(key, Eager())")
        self.assertEqual(self.python.cell("value = Eager(); value").texts, ["{}"])
        self.assertEqual(self.python.cell("len(value)").texts, ["0"])

    def test_a_copy_draws_apart_unless_the_code_has_seeded(self) -> None:
        self.python.cell("import copy, random, numpy as np\nchosen = [random.Random(1), np.random.default_rng(1)]")
        self.python.cell("left = [random._inst, np.random.mtrand._rand, random.Random(), np.random.default_rng()]")
        for seeding, same in ("", [False] * 4), ("random.seed(1); np.random.seed(1)", [True, True, False, False]):
            self.python.cell(f"{seeding}\nforeseen = [copy.deepcopy(each).random() for each in left + chosen]")
            self.python.send("copied", "", "")
            outcome = self.python.cell("[each.random() == it for each, it in zip(left + chosen, foreseen)]")
            self.assertEqual(outcome.texts, [str([*same, True, True])])

    def test_what_pip_installs_meanwhile_can_be_imported(self) -> None:
        python = self.start(PYTHON_CELLS, PYTHONUSERBASE=str(self.folder / "base"))
        self.assertEqual(python.cell("import greeting").error["type"], "ModuleNotFoundError")
        python.cell("import os, site; place = site.getusersitepackages(); os.makedirs(place)")
        python.cell("open(place + '/greeting.py', 'w').write('word = 1')")
        self.assertEqual(python.cell("import greeting; greeting.word").texts, ["1"])

    def test_exit_ends_only_the_cell(self) -> None:
        self.assertEqual(self.python.cell("import sys; x = 1; sys.exit()").status, 0)
        self.assertEqual(self.python.cell("exit(3)").error["type"], "SystemExit")
        self.assertEqual(self.python.cell("x").texts, ["1"])

    def test_await(self) -> None:
        self.python.cell("import asyncio\ntask = asyncio.ensure_future(asyncio.sleep(0.01, 5))\nawait asyncio.sleep(0)")
        self.assertEqual(self.python.cell("asyncio.run(asyncio.sleep(0, 4))").texts, ["4"])
        self.assertEqual(self.python.cell("await task").texts, ["5"])
        self.assertNotIn("asyncio/", self.python.cell("await task / 0").error["traceback"])

    def test_formatter_that_fails_costs_only_its_format(self) -> None:
        code = """
class Rich:
    def __repr__(self): raise ValueError
    def _repr_html_(self): raise ValueError
    def _repr_svg_(self): return "x" * 17_000_000
    def _repr_latex_(self): return 5
    def _repr_png_(self): return b"png", {}
    def _repr_json_(self): return {"a": 1}
    def _repr_mimebundle_(self, **_): return {"text/markdown": "*é*"}
display(Rich, Rich())
"""
        of_class, of_instance = self.python.cell(code).results
        self.assertEqual(list(of_class), ["text/plain"])
        self.assertIn("Rich object", of_instance.pop("text/plain"))
        self.assertEqual(of_instance, {"text/markdown": "*é*", "image/png": "cG5n", "application/json": '{"a": 1}'})

    def test_interrupt_keeps_the_state(self) -> None:
        self.python.cell("import asyncio, os, subprocess, time; x = 1")
        for wait in (
            "while True: pass",
            "time.sleep(60)",
            "await asyncio.sleep(60)",
            "subprocess.run(['sleep', '60'])",
            "os.system('sleep 60')",
            "while True: await asyncio.sleep(0)",
            "await asyncio.sleep(0); time.sleep(60)",
            "hang()",
            "while True: echo('é' * 300_000)",
        ):
            with self.subTest(wait):
                outcome = self.python.interrupted_cell(f"print()\n{wait}\nx = 2", "hang,echo")
                self.assertEqual((outcome.marked, outcome.status, outcome.stderr), (True, 1, ""))
                self.assertEqual(outcome.error["type"], "KeyboardInterrupt")
                self.python.send("value", "0", "null")
                self.python.interrupt()
                after = self.python.cell("await asyncio.sleep(0.01); echo(x)", "echo")
                self.assertEqual((after.texts, after.stderr), (["[[1], {}]"], ""))

    def test_repeated_interrupts_cost_only_their_cell(self) -> None:
        self.python.cell("""
import asyncio, signal, time
x = 1
class Slow(Exception):
    def __str__(self): return time.sleep(0.05) or "slow"
""")
        for wait in (
            "while True: pass",
            "await asyncio.sleep(60)",
            "raise Slow",
            "signal.signal(2, signal.default_int_handler); time.sleep(60)",
        ) * 3:
            outcome = self.python.pestered_cell(f"print()\n{wait}\nx = 2")
            self.assertEqual((outcome.marked, outcome.status, bool(outcome.error)), (True, 1, True))
            outcome = self.python.cell("await asyncio.sleep(0.02); x")
            self.assertEqual(outcome.texts, ["1"], (wait, outcome))

    def test_stop_that_is_left_in_the_loop_spares_the_next_cell(self) -> None:
        self.python.cell("import asyncio\nawait asyncio.sleep(0)")
        self.assertEqual(self.python.cell("loop = asyncio.get_event_loop(); loop.call_soon(loop.stop);").status, 0)
        self.assertEqual(self.python.cell("await asyncio.sleep(0.02); 1").texts, ["1"])

    def test_whole_recursion_limit_is_the_cells(self) -> None:
        self.assertEqual(self.python.cell("def f(n): return n and f(n - 1)\nf(998)").texts, ["0"])

    def test_each_cell_has_its_own_tools(self) -> None:
        self.assertEqual(self.python.cell("shout('a')", "shout,len").texts, ["'A'"])
        self.assertEqual(self.python.cell("print(len('a')); shout").place, ("NameError", 1, 18))

    def test_call_that_outlives_its_cell_does_not_take_the_next(self) -> None:
        self.python.cell("import threading, time; threading.Thread(target=hang).start(); time.sleep(0.05)", "hang")
        self.assertEqual(self.python.cell("shout('a')", "shout").texts, ["'A'"])

    def test_forked_child_ends_with_the_cell(self) -> None:
        self.assertEqual(self.python.cell("import os\nos.wait()[1] if os.fork() else 'child'").texts, ["0"])

    def test_users_modules_neither_break_nor_are_hidden(self) -> None:
        for name in ("json", "selectors", "display"):
            self.write(f"{name}.py", "mine = True")
        self.python.cell("async def f(): return 1\nawait f()")
        outcome = self.python.cell("import json, selectors, display\njson.mine, selectors.mine, display.mine, _")
        self.assertEqual(outcome.texts, ["(True, True, True, 1)"])


class DataCells(DriverTest):
    def check(self, python: Driver) -> None:
        table = python.cell("import pandas, matplotlib.pyplot as plt\npandas.DataFrame({'a': [1]})")
        self.assertEqual(list(table.results[0]), ["text/plain", "text/html"])
        for code in ("plt.plot([1]); plt.show(); plt.show()", "plt.plot([1]);", "plt.plot([1]); plt.gcf()"):
            outcome = python.cell(code)
            self.assertEqual((len(outcome.results), outcome.stderr), (1, ""))
            self.assertEqual(base64.b64decode(outcome.results[0]["image/png"])[:4], b"\x89PNG")
        self.assertEqual(python.cell("plt.get_fignums()").texts, ["[]"])

    def test_cold(self) -> None:
        self.check(self.start(PYTHON_CELLS))

    def test_from_a_spare(self) -> None:
        spare = self.spare("--data")
        spare.send_run(PYTHON_CELLS, self.folder, {})
        self.check(spare)
