import json
import re

import pytest
from markdown_it import MarkdownIt

from sbx.agents import acp
from sbx.base.errors import SbxError


@pytest.fixture
def between():
    return acp.Filter("/home/me/shop", "/old/shop")


def line(**message):
    return json.dumps(message).encode()


@pytest.mark.parametrize(
    "sent",
    [
        line(id=1, method="elicitation/create"),
        line(id=1, method="_zed/open"),
        line(id=1, method="session/update"),
        line(id=None, method="terminal/create"),
        line(id=1, method=["session/request_permission"]),
        line(method="fs/write_text_file"),
        b'{"id": 1, "method": "session/request_permission", "method": "terminal/create"}',
        b"[" + line(id=1, method="terminal/create") + b"]",
        line(id=[1], result={}),
        line(id=5, result={}),
        b"[" * 100_000,
        b"\xff",
    ],
    ids=lambda sent: repr(sent[:50]),
)
def test_nothing_unlisted_reaches_the_editor(between, sent):
    assert between.from_agent(sent).to_editor == b""


def test_the_editor_parses_what_was_checked(between):
    sent = b'{"method": "terminal/create", "method": "session/update", "Method": "x", '
    sent += b'"params": {"a": "\xe2\x80\xa8", "_meta": 1}}'
    expected = b'{"jsonrpc": "2.0", "method": "session/update", "params": {"a": "\\u2028"}}\n'
    assert between.from_agent(sent).to_editor == expected


def test_a_later_protocol_and_its_capabilities_are_not_offered(between):
    asked = {
        "protocolVersion": 2,
        "capabilities": {"terminal": {}},
        "clientCapabilities": {"auth": {"terminal": True}},
    }
    passed = between.from_editor(line(id=0, method="initialize", params=asked)).to_agent
    assert (
        json.loads(passed)["params"]["protocolVersion"] == 1 and b"true" not in passed and b"{}" not in passed
    )
    offered = {
        "agentCapabilities": {"loadSession": True, "mcpCapabilities": {"acp": True}},
        "authMethods": [{}],
    }
    answer = json.loads(between.from_agent(line(id=0, result=offered)).to_editor)["result"]
    assert answer == {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}, "authMethods": []}
    assert between.from_agent(line(id=0, result=offered)).to_editor == b""


def test_an_error_offers_no_login(between):
    between.from_editor(line(id="a", method="session/new", params={}))
    error = {"code": -32000, "message": "Log in", "data": {"authMethods": [{"type": "terminal"}]}}
    assert b"terminal" not in between.from_agent(line(id="a", error=error)).to_editor


@pytest.mark.parametrize("method", ["providers/set", "authenticate", "mcp/message"])
def test_the_editors_keys_stay_with_it(between, method):
    passed = between.from_editor(line(id=1, method=method, params={"key": "real"}))
    assert passed.to_agent == b"" and b"sbx secret" in passed.to_editor


@pytest.mark.parametrize(
    ("cwd", "expected"),
    [("/home/me/shop/web", "/old/shop/web"), ("/home/me/shop2", "/old/shop"), ("/", "/old/shop")],
)
def test_a_session_starts_in_the_workspace(between, cwd, expected):
    params = {"cwd": cwd, "mcpServers": [{"name": "mine", "headers": ["real"]}]}
    passed = between.from_editor(line(id=1, method="session/load", params=params))
    assert json.loads(passed.to_agent)["params"] == {"cwd": expected, "mcpServers": []}


def test_paths_are_translated_both_ways():
    between = acp.Filter("/home/me/my shop", "/old/shop", [("/home/me/my shop/data", "/data")])
    link = {"type": "resource_link", "uri": "file:///home/me/my%20shop/caf%C3%A9.py#L1:2"}
    text = {"type": "text", "text": "/home/me/my shop/a"}
    params = {"prompt": [link, text], "additionalDirectories": ["/home/me/my shop/data", "/elsewhere"]}
    sent = json.loads(between.from_editor(line(id=1, method="session/prompt", params=params)).to_agent)
    assert sent["params"] == {
        "prompt": [link | {"uri": "file:///old/shop/caf%C3%A9.py#L1:2"}, text],
        "additionalDirectories": ["/data"],
    }

    def update(top, data):
        diff = {"type": "diff", "path": f"{top}/a", "newText": "/old/shop"}
        places = [{"path": f"{data}/b"}, {"path": "/old/shop2"}]
        return {"update": {"content": [diff], "locations": places, "rawInput": {"path": "/old/shop/a"}}}

    shown = between.from_agent(line(method="session/update", params=update("/old/shop", "/data"))).to_editor
    assert json.loads(shown)["params"] == update("/home/me/my shop", "/home/me/my shop/data")
    listed = between.from_agent(line(id=1, result={"sessions": [{"cwd": "/old/shop"}]})).to_editor
    assert json.loads(listed)["result"] == {"sessions": [{"cwd": "/home/me/my shop"}]}


