"""Real servers on the host, and real clients in a real guest."""

import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sbx.base.process import Process
from tests.support import models
from tests.support.cli import REPOSITORY, wait_for
from tests.support.mcp import real
from tests.support.mcp import server as test_server
from tests.support.upstream import Authority, Internet

SUPPORT = Path(real.__file__).parent
VERSIONS = {"old": "2025-11-25", "new": "2026-07-28", "shim": "2025-11-25"}
each_generation = pytest.mark.parametrize("generation", VERSIONS)


@pytest.fixture(scope="module")
def world(module_sbx):
    sbx, modules = module_sbx, real.node_modules()
    sbx.init_repository()
    (sbx.project / ".env").write_text("KEY=hidden-from-the-guest\n")
    (sbx.project / "out").mkdir()
    (sbx.home / "diary").write_text("private")
    shared = (modules, real.node_24().parents[1], real.sdk_for_guest(), SUPPORT)
    with Internet(sbx.top / "internet") as internet:
        model = models.Anthropic(internet)
        sbx.configure(internet.config())
        sbx.env["ANTHROPIC_API_KEY"] = "made-up-key-for-the-mock-model"
        sbx("create", "--preset", "locked", *(f"--mount={folder}:ro" for folder in shared))
        sbx("mcp", "add", "files", "--jail", ".", "--", modules / ".bin/mcp-server-filesystem", ".")
        sbx("mcp", "add", "everything", "--", modules / ".bin/mcp-server-everything")
        sbx("mcp", "add", "git", "--jail", ".", "--", real.git_server(), "--repository", ".")
        rule = f"--arg-under=write_file:path={sbx.project}/out"
        sbx("mcp", "grant", "files", "--tool", "read_text_file,write_file", rule)
        sbx("mcp", "grant", "everything", "--sampling")
        sbx("mcp", "grant", "git", "--tool", "git_log,git_add,git_commit")
        yield SimpleNamespace(sbx=sbx, modules=modules, model=model)


def test_by_default_a_server_has_what_crosses_and_cannot_write(world):
    sbx = world.sbx
    sbx("mcp", "add", "reader", "--", world.modules / ".bin/mcp-server-filesystem", ".")
    sbx("mcp", "grant", "reader")

    def call(tool, path, *more):
        done = sbx("mcp", "call", "reader", tool, f"path={sbx.project}/{path}", *more, check=False)
        return done.stdout + done.stderr

    assert "shop" in call("read_text_file", "README.md")
    (sbx.project / ".git/info/exclude").write_text("local.yml\n")
    (sbx.project / "local.yml").write_text("password: made-up")
    assert "made-up" not in call("read_text_file", "local.yml")
    assert "sbx mcp set reader --jail DIR" in call("write_file", "README.md", "content=lost")
    assert (sbx.project / "README.md").read_text() == "shop\n"
    sbx("mcp", "rm", "reader")
    (sbx.project / "local.yml").unlink()


def test_a_server_that_may_write_is_guarded_as_a_mount_is(world):
    sbx = world.sbx

    def call(tool, path, *more):
        return sbx("mcp", "call", "files", tool, f"path={sbx.project}/{path}", *more, check=False).stdout

    def restarts():
        return sbx("mcp", "log", "--events").stdout.count("other files are now hidden")

    sbx.sh("git init -q out/nested")
    call("write_file", "out/nested/.git/config", "content=[core]\npager=evil\n")
    wait_for(lambda: "core.pager taken out" in str(sbx.json("inspect")["disarmed"]))
    assert "shop" in call("read_text_file", "README.md")
    before = restarts()
    (sbx.project / "late.env").write_text("KEY=made-later")
    wait_for(lambda: restarts() > before)
    assert "made-later" not in call("read_text_file", "late.env")
    assert "shop" in call("read_text_file", "README.md")
    shutil.rmtree(sbx.project / "out/nested")


