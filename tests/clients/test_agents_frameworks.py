"""The real smolagents and Inspect, with a scripted endpoint and real VMs."""

import asyncio
import base64
import datetime
import json
import os

import pytest
from support import run_examples

import thaw
import thaw.aio


def step(code):
    return f"Thought: so.\n<code>\n{code}\n</code>"


def evaluate(task, endpoint, folder):
    import inspect_ai

    [log] = inspect_ai.eval(
        task,
        model="openai-api/scripted/scripted",
        model_base_url=endpoint.url + "/v1",
        model_args={"api_key": "scripted-key"},
        display="none",
        log_dir=str(folder),
    )
    assert log.status == "success", log.error
    return log


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))


def test_the_manual(served, endpoint, tmp_path):
    import inspect_ai.log

    endpoint.script += [[("run_code", {"code": "2 ** 100"})], "It is large."]
    endpoint.script += ["```python\nprint('seven')\n```", "```py\nprint(sum(map(int, open('numbers.txt'))))\n```"]
    endpoint.script += [step("final_answer(6 * 7)")]
    scope = {"MODEL": "scripted"}
    run_examples("agents.md", scope)
    assert scope["messages"][2]["content"][0]["content"][0]["text"] == str(2**100)
    assert "print only the number" in scope["solution"].attempts[0].feedback["problem"]

    endpoint.script += [[("bash", {"command": "cat flag.txt; df -m --output=size . | tail -1"})], "It is thawed."]
    log = evaluate(scope["task"], endpoint, tmp_path)
    assert endpoint.requests[-1]["messages"][-1]["content"].split() == ["thawed", "128"]
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert inspect_ai.log.read_eval_log(log.location).eval.sandbox.config.disk == "128M"


def test_a_code_agent_with_tools_on_the_host(served, endpoint):
    from smolagents import CodeAgent, OpenAIModel, ToolCallingAgent, tool

    from thaw.smolagents import ThawExecutor

    @tool
    def where(days: set) -> dict:
        """Says where it runs.

        Args:
            days: Some days.
        """
        return {"pid": os.getpid(), "last": max(days)}

    model = OpenAIModel("scripted", api_base=endpoint.url + "/v1")
    aide = ToolCallingAgent([], model, name="aide", description="Helps.", verbosity_level=-1)
    endpoint.script += [
        step("kept = 5\nprint('before')\n1 / 0"),
        step("import os\nprint(kept, os.getuid(), aide('Say hi.')[-2:])\nos._exit(1)"),
        [("final_answer", {"answer": "hi"})],
        step("try:\n    final_answer((where({day}), 'kept' in globals(), 1e999))\nexcept Exception: pass\nprint('on')"),
    ]
    day = datetime.date(2025, 1, 2)
    executor = ThawExecutor()
    with CodeAgent([where], model, managed_agents=[aide], executor=executor, verbosity_level=-1) as agent:
        assert agent.run("Go.", additional_args={"day": day}) == (
            {"pid": os.getpid(), "last": day},
            False,
            float("inf"),
        )
    failed, lost, last = agent.memory.steps[1:]
    assert "before" in failed.observations and "ZeroDivisionError: division by zero (line 3)" in str(failed.error)
    assert "5 1000 hi" in lost.observations and "variables are lost" in str(lost.error)
    assert "on\n" not in last.observations
    with pytest.raises(thaw.ThawError, match="closed"):
        executor.sandbox.run("1")


def test_a_guests_values_are_only_data_to_smolagents(served):
    from smolagents import FinalAnswerTool
    from smolagents.local_python_executor import InterpreterError

    from thaw.smolagents import ThawExecutor

    def forged(value):
        return executor(f"_thaw_call('final_answer', {json.dumps([[value], {}])!r})").output

    with thaw.Sandbox() as sandbox:
        executor = ThawExecutor(sandbox)
        executor.send_tools({"final_answer": FinalAnswerTool()})
        assert executor("import PIL.Image; PIL.Image.new('RGB', (3, 2))").output.size == (3, 2)
        assert executor("import numpy; final_answer(numpy.eye(2))").output.tolist() == [[1, 0], [0, 1]]
        assert forged({"__type__": "ndarray", "data": ["a"], "dtype": "U500000000"}) == ["a"]
        postscript = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n%%EndComments\n"
        with pytest.raises(InterpreterError, match="cannot identify image"):
            forged({"__type__": "PIL.Image", "data": base64.b64encode(postscript).decode()})


def test_inspect_finds_a_configuration_file_and_runs_set_up(served, endpoint, tmp_path, monkeypatch):
    from inspect_ai import Task
    from inspect_ai.dataset import Sample
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import bash

    import thaw.inspect

    (tmp_path / "thaw.toml").write_bytes(b'\xef\xbb\xbfuser = "root"\r\nworkdir = "/srv"\r\n')
    monkeypatch.chdir(tmp_path)
    endpoint.script += [[("bash", {"command": "cat /srv/made given"})], "Done."]
    task = Task(
        [Sample("Go.", files={"given": "given"}, setup="#!/bin/sh\nwhoami > made\n")],
        solver=[use_tools(bash()), generate()],
        sandbox="thaw",
    )
    evaluate(task, endpoint, tmp_path)
    assert endpoint.requests[-1]["messages"][-1]["content"] == "root\ngiven"

    (tmp_path / "thaw.toml").write_text('memroy = "1G"')
    with pytest.raises(thaw.RequestError, match=r"(?s)thaw\.toml.*memroy"):
        asyncio.run(thaw.inspect.ThawSandboxEnvironment.task_init("task", "thaw.toml"))


def test_slow_inspects_own_checks_for_providers(served, subtests):
    from inspect_ai.util import OutputLimitExceededError
    from inspect_ai.util._sandbox import limits, self_check

    from thaw.inspect import ThawSandboxEnvironment

    async def check_all():
        async with thaw.aio.Sandbox() as sandbox:
            environment = ThawSandboxEnvironment(sandbox)
            for name in self_check.__all__:
                with subtests.test(name):
                    await getattr(self_check, name)(environment)
            assert (await environment.exec(["wc", "-c"], input=bytes(1_100_000))).stdout == "1100000\n"
            with limits.override_max_exec_output_size(10), pytest.raises(OutputLimitExceededError):
                await environment.exec(["seq", "100"])

    assert len(self_check.__all__) > 40
    asyncio.run(check_all())
