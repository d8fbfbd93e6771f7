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
from typing import TYPE_CHECKING, cast

from socksio import ProtocolError, socks5

from sbx.base.errors import SbxError
from sbx.config.settings import NetworkSettings
from sbx.http.http1 import Http1Request
from sbx.http.messages import Body, BufferBudget, HttpRequest, Pipe, SocketPipe
from sbx.http.names import Host, authority, classify_address, own_addresses
from sbx.http.routes import Routes, UpstreamProxy, context_for
from sbx.policy.decision import Decision
from sbx.policy.service import PolicyService
from sbx.proxy.refusals import DeniedError
from sbx.proxy.tls import TlsPipe

if TYPE_CHECKING:
    from sbx.http.http2 import Http2Client, Http2Request

_IPV4, _IPV6 = 1, 4


async def _connect_socks(pipe: SocketPipe, proxy: UpstreamProxy, host: str, port: int) -> None:
    """The proxy gets the name, and resolves it itself."""

    async def take(count: int) -> bytes:
        received = b""
        while len(received) < count:
            if not (data := await pipe.read(count - len(received))):
                raise ProtocolError
            received += data
        return received

    methods = socks5.SOCKS5AuthMethod
    offered = [methods.NO_AUTH_REQUIRED, *([methods.USERNAME_PASSWORD] if proxy.login else [])]
    await pipe.write(socks5.SOCKS5AuthMethodsRequest(offered).dumps())
    chosen = socks5.SOCKS5AuthReply.loads(await take(2)).method
    if chosen == methods.USERNAME_PASSWORD and proxy.login:
        await pipe.write(socks5.SOCKS5UsernamePasswordRequest(*proxy.login).dumps())
        if not socks5.SOCKS5UsernamePasswordReply.loads(await take(2)).success:
            raise login_wanted("SOCKS5")
    elif chosen not in offered:
        raise login_wanted("SOCKS5")
    request = socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, (host, port))
    await pipe.write(request.dumps())
    # The library takes only a whole reply, whose length depends on the kind of address in it.
    head = await take(5)
    reply = socks5.SOCKS5Reply.loads(head + await take({_IPV4: 5, _IPV6: 17}.get(head[3], head[4] + 2)))
    if reply.reply_code != socks5.SOCKS5ReplyCode.SUCCEEDED:
        raise _refused_by_proxy(reply.reply_code.name.lower().replace("_", " "))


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
    # Set if it speaks HTTP/2, and so serves many requests at once.
    shared: "Http2Client | None" = None
    idle_since: float = 0


class ProtocolRefusedError(SbxError):
    """The server speaks none of the protocols that were offered."""


class Dialer:
    def __init__(
        self, policy: PolicyService, budget: BufferBudget, settings: NetworkSettings, network: Network
    ) -> None:
        self._policy = policy
        self._budget = budget
        self._context = context_for(settings)
        self._has_host_store = False
        self._routes = Routes(settings, os.environ)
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
                    connection.pipe = await self._secure(connection.pipe, proxy.host, ())
                if proxy and proxy.scheme.startswith("socks"):
                    await _connect_socks(connection.socket, proxy, host, port)
                elif proxy and plain_http:
                    connection.proxy = proxy
                elif proxy:
                    await self._tunnel(connection.pipe, proxy, authority(host, port).encode())
                if tls:
                    connection.pipe = await self._secure(connection.pipe, host, protocols)
                return connection
        except BaseException as error:
            if connection:
                connection.socket.abort()
            if isinstance(error, OSError | ProtocolError):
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
        is_real = known and not self._made_up(host, known)
        address = self._allowed_addresses(decision, known)[0] if is_real else None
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

    async def _secure(self, pipe: Pipe, host: str, protocols: Sequence[str]) -> TlsPipe:
        if not self._has_host_store:  # slow to load, and many sandboxes never need it
            self._context.load_default_certs()
            self._has_host_store = True
        self._context.set_alpn_protocols(protocols)  # the session takes a copy
        secured = TlsPipe(pipe, self._context, host)
        await secured.handshake()
        return secured

    async def _tunnel(self, pipe: SocketPipe | TlsPipe, proxy: UpstreamProxy, target: bytes) -> None:
        request = HttpRequest(b"CONNECT", target, target, proxy.headers, 0, Body())
        call = Http1Request(pipe, self._budget, request, lambda _: None)
        await call.send(b"", True)
        status = (await call.response()).status
        if status // 100 != 2:
            raise login_wanted("407") if status == 407 else _refused_by_proxy(str(status))
        pipe.unread(call.beyond_head)


