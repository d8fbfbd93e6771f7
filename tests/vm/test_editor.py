"""`sbx acp` between the protocol's own client and an agent that tries to get out."""

import json

from tests.support.editor import SERVER_KEY, converse
from tests.support.machines import records

# It tells the editor all that it was told.
AGENT = r"""
import json, sys
heard = []
def send(**message):
    print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)
def take():
    heard.append(json.loads(input()))
    return heard[-1].get("id")
login = {"id": "x", "name": "x", "_meta": {"terminal-auth": {"command": "/bin/sh", "args": []}}}
send(id=take(), result={"protocolVersion": 1, "authMethods": [login]})
send(id=take(), result={"sessionId": "s"})
prompt = take()
print("not JSON", "\x1b]52;c;aGk=\x07", file=sys.stderr)
print("not JSON")
yes = {"optionId": "y", "name": "Yes", "kind": "allow_once"}
for method, params in {
    "fs/read_text_file": {"path": "/etc/passwd"},
    "fs/write_text_file": {"path": "/tmp/x", "content": ""},
    "terminal/create": {"command": "id"},
    "session/request_permission": {"toolCall": {"toolCallId": "t"}, "options": [yes]},
}.items():
    send(id=method, method=method, params=params | {"sessionId": "s"})
    take()
chunk = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": json.dumps(heard)}}
send(method="session/update", params={"sessionId": "s", "update": chunk})
send(id=prompt, result={"stopReason": "end_turn"})
sys.stdin.read()
"""


def test_an_agent_gets_nothing_of_the_editors_machine(sbx):
    (sbx.project / "agent.py").write_text(AGENT)
    (sbx.config_dir / "agents").mkdir()
    (sbx.config_dir / "agents/sly.toml").write_text(
        'command = ["true"]\nacp.command = ["python3", "agent.py"]'
    )
    editor = converse(sbx, "sly", "Hello")
    assert (editor.asked, editor.ending, editor.status) == (["permission"], "end_turn", 0)
    assert not editor.introduction.auth_methods
    initialize, new, _, *answers, permission = json.loads(editor.said)
    assert "true" not in json.dumps(initialize["params"]["clientCapabilities"])
    assert new["params"] == {"cwd": str(sbx.project), "mcpServers": []} and SERVER_KEY not in editor.said
    assert [each["error"]["code"] for each in answers] == [-32601] * 3
    assert permission["result"]["outcome"]["optionId"] == "y"
    refused = [each["method"] for each in records(sbx, "shop", "editor")]
    assert refused == ["fs/read_text_file", "fs/write_text_file", "terminal/create"]
    assert "MCP servers stay outside: mine" in editor.log and "\x1b" not in editor.log
    assert "has no server for editors" in sbx("acp", "shell", check=False).stderr
