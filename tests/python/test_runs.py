import dataclasses
import itertools
import pickle
import tempfile
import threading
import unittest
from pathlib import Path

from support import run_examples

import thaw

EVERY_BYTE = bytes(range(256))


class FreshRuns(unittest.TestCase):
    def test_the_manual(self):
        run_examples("python.md", {})
        run_examples("../README.md", {})

    def test_any_bytes_go_in_and_come_out(self):
        streamed = []
        result = thaw.run(
            command="cat; cp 'in put' out.bin; head -c 2000 /dev/zero > big; : > empty; printf 'é%.0s' {1..40000} >&2",
            files={"in put": EVERY_BYTE},
            stdin=EVERY_BYTE,
            artifact_limit=1000,
            on_stderr=streamed.append,
        ).check()
        self.assertEqual(result.stdout_bytes, EVERY_BYTE)
        self.assertEqual(("".join(streamed), result.stderr), ("é" * 40000,) * 2)
        for copy in (result, pickle.loads(pickle.dumps(result))):
            contents = {path: (artifact.size, artifact.data) for path, artifact in copy.artifacts.items()}
            self.assertEqual(contents, {"big": (2000, None), "empty": (0, b""), "out.bin": (256, EVERY_BYTE)})

    def test_a_program_stays_one(self):
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "program")
            program.write_text("#!/bin/sh\necho ran")
            program.chmod(0o755)
            self.assertEqual(thaw.run(command=["./program"], files=[program]).stdout, "ran\n")

    def test_the_hosts_script_files_and_folders(self):
        with tempfile.TemporaryDirectory() as folder:
            top = Path(folder)
            (top / "data/deep").mkdir(parents=True)
            (top / "data/deep/a.txt").write_text("A")
            (top / "b ü.txt").write_text("B")
            (top / "job.sh").write_bytes(b'\xef\xbb\xbfcat data/deep/a.txt b*.txt\r\necho "$0 $1 $TOKEN"\r\n')
            files = [top / "data", str(top / "b ü.txt")]
            result = thaw.run(top / "job.sh", files=files, args=["$x y"], secrets={"TOKEN": "hunter22"})
        self.assertEqual(result.check().stdout, "ABjob.sh $x y ***\n")

    def test_a_limit_is_a_result(self):
        result = thaw.run(command="echo 0123456789; sleep 100", timeout=3.0, output_limit=4)
        self.assertEqual((result.status, result.stdout, result.stdout_truncated), ("timeout", "0123", True))
        with self.assertRaisesRegex(thaw.RunError, "ran out of time") as caught:
            result.check()
        self.assertIs(caught.exception.result, result)

    def test_check_raises_for_output_that_was_cut_unasked(self):
        ran = {"status": "exited", "exit_code": 0, "stdout_truncated": True}
        self.assertRaisesRegex(thaw.RunError, "cut at 10 MiB", thaw.Result({**ran, "stdout": "x" * (10 << 20)}).check)
        self.assertTrue(thaw.Result({**ran, "stdout": "x" * 100}).check().ok)

    def test_bad_values_are_named(self):
        for options, cause in [
            ({"memory": "lots"}, "memory: 'lots' is not a size"),
            ({"timeout": 0}, "timeout: '0' is not a usable time"),
            ({"env": {"A": 1}}, "env.A: found a JSON number"),
            ({"command": "true"}, "both code and command"),
            ({"files": {"/etc/x": ""}}, "cannot write '/etc/x' in the sandbox: Permission denied"),
            ({"image": "no-such-image"}, "no-such-image"),
        ]:
            with self.subTest(options), self.assertRaisesRegex(thaw.RequestError, cause):
                thaw.run("1", **options)

    def test_tools(self):
        @dataclasses.dataclass
        class Point:
            x: int

        threads = set()

        def point(x):
            threads.add(threading.current_thread())
            return Point(x)

        async def later():
            return ["é", None]

        tools = {
            "point": point,
            "later": later,
            "broken": lambda: 1 / 0,
            "odd": object,
            "huge": lambda: "x" * 5_000_000,
        }
        code = """
print(point(x=1), later())
for tool in broken, odd, point, huge:
    try: tool()
    except ToolError as error: print(error)
"""
        lines = thaw.run(code, tools=tools).check().stdout.splitlines()
        self.assertEqual(lines[:2], ["{'x': 1} ['é', None]", "ZeroDivisionError: division by zero"])
        for line, cause in zip(
            lines[2:], ["object, which is not JSON", "missing 1 required", "more than 4M"], strict=True
        ):
            self.assertIn(cause, line)
        self.assertEqual(threads, {threading.current_thread()})


class Pools(unittest.TestCase):
    def test_defaults_hold_and_no_sandbox_is_used_twice(self):
        with thaw.Pool(1, env={"A": "a"}, files={"f": "f"}, tools={"t": lambda: "t"}) as pool:
            code = "import os; print(os.getenv('A'), os.getenv('B'), t(), open('f').read()); open('f', 'w').write('x')"
            self.assertEqual(pool.run(code, env={"B": "b"}).check().stdout, "a b t f\n")
            taken = pool.take()
        with taken:
            self.assertEqual(taken.run(code).check().stdout, "a None t f\n")
        with self.assertRaisesRegex(thaw.ThawError, "the pool is closed"):
            pool.run("1")

    def test_map_gives_the_results_from_before_its_input_failed(self):
        def requests():
            yield {"command": ["echo", "early"]}
            raise KeyError("late")

        with thaw.Pool(1) as pool:
            results = pool.map(requests())
            self.assertEqual(next(results).stdout, "early\n")
            self.assertRaises(KeyError, next, results)

    def test_map_keeps_the_order_and_reads_little_ahead(self):
        numbers = itertools.count()
        requests = ({"command": f"sleep {2 if n == 0 else 0}; echo {n}"} if n < 3 else {"cod": n} for n in numbers)
        with thaw.Pool(2) as pool:
            results = pool.map(requests)
            first = list(itertools.islice(results, 4))
            results.close()
        self.assertEqual([result.stdout for result in first], ["0\n", "1\n", "2\n", ""])
        self.assertIn("did you mean 'code'", first[3].problem)
        self.assertLessEqual(next(numbers), 4 + 2 * 16)
