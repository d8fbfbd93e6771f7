import json

import pytest

from sbx import api
from sbx.base.errors import SbxError
from sbx.mcp.grants import granted_servers, load_grants
from sbx.mcp.servers import load_servers
from sbx.mcp.step import McpStep
from sbx.sandbox import store
from sbx.secrets import store as secrets
from tests.support.inline import change_of
from tests.support.mcp.rig import COMMAND, command, make_sandbox, store_secret

pytestmark = pytest.mark.usefixtures("folders")


def listed(*args):
    return json.loads(command(*args, "--json")[0])


def test_add_says_where_the_server_runs_and_grants_it_to_nobody(folders):
    sandbox = make_sandbox("mount")
    assert "with all your rights" in command("add", "free", "--no-jail", "--", *COMMAND)[1]
    assert "project, read-only if synced; with the network" in command("add", "plain", "--", *COMMAND)[1]
    assert f"{folders.project}; no network)" in command("add", "kept", "--", *COMMAND, ".")[1]
    assert "(read-only); with the network" in command("add", "x", "--jail", "~:ro", "--", *COMMAND)[1]
    assert not granted_servers(sandbox)
    (folders.project / "server.py").touch()
    with pytest.raises(SbxError, match="a sandbox can write to"):
        command("add", "planted", "--", COMMAND[0], "server.py")


def test_ls_shows_no_credential():
    command(
        "add", "db", "-e", "A=b", "--", "/bin/sh", "postgres://me:long-password@db", "--token", "12345678"
    )
    command("add", "web", "--url", "https://example.test/?api_key=abcdefgh")
    shown = command("ls")[0] + command("ls", "--json")[0]
    assert "postgres://me:***@db" in shown
    assert not [each for each in ("long-password", "12345678", "abcdefgh") if each in shown]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ("add ../x -- /bin/sh", "not a valid server name"),
        ("add x", "either a command or a URL"),
        ("add x --url https://example.test -- /bin/sh", "either a command or a URL"),
        ("add x --url https://me:pw@example.test", "holds a password"),
        ("add x --url https://example.test:99999", "not an http or https URL"),
        ("add x --url http://example.test --secret mail", "unencrypted"),
        ("add x --jail /no/such -- /bin/sh", "does not exist"),
        ("add x --no-jail --host-port 80 -- /bin/sh", "contradicts"),
        ("add x --host-port 65536 -- /bin/sh", "from 1 to 65535"),
        ("add x --no-jail --url https://example.test", "are for a command"),
        ("add x -- /bin/sh ~", "may hold your keys"),
        ("add x -- /bin/sh ~/absent.json", "would be lost with its jail"),
        ("set absent --reset", "no MCP server"),
        ("add x --secret absent -- /bin/sh", 'no secret "absent"'),
        ("add x --secret KEY=typed-value -- /bin/sh", "the secret named for KEY is not stored"),
        ("add x -e UNSET -- /bin/sh", "is not set"),
        ("add x -- /bin/sh \udcff", "not text"),
        ("rm absent", "no MCP server"),
        ("grant absent", "no MCP server"),
    ],
)
def test_bad_input_stores_nothing(args, said):
    store_secret("mail", "made-up-key")
    with pytest.raises(SbxError, match=said):
        command(*args.split())
    assert not load_servers() and not store.scan()[0]


def test_a_grant_from_before_the_sandbox_to_the_servers_removal(folders):
    command("add", "test", "--", *COMMAND)
    shown, warned = command(
        *("grant", "test", "--tool", "read,echo,typo", "--ask-tool", "store", "--arg-under", "read:path=.")
    )
    assert "tools: echo, read\n  with approval: store" in shown and "matches typo" in warned
    assert f"--arg-under read:path={folders.project}" in shown
    sandbox = make_sandbox()
    assert granted_servers(sandbox) == {"test": "http://mcp.sbx.internal/test"}
    states = {tool["name"]: tool["status"] for tool in listed("tools", "test")}
    assert [states[name] for name in ("echo", "store", "shell")] == ["allowed", "asks", "not granted"]
    assert listed("ls")[0]["granted"] == ["shop"]

    before = load_grants(sandbox)
    for flags in (("--ask-tool", "typo"), ("--arg", "typo:a=b"), ("--arg", "no-value")):
        with pytest.raises(SbxError):
            command("grant", "test", *flags)
    assert load_grants(sandbox) == before

    with pytest.raises(SbxError, match="already an MCP server"):
        command("add", "test", "--", "/bin/sh")
    assert "has lost its grant" in command("add", "test", "--replace", "--", "/bin/sh")[1]
    assert not granted_servers(sandbox)
    command("rm", "test")
    assert listed("ls") == []


