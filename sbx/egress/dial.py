"""Reaching an upstream: resolve once, vet, dial that very address, verify its certificate."""

import asyncio
import os
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass

from sbx.egress.judge import DeniedError, Judge
from sbx.egress.routes import Relay, Routes
from sbx.egress.tls import TlsPipe, Verifier
from sbx.errors import SbxError
from sbx.http.http1_client import Http1Call
from sbx.http.limits import Budget
from sbx.http.messages import Body, Request
from sbx.http.pipes import SocketPipe
from sbx.policy.decision import Decision
from sbx.policy.names import Host, authority

_TIMEOUT = 30
_NEXT_ADDRESS_AFTER = 4
# Behind a company's proxy there may be no resolver that answers for outside names.
_LOOKUP_BEHIND_RELAY = 2


class Network:
    """The only code that sends anything to a resolver or opens a socket."""

    async def resolve(self, host: str) -> list[str]:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        # IPv4 first, because a broken route for IPv6 is common and silent.
        return list(dict.fromkeys(str(each[4][0]) for each in sorted(found, key=lambda each: each[0])))

    async def connect(self, address: str, port: int, pipe: SocketPipe) -> None:
        await asyncio.get_running_loop().create_connection(lambda: pipe, address, port)


@dataclass(slots=True)
class Link:
    socket: SocketPipe
    pipe: SocketPipe | TlsPipe
    # What was vetted, and must be again for each further request. None for a place that the user chose.
    address: str | None
    # Set when requests go to a proxy as they are, with a whole URL for a target.
    relay: Relay | None = None
    protocol: str | None = None
    idle_since: float = 0


class ProtocolRefusedError(SbxError):
    """The server speaks none of the protocols that were offered."""


class Dialler:
    def __init__(self, judge: Judge, budget: Budget, routes: Routes, verifier: Verifier, network: Network):
        self._judge = judge
        self._budget = budget
        self._routes = routes
        self._verifier = verifier
        self._network = network

    async def dial(
        self, decision: Decision, *, tls: bool, protocols: Sequence[str] = (), plain_http: bool = False
    ) -> Link:
        """Raises DeniedError for an address that is not allowed, and SbxError for any other failure."""
        host, port = decision.request.host, decision.request.port
        link = None
        try:
            async with asyncio.timeout(_TIMEOUT):
                fixed = self._routes.fixed(host, port)
                relay = None if fixed else self._routes.relay(host, port, plain_http)
                link = await self._reach(decision, fixed, relay)
                if relay and relay.tls:
                    link.pipe = await self._verifier.secure(link.pipe, relay.host, ())
                if relay and plain_http:
                    link.relay = relay
                elif relay:
                    await self._tunnel(link, relay, authority(host, port).encode())
                if tls:
                    link.pipe = await self._verifier.secure(link.pipe, host, protocols)
                    link.protocol = link.pipe.protocol
                return link
        except BaseException as error:
            if link:
                link.socket.abort()
            if isinstance(error, OSError):
                raise _explained(error, authority(host, port)) from None
            raise

    async def _reach(self, decision: Decision, fixed: tuple[Host, int] | None, relay: Relay | None) -> Link:
        host, port = decision.request.host, decision.request.port
        if fixed:
            return await self._connect(await self._addresses(fixed[0]), fixed[1], vetted=False)
        if relay is None:
            return await self._connect(self._vet(decision, await self._addresses(host)), port, vetted=True)
        # The proxy resolves the name again. Even so, what is known here to be out of bounds stays so.
        try:
            async with asyncio.timeout(_LOOKUP_BEHIND_RELAY):
                known = await self._addresses(host)
        except OSError:
            known = []
        address = self._vet(decision, known)[0] if known else None
        try:
            link = await self._connect(await self._addresses(relay.host), relay.port, vetted=False)
        except OSError as error:
            raise _explained(error, "the upstream proxy") from None
        link.address = address
        return link

    async def _addresses(self, host: Host) -> list[str]:
        if host == "localhost":
            return ["127.0.0.1", "::1"]
        return [str(host)] if host.address else await self._network.resolve(host)

    def _vet(self, decision: Decision, addresses: list[str]) -> list[str]:
        verdicts = {address: self._judge.vet(decision, address) for address in addresses}
        allowed = [address for address, verdict in verdicts.items() if verdict.allowed]
        if not allowed:
            raise DeniedError(verdicts[addresses[0]])
        return allowed

    async def _connect(self, addresses: list[str], port: int, vetted: bool) -> Link:
        failures = []
        for address in addresses:
            pipe = SocketPipe(self._budget)
            try:
                async with asyncio.timeout(None if address == addresses[-1] else _NEXT_ADDRESS_AFTER):
                    await self._network.connect(address, port, pipe)
            except OSError as error:
                failures.append(error)
            else:
                return Link(pipe, pipe, address if vetted else None)
        raise failures[0]

    async def _tunnel(self, link: Link, relay: Relay, place: bytes) -> None:
        request = Request(b"CONNECT", place, place, relay.headers, 0, Body())
        call = Http1Call(_UpToBlankLine(link.pipe), self._budget, request, lambda _: None)
        await call.send(b"", True)
        status = (await call.response()).status
        if status // 100 != 2:
            raise relay_refusal(status)


class _UpToBlankLine:
    """Reads no further than the proxy's answer: what follows is the server's, if that speaks first."""

    def __init__(self, pipe: SocketPipe | TlsPipe) -> None:
        self._pipe = pipe
        self._tail = b""
        self.write, self.write_eof, self.abort = pipe.write, pipe.write_eof, pipe.abort

    async def read(self, limit: int = 0, /) -> bytes:
        data = await self._pipe.read(4096)
        seen = self._tail + data
        beyond = seen.partition(b"\r\n\r\n")[2]
        self._pipe.unread(beyond)
        self._tail = seen[-3:]
        return data[: len(data) - len(beyond)]


def relay_refusal(status: int) -> SbxError:
    if status == 407:
        hint = "put USER:PASSWORD@ in its URL, in upstream_proxy under [network] or in HTTPS_PROXY"
        return SbxError("the upstream proxy wants a valid user name and password (407)", hint)
    return SbxError(
        f"the upstream proxy refused the connection ({status})", "list the host in NO_PROXY, or ask its owner"
    )


def _explained(error: OSError, place: str) -> SbxError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return SbxError(
            f"the certificate of {place} is not trusted: {error.verify_message}",
            "if a company's CA signed it, add that to ca_files under [network] in config.toml",
        )
    if isinstance(error, ssl.SSLError):
        refused = "no application protocol" in str(error).lower()
        kind = ProtocolRefusedError if refused else SbxError
        return kind(f"TLS with {place} failed: {error.reason}", "check that this port speaks TLS")
    if isinstance(error, socket.gaierror):
        return SbxError(f"the name of {place} does not resolve on the host", "check its spelling")
    why = "no answer in time" if isinstance(error, TimeoutError) else str(error)
    return SbxError(
        f"cannot reach {place}: {os.strerror(error.errno) if error.errno else why}",
        "check that the host itself can reach it",
    )
