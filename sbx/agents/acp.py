"""What may pass between an editor and an agent that speak the Agent Client Protocol. No I/O.

The protocol lets an agent have the editor read files, write them and run commands, all on the host. So only
listed methods reach the editor, and each message is written anew: what the editor parses is what was checked.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from sbx.base.errors import SbxError

MAX_MESSAGE = 64 << 20
# A later version may have other ways to reach the host.
_VERSION = 1
_REQUESTS, _NOTIFICATIONS = ("session/request_permission",), ("session/update", "$/cancel_request")
_AGENT_CAPABILITIES = ("loadSession", "promptCapabilities", "sessionCapabilities")
# They would hand the guest the editor's own keys, or a way to its MCP servers.
_NOT_SENT = ("providers/", "mcp/", "authenticate")
_CHUNKS = ("agent_message_chunk", "agent_thought_chunk", "user_message_chunk")
_NOT_FOUND, _PARSE_ERROR = -32601, -32700
_PATHS = ("path", "cwd", "additionalDirectories")
# A tool's own data, which the protocol gives no meaning.
_RAW = ("rawInput", "rawOutput")

Message = dict[str, Any]


class _PathMap:
    def __init__(self, folders: Iterable[tuple[str, str]]) -> None:
        """Each folder's path on the sender's side, and on the receiver's."""
        self._folders = sorted(folders, key=lambda each: -len(each[0]))

    def find(self, path: str) -> str | None:
        """None if the other side has no such folder."""
        given = PurePosixPath(path)
        for here, there in self._folders:
            if given.is_relative_to(here):
                return path if here == there else str(there / given.relative_to(here))
        return None

    def translated(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {key: each if key in _RAW else self.translated(each, key) for key, each in value.items()}
        if isinstance(value, list):
            return [self.translated(each, key) for each in value]
        if isinstance(value, str) and key in _PATHS:
            return self.find(value) or value
        if isinstance(value, str) and key == "uri" and value.startswith("file:///"):
            parts = urlsplit(value)
            path = unquote(parts.path)
            if (found := self.find(path) or path) != path:
                return parts._replace(path=quote(found, errors="surrogatepass")).geturl()
        return value


# An image in an agent's text would make the editor load a URL, past every rule.
# A space goes into whatever could open an image: `! [alt](url)`, `< img src=url>`. Code gets it too, since
# editors differ on where code ends. An escape would show there as noise, and an invisible character would
# spoil what the user copies. No result ends in half an opening, so an editor may join them in any order.

# Editors may strip these, and so join what they part.
_CONTROL = r"\x00-\x08\x0b-\x1f\x7f-\x9f"
# A tag loads nothing without a value. After a line break, `>` could be a quote's and not the tag's end.
_PLAIN = rf"[A-Za-z][^=<>\n{_CONTROL}]{{0,80}}"
_OPENING = re.compile(
    rf"!(?=[\[{_CONTROL}]|\Z)|<(?=(?i:style|script)\b|[{_CONTROL}]|\Z|(?!{_PLAIN}>)[A-Za-z])"
)
_UNDECIDED = re.compile(rf"[!<]{{0,8}}(!|<({_PLAIN})?)\Z")


def _defused(value: Any) -> Any:
    """Any JSON value, since editors show titles, plans, errors and a tool's raw output as Markdown too."""
    if isinstance(value, str):
        return _OPENING.sub(r"\g<0> ", value)
    if isinstance(value, list):
        return [_defused(each) for each in value]
    if isinstance(value, dict):
        dropped = "uri" if value.get("type") == "image" else None
        return {_defused(key): _defused(each) for key, each in value.items() if key != dropped}
    return value


def _split_undecided(text: str) -> tuple[str, str]:
    """The second part is the end that only the next chunk can show to be harmless, as the `!` of `!=`."""
    found = _UNDECIDED.search(text, max(0, len(text) - 100))
    return (text[: found.start()], found[0]) if found else (text, "")


class Passed(NamedTuple):
    """Lines to send."""

    to_agent: bytes = b""
    to_editor: bytes = b""
    # The method, if the agent was refused one. The names of the editor's MCP servers that were left out.
    refused: str | None = None
    servers: tuple[str, ...] = ()


def _line(message: Message) -> bytes:
    return json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n"


def _error(ident: object, code: int, text: str) -> bytes:
    return _line({"id": ident, "error": {"code": code, "message": text}})


def _without_extensions(pairs: list[tuple[str, Any]]) -> Message:
    """Editors give `_meta` meanings of their own, such as a command to run for a login."""
    return {key: value for key, value in pairs if key != "_meta"}


def _parse(line: bytes) -> Message | None:
    try:
        message = json.loads(line, object_pairs_hook=_without_extensions, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message, dict) and isinstance(message.get("id"), int | str | None) else None


def _table(value: object) -> Message:
    return value if isinstance(value, dict) else {}


def _only(table: object, *keys: str) -> Message:
    return {key: value for key, value in _table(table).items() if key in keys}


def _shown(message: Message) -> bytes:
    """The line for the editor. A diff is no Markdown, and must stay exact."""
    safe = _defused(message) | _only(message, "id")
    for key in ("update", "toolCall"):
        blocks = _table(_table(message.get("params")).get(key)).get("content")
        for at, block in enumerate(blocks if isinstance(blocks, list) else ()):
            if _table(block).get("type") == "diff":
                safe["params"][key]["content"][at] |= _only(block, "oldText", "newText")
    return _line(safe)


def _streamed_text(message: Message) -> str | None:
    update = _table(_table(message.get("params")).get("update"))
    is_chunk = "id" not in message and update.get("sessionUpdate") in _CHUNKS
    text = _table(update.get("content")).get("text")
    return text if is_chunk and isinstance(text, str) else None


def _with_text(chunk: Message, text: str) -> Message:
    update = chunk["params"]["update"]
    update = update | {"content": update["content"] | {"text": text}}
    return chunk | {"params": chunk["params"] | {"update": update}}


class Filter:
    """One thread may call each of its two methods."""

    def __init__(self, project: str, workspace: str, mounts: Sequence[tuple[str, str]] = ()) -> None:
        """The project's path on the host, and in the guest. The same for each further folder."""
        self._workspace = workspace
        self._to_guest = _PathMap([*mounts, (project, workspace)])
        self._to_host = _PathMap((guest, host) for host, guest in (*mounts, (project, workspace)))
        # The method of each request that the agent has yet to answer.
        self._asked: dict[int | str | None, str] = {}
        # The last chunk without its text, and the end of that text if it has yet to be sent.
        self._stream: Message = {}
        self._held = ""

    def from_editor(self, line: bytes) -> Passed:
        if (message := _parse(line)) is None:
            return Passed(to_editor=_error(None, _PARSE_ERROR, "sbx takes one JSON-RPC message on each line"))
        if "method" not in message:
            return Passed(_line(message))
        method, params, servers = str(message["method"]), _table(message.get("params")), tuple[str, ...]()
        if method.startswith(_NOT_SENT):
            why = f"sbx does not pass on {method}: give keys with `sbx secret`, and servers with `sbx mcp`"
            return Passed(to_editor=_error(message["id"], _NOT_FOUND, why) if "id" in message else b"")
        if method == "initialize":
            nothing = {"fs": {"readTextFile": False, "writeTextFile": False}, "terminal": False}
            message["params"] = _only(params, "clientInfo") | {
                "protocolVersion": _VERSION,
                "clientCapabilities": nothing,
            }
        if isinstance(listed := params.get("mcpServers"), list):
            # Their settings hold the user's keys. The agent has the sandbox's servers, through the gateway.
            params["mcpServers"], servers = [], tuple(str(_table(each).get("name")) for each in listed)
        try:
            if params and method != "initialize":
                message["params"] = self._for_guest(params)
        except RecursionError:
            return Passed(to_editor=_error(message.get("id"), _PARSE_ERROR, "it is nested too deeply"))
        if "id" in message:
            self._asked[message["id"]] = method
        return Passed(_line(message), servers=servers)

    def _for_guest(self, params: Message) -> Message:
        """An agent refuses to start in, or with, a folder that it does not have."""
        found: Message = self._to_guest.translated(params)
        if isinstance(cwd := params.get("cwd"), str):
            found["cwd"] = self._to_guest.find(cwd) or self._workspace
        if isinstance(others := params.get("additionalDirectories"), list):
            found["additionalDirectories"] = list(filter(None, map(self._to_guest.find, map(str, others))))
        return found

    def _for_editor(self, message: Message) -> Passed:
        text = _streamed_text(message)
        stream = {} if text is None else _with_text(message, "")
        held, earlier, rest = self._held, b"", ""
        try:
            if held and stream != self._stream:
                held, earlier = "", _shown(_with_text(self._stream, held))
            if text is not None:
                text, rest = _split_undecided(held + text)
                message = _with_text(message, text)
            lines = earlier + _shown(self._to_host.translated(message))
        except RecursionError:
            return Passed()
        self._stream, self._held = stream, rest
        return Passed(to_editor=lines)

    def from_agent(self, line: bytes) -> Passed:
        if (message := _parse(line)) is None:
            return Passed()
        if "method" in message:
            if (method := message["method"]) in (_REQUESTS if "id" in message else _NOTIFICATIONS):
                return self._for_editor(_only(message, "id", "method", "params"))
            why = "the editor is outside the sandbox; use your own tools"
            answer = _error(message["id"], _NOT_FOUND, why) if "id" in message else b""
            return Passed(answer, refused=str(method)[:100])
        if (asked := self._asked.pop(message.get("id"), None)) is None:
            return Passed()
        if "error" in message:
            # Its `data` can list ways to log in, too.
            error = _only(message["error"], "code", "message")
            return self._for_editor({"id": message.get("id"), "error": error})
        result = _initialize_result(message.get("result")) if asked == "initialize" else message.get("result")
        return self._for_editor({"id": message.get("id"), "result": result})


def _initialize_result(result: object) -> Message:
    """A way to log in can be a command for the editor to run, so none is offered."""
    capabilities = _only(_table(result).get("agentCapabilities"), *_AGENT_CAPABILITIES)
    return _only(result, "agentInfo") | {
        "protocolVersion": _VERSION,
        "agentCapabilities": capabilities,
        "authMethods": [],
    }


def whole_lines(buffer: bytearray, data: bytes, sender: str) -> list[bytes]:
    """The lines that `data` completes. The rest stays in `buffer`."""
    buffer += data
    if len(buffer) > MAX_MESSAGE:
        raise SbxError(f"the {sender} sent a message of over {MAX_MESSAGE >> 20}M", "send less at a time")
    if b"\n" not in data:
        return []
    *lines, buffer[:] = bytes(buffer).split(b"\n")
    return [line for line in lines if line.strip()]