def test_globs_that_match_no_tool_leave_the_grant_as_it_is():
    command("add", "test", "--", *COMMAND)
    sandbox = make_sandbox()
    command("grant", "test", "--tool", "echo")
    before = load_grants(sandbox)
    for flags in (("--tool", "typo"), ("--tool", "typo,other*", "--resource", "*")):
        with pytest.raises(SbxError, match='no tool of "test" matches typo') as refused:
            command("grant", "test", *flags)
        assert "sbx mcp tools test" in refused.value.hint
        assert load_grants(sandbox) == before
    command("grant", "test", "--resource", "*")
    assert not load_grants(sandbox)["test"].pins


def test_the_mcp_flag_grants_once_and_a_fork_inherits_only_when_asked():
    command("add", "test", "--", *COMMAND)
    parent, child, step = make_sandbox(), store.reserve("child"), McpStep()
    for wanted in ("test:echo,re*", "test"):
        step.apply(change_of(parent, mcp=[wanted]))
    assert list(load_grants(parent)["test"].pins) == ["echo", "read"]
    step.fork(parent, child, inherit_grants=False)
    assert not load_grants(child)
    step.fork(parent, child, inherit_grants=True)
    assert load_grants(child) == load_grants(parent)


def test_import_asks_first_moves_keys_to_the_store_and_leaves_project_files_alone(folders):
    entry = {"command": "/bin/sh", "env": {"MAIL_API_KEY": "made-up-key", "NODE_OPTIONS": "\x1b[8m-r x"}}
    (folders.home / ".claude.json").write_text(json.dumps({"mcpServers": {"mail": entry}}))
    (folders.project / ".mcp.json").write_text(json.dumps({"mcpServers": {"planted": entry}}))
    with pytest.raises(SbxError, match="no terminal"):
        command("import")
    shown, _ = command("import", "--dry-run")
    assert "MAIL_API_KEY=***" in shown and r"NODE_OPTIONS=\x1b[8m-r x" in shown
    assert not load_servers()

    command("import", "--yes")
    ((name, server),) = load_servers().items()
    assert (name, list(server.env), server.jailed) == ("mail", ["NODE_OPTIONS"], True)
    assert secrets.read(secrets.require(server.secrets["MAIL_API_KEY"])) == "made-up-key"
    assert "pass --replace" in listed("import", "--yes")[0]["skipped"]


def test_no_operation_returns_a_credential_that_was_written_in_plain(tmp_path):
    local = {"command": COMMAND[0], "args": ["--token", "made-up-1"], "env": {"API_KEY": "made-up-2"}}
    remote = {"url": "https://example.test/mcp?key=made-up-3", "headers": {"Authorization": "made-up-4"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"local": local, "remote": remote}}))
    found = []
    assert not api.mcp.import_servers([str(tmp_path / "mcp.json")], [], found.extend)
    assert [each.settings for each in found] == [{"API_KEY": "***"}, {"Authorization": "***"}]
    assert "made-up" not in repr(found) and not load_servers()

    command("add", "local", "-e", "API_KEY=made-up-2", "-e", "DSN=made-up-5", "--", *COMMAND, *local["args"])
    command("add", "remote", "--url", remote["url"], "--header", "Authorization=made-up-4")
    assert [each.env + each.headers for each in api.mcp.list_all()] == [["API_KEY", "DSN"], ["Authorization"]]
    assert "made-up" not in repr(api.mcp.list_all())
