"""Talks to a server in either the legacy or the modern MCP protocol.

The legacy protocol has a handshake, and the server sends notifications at any time. The modern one puts its
version in every request, and sends notifications only in response to `subscriptions/listen`.
"""

import asyncio
import contextlib
from collections.abc import Collection
from typing import Any

import mcp_types as types
from mcp import ConnectionClosedError, MCPError
from mcp.shared import inbound
from mcp.shared.dispatcher import CallOptions, Outbound
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, LATEST_MODERN_VERSION

from sbx.mcp.lines import PeerError
from sbx.version import __version__

Json = dict[str, Any]

_CLIENT = {"name": "sbx", "version": __version__}
_LIST_CHANGES = {"toolsListChanged": True, "promptsListChanged": True, "resourcesListChanged": True}
_LISTEN_TIMEOUT = 2


class ProtocolClient:
    dispatcher: Outbound  # set once connected

    def __init__(self, questions: Collection[str]) -> None:
        # Roots are never offered: they are guest paths, and a file server would treat them as host paths.
        self._offered: Json = {method.partition("/")[0]: {} for method in questions}
        self._version: str | None = None
        self._listener: asyncio.Task[None] | None = None
        self.listening = asyncio.Event()
        self.server_info: Json = {}
        self.tools: dict[str, Json] = {}

    @property
    def modern(self) -> bool:
        return self._version == LATEST_MODERN_VERSION

    @property
    def capabilities(self) -> Json:
        data = self.server_info.get("capabilities")
        return (
            {key: value for key, value in data.items() if isinstance(value, dict)}
            if isinstance(data, dict)
            else {}
        )

    async def negotiate(self) -> None:
        """Try the legacy handshake first: some legacy servers exit or hang on an unknown method."""
        hello = {
            "protocolVersion": LATEST_HANDSHAKE_VERSION,
            "capabilities": self._offered,
            "clientInfo": _CLIENT,
        }
        try:
            self.server_info = await self.dispatcher.send_raw_request(
                "initialize", hello, {"cancel_on_abandon": False}
            )
        except ConnectionClosedError:
            raise
        except MCPError as refusal:
            self._version = LATEST_MODERN_VERSION
            try:
                self.server_info = await self.send("server/discover", {})
            except MCPError:
                raise refusal from None
            await self.listen(())
            return
        self._version = str(self.server_info.get("protocolVersion"))
        if self._version not in HANDSHAKE_PROTOCOL_VERSIONS:
            raise PeerError(f"it speaks the unknown protocol version {self._version[:40]}")
        await self.dispatcher.notify("notifications/initialized", None, self._options("", {}))

    async def send(self, method: str, params: Json) -> Json:
        if self.modern:
            envelope = {
                types.PROTOCOL_VERSION_META_KEY: self._version,
                types.CLIENT_INFO_META_KEY: _CLIENT,
                types.CLIENT_CAPABILITIES_META_KEY: self._offered,
                types.LOG_LEVEL_META_KEY: "debug",
            }
            params = params | {"_meta": params.get("_meta", {}) | envelope}
        return await self.dispatcher.send_raw_request(method, params, self._options(method, params))

    def _options(self, method: str, params: Json) -> CallOptions:
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: str(self._version)}
        if self.modern:
            headers[inbound.MCP_METHOD_HEADER] = method
            if key := inbound.NAME_BEARING_METHODS.get(method):
                headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(params[key])
            schema = self.tools.get(params["name"], {}).get("inputSchema") if method == "tools/call" else None
            if schema and inbound.find_invalid_x_mcp_header(schema) is None:
                headers |= inbound.mcp_param_headers(
                    inbound.x_mcp_header_map(schema), params.get("arguments") or {}
                )
        return {"headers": headers}

    async def listen(self, uris: Collection[str]) -> None:
        """Subscribe to a modern server's list changes, and to changes of these resources."""
        self.stop_listening()
        self.listening.clear()
        self._listener = asyncio.create_task(self._listen(sorted(uris)))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.listening.wait(), _LISTEN_TIMEOUT)

    async def _listen(self, uris: list[str]) -> None:
        wanted = _LIST_CHANGES | {"resourceSubscriptions": uris}
        with contextlib.suppress(MCPError):
            while True:
                await self.send("subscriptions/listen", {"notifications": wanted})
                await asyncio.sleep(_LISTEN_TIMEOUT)
        self.listening.set()

    def stop_listening(self) -> None:
        if self._listener:
            self._listener.cancel()
