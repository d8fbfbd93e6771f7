"""Keeping a running task in step with its project, and recording what it gains and loses by that."""

import asyncio
import contextlib
from typing import ClassVar

from sbx.base.errors import SbxError
from sbx.base.files import SandboxDocument
from sbx.mcp.grants import inherited_grants
from sbx.mcp.step import terms
from sbx.policy import store as rules
from sbx.policy.service import POLL_INTERVAL
from sbx.sandbox import client, following
from sbx.sandbox.record import SandboxRecord
from sbx.secrets import grants
from sbx.vm.service import Context, Service

# The audit trail shortens longer lists.
_PER_RECORD = 20


class _Recorded(SandboxDocument):
    """What the audit trail says that the task inherits."""

    NAME: ClassVar[str] = "inherited.json"

    items: list[str] = []


def _inherited(sandbox: SandboxRecord) -> list[str]:
    """In words. Nothing while that cannot be read, which the other services report."""
    try:
        items = [f"secret {name}" for name in grants.inherited(sandbox)]
        for name, grant in inherited_grants(sandbox).items():
            said = (f"{key}={value}" for key, value in terms(grant).items() if value and key != "approved")
            items.append(f"mcp {name} {' '.join(said)}")
        for holder in following.sources(sandbox):
            theirs = rules.for_tasks(holder)
            items += [*map(str, theirs.rules), *(f"preset {each}" for each in theirs.presets or ())]
            items += [f"sensitive {each}" for each in rules.sensitive_servers(holder)]
        signer = grants.SigningGrant.holder_for(sandbox)
        if signer and signer is not sandbox and (key := grants.SigningGrant.of(signer).public_key):
            items.append(f"signing {key}")
    except (SbxError, OSError):
        return []
    return list(dict.fromkeys(items))


def _stamp(sandbox: SandboxRecord) -> object:
    """Changes with every file that holds rules or grants for it."""
    try:
        holders = (sandbox, *following.sources(sandbox))
    except SbxError as error:
        return error.message
    names = ("policy.json", "answered.json", "sensitive.json", "secrets.json", "signing.json", "mcp.json")
    return [rules.stamp_of(each.folder / name) for each in holders for name in names]


class InheritanceService(Service):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stamp: object = None

    async def prepare(self, adopting: bool) -> None:
        if self.context.sandbox.task:
            self._stamp = _stamp(self.context.sandbox)

    async def bind(self) -> None:
        if self.context.sandbox.task:
            self._record()
            self.context.spawn(self._poll())

    async def reload(self) -> None:
        await self.prepare(adopting=True)
        if self.context.sandbox.task:
            self._record()

    def _record(self) -> None:
        sandbox = self.context.sandbox
        before, now = _Recorded.of(sandbox).items, _inherited(sandbox)
        for event, these, those in (("lost", before, now), ("gained", now, before)):
            items = [each for each in these if each not in those]
            for at in range(0, len(items), _PER_RECORD):
                self.context.audit.record(
                    "grant", of="project", event=event, items=items[at : at + _PER_RECORD]
                )
        if before != now:
            _Recorded(items=now).store(sandbox)

    async def _poll(self) -> None:
        """For a command that died before it asked for a reload, and for the project's sensitive mark."""
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            with contextlib.suppress(SbxError, OSError):
                if _stamp(self.context.sandbox) != self._stamp:
                    await asyncio.to_thread(client.reload, self.context.sandbox)
