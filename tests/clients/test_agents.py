"""The tools for OpenAI's and Anthropic's clients, and the loop, with a scripted endpoint and real VMs."""

import base64
import json
import re
import subprocess
import sys
import time

import pytest
from scripted_endpoint import SILENCE
from support import ROOT, wait_until

import thaw
from thaw.agents import Toolbox, solve

PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)
SHOW = f"class Plot:\n    def _repr_png_(self): return {PNG!r}\nprint(x + 1)\nPlot()"
PNG_URL = "data:image/png;base64," + base64.b64encode(PNG).decode()
CALLS = [
    ("run_code", {"code": "x = 41"}),
    ("mine", {}),
    ("run_code", {"code": SHOW}),
    ("run_command", {"command": "exit 3"}),
]
NAMES = ["run_code", "run_command", "read_file", "write_file"]
QUESTION = [{"role": "user", "content": "Go."}]


@pytest.fixture
def toolbox(served):
    with thaw.Sandbox(secrets={"TOKEN": "hunter22"}) as sandbox:
        yield Toolbox(sandbox, text_limit=300)


def test_openai_chat_completions(toolbox, endpoint):
    import openai

    endpoint.script += [CALLS, "Done."]
    create = openai.OpenAI(base_url=endpoint.url + "/v1").chat.completions.create
    reply = create(model="scripted", messages=QUESTION, tools=toolbox.openai_tools()).choices[0].message
    create(model="scripted", messages=[*QUESTION, reply, *toolbox.answer_openai(reply.tool_calls)])
    assert [tool["function"]["name"] for tool in endpoint.requests[0]["tools"]] == NAMES
    first, shown, failed, pictures = endpoint.requests[1]["messages"][2:]
    assert first == {"role": "tool", "tool_call_id": "call_0", "content": "(no output)"}
    assert (shown["tool_call_id"], shown["content"][:3]) == ("call_2", "42\n")
    assert failed["content"] == "Failed: it exited with 3"
    assert pictures["content"][1:] == [{"type": "image_url", "image_url": {"url": PNG_URL}}]


def test_openai_responses(toolbox, endpoint):
    import openai

    endpoint.script += [CALLS, "Done."]
    create = openai.OpenAI(base_url=endpoint.url + "/v1").responses.create
    reply = create(model="scripted", input="Go.", tools=toolbox.openai_responses_tools())
    create(model="scripted", previous_response_id=reply.id, input=toolbox.answer_openai_responses(reply.output))
    assert [tool["name"] for tool in endpoint.requests[0]["tools"]] == NAMES
    first, shown, _ = endpoint.requests[1]["input"]
    assert first == {"type": "function_call_output", "call_id": "call_0", "output": "(no output)"}
    assert shown["output"][1] == {"type": "input_image", "image_url": PNG_URL}


def test_anthropic(toolbox, endpoint):
    import anthropic

    endpoint.script += [CALLS, "Done."]
    create = anthropic.Anthropic(base_url=endpoint.url).messages.create
    reply = create(model="scripted", max_tokens=9, messages=QUESTION, tools=toolbox.anthropic_tools())
    create(
        model="scripted", max_tokens=9, messages=[{"role": "user", "content": toolbox.answer_anthropic(reply.content)}]
    )
    assert [tool["name"] for tool in endpoint.requests[0]["tools"]] == NAMES
    blocks = endpoint.requests[1]["messages"][0]["content"]
    assert [(each["tool_use_id"], each["is_error"]) for each in blocks] == [
        ("call_0", False),
        ("call_2", False),
        ("call_3", True),
    ]
    assert base64.b64decode(blocks[1]["content"][1]["source"]["data"]) == PNG


def test_a_models_mistakes_go_back_as_text(toolbox):
    for name, arguments, cause in [
        ("run_code", '{"code": ', "not valid JSON"),
        ("run_code", "[]", "have to be an object"),
        ("run_code", {"code": 1}, "needs 'code', as a string"),
        ("run_code", {"code": "1", "timeout": "1h"}, "no argument 'timeout'"),
        ("run_code", {"code": "1", "language": "cobol"}, "give python, bash or js"),
        ("run_code", {"code": "print('x' * 9999)\n1 / 0"}, "Failed: ZeroDivisionError: division by zero (line 2)"),
        ("run_code", {"code": "import os; os._exit(1)"}, "its variables are lost"),
        ("run_command", {"command": "a\0b"}, "NUL"),
        ("read_file", {"path": "absent"}, "No such file"),
        ("read_file", {"path": "/bin/true"}, "not text"),
        ("write_file", {"path": "/etc/x", "content": ""}, "Permission denied"),
        ("reboot", {}, "there is no tool 'reboot'"),
    ]:
        output = toolbox.call(name, arguments)
        assert output.is_error and cause in output.text and len(output.text) < 500, output


def test_files_and_secrets(toolbox):
    assert not toolbox.call("write_file", {"path": "a/-b", "content": "é "}).is_error
    assert toolbox.call("run_command", {"command": "echo $TOKEN >> a/-b"}).text == "Files written: a/-b"
    assert toolbox.call("read_file", {"path": "a/-b"}).text == "é ***\n"
    toolbox.sandbox.write_file("plot", PNG)
    assert toolbox.call("read_file", {"path": "plot"}).images == [PNG]
    assert Toolbox(toolbox.sandbox, images=False).call("read_file", {"path": "plot"}).text.endswith("not shown: 1")


