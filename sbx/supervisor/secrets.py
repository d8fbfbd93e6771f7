"""The granted secrets of a running sandbox: placeholders for the guest, values for the proxy."""

import asyncio
from collections.abc import Callable, Collection

from sbx.errors import SbxError
from sbx.secrets import client_settings, grants
from sbx.secrets.calls import offer_secrets
from sbx.secrets.vault import Vault
from sbx.supervisor.policy import PolicyService
from sbx.supervisor.server import answers
from sbx.supervisor.service import Context, Service

_WAIT_FOR_GUEST = 5


class SecretService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.vault = Vault()
        # Called after every change, with the secrets whose old values must no longer be used.
        self.on_change: Callable[[Collection[str]], None] = lambda changed: None
        self._bound = False
        self._sent: tuple[str, list[str]] | None = None

    async def prepare(self, adopting: bool) -> None:
        self._load()

    async def bind(self) -> None:
        self._load()
        self._bound = True
        await self._send_logins()

    async def release(self) -> None:
        self._bound = False

    async def reload(self) -> None:
        self._load()
        if self._bound and self._logins() != self._sent:
            # The change is in force on the host. A guest that hangs must not hold up a revocation.
            await asyncio.wait((self.context.spawn(self._send_logins()),), timeout=_WAIT_FOR_GUEST)

    def environment(self) -> dict[str, str]:
        held = self.vault.grants.values()
        plain = {name: value for each in held for name, value in each.secret.binding.env.items()}
        return plain | {name: each.placeholder for each in held for name in each.secret.binding.variables}

    def _load(self) -> None:
        try:
            current = grants.granted(self.context.sandbox)
        except SbxError as error:
            self.on_change(self.vault.update(()))
            raise SbxError(f"{error.message}; no secret is sent until it can be read", error.hint) from None
        self.on_change(self.vault.update(current))

    def _logins(self) -> tuple[str, list[str]]:
        held, policy = self.vault.grants.values(), self.context.service(PolicyService).current
        git = client_settings.git_settings(held) + client_settings.git_rewrites(held, policy)
        return git, client_settings.npm_lines(held)

    async def _send_logins(self) -> None:
        git, npm = self._sent = self._logins()
        await self.context.guest.call("logins", git=git, npm=npm)

    @answers(offer_secrets)
    def offer(self, values: dict[str, str]) -> None:
        self._load()
        self.on_change([name for name, value in values.items() if self.vault.offer(name, value)])
