"""Connects to an upstream: resolve once, check the address, connect to that address, verify TLS.

Each guest connection has a pool of its own, whose connections close when it does.
"""

import asyncio
import dataclasses
import functools
import os
import socket
import ssl
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from socksio import ProtocolError, socks5

from sbx.base.errors import SbxError
from sbx.http.http1 import END_OF_HEAD, Http1Request
from sbx.http.messages import Body, BufferBudget, HttpRequest, OutgoingRequest, SocketPipe
from sbx.http.names import Host, authority, classify_address, own_addresses
from sbx.http.routes import Routes, UpstreamProxy
from sbx.policy.decision import Decision
from sbx.policy.service import PolicyService
from sbx.proxy.refusals import DeniedError
from sbx.proxy.tls import TlsConnector, TlsPipe

if TYPE_CHECKING:
    from sbx.http.http2 import Http2Client

_IPV4, _IPV6 = 1, 4


async def _connect_socks(pipe: SocketPipe | TlsPipe, proxy: UpstreamProxy, host: str, port: int) -> None:
    """The proxy gets the name, and resolves it itself."""
    session, received = socks5.SOCKS5Connection(), bytearray()

    async def take(count: int) -> bytes:
        while len(received) < count:
            if not (data := await pipe.read(4096)):
                raise ProtocolError
            received.extend(data)
        taken, received[:count] = bytes(received[:count]), b""
        return taken

    async def send(request: Any) -> None:
        session.send(request)
        await pipe.write(session.data_to_send())

    methods = socks5.SOCKS5AuthMethod
    offered = [methods.NO_AUTH_REQUIRED, *([methods.USERNAME_PASSWORD] if proxy.login else [])]
    try:
        await send(socks5.SOCKS5AuthMethodsRequest(offered))
        chosen = getattr(session.receive_data(await take(2)), "method", None)
        if chosen == methods.USERNAME_PASSWORD and proxy.login:
            await send(socks5.SOCKS5UsernamePasswordRequest(*proxy.login))
            chosen = chosen if getattr(session.receive_data(await take(2)), "success", False) else None
        if chosen not in offered:
            hint = "put USER:PASSWORD@ in its URL, in upstream_proxy under [network]"
            raise SbxError("the upstream proxy wants a valid user name and password", hint)
        await send(socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, (host, port)))
        # The library takes only a whole reply, whose length depends on the kind of address in it.
        head = await take(5)
        reply = session.receive_data(head + await take({_IPV4: 5, _IPV6: 17}.get(head[3], head[4] + 2)))
    except ProtocolError:
        raise SbxError(
            "the upstream proxy does not speak SOCKS5", "check upstream_proxy under [network]"
        ) from None
    assert isinstance(reply, socks5.SOCKS5Reply)
    if reply.reply_code != socks5.SOCKS5ReplyCode.SUCCEEDED:
        why = reply.reply_code.name.lower().replace("_", " ")
        raise SbxError(
            f"the upstream proxy refused the connection ({why})",
            "list the host in no_proxy, or ask its owner",
        )
    pipe.unread(bytes(received))


_CONNECT_TIMEOUT = 30
_ADDRESS_TIMEOUT = 4
# Behind a corporate proxy, there may be no resolver for external names.
_PROXIED_LOOKUP_TIMEOUT = 2


class Network:
    """The only code that sends anything to a resolver or opens a socket."""

    async def resolve(self, host: str) -> list[str]:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        # IPv4 first, because a broken route for IPv6 is common and silent.
        return list(dict.fromkeys(str(each[4][0]) for each in sorted(found, key=lambda each: each[0])))

    async def connect(self, address: str, port: int, pipe: SocketPipe) -> None:
        await asyncio.get_running_loop().create_connection(lambda: pipe, address, port)


@dataclasses.dataclass(slots=True)
class UpstreamConnection:
    socket: SocketPipe
    pipe: SocketPipe | TlsPipe
    # The checked address, rechecked for each later request. None for a target that the user configured.
    address: str | None
    # Set when plain HTTP requests are forwarded to a proxy, with an absolute URL as their target.
    proxy: UpstreamProxy | None = None
    protocol: str | None = None
    idle_since: float = 0


class ProtocolRefusedError(SbxError):
    """The server speaks none of the protocols that were offered."""


