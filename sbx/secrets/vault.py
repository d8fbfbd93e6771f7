"""The values that one supervisor holds, in memory only. Each is fetched when it is first needed."""

import asyncio
import math
import re
import time
from collections.abc import Iterable
from typing import NamedTuple

from sbx.base.errors import SbxError
from sbx.http.names import HOST_LOOPBACK
from sbx.secrets import bindings, logins, store
from sbx.secrets.grants import SecretGrant, value_in_environment
from sbx.secrets.scrub import Scrubber
from sbx.secrets.store import LentSecret, Secret

_FETCH_TIMEOUT = 40
# How long a request waits for a client to lend a value again, as after a resume.
_LOAN_TIMEOUT = 15
# Per secret. A command may give a new value every few minutes, and each one slows the scrubber.
_VALUES_KEPT = 16


class _Cached(NamedTuple):
    value: str
    until: float
    # For a login, which another sandbox may refresh.
    stamp: bytes = b""


def _read(secret: Secret) -> str:
    return logins.read_shared(secret.login.agent).access if secret.login else store.read(secret)


class Vault:
    def __init__(self) -> None:
        self.grants: dict[str, SecretGrant] = {}
        # By agent.
        self.logins: dict[str, logins.AgentLogin] = {}
        # By shared login, the digest of the token that the provider last refused.
        self.rejected: dict[str, str] = {}
        self._held: dict[str, SecretGrant] = {}
        # It keeps old values too: an upstream may quote a key after it was rotated or revoked.
        self.scrubber = Scrubber()
        self._recent: dict[str, list[str]] = {}
        self._ever_used: list[bindings.Binding] = []
        self._cached: dict[str, _Cached] = {}
        self._offered: dict[str, str] = {}
        self._fetching: dict[str, asyncio.Task[str]] = {}

    def update(self, grants: Iterable[SecretGrant]) -> set[str]:
        """Returns the secrets that were revoked, rotated or bound anew."""
        now = {each.secret.name: each for each in grants} | self._held
        changed = {name for name, before in self.grants.items() if now.get(name) != before}
        for name in changed:
            self._cached.pop(name, None)
            self._fetching.pop(name, None)
        self._offered = {name: value for name, value in self._offered.items() if name not in changed}
        self.grants = now
        return changed

    def offer(self, name: str, value: str) -> bool:
        """Take a value from the environment of a later command. Returns whether it replaces another."""
        grant = self.grants.get(name)
        if grant is None or grant.secret.is_stored:
            return False
        self._offered[name] = store.checked_value(value)
        if self.cached(name) in (None, self._offered[name]):
            return False
        del self._cached[name]
        # A client renews values that expire. If the user sets a new one, the grant changes.
        return not isinstance(grant.secret, LentSecret)

    def hold(self, grant: SecretGrant, value: str) -> None:
        """Grant a secret that is stored nowhere."""
        self._held[grant.secret.name] = grant
        self.update(list(self.grants.values()))
        self._offered[grant.secret.name] = value

    def at(self, host: str, port: int) -> list[SecretGrant]:
        return [each for each in self.grants.values() if each.secret.binding.covers(host, port)]

    def may_know_value(self, host: str, port: int) -> bool:
        """Whether this host may have been sent a value, even one that is no longer granted."""
        return any(each.covers(host, port) for each in self._ever_used)

    def cached(self, name: str) -> str | None:
        found = self._cached.get(name)
        is_current = found and time.monotonic() < found.until and found.stamp == self._stamp(name)
        return found.value if found and is_current else None

    def _stamp(self, name: str) -> bytes:
        grant = self.grants.get(name)
        return logins.shared_stamp(grant.secret.login.agent) if grant and grant.secret.login else b""

    def reject(self, name: str, value: str) -> None:
        """The upstream refused it, so a command's value or a login's token may have run out early."""
        found, grant = self._cached.get(name), self.grants.get(name)
        # A late refusal of an older token must not hide that of the newest.
        if grant and grant.secret.login and found and found.value == value:
            self.rejected[name] = logins.token_digest(value.encode())
        if found and grant and grant.secret.expires:
            fetched = found.until - grant.secret.ttl
            self._cached[name] = found._replace(until=min(found.until, fetched + 5))

    async def value(self, grant: SecretGrant) -> str:
        """Requests that need it at the same time share one fetch."""
        name = grant.secret.name
        if self.grants.get(name) != grant:
            raise SbxError(f'secret "{name}" has just changed', "try again")
        if (value := self.cached(name)) is not None:
            return value
        task = self._fetching.get(name)
        if task is None or task.done():
            task = self._fetching[name] = asyncio.create_task(self._fetch(grant))
        return await asyncio.shield(task)

    async def _fetch(self, grant: SecretGrant) -> str:
        secret, stamp = grant.secret, self._stamp(grant.secret.name)
        if secret.is_stored:
            try:
                value = await asyncio.wait_for(asyncio.to_thread(_read, secret), _FETCH_TIMEOUT)
            except TimeoutError:
                raise SbxError("the keyring does not answer", "unlock or restart it") from None
        elif isinstance(secret, LentSecret):
            value = await self._from_client(secret.name)
        else:
            value = self._from_environment(grant)
        if secret.binding.signs:
            store.check_aws_value(value)
        self._remember(secret, value)
        if secret.binding not in self._ever_used:
            self._ever_used.append(secret.binding)
        if self.grants.get(secret.name) != grant:
            raise SbxError(f'secret "{secret.name}" has just changed', "try again")
        until = time.monotonic() + (secret.ttl if secret.expires else math.inf)
        self._cached[secret.name] = _Cached(value, until, stamp)
        return value

    def _remember(self, secret: Secret, value: str) -> None:
        # Servers of local models take any word as a key, and masking "ollama" would damage their answers.
        url = secret.binding.url
        if re.fullmatch("[A-Za-z-]{1,12}", value) and url and bindings.Gateway.at(url).host == HOST_LOOPBACK:
            return
        parts = value.split() if secret.binding.signs else [value]
        if secret.name.startswith(bindings.HEADERS_PREFIX):
            parts = bindings.tokens_in(value)
        earlier = [each for each in self._recent.get(secret.name, ()) if each not in parts]
        self._recent[secret.name] = [*earlier, *parts][-_VALUES_KEPT:]
        self.scrubber.keep_only(each for values in self._recent.values() for each in values)

    async def _from_client(self, name: str) -> str:
        deadline = time.monotonic() + _LOAN_TIMEOUT
        while name not in self._offered:
            if time.monotonic() > deadline:
                raise SbxError(
                    f'secret "{name}" is kept on another machine, which is not connected',
                    "run `sbx start` there",
                )
            await asyncio.sleep(0.1)
        return self._offered[name]

    def _from_environment(self, grant: SecretGrant) -> str:
        name = grant.secret.name
        if value := self._offered.get(name) or value_in_environment(grant.secret, grant.from_env):
            return store.checked_value(value)
        hint = f"sbx secret set {name}"
        if name.startswith(bindings.HEADERS_PREFIX):
            hint = f"`sbx run` again with {grant.from_env} set"
        elif grant.from_env:
            hint += f", or `sbx run` again with {grant.from_env} set"
        raise SbxError(f'secret "{name}" has no value on the host', hint)
