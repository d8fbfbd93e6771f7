"""Connections to MCP servers, in either version of the protocol: a sandbox's, and those of commands.

Callers always see a request, then any notifications and questions (requests from the server), then a result.
All data from the server is scrubbed of secrets before it leaves this module.
"""

import asyncio
import contextlib
import itertools
import logging
import threading
import time
import webbrowser
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Protocol

import anyio
import mcp_types as types
from mcp import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.client import oauth as sdk
from mcp.client.oauth import OAuthError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from msgspec.structs import replace

from sbx.base import events
from sbx.base.errors import SbxError, explain
from sbx.base.ratelimit import TokenBucket
from sbx.base.text import one_line
from sbx.base.values import Duration
from sbx.config.settings import Settings
from sbx.mcp import oauth, reach
from sbx.mcp.grants import Offer
from sbx.mcp.launch import Launch
from sbx.mcp.protocol import Json, PeerError, ProtocolClient, digest, scrubbed
from sbx.mcp.servers import ServerConfig
from sbx.mcp.transports import HttpTransport, StdioTransport
from sbx.secrets.scrub import Scrubber

# These libraries would log guest and server data without any limit, and URLs that contain keys.
for _library in ("mcp", "httpx2", "httpcore2", "sse_starlette"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)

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


class Upstream:
    def __init__(
        self,
        name: str,
        launch: Launch,
        settings: Settings,
        scrubber: Scrubber,
        questions: frozenset[str],
        on_notification: Callable[[str, Json], None] = lambda method, params: None,
    ) -> None:
        """`questions` are the methods that the server may call.

        `on_notification` receives the notifications that belong to no call.
        """
        self._name = name
        self._launch = launch
        self._limits = limits = settings.mcp
        self._scrubber = scrubber
        self._questions = questions
        self._forward_notification = on_notification
        for value in launch.credentials():
            scrubber.add(value)
        self._transport = (
            HttpTransport(name, launch, limits.max_result, settings.network, scrubber)
            if launch.server.url
            else StdioTransport(launch, limits.max_result, self._count_line)
        )
        self._callers: dict[int, CallerHooks] = {}
        self._numbers = itertools.count(1)
        self._asking = 0
        self._line_rate = TokenBucket(_BURST, _LINES_PER_SECOND)
        self._close_reason: str | None = None
        self.protocol = ProtocolClient(questions)
        self._connected = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: launch.close())

    @property
    def alive(self) -> bool:
        return self._close_reason is None and not self.task.done()

    @property
    def end_reason(self) -> str:
        return self._scrubber.scrub_text(self._close_reason or self._transport.end_reason())

    def close(self, why: str) -> None:
        """`why` completes "the server ..." for the calls under way. Await `task` for its exit."""
        if self.alive:
            self._close_reason = why
            self.task.cancel()

    async def _run(self) -> None:
        try:
            async with self._transport.connect() as (reader, writer), anyio.create_task_group() as group:
                dispatcher: JSONRPCDispatcher[Any] = JSONRPCDispatcher(reader, writer)
                await group.start(dispatcher.run, self._on_request, _ignore, self._on_notification)
                self.protocol.dispatcher = dispatcher
                self._connected.set_result(None)
        except OSError as error:
            self._close_reason = f"could not be started: {error}"
        except Exception as error:
            self._close_reason = f"failed: {type(error).__name__}"
        finally:
            self.protocol.stop_listening()

    async def handshake(self) -> None:
        """Wait until the server can be used. If it cannot, it is closed."""
        try:
            async with asyncio.timeout(self._limits.start_timeout):
                await asyncio.wait((self._connected, self.task), return_when=asyncio.FIRST_COMPLETED)
                if self.alive:
                    await self.protocol.negotiate()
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
    def instructions(self) -> str | None:
        data = self.protocol.server_info.get("instructions")
        return self._scrubber.scrub_text(data) if isinstance(data, str) else None

    def _failure(self, what: str, code: int = types.INTERNAL_ERROR) -> ServerError:
        words = self._scrubber.scrub_text(self._transport.diagnostics())[-400:]
        message = f'MCP server "{self._name}" {one_line(self._scrubber.scrub_text(what), 400)}'
        if words:
            message += f"; its last words: {one_line(' '.join(words.split()))}"
        if (jail := self._launch.jail) and not self.alive and not self.end_reason.startswith("was "):
            message += f" ({reach.advice_after_exit(self._name, jail)})"
        return ServerError(code, message)

    async def _wait_for_exit(self) -> ServerError:
        await asyncio.wait([self.task], timeout=2)
        self.close(self._transport.end_reason())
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
            result = await self.protocol.send(method, params | again)
            if result.pop("resultType", "complete") != "input_required":
                return result
            again = {"requestState": result["requestState"]} if "requestState" in result else {}
            match result.get("inputRequests"):
                case dict(asked) if asked:
                    again["inputResponses"] = {
                        key: await self._answer_embedded(each) for key, each in asked.items()
                    }
                case _:
                    await asyncio.sleep(0.2)
        raise PeerError(f"still wanted input after {_MAX_ROUNDS} rounds")

    async def _answer_embedded(self, request: Any) -> Json:
        match request:
            case {"method": str(method)}:
                return await self._on_request(None, method, request.get("params"))
        raise PeerError("asked for input in a form that MCP does not have")

    async def _close_if_hung(self, why: str) -> None:
        try:
            async with asyncio.timeout(min(_PING_TIMEOUT, self._limits.call_timeout)):
                with contextlib.suppress(MCPError, OAuthError):
                    await self.protocol.send("server/discover" if self.protocol.modern else "ping", {})
        except TimeoutError:
            self.close(why)

    async def listing(self, method: str) -> dict[str, Json]:
        """The entries of all pages, by name or URI. A guest's cursor is never forwarded."""
        key, identity = LISTINGS[method]
        found: dict[str, Json] = {}
        params: Json = {}
        size, pages, cursors = 0, 0, set[str]()
        while method.partition("/")[0] in self.protocol.capabilities:
            try:
                page = await self.request(method, params)
            except MCPError as error:
                if params.get("cursor") == "" and error.code == types.INVALID_PARAMS:
                    break
                raise
            size += digest(page)[1]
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
        if method == "tools/list":
            found = {name: tool for name, tool in found.items() if self._launch.server.offers(name)}
            self.protocol.tools = found
        return found

    def _count_line(self) -> None:
        if not self._line_rate.take(time.monotonic()):
            self.close("flooded its output")

    def _on_notification(self, method: str, params: Mapping[str, Any] | None) -> bool:
        """Synchronous, so that a progress notification is never delivered after its result."""
        if self._launch.server.url:
            self._count_line()
        data: Json = scrubbed(
            {key: value for key, value in (params or {}).items() if key != "_meta"}, self._scrubber
        )
        if method == "notifications/progress":
            token = data.get("progressToken")
            if isinstance(token, int) and (hooks := self._callers.get(token)):
                hooks.notify(method, data)
        elif method == "notifications/message" and self._callers:
            # stdio does not say which call a log message belongs to. All callers are in the same sandbox.
            next(reversed(self._callers.values())).notify(method, data)
        elif method == "notifications/subscriptions/acknowledged":
            self.protocol.listening.set()
        else:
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