class Dialer:
    def __init__(
        self,
        policy: PolicyService,
        budget: BufferBudget,
        routes: Routes,
        connector: TlsConnector,
        network: Network,
    ):
        self._policy = policy
        self._budget = budget
        self._routes = routes
        self._connector = connector
        self._network = network

    async def dial(
        self, decision: Decision, *, tls: bool, protocols: Sequence[str] = (), plain_http: bool = False
    ) -> UpstreamConnection:
        """Raises DeniedError for an address that is not allowed, and SbxError for any other failure."""
        host, port = decision.request.host, decision.request.port
        connection = None
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                fixed = self._routes.fixed(host, port)
                proxy = None if fixed else self._routes.proxy_for(host, port, plain_http)
                connection = await self._reach(decision, fixed, proxy)
                if proxy and proxy.tls:
                    connection.pipe = await self._connector.secure(connection.pipe, proxy.host, ())
                if proxy and proxy.socks:
                    await _connect_socks(connection.pipe, proxy, host, port)
                elif proxy and plain_http:
                    connection.proxy = proxy
                elif proxy:
                    await self._tunnel(connection, proxy, authority(host, port).encode())
                if tls:
                    connection.pipe = await self._connector.secure(connection.pipe, host, protocols)
                    connection.protocol = connection.pipe.protocol
                return connection
        except BaseException as error:
            if connection:
                connection.socket.abort()
            if isinstance(error, OSError):
                raise _connect_error(error, authority(host, port)) from None
            raise

    async def _reach(
        self, decision: Decision, fixed: tuple[Host, int] | None, proxy: UpstreamProxy | None
    ) -> UpstreamConnection:
        host, port = decision.request.host, decision.request.port
        if fixed:
            return await self._connect(await self._addresses(fixed[0]), fixed[1], checked=False)
        if proxy is None:
            addresses = await self._addresses(host)
            if made_up := self._made_up(host, addresses):
                return await self._connect(made_up, port, checked=False)
            return await self._connect(self._allowed_addresses(decision, addresses), port, checked=True)
        # The proxy resolves the name again, but a name that resolves here only to forbidden addresses is
        # still denied.
        try:
            async with asyncio.timeout(_PROXIED_LOOKUP_TIMEOUT):
                known = await self._addresses(host)
        except OSError:
            known = []
        address = (
            self._allowed_addresses(decision, known)[0] if known and not self._made_up(host, known) else None
        )
        try:
            connection = await self._connect(await self._addresses(proxy.host), proxy.port, checked=False)
        except OSError as error:
            raise _connect_error(error, "the upstream proxy") from None
        connection.address = address
        return connection

    def _made_up(self, host: Host, addresses: list[str]) -> list[str]:
        """Only for a name: a made-up address that a guest gives could stand for any host."""
        found = [] if host.address else list(filter(self._routes.is_made_up, addresses))
        # The VPN's own interface often has an address in the same range.
        own = own_addresses() if found else frozenset()
        return [each for each in found if classify_address(each, own) in ("public", "private", "reserved")]

    async def _addresses(self, host: Host) -> list[str]:
        if host == "localhost":
            return ["127.0.0.1", "::1"]
        return [str(host)] if host.address else await self._network.resolve(host)

    def _allowed_addresses(self, decision: Decision, addresses: list[str]) -> list[str]:
        verdicts = {address: self._policy.check_address(decision, address) for address in addresses}
        allowed = [address for address, verdict in verdicts.items() if verdict.allowed]
        if not allowed:
            raise DeniedError(verdicts[addresses[0]])
        return allowed

    async def _connect(self, addresses: list[str], port: int, checked: bool) -> UpstreamConnection:
        failures = []
        for address in addresses:
            pipe = SocketPipe(self._budget)
            try:
                async with asyncio.timeout(None if address == addresses[-1] else _ADDRESS_TIMEOUT):
                    await self._network.connect(address, port, pipe)
            except OSError as error:
                failures.append(error)
            else:
                return UpstreamConnection(pipe, pipe, address if checked else None)
        raise failures[0]

    async def _tunnel(self, connection: UpstreamConnection, proxy: UpstreamProxy, target: bytes) -> None:
        request = HttpRequest(b"CONNECT", target, target, proxy.headers, 0, Body())
        call = Http1Request(_HeadReader(connection.pipe), self._budget, request, lambda _: None)
        await call.send(b"", True)
        status = (await call.response()).status
        if status // 100 != 2:
            raise upstream_proxy_error(status)


class _HeadReader:
    """Reads only the proxy's response head. Any bytes after it come from the server."""

    def __init__(self, pipe: SocketPipe | TlsPipe) -> None:
        self._pipe = pipe
        self._tail = b""
        self.write, self.write_eof, self.abort = pipe.write, pipe.write_eof, pipe.abort

    async def read(self, limit: int = 0, /) -> bytes:
        data = await self._pipe.read(4096)
        seen = self._tail + data
        end = END_OF_HEAD.search(seen)
        beyond = seen[end.end() :] if end else b""
        self._pipe.unread(beyond)
        self._tail = seen[-3:]
        return data[: len(data) - len(beyond)]


def upstream_proxy_error(status: int) -> SbxError:
    if status == 407:
        hint = "put USER:PASSWORD@ in its URL, in upstream_proxy under [network] or in HTTPS_PROXY"
        return SbxError("the upstream proxy wants a valid user name and password (407)", hint)
    return SbxError(
        f"the upstream proxy refused the connection ({status})", "list the host in NO_PROXY, or ask its owner"
    )


