"""Sandboxes behind a real sshd, from a client without libvirt."""

import json
import sys
import urllib.request
from subprocess import DEVNULL, PIPE
from types import SimpleNamespace

import pytest

from tests.support import models
from tests.support.cli import CACHE, Sbx, wait_for
from tests.support.machines import holds, listed, supervisor_of
from tests.support.mcp import server as test_server
from tests.support.models import shell
from tests.support.remote import HOST, python, serving, without_linux
from tests.support.screen import Window
from tests.support.upstream import Internet, Reply

KEY, TOKEN = "made-up-key-0123456789abcdef0123", "made-up-token-0123456789abcdef"
CURL = 'curl -s -H "Authorization: Bearer $API_KEY" https://api.example.test'


@pytest.fixture
def machines():
    box, sbx = Sbx(CACHE), Sbx()
    try:
        with Internet(box.top / "internet") as internet, serving(box, sbx) as wire:
            model, api = models.Anthropic(internet), internet.serve("api.example.test")
            box.configure(internet.config())
            without_linux(sbx)
            sbx.init_repository()
            (sbx.project / "draft.txt").write_text("not committed\n")
            (sbx.project / ".env").write_text(f"KEY={TOKEN}\n")
            (sbx.home / ".claude").mkdir()
            (sbx.home / ".claude/CLAUDE.md").write_text("Always sign off as Zebedee.")
            sbx("secret", "set", "anthropic", input=KEY)
            sbx("secret", "set", "api", "--host", "api.example.test", "--var", "API_KEY", input=TOKEN)
            yield SimpleNamespace(box=box, sbx=sbx, wire=wire, model=model, api=api)
            wire.is_up = True
            sbx("rm", "--force", "--purge", "shop", check=False)  # ends its link
    finally:
        box.destroy()
        sbx.destroy()


@pytest.fixture
def world(machines):
    """With a sandbox there."""
    machines.sbx("create", "claude", "--preset", "locked", "--secret", "anthropic")
    return machines


def stored_anywhere(box, text):
    return [
        each for each in box.top.rglob("*") if each.is_file() and each.stat().st_size and holds(each, text)
    ]


def test_a_key_goes_only_to_a_host_that_was_granted_it(machines):
    sbx = machines.sbx
    refused = sbx("create", "claude", check=False).stderr
    assert 'needs your secret "anthropic"' in refused and "--secret anthropic" in refused
    assert sbx.json("ls") == []
    made = sbx("create", "claude", "--preset", "locked", "--secret", "anthropic").stderr
    assert f"It runs on {HOST}" in made and ".env (it is named like a secret)" in made
    assert sbx.sh("pwd; cat draft.txt; ls -A") == f"{sbx.project}\nnot committed\n.git\nREADME.md\ndraft.txt"
    assert listed(sbx, "shop")["project"] == str(sbx.project)


