"""The proxy's place in the life of a sandbox. It serves every destination that no other service claims."""

import asyncio
import resource
from collections.abc import Callable
from typing import TYPE_CHECKING

from sbx.channel.mux import Stream
from sbx.egress import trust
from sbx.egress.gate import Gate
from sbx.supervisor.policy import PolicyService
from sbx.supervisor.secrets import SecretService
from sbx.supervisor.service import Context, Service

if TYPE_CHECKING:
    from sbx.egress.proxy import Proxy

_OPEN_FILES = 8192


class EgressService(Service):
    _gate: Gate
    _loading: "asyncio.Future[Proxy]"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._unwatch: Callable[[], None] | None = None

    async def prepare(self, adopting: bool) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
        context = self.context
        policy, secrets = context.service(PolicyService), context.service(SecretService)
        self._settings = context.settings.network
        self._gate = Gate(policy, secrets.vault, context.sandbox.folder, self._settings)
        secrets.on_change = self._gate.review
        self._unwatch = policy.watch(self._gate.review)
        # Its imports are slow, so they overlap with the start of the VM.
        self._loading = asyncio.get_running_loop().run_in_executor(None, self._load)

    def _load(self) -> "Proxy":
        from sbx.egress.authority import Authority
        from sbx.egress.proxy import Proxy

        return Proxy(self._gate, Authority(trust.authority_path(self.context.sandbox)))

    async def bind(self) -> None:
        authority = (await self._loading).authority
        await self.context.guest.call(
            "trust",
            certificate=authority.pem,
            subject_hash=authority.subject_hash,
            bundle_variables=trust.BUNDLE_VARIABLES,
        )

    async def reload(self) -> None:
        if self._unwatch and self.context.settings.network != self._settings:
            self._gate.configure(self.context.settings.network)
            self._settings = self.context.settings.network

    async def release(self) -> None:
        if self._unwatch:
            self._unwatch()
            self._unwatch = None

    def environment(self) -> dict[str, str]:
        return trust.GUEST_ENVIRONMENT

    def busy(self) -> bool:
        """Suspending would cut a request that is only waiting, as one to a model may for minutes."""
        return self._unwatch is not None and bool(self._gate.passages)

    def claims(self, host: str, port: int) -> bool:
        return True

    async def connect(self, stream: Stream, host: str, port: int) -> None:
        await self._loading.result().connect(stream, host, port)
