"""Finds everything that a request to a model asks its provider to contact. No I/O.

One walk serves every API, since gateways translate between them. A server may ignore a key in an odd
spelling, or obey it. So what adds a destination is found in any spelling, and what limits one counts only in
the API's own.
"""

import functools
import re
from typing import Any, Literal, NamedTuple

from sbx.base.text import one_line
from sbx.http.messages import MalformedError

# What the keys and tool types mean in the APIs of Anthropic, OpenAI, Google, Bedrock and OpenRouter.
# Keys are in lower case and without underscores, since Google takes both file_uri and fileUri.


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The value is a URL, unless it is inline data or the provider's own id.
URL_ENDINGS = ("url", "urls", "uri", "uris", "uriprefix", "endpoint", "apibase", "webhook", "refid")
# The value is mostly inline data or an id, but some providers take a URL there.
MEDIA_KEYS = _words(
    "audio data document file filedata fileid href image images inputreference link mask source src video"
)
# Prose, which may well be just a URL. Under any key that is not listed, a lone URL is a destination.
TEXT_KEYS = _words(
    "citedtext code command content context description documents error filename input instructions logs "
    "message name output pattern prompt q queries query reason reasoning reasoningcontent reasoningtext "
    "refusal result stderr stdout stop stopsequences summary system systeminstruction text thinking title "
    "transcript userprompt redirecturi"
)
# Below these keys the provider does more than read.
METHODS = dict.fromkeys(
    _words(
        "apibase baseurl callbackurl externalapi mcpservers mcpserverurl serverurl tokenendpoint webhook "
        "webhookconfig webhookurl"
    ),
    "POST",
) | dict.fromkeys(
    _words("gcsdestination outputdataconfig outputgcsuri outputuri outputuriprefix storageuri"), "PUT"
)

# Schemas and records, which no provider fetches from. So is every key with "metadata" in it.
OPAQUE_KEYS = _words(
    "annotations arguments citations classifiercontext inputexamples inputschema jsonschema outputschema "
    "parametersjsonschema responsejsonschema responseschema schema searchresult toolchoice"
)
# These are opaque only in one place: `input` is a tool's arguments there, and elsewhere the whole prompt.
_OPAQUE_BY_PARENT = {
    "content": _words("json"),
    "function": _words("parameters"),
    "functioncall": _words("args"),
    "functiondeclarations": _words("parameters response"),
    "functionresponse": _words("response"),
    "functions": _words("parameters"),
    "toolcall": _words("args"),
    "toolresponse": _words("response"),
    "tooluse": _words("input"),
}
# By the key that holds an object, and its type.
_OPAQUE_BY_TYPE = {
    ("content", "browser_state"): _words("statechanges tabs"),
    ("content", "mcp_tool_use"): _words("input"),
    ("content", "search_result"): _words("source"),
    ("content", "server_tool_use"): _words("input"),
    ("content", "tool_use"): _words("input"),
    ("content", "web_fetch_result"): _words("url"),
    ("content", "web_search_result"): _words("url"),
    ("input", "apply_patch_call"): _words("operation"),
    ("input", "code_interpreter_call"): _words("outputs"),
    ("input", "computer_call"): _words("action actions"),
    ("input", "file_search_call"): _words("results"),
    ("input", "local_shell_call"): _words("action"),
    ("input", "mcp_list_tools"): _words("tools"),
    ("input", "shell_call"): _words("action"),
    ("input", "web_search_call"): _words("action results"),
    ("source", "text"): _words("data"),
    ("tools", "function"): _words("parameters"),
    ("tools", "tool_search"): _words("parameters"),
}

TOOL_KEYS = ("tools", "definition")
MCP_TOOLS = ("mcp", "mcp_server")
# Types without their dates. These run in the client, search, or run at the provider without a network.
HARMLESS_TOOLS = _words(
    "apply_patch bash browser_toolset computer computer_toolset computer_use computer_use_preview custom "
    "function local_shell memory memory_toolset namespace text_editor wait "
    "file_search google_maps google_search tool_search tool_search_tool_bm25 tool_search_tool_regex "
    "web_search web_search_preview openrouter:tool_search openrouter:web_search "
    "advisor clock code_execution image_generation mcp_toolset programmatic_tool_calling "
    "openrouter:datetime openrouter:image_generation"
)
HARMLESS_TOOL_KEYS = _words(
    "cachepoint codeexecution computeruse enterprisewebsearch exaaisearch filesearch functiondeclarations "
    "googlemaps googlesearch googlesearchretrieval mcpservers parallelaisearch retrieval toolspec"
)
# Tuples, since what is looked up in them may be a list.
HARMLESS_SYSTEM_TOOLS = ("nova_code_interpreter", "nova_grounding")
HARMLESS_PLUGINS = (
    "auto-router",
    "context-compression",
    "file-parser",
    "moderation",
    "response-healing",
    "web",
)

