"""One connection to an MCP server, in either version of the protocol.

The legacy protocol has a handshake, and the server sends notifications at any time. The modern one puts its
version in every request, and sends notifications only in response to `subscriptions/listen`. The SDK's own
client refuses a result that strays from the schema, so only its dispatcher is used.

Callers always see a request, then any notifications and questions (requests from the server), then a result.
All data from the server is scrubbed of secrets before it leaves this module.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio
import mcp_types as types
import msgspec
from mcp import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.client.oauth import OAuthError
from mcp.shared import inbound
from mcp.shared.dispatcher import CallOptions
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, LATEST_MODERN_VERSION

from sbx.base.errors import SbxError
from sbx.base.ratelimit import TokenBucket
from sbx.base.text import one_line
from sbx.config.settings import Settings
from sbx.mcp import oauth, reach
from sbx.mcp.grants import Offer
from sbx.mcp.launch import Launch
from sbx.mcp.transports import HttpTransport, PeerError, StdioTransport
from sbx.secrets.scrub import Scrubber
from sbx.version import __version__

Json = dict[str, Any]

_CLIENT = {"name": "sbx", "version": __version__}
_LIST_CHANGES = {"toolsListChanged": True, "promptsListChanged": True, "resourcesListChanged": True}
_LISTEN_TIMEOUT = 2
_BURST, _LINES_PER_SECOND = 10_000, 1000
_MAX_PAGES = 10_000
_MAX_ROUNDS = 10
_MAX_QUESTIONS = 8
_PING_TIMEOUT = 5
_MAX_ERROR = 16 * 1024

# For each listing: its key in the result, and the key that names an entry.
LISTINGS = {
    "tools/list": ("tools", "name"),
    "prompts/list": ("prompts", "name"),
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
}


class ServerError(MCPError):
    """The server itself failed. An error that it returns is a plain MCPError."""


class CallerHooks(NamedTuple):
    """Callbacks to the client that made a request."""

    notify: Callable[[str, Json], None]
    ask: Callable[[str, Json], Awaitable[Json]]
    can_answer: Callable[[str], bool]
    wants_progress: bool


def size_of(value: Any) -> int:
    return len(msgspec.json.encode(value))


def scrubbed(value: Any, scrubber: Scrubber) -> Any:
    encoded = msgspec.json.encode(value)
    # Encoding changes the look of a secret that holds a quote or a backslash.
    suspect = b'\\"' in encoded or b"\\\\" in encoded or scrubber.finds(encoded)
    return _masked(value, scrubber) if suspect else value


def _masked(value: Any, scrubber: Scrubber) -> Any:
    if isinstance(value, dict):
        return {scrubber.scrub_text(key): _masked(item, scrubber) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, scrubber) for item in value]
    if isinstance(value, str) or scrubber.finds(msgspec.json.encode(value)):
        return scrubber.scrub_text(str(value))
    return value


@dataclass(eq=False, repr=False)
class Upstream:
    _name: str
    _launch: Launch
    _settings: Settings
    _scrubber: Scrubber
    # The methods that the server may call.
    _questions: frozenset[str]
    # Receives the notifications that belong to no call.
    _forward_notification: Callable[[str, Json], None] = lambda method, params: None

    def __post_init__(self) -> None:
        self._limits = self._settings.mcp
        launch, limit = self._launch, self._limits.max_result
        for value in launch.credentials():
            self._scrubber.add(value)
        self._transport = (
            HttpTransport(self._name, launch, limit, self._settings.network, self._scrubber)
            if launch.server.url
            else StdioTransport(launch, limit, self._count_line)
        )
        self._callers: dict[int, CallerHooks] = {}
        self._numbers = itertools.count(1)
        self._asking = 0
        self._line_rate = TokenBucket(_BURST, _LINES_PER_SECOND)
        self._close_reason: str | None = None
        # Roots are never offered: they are guest paths, and a file server would treat them as host paths.
        self._offered: Json = {method.partition("/")[0]: {} for method in self._questions}
        self._version: str | None = None
        self._server_info: Json = {}
        self._listener: asyncio.Task[None] | None = None
        self._listening = asyncio.Event()
        self._tools: dict[str, Json] = {}
        # How often the server has announced other tools, and how often it had when they were listed.
        self._changes, self._changes_listed = 0, -1
        self._connected = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: launch.close())

    @property
    def alive(self) -> bool:
        return self._close_reason is None and not self.task.done()

    @property
    def end_reason(self) -> str:
        reason = self._close_reason or self._transport.failure or "closed the connection"
        return self._scrubber.scrub_text(reason)

    def close(self, why: str) -> None:
        """`why` completes "the server ..." for the calls under way. Await `task` for its exit."""
        if self.alive:
            self._close_reason = why
            self.task.cancel()

    async def _run(self) -> None:
        try:
            async with self._transport.connect() as (reader, writer), anyio.create_task_group() as group:
                self._dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(reader, writer)
                await group.start(self._dispatcher.run, self._on_request, _ignore, self._on_notification)
                self._connected.set_result(None)
        except OSError as error:
            self._close_reason = f"could not be started: {error}"
        except Exception as error:
            self._close_reason = f"failed: {type(error).__name__}"
        finally:
            if self._listener:
                self._listener.cancel()

    async def handshake(self) -> None:
        """Wait until the server can be used. If it cannot, it is closed."""
        try:
            async with asyncio.timeout(self._limits.start_timeout):
                await asyncio.wait((self._connected, self.task), return_when=asyncio.FIRST_COMPLETED)
                if self.alive:
                    await self._negotiate()
                    return
        except TimeoutError:
            self.close(f"did not answer within {self._limits.start_timeout:g} s of its start")
        except ConnectionClosedError:
            pass
        except OAuthError as error:
            self.close(oauth.explain(self._name, error))
        except (MCPError, PeerError) as error:
            self.close(f"refused the handshake: {error}")
        except BaseException:
            self.close("was stopped")
            raise
        raise await self._wait_for_exit()

    @property
    def modern(self) -> bool:
        return self._version == LATEST_MODERN_VERSION

    @property
    def capabilities(self) -> Json:
        data = self._server_info.get("capabilities")
        entries = data.items() if isinstance(data, dict) else ()
        return {key: value for key, value in entries if isinstance(value, dict)}

    async def _negotiate(self) -> None:
        """Try the legacy handshake first: some legacy servers exit or hang on an unknown method."""
        hello = {
            "protocolVersion": LATEST_HANDSHAKE_VERSION,
            "capabilities": self._offered,
            "clientInfo": _CLIENT,
        }
        try:
            self._server_info = await self._dispatcher.send_raw_request(
                "initialize", hello, {"cancel_on_abandon": False}
            )
        except ConnectionClosedError:
            raise
        except MCPError as refusal:
            self._version = LATEST_MODERN_VERSION
            try:
                self._server_info = await self._send("server/discover", {})
            except MCPError:
                raise refusal from None
            await self.listen(())
            return
        self._version = str(self._server_info.get("protocolVersion"))
        if self._version not in HANDSHAKE_PROTOCOL_VERSIONS:
            raise PeerError(f"it speaks the unknown protocol version {self._version[:40]}")
        await self._dispatcher.notify("notifications/initialized", None, self._options("", {}))

    async def _send(self, method: str, params: Json) -> Json:
        if self.modern:
            envelope = {
                types.PROTOCOL_VERSION_META_KEY: self._version,
                types.CLIENT_INFO_META_KEY: _CLIENT,
                types.CLIENT_CAPABILITIES_META_KEY: self._offered,
                types.LOG_LEVEL_META_KEY: "debug",
            }
            params = params | {"_meta": params.get("_meta", {}) | envelope}
        return await self._dispatcher.send_raw_request(method, params, self._options(method, params))

    def _options(self, method: str, params: Json) -> CallOptions:
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: str(self._version)}
        if self.modern:
            headers[inbound.MCP_METHOD_HEADER] = method
            if key := inbound.NAME_BEARING_METHODS.get(method):
                headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(params[key])
            tool = self._tools.get(params["name"], {}) if method == "tools/call" else {}
            schema = tool.get("inputSchema")
            if schema and inbound.find_invalid_x_mcp_header(schema) is None:
                mirrored = inbound.x_mcp_header_map(schema)
                headers |= inbound.mcp_param_headers(mirrored, params.get("arguments") or {})
        return {"headers": headers}

    async def listen(self, uris: Collection[str]) -> None:
        """Subscribe to a modern server's list changes, and to changes of these resources."""
        if self._listener:
            self._listener.cancel()
        self._listening.clear()
        self._listener = asyncio.create_task(self._listen(sorted(uris)))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._listening.wait(), _LISTEN_TIMEOUT)

    async def _listen(self, uris: list[str]) -> None:
        wanted = _LIST_CHANGES | {"resourceSubscriptions": uris}
        with contextlib.suppress(MCPError):
            while True:
                await self._send("subscriptions/listen", {"notifications": wanted})
                await asyncio.sleep(_LISTEN_TIMEOUT)
        self._listening.set()

    @property
    def instructions(self) -> str | None:
        data = self._server_info.get("instructions")
        return self._scrubber.scrub_text(data) if isinstance(data, str) else None

    def _failure(self, what: str, code: int = types.INTERNAL_ERROR) -> ServerError:
        words = self._scrubber.scrub_text(self._transport.diagnostics)[-400:]
        message = f'MCP server "{self._name}" {one_line(self._scrubber.scrub_text(what), 400)}'
        if words:
            message += f"; its last words: {one_line(' '.join(words.split()))}"
        if (jail := self._launch.jail) and not self.alive and not self.end_reason.startswith("was "):
            message += f" ({reach.advice_after_exit(self._name, jail)})"
        return ServerError(code, message)

    async def _wait_for_exit(self) -> ServerError:
        await asyncio.wait([self.task], timeout=2)
        self.close(self.end_reason)
        await asyncio.wait([self.task])
        return self._failure(self.end_reason)

    async def request(self, method: str, params: Json, hooks: CallerHooks | None = None) -> Json:
        number = next(self._numbers)
        if hooks:
            self._callers[number] = hooks
            if hooks.wants_progress:
                params = params | {"_meta": {"progressToken": number}}
        try:
            async with asyncio.timeout(self._limits.call_timeout):
                if self._launch.before_request:
                    await self._launch.before_request()
                result: Json = scrubbed(await self._rounds(method, params), self._scrubber)
                content = result.get("content") if result.get("isError") else None
                if isinstance(content, list) and (note := self._advice(str(content))):
                    content.append({"type": "text", "text": note})
                return result
        except TimeoutError:
            late = f"did not answer within {self._limits.call_timeout:g} s"
            await self._close_if_hung(late)
            raise self._failure(late, types.REQUEST_TIMEOUT) from None
        except ConnectionClosedError:
            raise await self._wait_for_exit() from None
        except (PeerError, SbxError) as error:
            raise self._failure(str(error)) from None
        except OAuthError as error:
            raise self._failure(oauth.explain(self._name, error)) from None
        except SessionNotFoundError:
            self.close("ended the session")
            raise
        except MCPError as error:
            message, data = scrubbed([error.message, error.data], self._scrubber)
            note = self._advice(message)
            raise MCPError(error.code, f"{message} ({note})" if note else message, data) from None
        finally:
            self._callers.pop(number, None)

    def _advice(self, error: str) -> str | None:
        jail = self._launch.jail
        return reach.advice_after_error(self._name, jail, error[:_MAX_ERROR]) if jail else None

    async def _rounds(self, method: str, params: Json) -> Json:
        """A modern server asks for input by returning `input_required`, and is then called again with it."""
        again: Json = {}
        for _ in range(_MAX_ROUNDS):
            self._line_rate.refund()  # a response that was asked for is not flooding
            result = await self._send(method, params | again)
            if result.pop("resultType", "complete") != "input_required":
                return result
            again = {"requestState": result["requestState"]} if "requestState" in result else {}
            asked = result.get("inputRequests")
            if asked and isinstance(asked, dict):
                again["inputResponses"] = {key: await self._answer(each) for key, each in asked.items()}
            else:
                await asyncio.sleep(0.2)
        raise PeerError(f"still wanted input after {_MAX_ROUNDS} rounds")

    async def _answer(self, request: Any) -> Json:
        match request:
            case {"method": str(method)}:
                return await self._on_request(None, method, request.get("params"))
        raise PeerError("asked for input in a form that MCP does not have")

    async def _close_if_hung(self, why: str) -> None:
        try:
            async with asyncio.timeout(min(_PING_TIMEOUT, self._limits.call_timeout)):
                with contextlib.suppress(MCPError, OAuthError):
                    await self._send("server/discover" if self.modern else "ping", {})
        except TimeoutError:
            self.close(why)

    async def listing(self, method: str) -> dict[str, Json]:
        """The entries of all pages, by name or URI. A guest's cursor is never forwarded."""
        key, identity = LISTINGS[method]
        found: dict[str, Json] = {}
        params: Json = {}
        size, pages, cursors = 0, 0, set[str]()
        while method.partition("/")[0] in self.capabilities:
            try:
                page = await self.request(method, params)
            except MCPError as error:
                if params.get("cursor") == "" and error.code == types.INVALID_PARAMS:
                    break
                raise
            size += size_of(page)
            if size > self._limits.max_result or not isinstance(page.get(key), list):
                raise self._failure(f"answered {method} with too much, or with no list")
            known = len(found)
            for entry in page[key]:
                if isinstance(entry, dict) and isinstance(entry.get(identity), str):
                    found[entry[identity]] = entry
            cursor = page.get("nextCursor")
            # An empty cursor is a valid one. Some servers end with it, and then refuse it or begin again.
            if not isinstance(cursor, str) or (params.get("cursor") == "" and len(found) == known):
                break
            if (cursor in cursors and len(found) == known) or (pages := pages + 1) == _MAX_PAGES:
                raise self._failure(
                    f"answered {method} with pages that repeat, or over {_MAX_PAGES:,} of them"
                )
            cursors.add(cursor)
            params = {"cursor": cursor}
        return found

    async def tools(self, *, fresh: bool = False) -> dict[str, Json]:
        """Unless they must be `fresh`, they are listed again only once the server has announced a change."""
        changes = self._changes
        if fresh or changes != self._changes_listed:
            found = await self.listing("tools/list")
            self._tools = {name: tool for name, tool in found.items() if self._launch.server.offers(name)}
            self._changes_listed = changes
        return self._tools

    def _count_line(self) -> None:
        if not self._line_rate.take(time.monotonic()):
            self.close("flooded its output")

    def _on_notification(self, method: str, params: Mapping[str, Any] | None) -> bool:
        """Synchronous, so that a progress notification is never delivered after its result."""
        if self._launch.server.url:
            self._count_line()
        data: Json = {key: value for key, value in (params or {}).items() if key != "_meta"}
        data = scrubbed(data, self._scrubber)
        if method == "notifications/progress":
            token = data.get("progressToken")
            if isinstance(token, int) and (hooks := self._callers.get(token)):
                hooks.notify(method, data)
        elif method == "notifications/message" and self._callers:
            # stdio does not say which call a log message belongs to. All callers are in the same sandbox.
            next(reversed(self._callers.values())).notify(method, data)
        elif method == "notifications/subscriptions/acknowledged":
            self._listening.set()
        else:
            if method == "notifications/tools/list_changed":
                self._changes += 1
            self._forward_notification(method, data)
        return True

    async def _on_request(self, _: object, method: str, params: Mapping[str, Any] | None) -> Json:
        if method == "ping":
            return {}
        if method not in self._questions:
            raise MCPError(
                types.METHOD_NOT_FOUND, f"sbx does not let this server make the request {method[:80]}"
            )
        hooks = next((each for each in reversed(self._callers.values()) if each.can_answer(method)), None)
        if hooks is None or self._asking >= _MAX_QUESTIONS or not isinstance(params, dict):
            raise MCPError(types.INVALID_REQUEST, f"no client in the sandbox can answer {method} now")
        self._asking += 1
        try:
            return await hooks.ask(method, scrubbed(params, self._scrubber))
        finally:
            self._asking -= 1


async def _ignore(*_: object) -> None:
    pass


async def fetch_offer(name: str, launch: Launch, settings: Settings, questions: frozenset[str]) -> Offer:
    upstream = Upstream(name, launch, settings, Scrubber(), questions)
    try:
        await upstream.handshake()
        return Offer(await upstream.tools(), upstream.instructions)
    finally:
        upstream.close("was stopped")
        await asyncio.wait([upstream.task])


def read_offer(name: str, launch: Launch, settings: Settings, questions: frozenset[str]) -> Offer:
    """Start the server, list its tools and end it. Some offer more to a client that takes `questions`."""
    try:
        return asyncio.run(fetch_offer(name, launch, settings, questions))
    except MCPError as error:
        hint = f"`sbx mcp ls` shows how it is started; `sbx mcp add --replace {name} ...` changes that"
        if f"`sbx mcp login {name}" in error.message:
            hint = "then run this again"
        raise SbxError(error.message, hint) from None