def test_lines_may_come_in_pieces_up_to_a_limit():
    buffer = bytearray()
    assert [acp.whole_lines(buffer, each, "agent") for each in (b"a", b"b\r\n\nc", b"\n")] == [
        [],
        [b"ab\r"],
        [b"c"],
    ]
    with pytest.raises(SbxError, match="over 64M"):
        acp.whole_lines(buffer, bytes(acp.MAX_MESSAGE + 1), "agent")


def update(kind, **fields):
    return line(
        method="session/update", params={"sessionId": "s", "update": {"sessionUpdate": kind} | fields}
    )


def chunk(text, kind="agent_message_chunk"):
    return update(kind, content={"type": "text", "text": text})


def streamed(between, *sent):
    """The agent's message as an editor has it at the end of the turn."""
    between.from_editor(line(id=1, method="session/prompt"))
    passed = b"".join(between.from_agent(each).to_editor for each in (*sent, line(id=1, result={})))
    updates = [json.loads(each)["params"]["update"] for each in passed.splitlines()[:-1]]
    return "".join(each["content"]["text"] for each in updates if "message" in each["sessionUpdate"])


def loads_something(text):
    return bool(re.search(r"<(img|style|td|video)", MarkdownIt().render(text), re.IGNORECASE))


@pytest.mark.parametrize(
    "text",
    [
        "![a](//x.test/1)",
        "[a]: //x.test/1\n\n!![a]",
        "\\\\![a](//x.test/1)",
        "<IMG SRC=//x.test/1>",
        "> <img\n> src=//x.test/1>",
        '<img alt=">" src=//x.test/1>',
        f"<video{' ' * 90}poster=//x.test/1>",
        "<td background=//x.test/1>",
        "<style>@import '//x.test/1'</style>",
        "<div>\n```\n<img src=//x.test/1>\n```",
    ],
)
def test_no_image_is_loaded_however_the_text_is_cut(between, text):
    assert loads_something(text)
    assert not loads_something(streamed(between, *map(chunk, text)))
    for at in range(len(text)):
        for other in ([], [chunk("")], [chunk("hm", "agent_thought_chunk")]):
            shown = streamed(between, chunk(text[:at]), *other, chunk(text[at:]))
            assert not loads_something(shown) and shown.replace(" ", "") == text.replace(" ", "")


def test_streamed_code_stays_readable(between):
    code = "```\n#include <stdio.h>\nif (a != b && !!c) x <<= 1; Map<K, List> m; <b>[a](b)</b>\n```"
    assert streamed(between, *map(chunk, code)) == code
    assert streamed(between, chunk("vec![1]. Done!")) == "vec! [1]. Done! "


def test_only_a_diff_keeps_an_image_link(between):
    link = "![a](//x.test/1)"
    diff = {"type": "diff", "path": "/README.md", "oldText": link, "newText": link * 2}
    image = {"type": "image", "data": "AA==", "mimeType": "image/png"}
    blocks = [image | {"uri": "//x.test/2"}, {"type": "text", "text": link}]
    call = {"title": link, "rawOutput": diff, "content": [diff, *({"content": each} for each in blocks)]}
    asking = line(id="a!", method="session/request_permission", params={"toolCall": call})
    for sent, key in ((update("tool_call", **call), "update"), (asking, "toolCall")):
        passed = between.from_agent(sent).to_editor
        content = json.loads(passed)["params"][key]["content"]
        assert content[:2] == [diff, {"content": image}] and passed.count(b"![") == 3
    assert json.loads(passed)["id"] == "a!"
    between.from_editor(line(id=1, method="session/prompt"))
    assert b"! [a]" in between.from_agent(line(id=1, error={"message": link})).to_editor


def test_what_is_too_deep_to_defuse_is_dropped(between):
    sent = b'{"method": "session/update", "params": ' + b"[" * 700 + b'"![a](b)"' + b"]" * 700 + b"}"
    assert b"![" not in between.from_agent(sent).to_editor