def _connect_error(error: OSError, target: str) -> SbxError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return SbxError(
            f"the certificate of {target} is not trusted: {error.verify_message}",
            "if a company's CA signed it, add that to ca_files under [network] in config.toml",
        )
    if isinstance(error, ssl.SSLError):
        refused = "no application protocol" in str(error).lower()
        kind = ProtocolRefusedError if refused else SbxError
        return kind(f"TLS with {target} failed: {error.reason}", "check that this port speaks TLS")
    if isinstance(error, socket.gaierror):
        return SbxError(f"the name of {target} does not resolve on the host", "check its spelling")
    why = "no answer in time" if isinstance(error, TimeoutError) else str(error)
    return SbxError(
        f"cannot reach {target}: {os.strerror(error.errno) if error.errno else why}",
        "check that the host itself can reach it",
    )


_MAX_IDLE = 16
_IDLE_SECONDS = 50


@dataclasses.dataclass(slots=True)
class Lease:
    """A connection reserved for one request. Call `start` or `cancel` before any await."""

    owner: "ConnectionPool"
    connection: UpstreamConnection
    shared: "Http2Client | None"
    reused: bool

    def start(self, request: HttpRequest) -> OutgoingRequest:
        if self.shared:
            return self.shared.open_request(request)
        if proxy := self.connection.proxy:
            target = b"http://" + request.authority + request.target
            request = dataclasses.replace(request, target=target, headers=request.headers + proxy.headers)
        release = functools.partial(self.owner.release, self.connection)
        return Http1Request(self.connection.pipe, self.owner.budget, request, release)

    def cancel(self) -> None:
        if not self.shared:
            self.owner.release(self.connection, True)


class ConnectionPool:
    """Offers HTTP/2 to the upstream if the guest uses it, or if the upstream accepts nothing else."""

    def __init__(self, policy: PolicyService, budget: BufferBudget, *, tls: bool, http2: bool) -> None:
        self.budget = budget
        self._policy = policy
        self._tls = tls
        self._try_http2 = http2
        self._idle: list[UpstreamConnection] = []
        self._shared: list[tuple[UpstreamConnection, Http2Client]] = []
        self._first = asyncio.Lock()
        self._closed = False

    async def lease(self, dialer: Dialer, decision: Decision, *, fresh: bool = False) -> Lease:
        if not fresh and (found := self._existing(decision)):
            return found
        if self._try_http2 and not decision.request.upgrade:
            # One HTTP/2 connection can serve all waiting requests, so only the first one connects.
            async with self._first:
                if not fresh and (found := self._existing(decision)):
                    return found
                if self._try_http2:
                    connection = await dialer.dial(decision, tls=self._tls, protocols=("h2", "http/1.1"))
                    self._try_http2 = connection.protocol == "h2" or not self._tls
                    return (
                        self._share(connection) if self._try_http2 else Lease(self, connection, None, False)
                    )
        plain = not self._tls and not decision.request.upgrade
        try:
            connection = await dialer.dial(decision, tls=self._tls, protocols=("http/1.1",), plain_http=plain)
        except ProtocolRefusedError:
            if decision.request.upgrade:
                raise
            connection = await dialer.dial(decision, tls=True, protocols=("h2",))
            self._try_http2 = True
            return self._share(connection)
        return Lease(self, connection, None, False)

    def release(self, connection: UpstreamConnection, reusable: bool) -> None:
        if reusable and not self._closed and len(self._idle) < _MAX_IDLE:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.socket.abort()

    def close(self) -> None:
        self._closed = True
        for connection in self._idle:
            connection.socket.abort()
        for _, client in self._shared:
            client.close()

    def _share(self, connection: UpstreamConnection) -> Lease:
        from sbx.http.http2 import Http2Client  # slow to import, and an admission waits for this module

        for _, old in self._shared:
            if old.closing and not old.streams:
                old.close()
        self._shared = [each for each in self._shared if each[1].streams or not each[1].closing]
        client = Http2Client(connection.pipe, self.budget, b"https" if self._tls else b"http")
        self._shared.append((connection, client))
        return Lease(self, connection, client, False)

    def _existing(self, decision: Decision) -> Lease | None:
        if decision.request.upgrade:
            return None
        for connection, client in self._shared:
            if client.has_room and self._still_allowed(connection, decision):
                return Lease(self, connection, client, True)
        while self._idle:
            connection = self._idle.pop()
            usable = (
                connection.socket.idle
                and connection.pipe.idle
                and time.monotonic() - connection.idle_since < _IDLE_SECONDS
            )
            if usable and self._still_allowed(connection, decision):
                return Lease(self, connection, None, True)
            connection.socket.abort()
        return None

    def _still_allowed(self, connection: UpstreamConnection, decision: Decision) -> bool:
        return connection.address is None or self._policy.check_address(decision, connection.address).allowed
