"""The signing service. git in the guest sends it a commit or a tag, and gets the signature back."""

import asyncio
import contextlib
import hashlib

from sbx.channel.mux import Stream
from sbx.errors import SbxError
from sbx.policy.store import selector
from sbx.secrets import git_signing
from sbx.secrets.git_signing import MAX_OBJECT, SigningGrant
from sbx.state import paths
from sbx.supervisor.service import Context, Service
from sbx.workspace import git, identity

_HOST = "sign.sbx.internal"
_PROGRAM = "/usr/local/bin/sbx-sign"
# Seconds between two signatures, which bounds what a guest can add to the audit trail.
_PAUSE = 0.05


class SigningService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._turn = asyncio.Lock()
        self._configured: str | None = None

    async def bind(self) -> None:
        if (self.context.sandbox.folder / SigningGrant.NAME).exists():
            await self._configure(120)

    async def reload(self) -> None:
        # Each request reads the grant anew, so a guest that does not answer gains nothing.
        with contextlib.suppress(SbxError):
            if SigningGrant.of(self.context.sandbox).public_key != self._configured:
                await self._configure(10)

    async def _configure(self, timeout: float) -> None:
        key = SigningGrant.of(self.context.sandbox).public_key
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
        if not (grant := SigningGrant.of(sandbox)).public_key:
            raise SbxError("this sandbox has no key", " ".join(["sbx sign grant", *selector(sandbox)]))
        if len(data) > MAX_OBJECT or not (about := git_signing.describe(data)):
            raise SbxError("it signs only commits and tags of up to 1M", "sign anything else yourself")
        self.context.audit.record("signature", **about, digest=hashlib.sha256(data).hexdigest())
        return await asyncio.to_thread(grant.sign, data)
