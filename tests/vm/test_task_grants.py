"""A running task obeys what is granted to its project and revoked for it."""

import contextlib
import json
import sys
from pathlib import Path

import pytest

from sbx import api
from sbx.policy import store as rules
from sbx.sandbox import store
from sbx.secrets import grants
from tests.support.cli import CACHE, Sbx, using, wait_for
from tests.support.remote import serving
from tests.support.upstream import Internet

pytestmark = pytest.mark.slow

KEY = "made-up-key-5b1f7c93e2a04d68"
API = "api.example.test"
TASK = "shop-login"
# It needs no package, and so runs in the default jail.
READER = """
import json, sys
tool = {"name": "read", "inputSchema": {"type": "object"}}
for line in sys.stdin:
    asked = json.loads(line)
    answers = {
        "initialize": lambda: {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "reader", "version": "1"},
        },
        "tools/list": lambda: {"tools": [tool]},
        "tools/call": lambda: {"content": [{"type": "text", "text": open(sys.argv[1]).read()}]},
    }
    if "id" in asked:
        known = answers.get(asked["method"])
        said = {"result": known()} if known else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **said}), flush=True)
"""


@pytest.fixture(scope="module")
def server(module_sbx):
    with Internet(module_sbx.top / "internet") as internet:
        made = internet.serve(API)
        module_sbx.configure(f'cpus = 1\nmemory = "1G"\n{internet.config()}')
        yield made


@pytest.fixture(scope="module")
def box(module_sbx, server):
    """The project's own sandbox is stopped, and the task runs."""
    sbx = module_sbx
    sbx.init_repository()
    sbx("secret", "set", "key", "--host", API, input=KEY)
    sbx("create", "--preset", "locked", "--allow", API, "--secret", "key")
    sbx("stop")
    sbx("task", "new", "login", "--agent", "shell")
    return sbx


def sent(box, server, flags=""):
    """The credential that the server got, or None if no request came."""
    before = len(server.requests)
    box.attempt(f'curl -sS {flags} -H "Authorization: Bearer $KEY" https://{API}/', TASK)
    return server.requests[-1].headers["Authorization"] if len(server.requests) > before else None


def test_rules_and_secrets_reach_it_and_end_there(box, server):
    assert sent(box, server) == f"Bearer {KEY}"
    placeholder = box.sh("echo $KEY", TASK)
    box("secret", "revoke", "key")
    assert KEY not in (sent(box, server, f'-H "Authorization: Bearer {placeholder}"') or "")
    box("secret", "grant", "key")
    assert sent(box, server) == f"Bearer {KEY}"
    box("policy", "rm", API)
    assert sent(box, server) is None
    box("policy", "allow", API)
    trail = box("log", "-n", TASK, "--json").stdout
    assert '"lost"' in trail and '"gained"' in trail and "secret key" in trail


def test_a_revocation_holds_though_its_command_died(box, server):
    with using(box):
        grants.revoke(store.require(None), "key")
    wait_for(lambda: not box.sh("echo $KEY", TASK))
    box("secret", "grant", "key")


def test_a_suspended_task_wakes_without_what_was_revoked(box, server):
    box("suspend", TASK)
    box("secret", "revoke", "key")
    assert box.sh("echo $KEY", TASK) == ""
    box("secret", "grant", "key")


def test_the_projects_sensitive_mark_holds_for_it(box):
    def marked():
        return "mail" in box("log", "-n", TASK, "--json").stdout

    with using(box):
        rules.mark_sensitive(store.require(None), ["mail"])
    wait_for(marked)
    box("mcp", "declassify")
    assert not json.loads(box("inspect", TASK, "--json").stdout)["policy"]["sensitive"]


def test_a_jailed_server_sees_its_worktree(box):
    (script := box.top / "tools/reader.py").parent.mkdir()
    script.write_text(READER)
    box("mcp", "add", "reader", "--", Path(sys.executable).resolve(), script, "./README.md")
    box("mcp", "grant", "reader")
    box.sh("echo of-the-task >README.md", TASK)
    assert "of-the-task" in box("mcp", "call", "-n", TASK, "reader", "read").stdout
    box("mcp", "set", "reader", "--jail", ".")
    assert "must not reach" in box("mcp", "call", "-n", TASK, "reader", "read", check=False).stderr
    box("mcp", "set", "reader", "--reset")
    box("mcp", "revoke", "reader")
    assert box("mcp", "call", "-n", TASK, "reader", "read", check=False).returncode


def test_once_cut_off_it_only_reads_and_then_not_even_that(box, server):
    with using(box):
        api.lifecycle.cut_off(TASK, network=True)
    assert box.sh(f"echo $KEY; curl -sS -o /dev/null -w %{{http_code}} https://{API}/", TASK) == "200"
    assert sent(box, server, "-d change") is None
    with using(box):
        api.lifecycle.cut_off(TASK)
    assert sent(box, server) is None


def test_over_ssh_it_has_the_projects_rules_and_loses_a_lent_secret(sbx):
    far = Sbx(CACHE)
    with contextlib.ExitStack() as stack:
        stack.callback(far.destroy)
        internet = stack.enter_context(Internet(sbx.top / "internet"))
        server = internet.serve(API)
        stack.enter_context(serving(far, sbx))
        far.configure(internet.config())
        sbx.configure('cpus = 1\nmemory = "1G"\n')
        sbx.init_repository()
        sbx("secret", "set", "key", "--host", API, input=KEY)
        sbx("--host", "local", "policy", "preset", "locked")
        sbx("--host", "local", "policy", "allow", API)
        sbx("task", "new", "login", "--agent", "shell", "--secret", "key")
        assert sent(sbx, server) == f"Bearer {KEY}"
        sbx("--host", "local", "secret", "revoke", "key")
        assert sbx.sh("echo $KEY", TASK) == ""
        assert sbx.sh(f"curl -s -o /dev/null -w %{{http_code}} https://{API}/", TASK) == "200"
        sbx("--host", "local", "policy", "deny", API)
        with using(far):
            assert f"deny {API}" in map(str, rules.load(store.require(TASK)).rules)
        assert sent(sbx, server) is None
        sbx("task", "rm", "login", "--force")