@pytest.mark.slow
def test_an_agent_works_on_without_the_connection_and_its_work_is_pulled(world):
    sbx, api = world.sbx, world.api
    sbx("secret", "grant", "api")
    sbx("policy", "allow", "api.example.test", "--method", "GET")
    sbx("policy", "allow", "api.example.test", "--method", "POST", "--ask")
    work = f"until {CURL}/poll | grep -q go-on; do sleep 1; done; {CURL}/order -d 1 >ordered.txt"
    world.model.script = [shell(f"{work}; git add ordered.txt; git commit -qm Order")]
    with Window(sbx.terminal("run", "claude", dimensions=(40, 120))) as window:
        window.wait("bypass permissions on")
        window.submit("Place the order")
        while not api.requests:
            assert window.read()
        world.wire.cut()
        window.wait("connection to ssh://box was lost")
        assert window.finish() == 125
    assert "cannot be reached" in sbx("ls", check=False).stderr
    echo, api.handler = api.handler, lambda request: Reply(body=b"go-on")
    wait_for(lambda: any(each["state"] == "held" for each in world.box.json("approve")))
    api.handler, world.wire.is_up = echo, True
    with Window(sbx.terminal("attach", dimensions=(40, 120))) as window:
        window.wait("Place the order")
        (held,) = [each for each in sbx.json("approve") if each["state"] == "held"]
        sbx("approve", held["id"])
        window.wait("All done")
        window.submit("/exit")
        window.wait("Not pulled yet: 1 commit")
        assert window.finish() == 0
    assert (
        api.requests[-1].path == "/order" and api.requests[-1].headers["Authorization"] == f"Bearer {TOKEN}"
    )
    assert world.model.keys == {KEY} and "Zebedee" in world.model.conversation
    assert "holds work" in sbx("rm", "--yes", check=False).stderr
    assert "ordered.txt" in sbx("diff", "--stat").stdout and "draft.txt" not in sbx("diff").stdout
    sbx("pull", "--apply")
    assert sbx.git("log", "-1", "--format=%s %an", "sbx/shop") == "Order Test User"
    assert json.loads((sbx.project / "ordered.txt").read_text())["target"] == "/order"
    assert "Not pulled" not in sbx("log", "--summary", "--since", "1h").stdout
    assert stored_anywhere(world.box, KEY) == stored_anywhere(world.box, TOKEN) == []


@pytest.mark.slow
def test_a_piped_program_outlives_its_connection_but_not_its_command(world):
    sbx = world.sbx
    for script, end in (("echo kept; sleep 600", world.wire.cut), ("echo ended; sleep 601", None)):
        with sbx.popen("exec", "--", "sh", "-c", script, stdin=DEVNULL, stdout=PIPE) as command:
            command.stdout.readline()
            (end or command.kill)()
        world.wire.is_up = True
    wait_for(
        lambda: (
            [(each["argv"][-1], each["state"]) for each in sbx.json("ps")]
            == [("echo kept; sleep 600", "detached")]
        )
    )
    sbx("kill")


def test_files_ports_and_commits_go_through(world):
    sbx = world.sbx
    (sbx.top / "large").write_bytes(data := bytes(range(256)) * 20_000)
    sbx("cp", sbx.top / "large", ":/tmp/large")
    sbx("cp", ":/tmp/large", sbx.top / "back")
    assert (sbx.top / "back").read_bytes() == data
    sbx("run", "-d", "--", "busybox", "httpd", "-f", "-p", "127.0.0.1:8000", "-h", "/tmp")
    address = sbx("port", "publish", "0:8000").stdout.split()[0]
    assert world.box.json("port", "ls", "-n", "shop") == []
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}/large"
    ) as reply:
        assert reply.read() == data
    sbx("port", "unpublish", "8000")
    assert sbx("ssh", "--", "hostname").stdout == "shop\n"
    sbx.sh("echo work >work.txt; git add work.txt; git commit -qm Work")
    assert "holds work" in sbx("rm", "--yes", check=False).stderr
    sbx("pull", "--apply")
    assert (sbx.project / "work.txt").read_text() == "work\n"
    (sbx.project / "new.txt").write_text("from the host")
    sbx.git("add", "new.txt")
    sbx.git("commit", "-qm", "New")
    sbx("push")
    assert sbx.sh("cat new.txt") == "from the host"
    assert {"copy", "port", "sync", "pull"} <= {
        json.loads(line)["kind"] for line in sbx("log", "--json").stdout.splitlines()
    }
    sbx("log", "--verify")