def block(code):
    return f"Here it is.\n```python\n{code}\n```\n"


def solve_with(endpoint, *script, **options):
    endpoint.script += script
    return solve("Print 7.", base_url=endpoint.url + "/v1", model="scripted", api_key="k", **options)


def test_the_loop_stops_after_three_tries(served, endpoint):
    def verify(result):
        return result.stdout == "7\n"

    solution = solve_with(
        endpoint, "I cannot.", block("x = 1\nx +"), block("print(8)"), block("print(7)"), verify=verify
    )
    assert (solution.stop, solution.result, len(endpoint.requests)) == ("tries", None, 3)
    none, broken, wrong = (attempt.feedback for attempt in solution.attempts)
    assert "no whole ```python block" in none["problem"]
    assert (broken["error"]["type"], broken["error"]["line"]) == ("SyntaxError", 2)
    assert (wrong["problem"], wrong["stdout"]) == ("it ran, but its result is wrong", "8\n")
    assert json.loads(endpoint.requests[2]["messages"][-1]["content"]) == broken
    assert endpoint.headers[0]["Authorization"] == "Bearer k"


def test_the_budget_ends_a_wait_for_the_model(endpoint):
    began = time.monotonic()
    assert solve_with(endpoint, SILENCE, budget=0.5).stop == "budget"
    assert time.monotonic() - began < 5


def test_the_budget_kills_the_code(served, endpoint):
    beats = []
    code = "import time\nwhile True: beat(); time.sleep(0.05)"
    solution = solve_with(
        endpoint, block(code), budget=6, timeout=600, tools={"beat": lambda: beats.append(time.monotonic())}
    )
    assert (solution.stop, solution.attempts[0].feedback) == ("budget", {"problem": "the time budget ran out"})
    assert "can call beat()" in endpoint.requests[0]["messages"][1]["content"]
    wait_until(lambda: time.monotonic() - beats[-1] > 2)


def test_an_endpoints_failure_loses_no_attempt(endpoint, tmp_path):
    with pytest.raises(thaw.ThawError, match=r"answered 401: .*the script refuses"):
        solve_with(endpoint, "No code.", 401, record=tmp_path / "record")
    assert json.loads((tmp_path / "record").read_text())["reply"] == "No code."


NAIVE = "import pandas\nprint(pandas.read_csv('orders.csv')['Amount'].sum())"
CAREFUL = """
import pandas, matplotlib.pyplot as plt
table = pandas.read_csv("orders.csv", sep=";", skiprows=3, names=["order", "date", "region", "amount"], dtype=str)
table = table.dropna().drop_duplicates()
table["date"] = [pandas.Timestamp(date).date() for date in table["date"]]
table["region"] = table["region"].str.strip().str.title()
table["amount"] = table["amount"].replace({"[(]": "-", "[^-.0-9(]": ""}, regex=True).astype(float)
table.to_csv("clean.csv", index=False)
totals = table.groupby("region")["amount"].sum()
print(totals.to_string())
totals.plot.bar(figsize=(2, 2))
plt.savefig("totals.png")
"""


def test_the_example_cleans_a_messy_csv(served, endpoint, tmp_path):
    endpoint.script += [block(NAIVE), block("open('clean.csv', 'w').write('a,b')"), block(CAREFUL)]
    example = [sys.executable, ROOT / "examples/clean_csv.py", ROOT / "examples/orders.csv", "--out", tmp_path]
    printed = subprocess.check_output([*example, "--base-url", endpoint.url + "/v1", "--model", "scripted"], text=True)
    assert printed.split()[:9] == ["region", "East", "2040.25", "North", "1560.00", "South", "860.50", "West", "760.00"]
    assert (tmp_path / "clean.csv").read_text().splitlines()[1:3] == [
        "1001,2025-01-14,North,1250.0",
        "1002,2025-01-17,South,980.5",
    ]
    assert (tmp_path / "totals.png").read_bytes().startswith(PNG[:8])
    assert "1002;17 Jan 2025" in endpoint.requests[0]["messages"][1]["content"]
    naive, wrong, right = map(json.loads, (tmp_path / "attempts.jsonl").read_text().splitlines())
    assert (naive["version"], naive["code"], naive["feedback"]["error"]["line"]) == (1, NAIVE + "\n", 2)
    assert "needs the columns" in wrong["feedback"]["problem"]
    assert (right["attempt"], right["feedback"], right["result"]["exit_code"]) == (3, None, 0)


def test_no_wrong_answer_passes_and_no_preview_shows_a_secret():
    from thaw.agents._solve import _feedback, _preview

    def asserts(result):
        assert result.stdout == "7"

    def objects(result):
        if result.stdout != "7":
            return f"not {result.stdout}"

    def declares(result) -> str | None:
        return {"7": None}.get(result.stdout, result.stdout)

    matches, either = lambda result: re.fullmatch("7", result.stdout), lambda result: result.stdout == "7" or "no"
    for verify in asserts, objects, declares, matches, either:
        results = [thaw.Result({"status": "exited", "exit_code": 0, "stdout": text}) for text in ("7", "8")]
        assert [_feedback(result, verify) is None for result in results] == [True, False]
    for unclear in (False, "why"), ["wrong total"]:
        with pytest.raises(TypeError, match="verify returned a"):
            _feedback(results[0], lambda _, verdict=unclear: verdict)
    assert _preview("keys", b"a=hunter2", 5, ["hunter2\n"]) == "keys begins:\na=***"
