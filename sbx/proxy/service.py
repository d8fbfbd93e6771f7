"""The proxy as a service. It serves every destination that no other service claims."""

import asyncio
from collections.abc import Callable
from typing import IO, TYPE_CHECKING

from sbx.audit.actions import Action, Ledger
from sbx.base.errors import SbxError
from sbx.channel.mux import Stream
from sbx.http.names import Host
from sbx.policy.decision import Programs
from sbx.policy.service import PolicyService
from sbx.proxy.step import authority_path
from sbx.secrets.service import SecretService
from sbx.vm.service import Service

if TYPE_CHECKING:
    from sbx.proxy.connection import Proxy
    from sbx.proxy.gate import Gate
    from sbx.proxy.tls import CertificateAuthority

# For programs that bring certificates of their own and would ignore the system's.
_BUNDLE_VARIABLES = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "CONDA_SSL_VERIFY",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HEX_CACERTS_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
]

GUEST_ENVIRONMENT = dict.fromkeys(_BUNDLE_VARIABLES, "/etc/ssl/certs/ca-certificates.crt") | {
    "NODE_EXTRA_CA_CERTS": "/etc/sbx/trust/ca.pem",
    "PLAYWRIGHT_FIREFOX_POLICIES_JSON": "/etc/firefox/policies/policies.json",
    "JAVA_TOOL_OPTIONS": "-Djavax.net.ssl.trustStore=/etc/sbx/trust/java.jks",
}


class ProxyService(Service):
    """Imports are slow: those that an admission needs overlap the VM's start, and the rest await traffic."""

    _loading: "asyncio.Future[tuple[Gate, CertificateAuthority]]"
    _gate: "Gate"
    _unwatch: Callable[[], None] | None = None
    _proxy: "asyncio.Future[Proxy] | None" = None

    async def prepare(self, adopting: bool) -> None:
        self._settings = self.context.settings.network
        self._loading = asyncio.get_running_loop().run_in_executor(None, self._load)
        self._proxy = None

    def _load(self) -> "tuple[Gate, CertificateAuthority]":
        from sbx.proxy.gate import Gate
        from sbx.proxy.tls import CertificateAuthority

        context = self.context
        policy, vault = context.service(PolicyService), context.service(SecretService).vault
        gate = Gate(policy, vault, context.sandbox.folder, self._settings)
        gate.emit = context.emit
        if context.sandbox.holds_writes:
            gate.ledger = Ledger(context.sandbox)
        return gate, CertificateAuthority(authority_path(context.sandbox))

    def _load_proxy(self) -> "Proxy":
        from sbx.http.messages import keep_buffers_mapped
        from sbx.proxy.connection import Proxy

        keep_buffers_mapped()
        return Proxy(*self._loading.result(), self._ask_programs)

    async def _ask_programs(self, stream: Stream, host: Host, port: int) -> Programs:
        named = self.context.service(PolicyService).current.rules_at(host, port).programs
        if not named:
            return ()
        try:
            found = await self.context.guest.ask(
                list[str], "programs_of", number=stream.number, among=named, timeout=20
            )
        except SbxError:  # it does not know, is too slow, or was booted by a release that cannot tell
            return ()
        return tuple((each, each in found) for each in named)

    async def bind(self) -> None:
        self._gate, authority = await self._loading
        self.context.service(SecretService).on_change = self._gate.review
        self._unwatch = self.context.service(PolicyService).watch(self._gate.review)
        await self.context.guest.call(
            "trust",
            certificate=authority.pem,
            subject_hash=authority.subject_hash,
            bundle_variables=_BUNDLE_VARIABLES,
        )

    async def reload(self) -> None:
        if self._unwatch and self.context.sandbox.holds_writes and not self._gate.ledger:
            self._gate.hold_writes(Ledger(self.context.sandbox))
        if self._unwatch and self.context.settings.network != self._settings:
            self._gate.configure(self.context.settings.network)
            self._settings = self.context.settings.network

    async def release(self) -> None:
        if self._unwatch:
            self._unwatch()
            self._unwatch = None

    def environment(self) -> dict[str, str]:
        return GUEST_ENVIRONMENT

    def busy(self) -> bool:
        """Suspending would cut a request that is only waiting, as one to a model may for minutes."""
        return self._unwatch is not None and not all(each.is_idle for each in self._gate.transfers)

    async def send(self, action: Action, body: IO[bytes], on_send: Callable[[], None]) -> tuple[bool, str]:
        from sbx.proxy import exchange

        return await exchange.send_approved(self._gate, action, body, on_send)

    def claims(self, host: str, port: int) -> bool:
        return True

    async def connect(self, stream: Stream, host: str, port: int) -> None:
        if self._proxy is None:
            self._proxy = asyncio.get_running_loop().run_in_executor(None, self._load_proxy)
        proxy = await asyncio.shield(self._proxy)
        await proxy.connect(stream, host, port)