NETWORK_KEYS = ("network", "networking", "networkpolicy")
# The model picks the URL, or the request refers to tools or requests that the provider has stored.
UNLIMITED_KEYS = _words("connectorid inputdataconfig inputfileid sdp tunnelid urlcontext")
# By the key of the object that holds them. The request itself has none.
UNLIMITED_PLACES = frozenset(
    [("", key) for key in _words("agent agentid environment environmentid preset")]
    + [("inputconfig", key) for key in _words("bigquerysource filename gcssource")]
)


MAX_FETCHES = 1000
_MAX_DEPTH = 64
_MAX_KEY = 256

_VERSION = re.compile(r"_\d{4}_?\d\d_?\d\d$")
# URL parsers skip blanks before a scheme, and tabs and line ends within it.
_SCHEME = re.compile(r"[\s\x00-\x20\ufeff]*+(?:[a-z][a-z0-9+.\t\n\r-]*+:|[/\\]{2}[\w-]*+\.)", re.IGNORECASE)
_ONLY_A_URL = re.compile(r"\s*+(?:https?|wss?|s3|gs)://\S++\s*+", re.IGNORECASE)
# Inline data, or a name that the provider gave out. Without a dot, a colon or a number it is no public host.
_NOT_REMOTE = re.compile(
    r"(?i:data:)|\Z|(?!(?i:localhost))(?:[A-Za-z]|/v1/|/9j/)[\w+/=-]*+\Z"
    r"|https://generativelanguage\.googleapis\.com/v1\w*/files/[\w-]+\Z",
    re.ASCII,
)


class Fetch(NamedTuple):
    # A "domain" includes its subdomains. For "anywhere", `place` says what cannot be limited.
    kind: Literal["url", "domain", "anywhere"]
    place: str
    method: str = "GET"  # empty for any, and for any protocol


@functools.lru_cache(maxsize=1024)
def _fold(key: str) -> str:
    return key.lower().replace("_", "").replace("-", "")


def _folded(node: dict[str, Any]) -> dict[str, Any]:
    if not all(len(key) <= _MAX_KEY and key.isascii() for key in node):
        raise MalformedError("its JSON has a key that no model's API has")
    fields = {_fold(key): value for key, value in node.items()}
    if len(fields) < len(node) or ("type" in fields and "type" not in node):
        raise MalformedError("its JSON repeats a key, or misspells one")
    return fields


def _type_of(node: Any) -> str | None:
    """Empty if it has none, and None if it is no object or its type is no string."""
    kind = (node.get("type") or "") if isinstance(node, dict) else None
    return kind if isinstance(kind, str) else None


