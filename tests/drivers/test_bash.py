"""The Bash cell interpreter."""

from __future__ import annotations

from fake_init import DRIVERS, DriverTest


class Cells(DriverTest):
    def setUp(self) -> None:
        super().setUp()
        self.bash = self.start(["bash", str(DRIVERS / "bash/cells.sh")])

    def test_state_lasts(self) -> None:
        self.bash.cell("declare -A m=([k]=é); f() { echo f; }; export E=e; cd /usr; IFS=:; read() { :; }")
        self.assertEqual(self.bash.cell("echo ${m[k]} $(f) $PWD; printenv E").visible, (0, "é f /usr\ne\n", ""))

    def test_status_is_the_cells(self) -> None:
        for code, status in {
            "(exit 200)": 200,
            "": 0,
            "return 3": 3,
            "false; true": 0,
            "break": 0,
            "(exit 10)": 10,
        }.items():
            outcome = self.bash.cell(code)
            self.assertEqual((outcome.marked, outcome.status), (True, status))

    def test_messages_count_the_cells_lines(self) -> None:
        self.assertIn("line 2: absent: command not found", self.bash.cell("true\nabsent").stderr)

    def test_syntax_error_ends_only_the_cell(self) -> None:
        for code in ("if then", "echo 'a", "echo $(if", "echo ${a b}", "echo $((1 / 0))", "f() {", "a=(1 ;)", "[[ a"):
            with self.subTest(code):
                outcome = self.bash.cell(code)
                self.assertTrue(outcome.marked and outcome.status != 0, outcome)
                self.assertEqual(self.bash.cell("echo fine").visible, (0, "fine\n", ""))

    def test_errexit_ends_only_the_cell(self) -> None:
        self.bash.cell("set -euo pipefail; f() { (exit 4); echo no; }")
        for code, expected in {
            "echo a; false\necho no": (1, "a\n"),
            "for i in 1 2; do f; echo no; done": (4, ""),
            "x=$(false); echo no": (1, ""),
            "(false; echo no); echo no": (1, ""),
            "false && true": (1, ""),
            "return 3": (3, ""),
            "if then": (2, ""),
            "false || echo a; shout b": (0, "a\nB\n"),
            "set +e; false; echo a": (0, "a\n"),
        }.items():
            with self.subTest(code):
                outcome = self.bash.cell(code, "shout")
                self.assertEqual((outcome.marked, outcome.status, outcome.stdout), (True, *expected))

    def test_a_cells_own_err_trap_runs_once_and_keeps_the_shell(self) -> None:
        self.assertEqual(
            self.bash.cell("trap 'echo failed $? at $LINENO' ERR\n(exit 3)").visible, (3, "failed 3 at 2\n", "")
        )
        self.assertEqual(self.bash.cell("x=1; set -e; false; echo no").visible, (1, "failed 1 at 1\n", ""))
        self.assertEqual(self.bash.cell("trap - ERR; false; echo no").visible, (1, "", ""))
        self.assertEqual(
            self.bash.cell("f() { trap 'echo left' RETURN; echo $x; }; f; trap - RETURN").stdout, "1\nleft\n"
        )

    def test_a_main_guard_holds(self) -> None:
        self.assertEqual(self.bash.cell('[[ ${BASH_SOURCE[0]} == "$0" ]] && echo main').stdout, "main\n")

    def test_a_copy_draws_apart_unless_the_code_has_seeded(self) -> None:
        def next_is_foreseen() -> bool:
            self.bash.cell(seed)
            first = self.bash.cell("echo $RANDOM $RANDOM").stdout
            self.bash.cell(seed)
            self.bash.send("copied", "", "")
            return self.bash.cell("echo $RANDOM $RANDOM").stdout == first

        seed = "printf -v RANDOM 7"  # In a way that the driver does not see.
        self.assertFalse(next_is_foreseen())
        seed = "RANDOM=7"
        self.assertTrue(next_is_foreseen())

    def test_trace_shows_only_the_cell(self) -> None:
        self.assertEqual(self.bash.cell("set -x").stderr, "")
        self.assertEqual(self.bash.cell("false").stderr.lstrip("+"), " false\n")

    def test_interrupt_keeps_the_state(self) -> None:
        self.bash.cell("x=1; f() { while :; do sleep 60; done; x=3; }; g() { f; x=4; }")
        for wait in (
            "while :; do :; done",
            "for ((;;)); do ((1)); done",
            "sleep 60",
            "g",
            "sleep 60 | cat",
            "y=$(sleep 60)",
            "sleep 1 & wait",
            "hang",
            "y=$(hang)",
            "while :; do shout é; done",
            "set -e; g",
        ):
            with self.subTest(wait):
                outcome = self.bash.interrupted_cell(f"echo; {wait}; x=2\nx=5", "hang,shout")
                self.assertEqual((outcome.marked, outcome.status, outcome.stderr), (True, 130, ""))
                self.bash.send("value", "0", "null")
                self.bash.interrupt()
                self.assertEqual(self.bash.cell('shout "a$x"', "shout").visible, (0, "A1\n", ""))

    def test_repeated_interrupts_cost_only_their_cell(self) -> None:
        self.bash.cell("x=1; f() { while :; do :; done; }")
        for wait in ("f", "sleep 60", "y=$(f)", "set -e; f; f") * 3:
            self.assertEqual(self.bash.pestered_cell(f"echo; {wait}; x=2").status, 130)
            self.assertEqual(self.bash.cell("sleep 0.02; echo $x").visible, (0, "1\n", ""))

    def test_nounset_lasts_for_its_cell(self) -> None:
        for code in ("set -euo pipefail", "set -u; false"):
            self.bash.cell(code)
            outcome = self.bash.cell('echo "<$absent>"')
            self.assertEqual((outcome.marked, outcome.stdout), (True, "<>\n"))

    def test_tools(self) -> None:
        outcome = self.bash.cell(r"""echo '' 'a "b" \ &' $'\n\t\x01é€🗺\xff' >/dev/null""", "echo")
        self.assertEqual(outcome.calls[0]["args"], ["", 'a "b" \\ &', "\n\t\x01é€🗺\ufffd"])
        self.assertEqual(self.bash.cell('echo "<$(shout é)>"; fail', "shout,fail").visible, (1, "<É>\n", "it broke\n"))
        self.assertEqual(self.bash.cell("shout a").status, 127)

    def test_jobs_take_turns_with_tools(self) -> None:
        outcome = self.bash.cell("for w in a b c d e f; do shout $w & done | sort", "shout")
        self.assertEqual(outcome.stdout.split(), list("ABCDEF"))
