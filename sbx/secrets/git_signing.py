"""Signing git objects with one ssh key of the user's.

The signature's namespace is always `git`, and ssh hashes that into what it signs. So no signature made here
logs in anywhere, whatever the guest sends.
"""

import os
import re
import tempfile
from pathlib import Path
from typing import ClassVar

from sbx.audit.log import note
from sbx.base import process
from sbx.base.errors import SbxError
from sbx.base.files import SandboxDocument
from sbx.config import formats
from sbx.sandbox.record import SandboxRecord

MAX_OBJECT = 1 << 20
_ID = r"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_OBJECTS = {
    "commit": re.compile(rf"tree {_ID}\n(?:parent {_ID}\n)*author .*\ncommitter (.*) [0-9]+ \S+\n".encode()),
    "tag": re.compile(rf"object {_ID}\ntype \w+\ntag .+\ntagger (.*) [0-9]+ \S+\n".encode()),
}
_PUBLIC = re.compile(r"(?:ssh|ecdsa|sk)-[\w@.-]+ [A-Za-z0-9+/=]+")
_HINT = "a key with a passphrase must be in your ssh agent: `ssh-add KEY`"


class SigningGrant(SandboxDocument, kw_only=True):
    NAME: ClassVar[str] = "signing.json"

    # None once it is revoked.
    public_key: str | None = None
    # None if only the agent has the key.
    path: str | None = None
    agent: str | None = None

    @classmethod
    def for_key(cls, key: str) -> "SigningGrant":
        """`key` is written as git's user.signingKey: a public or private key's file, or a public key."""
        grant = cls(agent=os.environ.get("SSH_AUTH_SOCK"))
        if not (public := _PUBLIC.match(key.removeprefix("key::"))):
            path = Path(key).expanduser().resolve()
            if not path.is_file():
                raise SbxError(
                    f"there is no key at {path}", "name an ssh key's file, like ~/.ssh/id_ed25519.pub"
                )
            grant.path = str(path)
            texts = (
                formats.read(each).decode("utf-8-sig", "replace")
                for each in (path, Path(f"{path}.pub"))
                if each.is_file()
            )
            public = next(filter(None, map(_PUBLIC.match, texts)), None)
            public = public or _PUBLIC.match(grant._keygen("-y", "-f", grant.path).decode())
        assert public
        grant.public_key = public[0]
        grant.sign(b"sbx checks that this key can sign.\n")
        return grant

    def apply(self, sandbox: SandboxRecord) -> None:
        """A grant that cannot be recorded is not made, and a revocation is made regardless."""
        if self.public_key:
            note(sandbox, "grant", of="signing", event="granted", key=self.public_key)
        had = self.of(sandbox).public_key
        self.store(sandbox)
        if had and not self.public_key:
            note(sandbox, "grant", of="signing", event="revoked", key=had)

    def _keygen(self, *args: str, input: bytes = b"") -> bytes:
        # The agent's socket changes with each login.
        sockets = (
            each for each in (self.agent, os.environ.get("SSH_AUTH_SOCK")) if each and os.path.exists(each)
        )
        env = {
            "SSH_ASKPASS": "/bin/false",
            "SSH_ASKPASS_REQUIRE": "force",
            "SSH_AUTH_SOCK": next(sockets, ""),
        }
        return process.run(["ssh-keygen", *args], hint=_HINT, env=env, input=input, timeout=60).stdout

    def sign(self, data: bytes) -> bytes:
        with tempfile.NamedTemporaryFile("w", suffix=".pub") as public:
            print(self.public_key, file=public, flush=True)
            return self._keygen("-Y", "sign", "-n", "git", "-f", self.path or public.name, input=data)


def describe(data: bytes) -> dict[str, str] | None:
    """For the audit trail. None unless it is a commit or a tag."""
    for kind, pattern in _OBJECTS.items():
        if found := pattern.match(data):
            texts = found[1], data.partition(b"\n")[0], data.partition(b"\n\n")[2].partition(b"\n")[0]
            return {"object": kind} | {
                name: text[:200].decode(errors="replace")
                for name, text in zip(("signer", "of", "subject"), texts, strict=True)
            }
    return None