async def _fetch_offer(name: str, launch: Launch, settings: Settings, questions: frozenset[str]) -> Offer:
    upstream = Upstream(name, launch, settings, Scrubber(), questions)
    try:
        await upstream.handshake()
        return Offer(await upstream.listing("tools/list"), upstream.instructions)
    finally:
        upstream.close("was stopped")
        await asyncio.wait([upstream.task])


def read_offer(name: str, launch: Launch, settings: Settings, questions: frozenset[str]) -> Offer:
    """Start the server, list its tools and end it. Some offer more to a client that takes `questions`."""
    try:
        return asyncio.run(_fetch_offer(name, launch, settings, questions))
    except MCPError as error:
        hint = f"`sbx mcp ls` shows how it is started; `sbx mcp add --replace {name} ...` changes that"
        if f"`sbx mcp login {name}" in error.message:
            hint = "then run this again"
        raise SbxError(error.message, hint) from None


_BROWSER_TIMEOUT = 300
_LOGIN_HINT = "`sbx mcp login --help` shows how to name a client or scopes"


def log_in(name: str, launch: Launch, settings: Settings) -> None:
    """Fills in `launch.server.oauth.issuer`, where a client of the user's own needs it."""
    try:
        asyncio.run(_log_in(name, launch, settings))
    except OAuthError as error:
        raise SbxError(one_line(f'MCP server "{name}" {oauth.explain(name, error)}'), _LOGIN_HINT) from None
    except MCPError as error:
        raise SbxError(error.message, _LOGIN_HINT) from None
    finally:
        launch.close()