@pytest.fixture(scope="module")
def ask(world):
    """Has a client in the guest call a method of the SDK. Its connections stay open between calls."""
    command = ("-e", f"PYTHONPATH={real.sdk_for_guest()}", "--", "python3", SUPPORT / "guest_client.py")
    with world.sbx.popen("exec", *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:

        def ask(server, generation, *call):
            client.stdin.write(json.dumps([server, generation, *call]).encode() + b"\n")
            client.stdin.flush()
            answer = json.loads(client.stdout.readline())
            assert "error" in answer or answer["version"] == VERSIONS[generation]
            return answer

        yield ask
        client.kill()


def text(answer):
    return answer["content"][0]["text"]


def logged(sbx, *args):
    return [json.loads(line) for line in sbx("mcp", "log", "--json", *args).stdout.splitlines()]


@pytest.mark.slow
@each_generation
def test_server_filesystem(world, ask, generation):
    project = world.sbx.project

    def call(tool, path, **more):
        return ask("files", generation, "call_tool", tool, {"path": str(path), **more})

    listed = ask("files", generation, "list_tools")["tools"]
    assert [tool["name"] for tool in listed] == ["read_text_file", "write_file"]
    assert text(call("read_text_file", project / "README.md")) == "shop\n"
    call("write_file", project / "out" / generation, content="written")
    assert (project / "out" / generation).read_text() == "written"
    assert "to be an absolute path under" in call("write_file", project / "README.md", content="")["error"]
    assert "is not granted" in call("list_directory", project)["error"]
    # The client offers "/" as its root, which this server would take for its allowed folder.
    assert "outside allowed directories" in text(call("read_text_file", world.sbx.home / "diary"))
    assert "hidden-from-the-guest" not in json.dumps(call("read_text_file", project / ".env"))


@pytest.mark.slow
@each_generation
def test_server_everything(ask, generation):
    def use(*call):
        return ask("everything", generation, *call)

    assert text(use("call_tool", "echo", {"message": "hello"})) == "Echo: hello"
    slow = use("call_tool", "trigger-long-running-operation", {"duration": 0.3, "steps": 3})
    assert slow["steps"][:2] == [1, 2]
    assert "teal" in text(use("call_tool", "trigger-sampling-request", {"prompt": "Name a colour"}))
    assert use("read_resource", use("list_resources")["resources"][0]["uri"])["contents"][0]["text"]
    assert "Oslo" in use("get_prompt", "args-prompt", {"city": "Oslo"})["messages"][0]["content"]["text"]


@pytest.mark.slow
@each_generation
def test_mcp_server_git(world, ask, generation):
    sbx = world.sbx

    def call(tool, **more):
        return ask("git", generation, "call_tool", tool, {"repo_path": str(sbx.project), **more})

    (sbx.project / f"{generation}.txt").touch()
    call("git_add", files=[f"{generation}.txt"])
    call("git_commit", message=f"By the {generation} client")
    assert sbx.git("log", "-1", "--format=%s") == f"By the {generation} client"
    assert sbx.git("rev-parse", "HEAD") in text(call("git_log"))
    assert "is not granted" in call("git_reset")["error"]


@pytest.mark.slow
def test_revoking_stops_the_next_call_on_an_open_connection(world, ask):
    def echoes():
        return [ask("everything", each, "call_tool", "echo", {"message": "hi"}) for each in VERSIONS]

    assert list(map(text, echoes())) == ["Echo: hi"] * 3
    world.sbx("mcp", "revoke", "everything")
    assert ['"everything" is not granted' in each["error"] for each in echoes()] == [True] * 3
    world.sbx("mcp", "grant", "everything", "--sampling")


def outcomes(folder):
    """By scenario, the checks that passed, and whether any failed."""
    found = {}
    for file in folder.glob("*/checks.json"):
        checks = json.loads(file.read_text())
        scenario = re.fullmatch(r"server-(.*)-\d{4}-\d\d-\d\dT.*", file.parent.name)[1]
        passed = {check["id"] for check in checks if check["status"] == "SUCCESS"}
        found[scenario] = passed, any(check["status"] == "FAILURE" for check in checks)
    return found


@pytest.mark.slow
def test_the_conformance_suite_passes_through_the_gateway_what_it_passes_directly(world):
    sbx, fixture = world.sbx, [sys.executable, SUPPORT / "conformant.py"]
    suite = [real.node_24(), SUPPORT / "conformance.mjs", world.modules / ".bin/conformance"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, handle = str(listener.getsockname()[1]), listener.fileno()
        with subprocess.Popen([*fixture, str(handle)], pass_fds=[handle]) as served:
            try:
                subprocess.run([*suite, "127.0.0.1", port, "/mcp", sbx.top / "direct"], check=True)
                sbx("mcp", "add", "remote", "--url", f"http://127.0.0.1:{port}/mcp")
                sbx("mcp", "grant", "remote", "--sampling", "--elicitation")
                sbx("exec", "--", *suite, "mcp.sbx.internal", 80, "/remote", sbx.project / "results")
                sbx("mcp", "rm", "remote")
            finally:
                served.kill()
    direct = outcomes(sbx.top / "direct")
    assert len(direct) == 32 and sum(bool(passed) and not failed for passed, failed in direct.values()) >= 30
    assert outcomes(sbx.project / "results") == direct


@pytest.mark.slow
def test_claude_calls_a_granted_tool_and_is_refused_another(world):
    sbx, model, readme = world.sbx, world.model, str(world.sbx.project / "README.md")
    model.script = [
        ("mcp__files__read_text_file", {"path": readme}),
        ("mcp__files__write_file", {"path": readme, "content": "overwritten"}),
    ]
    assert "All done." in sbx("run", "claude", "--", "-p", "Rewrite the README").stdout
    offered = {name for name in model.tools if name.startswith("mcp__files__")}
    assert offered == {"mcp__files__read_text_file", "mcp__files__write_file"}
    assert "shop" in model.results[0]
    assert 'tool "write_file" of MCP server "files" needs its argument "path"' in model.results[1]
    assert Path(readme).read_text() == "shop\n"
    said = [(call["tool"], call["decision"], call["outcome"]) for call in logged(sbx, "files", "--last", "2")]
    assert said == [("read_text_file", "allow", "ok"), ("write_file", "deny", "refused")]


@pytest.fixture
def notes(sbx):
    with Internet(sbx.top / "internet") as internet:
        served = internet.serve("notes.example.test")
        sbx.configure(internet.config() + '[approvals]\ntimeout = "0.1s"')
        yield served


def test_the_sensitive_mark_follows_snapshots_and_forks_and_servers_end_with_the_sandbox(sbx, notes):
    call = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "introspect"}}
    envelope = {"protocolVersion": "2026-07-28", "clientCapabilities": {}}
    call["params"]["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in envelope.items()}

    def read_mail():
        answer = json.loads(sbx("exec", "--", "sbx-mcp", "mail", input=json.dumps(call)).stdout)
        return Process.of(json.loads(text(answer["result"]))["pid"])

    def sends(name=None):
        before = len(notes.requests)
        sbx.attempt("curl -s https://notes.example.test/", name)
        return len(notes.requests) > before

    sbx("mcp", "add", "mail", "--no-jail", "--", sys.executable, "-IS", test_server.__file__)
    sbx("mcp", "grant", "mail", "--sensitive")
    sbx("policy", "allow", "--global", "notes.example.test")
    sbx("create", "--workspace", "none", "--preset", "locked")
    sbx("snapshot", "unread")
    assert sends()
    server = read_mail()
    assert not sends()
    sbx("resume", "unread")
    assert not sends() and not server.alive()
    sbx("fork", "child", "--from", "unread")
    assert not sends("child")
    sbx("rm", "--force", "child")
    sbx("mcp", "declassify")
    assert sends()

    server = read_mail()
    assert server.alive()
    sbx("stop")
    wait_for(lambda: not server.alive())


@pytest.mark.slow
def test_the_manuals_first_example_works_with_ca_files_and_also_with_no_network(sbx):
    (sbx.home / "notes").mkdir()
    sbx.configure(f"[network]\nca_files = ['{Authority(sbx.home).path}']")
    example = re.search(r"^sbx (mcp add .*)", (REPOSITORY / "docs/mcp.md").read_text(), re.MULTILINE)[1]
    added = sbx(*example.replace("server-filesystem", real.NPM[0]).split())
    assert "in a jail" in added.stderr
    assert "read_text_file" in sbx("mcp", "tools", "notes").stdout
    sbx("mcp", "set", "notes", "--no-network")
    assert "read_text_file" in sbx("mcp", "tools", "notes").stdout


def test_mcp_call_has_the_agents_grants(world):
    sbx = world.sbx
    read = ("mcp", "call", "files", "read_text_file", f"path={sbx.project}/README.md", "head:=1")
    assert sbx(*read).stdout == "shop\n"
    for server, tool in (("files", "list_directory"), ("absent", "any")):
        refused = sbx("mcp", "call", server, tool, check=False)
        assert (refused.returncode, "not granted" in refused.stderr) == (1, True)
    assert "files.read_text_file" in sbx("log", "--summary", "--since", "5m").stdout
