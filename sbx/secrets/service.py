"""What a running sandbox was granted: placeholders for the guest, values for the proxy, and signatures."""

import asyncio
import contextlib
import hashlib
from collections.abc import Callable, Collection, Iterable

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.channel.mux import Stream
from sbx.policy.engine import Policy
from sbx.policy.rules import ANY_PORT
from sbx.policy.service import PolicyService
from sbx.policy.store import selector
from sbx.sandbox.server import answers
from sbx.secrets import grants
from sbx.secrets.grants import MAX_OBJECT, SecretGrant, SigningGrant, offer_secrets
from sbx.secrets.vault import Vault
from sbx.vm.service import Context, Service
from sbx.workspace import git, identity

_GIT_HOSTS = ("github.com", "gitlab.com", "bitbucket.org", "codeberg.org")
_WAIT_FOR_GUEST = 5


def _login_settings(grants: Iterable[SecretGrant], policy: Policy) -> tuple[str, list[str]]:
    """Settings that give placeholders to git and npm, which read no token from a variable."""
    for_git, for_npm, git_hosts = "", [], list(_GIT_HOSTS)
    for secret, placeholder, _ in grants:
        for host in (each.removesuffix(":443") for each in secret.binding.hosts):
            if user := secret.binding.git_user:
                git_hosts.append(host)
                for_git += f'[credential "https://{host.replace("**.", "*.")}"]\n'
                for_git += f'\thelper = "!f() {{ echo username={user}; echo password={placeholder}; }}; f"\n'
            if secret.binding.registry == "npm":
                for_npm.append(f"//{host}/:_authToken={placeholder}")
    # ssh remotes go over HTTPS, since the guest has no ssh key. A rule for port 22 shows that it has.
    by_ssh = {rule.host for rule in policy.rules if rule.opens and rule.port in (22, ANY_PORT)}
    for host in dict.fromkeys(git_hosts):
        if host not in by_ssh and not {"*", ":"} & set(host):
            for_git += f'[url "https://{host}/"]\n\tinsteadOf = git@{host}:\n'
            for_git += f"\tinsteadOf = ssh://git@{host}/\n"
    return for_git, for_npm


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
        return _login_settings(self.vault.grants.values(), self.context.service(PolicyService).current)

    async def _send_logins(self) -> None:
        git, npm = self._sent = self._logins()
        await self.context.guest.call("logins", git=git, npm=npm)

    @answers(offer_secrets)
    def offer(self, values: dict[str, str]) -> None:
        self._load()
        self.on_change([name for name, value in values.items() if self.vault.offer(name, value)])


_HOST = "sign.sbx.internal"
_PROGRAM = "/usr/local/bin/sbx-sign"
# Seconds between two signatures, which bounds what a guest can add to the audit trail.
_PAUSE = 0.05


class SigningService(Service):
    """git in the guest sends it a commit or a tag, and gets the signature back."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._turn = asyncio.Lock()
        self._configured: str | None = None

    async def bind(self) -> None:
        # The key that a task inherited may be gone without a trace, and git in its guest still set to use it.
        if self.context.sandbox.task or SigningGrant.file(self.context.sandbox).exists():
            await self._configure(120)

    async def reload(self) -> None:
        # Each request reads the grant anew, so a guest that does not answer gains nothing.
        with contextlib.suppress(SbxError):
            if SigningGrant.in_force(self.context.sandbox).public_key != self._configured:
                await self._configure(10)

    async def _configure(self, timeout: float) -> None:
        key = SigningGrant.in_force(self.context.sandbox).public_key
        settings = {"gpg.format": "ssh", "gpg.ssh.program": _PROGRAM, "user.signingKey": f"key::{key}"}
        settings |= {"commit.gpgSign": "true"}
        files = [
            {"path": _PROGRAM, "text": (paths.shipped("images") / "sbx-sign").read_text(), "mode": 0o755},
            {"path": identity.SIGNING, "text": git.render_settings(settings.items()) if key else ""},
        ]
        await self.context.guest.call("write_files", files=files, timeout=timeout)
        self._configured = key

    def claims(self, host: str, port: int) -> bool:
        return (host, port) == (_HOST, 22)

    async def connect(self, stream: Stream, host: str, port: int) -> None:
        async with self._turn:
            try:
                data = b""
                async with asyncio.timeout(30):
                    while len(data) <= MAX_OBJECT and (more := await stream.read()):
                        data += more
                answer = await self._sign(data)
            except TimeoutError:
                return
            except SbxError as error:
                answer = f"sbx did not sign: {error.message}; on the host: {error.hint}\n".encode()
            await asyncio.sleep(_PAUSE)
        await stream.write(answer)

    async def _sign(self, data: bytes) -> bytes:
        sandbox = self.context.sandbox
        if not (grant := SigningGrant.in_force(sandbox)).public_key:
            raise SbxError("this sandbox has no key", " ".join(["sbx sign grant", *selector(sandbox)]))
        if len(data) > MAX_OBJECT or not (about := grants.describe_signed(data)):
            raise SbxError("it signs only commits and tags of up to 1M", "sign anything else yourself")
        self.context.audit.record("signature", **about, digest=hashlib.sha256(data).hexdigest())
        return await asyncio.to_thread(grant.sign, data)