class Finder:
    """Collects the fetches of one request. It raises MalformedError for what it cannot read."""

    def __init__(self) -> None:
        self.found: dict[Fetch, None] = {}

    def read(self, request: dict[str, Any]) -> None:
        self._walk(request, "", "GET", 0)

    def read_field(self, name: str, value: Any) -> None:
        """A form or a query spells nested keys as a.b or a[0][b]."""
        keys = [each for each in re.split(r"[.\[\]]", name[:_MAX_KEY]) if each and not each.isdigit()]
        if len(name) > _MAX_KEY:
            raise MalformedError("it has a parameter that no model's API has")
        if len(keys) > 1 and _fold(keys[0]) in TOOL_KEYS:
            return self._anywhere("a tool that is spread over several parameters")
        for key in reversed(keys):
            value = {key: value}
        return self._walk(value, "", "GET", 0)

    def _add(self, fetch: Fetch) -> None:
        self.found[fetch] = None
        if len(self.found) > MAX_FETCHES:
            raise MalformedError(f"it names over {MAX_FETCHES} places to fetch", 413)

    def _anywhere(self, what: str, name: object = None) -> None:
        shown = one_line(name, 60) if isinstance(name, str) else "?"
        self._add(Fetch("anywhere", what if name is None else f'{what} "{shown}"', ""))

    def _walk(self, value: Any, key: str, method: str, depth: int) -> None:
        """`key` is the folded key that holds the value. Google reads a lone value as a list of one."""
        if depth > _MAX_DEPTH:
            raise MalformedError("its JSON is nested too deeply")
        if isinstance(value, str):
            self._string(value, key, method)
        elif isinstance(value, list):
            for each in value:
                self._walk(each, key, method, depth + 1)
        elif isinstance(value, dict):
            self._object(value, key, method, depth)

    def _string(self, text: str, key: str, method: str) -> None:
        if key in TEXT_KEYS:
            return
        if key in ("tools", "mcpservers", "plugins"):
            self._anywhere("the tool", text)
        elif key.endswith(URL_ENDINGS):
            # A gateway may know an MCP server by a plain name.
            if method == "POST" or not _NOT_REMOTE.match(text):
                self._add(Fetch("url", text, method))
        else:
            is_url = _SCHEME.match(text) if key in MEDIA_KEYS else _ONLY_A_URL.fullmatch(text)
            if is_url and not _NOT_REMOTE.match(text):
                self._add(Fetch("url", text, method))

    def _object(self, node: dict[str, Any], parent: str, method: str, depth: int) -> None:
        fields, kind = _folded(node), _type_of(node)
        if parent in TOOL_KEYS:
            self._tool(node, fields)
            method = "POST" if kind in MCP_TOOLS else method
        elif parent == "mcpservers":
            self._mcp_server(fields)
        elif parent == "plugins":
            self._plugin(node)
        opaque = _OPAQUE_BY_TYPE.get((parent, kind or "")) or _OPAQUE_BY_PARENT.get(parent) or frozenset()
        for key, value in fields.items():
            if value is None or key in opaque or key in OPAQUE_KEYS or "metadata" in key:
                continue
            if key in NETWORK_KEYS:
                self._network(value)
            elif key in UNLIMITED_KEYS or (parent, key) in UNLIMITED_PLACES:
                self._anywhere("the field", next(each for each in node if _fold(each) == key))
            elif key == "prompt" and parent in ("", "response", "session") and isinstance(value, dict):
                self._anywhere("a stored prompt")
            else:
                self._walk(value, key, METHODS.get(key, method), depth + 1)

    def _tool(self, node: dict[str, Any], fields: dict[str, Any]) -> None:
        given = _type_of(node)
        kind = given and _VERSION.sub("", given)
        if kind == "":
            self._untyped_tool(node)
        elif kind in ("web_fetch", "openrouter:web_fetch"):
            holder = node if kind == "web_fetch" else node.get("parameters")
            self._domains(holder, "GET", f"the tool {given} without allowed_domains")
        elif kind in MCP_TOOLS:
            self._mcp_server(fields)
        elif kind in ("code_interpreter", "shell"):
            # A new container has no network unless its request gives it one.
            for place in (fields.get("container"), fields.get("environment")):
                if place is not None and _type_of(place) not in ("auto", "container_auto", "local"):
                    self._anywhere(f"the tool {kind} in an existing container")
        elif kind not in HARMLESS_TOOLS:
            self._anywhere("the tool", node["type"])

    def _untyped_tool(self, node: dict[str, Any]) -> None:
        """Anthropic's client tools have a name. Google and Bedrock name the kind of tool by a key."""
        if isinstance(node.get("name"), str):
            return
        for key, value in node.items():
            if _fold(key) == "systemtool":
                if not (isinstance(value, dict) and value.get("name") in HARMLESS_SYSTEM_TOOLS):
                    self._anywhere("the tool", key)
            elif value is not None and _fold(key) not in HARMLESS_TOOL_KEYS:
                self._anywhere("the tool", key)

    def _mcp_server(self, fields: dict[str, Any]) -> None:
        """The walk finds its URL."""
        transport = fields.get("streamablehttptransport")
        url = transport.get("url") if isinstance(transport, dict) else None
        if not isinstance(url or fields.get("serverurl") or fields.get("url"), str):
            self._anywhere("an MCP server without a URL")

    def _plugin(self, node: dict[str, Any]) -> None:
        name = node.get("id") or "?"
        if name == "web-fetch":
            self._domains(node, "GET", "the plugin web-fetch without allowed_domains")
        elif name not in HARMLESS_PLUGINS:
            self._anywhere("the plugin", name)

    def _network(self, policy: Any) -> None:
        if _type_of(policy) == "allowlist":
            self._domains(policy, "", "a code tool with network and without allowed_domains")
        elif _type_of(policy) != "disabled":
            self._anywhere("a code tool with network")

    def _domains(self, holder: Any, method: str, otherwise: str) -> None:
        domains = holder.get("allowed_domains") if isinstance(holder, dict) else None
        # An empty list may mean that there is no limit.
        if not (domains and isinstance(domains, list) and all(isinstance(each, str) for each in domains)):
            return self._anywhere(otherwise)
        for each in domains:
            self._add(Fetch("domain", each, method))
        return None