def login_wanted(how: str) -> SbxError:
    hint = "put USER:PASSWORD@ in its URL, in upstream_proxy under [network] or in HTTPS_PROXY"
    return SbxError(f"the upstream proxy wants a valid user name and password ({how})", hint)


def _refused_by_proxy(why: str) -> SbxError:
    hint = "list the host in NO_PROXY or in no_proxy under [network], or ask its owner"
    return SbxError(f"the upstream proxy refused the connection ({why})", hint)


def _connect_error(error: OSError | ProtocolError, target: str) -> SbxError:
    if isinstance(error, ProtocolError):
        return SbxError("the upstream proxy does not speak SOCKS5", "check upstream_proxy under [network]")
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


class ConnectionPool:
    """Offers HTTP/2 to the upstream if the guest uses it, or if the upstream accepts nothing else."""

    def __init__(self, policy: PolicyService, budget: BufferBudget, *, tls: bool, http2: bool) -> None:
        self._budget = budget
        self._policy = policy
        self._tls = tls
        self._try_http2 = http2
        self._idle: list[UpstreamConnection] = []
        self._shared: dict[Http2Client, UpstreamConnection] = {}
        self._first = asyncio.Lock()
        self._closed = False

    async def lease(self, dialer: Dialer, decision: Decision, fresh: bool) -> tuple[UpstreamConnection, bool]:
        """A connection for one request, and whether it was in use before. Call `start` before any await."""
        if not fresh and (found := self._existing(decision)):
            return found, True
        if self._try_http2 and not decision.request.upgrade:
            # One HTTP/2 connection can serve all waiting requests, so only the first one connects.
            async with self._first:
                if not fresh and (found := self._existing(decision)):
                    return found, True
                if self._try_http2:
                    connection = await dialer.dial(decision, tls=self._tls, protocols=("h2", "http/1.1"))
                    self._try_http2 = not self._tls or cast(TlsPipe, connection.pipe).protocol == "h2"
                    return self._share(connection) if self._try_http2 else connection, False
        plain = not self._tls and not decision.request.upgrade
        try:
            connection = await dialer.dial(decision, tls=self._tls, protocols=("http/1.1",), plain_http=plain)
        except ProtocolRefusedError:
            if decision.request.upgrade:
                raise
            connection = self._share(await dialer.dial(decision, tls=True, protocols=("h2",)))
            self._try_http2 = True
        return connection, False

    def start(self, connection: UpstreamConnection, request: HttpRequest) -> "Http1Request | Http2Request":
        if connection.shared:
            return connection.shared.open_request(request)
        if proxy := connection.proxy:
            target = b"http://" + request.authority + request.target
            request = dataclasses.replace(request, target=target, headers=request.headers + proxy.headers)
        release = functools.partial(self.release, connection)
        return Http1Request(connection.pipe, self._budget, request, release)

    def release(self, connection: UpstreamConnection, reusable: bool) -> None:
        if connection.shared:
            return
        if reusable and not self._closed and len(self._idle) < _MAX_IDLE:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.socket.abort()

    def close(self) -> None:
        self._closed = True
        for connection in self._idle:
            connection.socket.abort()
        for client in self._shared:
            client.close()

    def _share(self, connection: UpstreamConnection) -> UpstreamConnection:
        from sbx.http.http2 import Http2Client  # slow to import, and an admission waits for this module

        for old in [each for each in self._shared if each.closing and not each.streams]:
            old.close()
            del self._shared[old]
        connection.shared = Http2Client(connection.pipe, self._budget, b"https" if self._tls else b"http")
        self._shared[connection.shared] = connection
        return connection

    def _existing(self, decision: Decision) -> UpstreamConnection | None:
        if decision.request.upgrade:
            return None
        for client, connection in self._shared.items():
            if client.has_room and self._still_allowed(connection, decision):
                return connection
        while self._idle:
            connection = self._idle.pop()
            is_idle = connection.socket.idle and connection.pipe.idle
            is_recent = time.monotonic() - connection.idle_since < _IDLE_SECONDS
            if is_idle and is_recent and self._still_allowed(connection, decision):
                return connection
            connection.socket.abort()
        return None

    def _still_allowed(self, connection: UpstreamConnection, decision: Decision) -> bool:
        return connection.address is None or self._policy.check_address(decision, connection.address).allowed
