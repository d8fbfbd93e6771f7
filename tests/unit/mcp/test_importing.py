"""Settings files as people write them."""

import json

import pytest

from sbx.base.errors import SbxError
from sbx.mcp import importing
from sbx.mcp.importing import read_file

VSCODE = """\
// Servers for this project
{
  "inputs": [{"id": "key", "type": "promptString"}],
  "servers": {
    "My Files": {
      "type": "stdio", /* local */
      "command": "/bin/sh",
      "args": ["${workspaceFolder}/docs", "https://example.test//a,]", 8080, "$KEPT",],
      "env": {"TOKEN": "${env:TOKEN}", "DEBUG": true, "UNSET": null, "AT": "${NOWHERE:-here}"},
      "envFile": "${workspaceFolder}/.env",
    },
    "web": {"type": "http", "url": "https://mcp.example.test/sse", "headers": {"X-Team": "shop"}},
    "asks": {"command": "/bin/sh", "env": {"KEY": "${input:key}"}},
  },
}
"""
CODEX = """\
model = "any"

[mcp_servers.local]
command = "/bin/sh"
args = ["-c", "true"]
env_vars = ["TOKEN", "NOWHERE"]
startup_timeout_sec = 20

[mcp_servers.web]
url = "https://mcp.example.test/mcp"
bearer_token_env_var = "TOKEN"

[mcp_servers.off]
command = "/bin/sh"
enabled = false
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "from-the-host")

    def read(content, name="mcp.json"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return {each.name: each for each in read_file(path, tmp_path)}

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_vscode(read, tmp_path, encoding):
    (tmp_path / ".env").write_text("# mine\nexport A='x y' # z\nB=1 # one\r\nC=\n")
    found = read(VSCODE.replace("\n", "\r\n").encode(encoding))
    files = found["My-Files"]
    assert files.server.command[1:] == [f"{tmp_path}/docs", "https://example.test//a,]", "8080", "$KEPT"]
    from_file = {"A": "x y", "B": "1", "C": ""}
    assert files.server.env == from_file | {"TOKEN": "from-the-host", "DEBUG": "true", "AT": "here"}
    assert files.reads == [f"{tmp_path}/.env", "$TOKEN"]
    assert (found["web"].server.sse, found["web"].server.headers) == (False, {"X-Team": "shop"})
    assert "only the editor can fill in ${input:key}" in found["asks"].problem


def test_codex(read):
    found = read(CODEX, "config.toml")
    assert found["local"].server.env == {"TOKEN": "from-the-host"}
    assert found["web"].server.headers == {"Authorization": "Bearer from-the-host"}
    assert found["off"].problem == "it is disabled in that file"


def test_claude_has_servers_for_each_project(read, tmp_path):
    def servers(name):
        return {"mcpServers": {name: {"command": "/bin/sh"}}}

    projects = {str(tmp_path): servers("ours"), "/elsewhere": servers("theirs")}
    assert list(read(servers("everywhere") | {"projects": projects})) == ["ours", "everywhere"]


def test_gemini_and_cursor(read):
    servers = {
        "line": {"command": "/bin/sh -c 'echo hi'", "env": {"KEY": "$TOKEN"}, "trust": True},
        "new": {"httpUrl": "https://mcp.example.test/mcp"},
        "old": {"url": "https://mcp.example.test/sse"},
    }
    found = read({"mcpServers": servers}, ".gemini/settings.json")
    assert found["line"].server.command == ["/bin/sh", "-c", "echo hi"]
    assert found["line"].server.env == {"KEY": "from-the-host"}
    assert [found[name].server.sse for name in ("new", "old")] == [False, True]


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({}, "neither a command nor a URL"),
        ("text", "Expected `object`"),
        ({"command": "no-such-program"}, "not an installed program"),
        ({"command": " "}, "command is empty"),
        ({"command": "/bin/sh 'open"}, "No closing quotation"),
        ({"command": "/bin/sh", "args": [{}]}, "args"),
        ({"command": "/bin/sh", "args": ["\0"]}, "NUL"),
        ({"command": "/bin/sh", "args": ["\ud800"]}, "not text"),
        ({"command": "/bin/sh", "env": {"A": "${NOWHERE}"}}, "NOWHERE, which is not set"),
        ({"command": "/bin/sh", "envFile": "absent"}, "No such file"),
        ({"url": "file:///etc/passwd"}, "not an http or https URL"),
        ({"url": "http://example.test", "headers": {"Authorization": "x"}}, "unencrypted"),
        ({"url": "https://example.test", "headers": {"A": "b\r\nC: d"}}, "not valid"),
    ],
)
def test_a_bad_entry_is_skipped_with_its_reason(read, entry, problem):
    found = read({"mcpServers": {"bad": entry, "good": {"command": "/bin/sh"}}})
    assert problem in found["bad"].problem
    assert found["bad"].server is None and found["good"].server


def test_a_broken_file_is_reported_with_its_line(read):
    with pytest.raises(SbxError, match="line 3 column"):
        read('{ /* one\ntwo */\n  "servers" {}}')
    assert read("") == read("[]") == read({"mcpServers": None}) == {}


def test_an_env_file_is_read_as_dotenv_reads_it(read, tmp_path):
    text = '\ufeffPEM="one\r\nINSIDE=two"\r\nE= # comment\r\nQ="a \\"b\\""\r\nmy.key=1\r\nexport X=\'$y\'\r\n'
    (path := tmp_path / "env").write_bytes(text.encode())
    entry = {"mcpServers": {"it": {"command": "/bin/sh", "envFile": str(path)}}}
    assert read(entry)["it"].server.env == {
        "PEM": "one\nINSIDE=two",
        "E": "",
        "Q": 'a "b"',
        "my.key": "1",
        "X": "$y",
    }
    path.write_text('A=1\nB="unclosed-secret\n')
    assert "line 2 of its envFile" in (problem := read(entry)["it"].problem) and "unclosed" not in problem
    path.write_text("A=" + "x" * (1 << 20))
    assert "larger than 1M" in read(entry)["it"].problem


def test_what_would_take_long_to_parse_is_refused_or_left_as_it_is(read, tmp_path):
    (tmp_path / "env").write_text("A=a" + " " * 500_000 + "b")
    servers = {
        "env": {"command": "/bin/sh", "envFile": "env"},
        "open": {"command": "/bin/sh", "env": {"A": "${A:-" * 20_000}},
    }
    found = read({"mcpServers": servers})
    assert "more than 1,000 blanks" in found["env"].problem
    assert found["open"].server.env == servers["open"]["env"]
    with pytest.raises(SbxError, match="more than 100 digits"):
        read(f"[{'9' * 9000}]")


def test_a_plugins_manifest_leads_to_its_other_files(read, tmp_path):
    for name, label in ((".mcp.json", "one"), ("config/servers.json", "two")):
        read({label: {"command": "/bin/sh", "args": ["${CLAUDE_PLUGIN_ROOT}/run"]}}, name)
    manifest = {"author": {"url": "https://example.test"}, "mcpServers": "./config/servers.json"}
    found = read(manifest, ".claude-plugin/plugin.json")
    assert {name: each.server.command[1] for name, each in found.items()} == dict.fromkeys(
        ("one", "two"), f"{tmp_path}/run"
    )


def test_a_long_string_is_read_and_a_larger_or_deeper_file_is_refused(read):
    long = '"history": "' + "x" * (20 << 20) + '"'
    assert list(read("{// why\n" + long + ', "mcpServers": {"it": {"command": "/bin/sh"},}}')) == ["it"]
    with pytest.raises(SbxError, match="larger than 32M"):
        read(" " * (65 << 20))
    with pytest.raises(SbxError, match="nested more than 64"):
        read("// why\n" + "[" * 100_000)


def test_a_users_restrictions_are_carried_over_or_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM", "shop")
    codex = tmp_path / "config.toml"
    codex.write_text("""[mcp_servers.a]
command = "true"
enabled_tools = ["read", "write"]
disabled_tools = ["write"]
env_vars = [{ name = "TEAM" }, { name = "FAR", source = "remote" }]
default_tools_approval_mode = "prompt"
[mcp_servers.b]
url = "https://mcp.example.test/mcp"
disabled_tools = 5
""")
    a, b = importing.read_file(codex, tmp_path)
    assert [a.server.offers(each) for each in ("read", "write", "other")] == [True, False, False]
    assert a.server.env == {"TEAM": "shop"}
    assert all(word in " ".join(a.notes) for word in ("FAR", "default_tools_approval_mode"))
    assert b.server is None and "disabled_tools" in b.problem

    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / ".claude"))
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text('{"permissions": {"deny": ["mcp__a__drop_*", "mcp__b"]}}')
    entry = {"url": "https://mcp.example.test/mcp", "excludeTools": ["wipe"]}
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {"a": entry, "b": entry}}))
    a, b = importing.read_file(tmp_path / ".mcp.json", tmp_path)
    assert a.server.hidden_tools == ["wipe", "drop_*"] and "sbx mcp login a" in a.notes[-1]
    assert b.problem == "it is disabled in that file"