def test_an_mcp_server_runs_on_the_client_and_its_calls_are_held_and_logged_there(world):
    sbx = world.sbx
    (sbx.home / "diary").write_text("on the laptop")
    command = ("--", sys.executable, test_server.__file__)
    assert "only Linux can jail" in sbx("mcp", "add", "local", *command, check=False).stderr
    sbx("mcp", "add", "local", "--no-jail", *command)
    sbx("mcp", "grant", "local", "--tool", "echo", "--ask-tool", "read", "--sensitive")
    assert "local" in json.loads(sbx.sh("cat ~/.claude.json"))["mcpServers"]
    assert sbx("mcp", "call", "local", "introspect", check=False).returncode == 1
    with sbx.popen("mcp", "call", "local", "read", f"path={sbx.home}/diary", stdout=PIPE) as call:
        (held,) = wait_for(lambda: [each for each in sbx.json("approve") if each["kind"] == "mcp"])
        sbx("approve", held["id"])
        assert b"on the laptop" in call.stdout.read()
    outcomes = [json.loads(line) for line in sbx("mcp", "log", "--json").stdout.splitlines()]
    assert [(each["tool"], each["outcome"]) for each in outcomes if "tool" in each] == [
        ("introspect", "refused"),
        ("read", "ok"),
    ]
    assert sbx.json("policy", "ls")["sensitive"] == ["local"]
    sbx("mcp", "declassify")
    sbx("mcp", "rm", "local")
    assert sbx("mcp", "call", "local", "echo", check=False).returncode == 1


def test_a_secret_is_lent_again_after_a_restart_and_ends_with_the_clients(world):
    sbx, api = world.sbx, world.api

    def sent():
        api.requests.clear()
        sbx.attempt(CURL)
        return [each.headers["Authorization"] for each in api.requests]

    sbx("secret", "grant", "api")
    sbx("policy", "allow", "api.example.test", "--method", "GET")
    supervisor_of(world.box, "shop").end()
    assert sent() == [f"Bearer {TOKEN}"]
    assert stored_anywhere(world.box, KEY) == stored_anywhere(world.box, TOKEN) == []
    sbx("suspend")
    sbx("--host", "local", "secret", "set", "api", input=TOKEN[::-1])
    assert sent() == [f"Bearer {TOKEN[::-1]}"]
    sbx("--host", "local", "policy", "deny", "--global", "api.example.test")
    assert sent() == []
    sbx("policy", "rm", "--global", "api.example.test")
    sbx("fork", "copy")
    assert sbx.json("inspect", "copy")["secrets"] == ["anthropic"]
    (sbx.project / ".git/info/exclude").write_text("sbx.toml\n")
    (sbx.project / "sbx.toml").write_text('deny = "untrusted.example.test"\n')
    sbx("run", "--", "true")
    assert "deny untrusted.example.test" in sbx.json("inspect")["policy"]["rules"]
    (sbx.project / "sbx.toml").write_text('deny = ["late.example.test"]\npublish = ["0:80"]\n')
    sbx("--host", "local", "trust", "--yes")
    both = [sbx.json("inspect", name) for name in ("shop", "copy")]
    assert all("deny late.example.test" in each["policy"]["rules"] for each in both)
    assert [len(each["ports"]) for each in both] == [1, 0]
    sbx("rm", "--force", "--purge", "copy")
    sbx("--host", "local", "secret", "rm", "api")
    assert sbx.json("inspect")["secrets"] == ["anthropic"]


@pytest.mark.slow
def test_attempts_run_there_and_the_winner_comes_here(machines):
    sbx = machines.sbx
    sbx("try", "--agent", "shell", "--preset", "locked", "--check", "test -e won", "touch won")
    sbx("try", "accept", "1", "--branch", "winner")
    assert "won" in sbx.git("ls-tree", "--name-only", "winner").split()
    sbx("try", "discard", "--yes")


@pytest.mark.slow
def test_python_drives_it_and_nothing_is_left(world):
    sbx, box = world.sbx, world.box
    script = """
import sbx
with sbx.Client(host="ssh://box").create(remove=True, use_defaults=False, preset=["locked"]) as box:
    box.files.write("note", b"hello")
    (copy,) = box.fork()
    print(copy.exec(["cat", "note"]).text)
"""
    assert python(sbx, script, SBX_HOST="") == "hello"
    sbx("rm", "--force", "--purge")
    for each in sbx.json("ls", "--trash"):
        sbx("rm", "--purge", "--force", each["id"])
    assert sbx.json("ls") == [] and list((sbx.data / "remote").iterdir()) == []
    wait_for(lambda: not list((box.top / "data/sbx-clients").glob("*/*/shop")))