async def _log_in(name: str, launch: Launch, settings: Settings) -> None:
    server = launch.server
    assert server.oauth
    client, asked = server.oauth, False

    async def open_url(url: str) -> None:
        events.notice(f"Log in with a browser on this host: {url}")
        # A terminal's browser blocks until it is closed.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    async def ask(auth: sdk.UserAuth, challenge: sdk.Challenge | None) -> None:
        nonlocal asked
        asked = True
        await sdk.authorize_in_browser(auth, challenge, open_url=open_url, timeout=_BROWSER_TIMEOUT)

    if client.client_id and not (client.issuer or oauth.is_document(client)):
        client.issuer = (
            await oauth.auth_for(server, settings.network).discover()
        ).authorization_server.issuer
        events.notice(
            f"The client's credentials go to {client.issuer}, and to no other authorization server."
        )
    auth = launch.auth = oauth.auth_for(server, settings.network, ask)
    patience = Duration(_BROWSER_TIMEOUT + 60)
    settings = replace(settings, mcp=replace(settings.mcp, start_timeout=patience, call_timeout=patience))
    # The server's refusal says which scopes it wants and where to get them, so it is asked first.
    await _fetch_offer(name, launch, settings, frozenset())
    if not asked:
        await (auth.refresh() if client.machine else auth.authorize())


def revoke_tokens(server: ServerConfig, settings: Settings) -> bool:
    """Whether the authorization server took the tokens back."""
    with contextlib.suppress(OAuthError, SbxError, OSError):
        return asyncio.run(oauth.auth_for(server, settings.network).delete_tokens())
    return False


_MAX_STARTS, _START_WINDOW = 5, 10.0
_MAX_SUBSCRIPTIONS = 256


class GatewayHost(Protocol):
    """What the gateway needs from the supervisor."""

    scrubber: Scrubber

    @property
    def settings(self) -> Settings: ...

    @property
    def sandbox_name(self) -> str: ...

    @property
    def read_from(self) -> tuple[str, ...]:
        """The sensitive servers that the sandbox has read from."""

    def mark_read(self, server: str) -> None: ...

    def record(self, kind: str, /, **fields: Any) -> int:
        """Append to the audit trail. Raises SbxError when that fails."""

    async def objection(
        self, summary: str, action: dict[str, Any], always: Callable[[], None] | None
    ) -> str | None:
        """Ask the user. Returns why not, or None if they approve."""

    @property
    def holds_writes(self) -> bool: ...

    def propose(self, server: str, params: dict[str, Any], summary: str) -> str:
        """Keep a tool call for the user to send later. Returns its digest."""

    def approve_always(self, server: str, tool: str) -> None: ...

    async def launch(self, server: ServerConfig) -> Launch: ...


