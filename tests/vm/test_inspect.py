"""The sandbox provider for Inspect AI: its own conformance suite, and a whole evaluation."""

import asyncio
import json
import subprocess
import sys

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sbx.sdk.inspect_provider import SbxEnvironment
from tests.support.cli import using
from tests.support.machines import processes_naming

pytestmark = pytest.mark.anyio

# Each sample waits until four are running, so the evaluation ends only if four run at a time.
TASK = """
import asyncio
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox
import sbx

four = asyncio.Barrier(4)

@solver
def meet():
    async def solve(state, generate):
        await four.wait()
        state.metadata["running"] = [each.name for each in await sbx.AsyncClient().list()]
        await four.wait()
        state.metadata["name"] = (await sandbox().exec(["hostname"])).stdout.strip()
        return state
    return solve

def answer(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "cat word.txt; ls"})
    output.usage = ModelUsage()  # or the mock would download a tokenizer
    return output

@task
def words():
    samples = [Sample("Read.", target=f"word{n}word.txt", files={"word.txt": f"word{n}"}) for n in range(8)]
    model = get_model("mockllm/model", custom_outputs=answer)
    return Task(samples, solver=[meet(), use_tools(bash()), generate()], scorer=includes(), model=model)
"""


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def sandbox_env(module_sbx):
    with using(module_sbx):
        environments = asyncio.run(SbxEnvironment.sample_init("self_check", None, {}))
        yield environments["default"]
        asyncio.run(SbxEnvironment.sample_cleanup("self_check", None, environments, False))


def inspect(sbx, *args):
    done = subprocess.run(
        [sys.executable, "-m", "inspect_ai._cli.main", *args],
        cwd=sbx.project,
        env=sbx.env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def evaluate(sbx, *flags):
    inspect(sbx, "eval", "task.py", "--log-format", "json", *flags)
    (log,) = (sbx.project / "logs").glob("*.json")
    result = json.loads(log.read_text())
    assert result["status"] == "success", result.get("error")
    return result["samples"]


@pytest.mark.slow
def test_eight_samples_run_four_at_a_time_and_leave_nothing(sbx):
    (sbx.project / "task.py").write_text(TASK)
    samples = evaluate(sbx, "--sandbox", "sbx", "--max-sandboxes", "4", "--max-samples", "4")
    assert [each["scores"]["includes"]["value"] for each in samples] == ["C"] * 8
    assert len({each["metadata"]["name"] for each in samples}) == 8
    assert {len(each["metadata"]["running"]) for each in samples} == {4}
    assert list((sbx.data / "sandboxes").glob("*/")) == []
    assert [each.name for each in (sbx.top / "run").glob("*/")] == ["empty"]  # where host programs start
    assert processes_naming(str(sbx.top)) == []


@pytest.mark.slow
def test_a_file_sets_the_options_and_a_kept_sandbox_can_be_cleaned_up(sbx):
    sbx.configure('[env]\nFROM_SETTINGS = "yes"\n')
    (sbx.project / "box.toml").write_text('\ufeffcpus = 2\r\n[env]\r\nCOLOUR = "red"\r\n')
    (sbx.project / "task.py").write_text(TASK.replace("Barrier(4)", "Barrier(1)"))
    (sample,) = evaluate(sbx, "--sandbox", "sbx:box.toml", "--limit", "1", "--no-sandbox-cleanup")
    seen = sbx.sh("nproc; echo $COLOUR$FROM_SETTINGS; cat word.txt", sample["metadata"]["name"])
    assert seen.split() == ["2", "red", "word0"]
    inspect(sbx, "sandbox", "cleanup", "sbx")
    assert sbx.json("ls") == []
