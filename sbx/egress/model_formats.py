"""What the keys and tool types mean in the APIs of Anthropic, OpenAI, Google, Bedrock and OpenRouter.

Keys are in lower case and without underscores, since Google takes both file_uri and fileUri.
"""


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


def opaque_keys(parent: str, kind: str) -> frozenset[str]:
    """Of an object of this type that is held by this key."""
    return _OPAQUE_BY_TYPE.get((parent, kind)) or _OPAQUE_BY_PARENT.get(parent) or frozenset()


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