class Backend:
    """Keeps one server running for one sandbox. It starts on first use, and again if it has exited."""

    def __init__(
        self,
        name: str,
        server: ServerConfig,
        questions: frozenset[str],
        host: GatewayHost,
        on_notification: Callable[[str, Json], None],
    ) -> None:
        self._name = name
        self.server = server
        self.questions = questions
        self._host = host
        self._forward_notification = on_notification
        self._starting: asyncio.Task[Upstream] | None = None
        self._upstream: Upstream | None = None
        self._starts: deque[float] = deque(maxlen=_MAX_STARTS)
        self._last_failure = ""
        self._shutdown_reason: str | None = None
        self._tools: dict[str, Json] | None = None
        self._changes = 0
        self._subscribed: set[str] = set()
        self._unwanted: set[str] = set()
        self._unsubscribing: asyncio.Task[None] | None = None
        self.jailed = False

    async def ready(self) -> Upstream:
        if self._shutdown_reason:
            raise self._error(self._shutdown_reason)
        if self._starting is None and self._upstream and self._upstream.alive:
            return self._upstream
        if self._starting is None:
            # A separate task, so that one cancelled caller does not fail the others.
            self._starting = asyncio.create_task(self._start())
            self._starting.add_done_callback(self._started)
        return await asyncio.shield(self._starting)

    def _started(self, task: "asyncio.Task[Upstream]") -> None:
        self._starting = None
        if not task.cancelled():
            task.exception()

    def _error(self, what: str) -> ServerError:
        return ServerError(
            types.INTERNAL_ERROR, self._host.scrubber.scrub_text(f'MCP server "{self._name}" {what}')
        )

    async def _start(self) -> Upstream:
        if len(self._starts) == _MAX_STARTS and time.monotonic() - self._starts[0] < _START_WINDOW:
            raise self._error(
                f"keeps failing, so it rests for {_START_WINDOW:g} s; the last time it {self._last_failure}"
            )
        self._starts.append(time.monotonic())
        if self._upstream:
            await asyncio.wait([self._upstream.task])
        host = self._host
        try:
            launch = await host.launch(self.server)
        except (SbxError, OSError) as error:
            cause = explain(error) or SbxError(str(error))
            self._last_failure = f"could not be started: {cause.message} ({cause.hint})"
            raise self._error(self._last_failure) from None
        if self._shutdown_reason:
            launch.close()
            raise self._error(self._shutdown_reason)
        self._tools, self.jailed = None, launch.jail is not None
        upstream = self._upstream = Upstream(
            self._name, launch, host.settings, host.scrubber, self.questions, self._on_notification
        )
        upstream.task.add_done_callback(lambda _: self._ended(upstream))
        self._note("start", jailed=self.jailed)
        await upstream.handshake()
        for uri in list(self._subscribed):
            with contextlib.suppress(MCPError):
                await self._send_subscription(upstream, "resources/subscribe", uri)
        return upstream

    def _ended(self, upstream: Upstream) -> None:
        self._last_failure = upstream.end_reason
        self._note("end", reason=upstream.end_reason)

    def _note(self, event: str, **fields: object) -> None:
        with contextlib.suppress(SbxError):
            self._host.record("mcp-server", server=self._name, event=event, **fields)

    def _on_notification(self, method: str, params: Json) -> None:
        if method == "notifications/tools/list_changed":
            self._tools = None
            self._changes += 1
        self._forward_notification(method, params)

    async def tools(self, *, fresh: bool = False) -> dict[str, Json]:
        upstream = await self.ready()
        if self._tools is not None and not fresh:
            return self._tools
        changes = self._changes
        found = await self.listing("tools/list")
        self._tools = found if changes == self._changes and upstream.alive else None
        return found

    async def listing(self, method: str) -> dict[str, Json]:
        try:
            return await (await self.ready()).listing(method)
        except SessionNotFoundError:
            return await (await self.ready()).listing(method)

    async def request(self, method: str, params: Json, hooks: CallerHooks) -> Json:
        upstream = await self.ready()
        if method == "resources/subscribe":
            return await self._subscribe(upstream, params["uri"])
        return await upstream.request(method, params, hooks)

    async def _subscribe(self, upstream: Upstream, uri: str) -> Json:
        if len(self._subscribed | {uri}) > _MAX_SUBSCRIPTIONS:
            raise MCPError(
                types.INVALID_REQUEST, f"sbx keeps at most {_MAX_SUBSCRIPTIONS} subscriptions a server"
            )
        self._subscribed.add(uri)
        try:
            await self._send_subscription(upstream, "resources/subscribe", uri)
        except BaseException:
            self._subscribed.discard(uri)
            raise
        return {}

    def keep_subscriptions(self, wanted: set[str]) -> None:
        self._unwanted |= self._subscribed - wanted
        self._subscribed &= wanted
        if self._unwanted and (self._unsubscribing is None or self._unsubscribing.done()):
            self._unsubscribing = asyncio.create_task(self._drop_unused_subscriptions())

    async def _drop_unused_subscriptions(self) -> None:
        while self._unwanted:
            uri, upstream = self._unwanted.pop(), self._upstream
            if upstream and upstream.alive and self._starting is None and uri not in self._subscribed:
                with contextlib.suppress(MCPError):
                    await self._send_subscription(upstream, "resources/unsubscribe", uri)

    async def _send_subscription(self, upstream: Upstream, method: str, uri: str) -> None:
        if upstream.protocol.modern:
            await upstream.protocol.listen(self._subscribed)
        else:
            await upstream.request(method, {"uri": uri})

    def restart(self, why: str) -> None:
        """End the process. The next use starts another."""
        self._starts.clear()
        if self._upstream:
            self._upstream.close(why)

    async def shut_down(self, why: str) -> None:
        """End the process for good."""
        self._shutdown_reason = why
        self.restart(why)
        if self._upstream:
            await asyncio.wait([self._upstream.task])
