"""Stubs: this machine's records of sandboxes elsewhere.

A stub holds what only this machine can grant: its secrets, MCP servers and ports. The link stands in for its
supervisor, so code that talks to a guest works on a stub unchanged.
"""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Sequence

from sbx.audit import reader
from sbx.base import files, paths
from sbx.base.errors import NotFoundError, SbxError
from sbx.base.values import checked_name
from sbx.mcp.grants import load_grants
from sbx.ports.pages import Pages
from sbx.ports.record import published
from sbx.project.applied import Applied, follows_a_file
from sbx.remote import served
from sbx.remote.connection import Server, client_id, key_of
from sbx.remote.host import Host
from sbx.sandbox import client, remotes, store
from sbx.sandbox.record import SandboxRecord
from sbx.secrets import grants
from sbx.ssh import config

_BATCH = 100


def id_of(address: str, sandbox_id: str) -> str:
    if not re.fullmatch("[0-9a-f]{12}", sandbox_id):
        raise SbxError(f"{address} has a sandbox with the id {sandbox_id!r}", "remove it on that machine")
    return f"{sandbox_id}+{hashlib.sha256(address.encode()).hexdigest()[:6]}"


def remote_id(stub: SandboxRecord) -> str:
    return stub.id.partition("+")[0]


def is_own(stub: SandboxRecord) -> bool:
    """Whether it was made from a project on this machine."""
    return os.path.isabs(stub.project)


def require_own(stub: SandboxRecord) -> None:
    if not is_own(stub):
        raise SbxError(f'"{stub.name}" was made on another machine, from {stub.project}', "run this there")


def on_host(address: str | None) -> list[SandboxRecord]:
    return [each for each in store.stubs() if each.host == address]


def record(
    address: str, found: served.Description, hide: Sequence[str] = (), planned: SandboxRecord | None = None
) -> SandboxRecord:
    """Make or refresh the stub. Whatever the other machine says, what was hidden from it stays so.

    Whose trust it shares is this machine's word too: that of `planned`, for one that was just made.
    """
    theirs = found.sandbox
    was_sent = theirs.workspace == "none" or found.path in remotes.load().projects.get(address, ())
    own = was_sent and found.key == key_of(found.path)
    earlier = store.lookup(id_of(address, theirs.id))
    known = (planned or earlier or store.planned_for(found.path)) if own else None
    stub = SandboxRecord(
        id=id_of(address, theirs.id),
        host=address,
        name=checked_name(theirs.name),
        project=found.path if own else f"{address}:{found.path}",
        guest_path=theirs.guest_root,
        checkout=known.checkout if known else None,
        task=known.task if known else None,
        workspace="none" if theirs.workspace == "none" else "clone",
        created=theirs.created,
        primary=theirs.primary,
        parent=theirs.parent,
        is_cut_off=theirs.is_cut_off or bool(earlier and earlier.is_cut_off),
        hide=sorted({*theirs.hide, *hide, *(earlier.hide if earlier else ())}),
    )
    if stub != earlier:
        paths.private(stub.folder.parent)
        stub.store()
    if own and found.project_file is not None and not follows_a_file(stub):
        Applied(text=found.project_file).store(stub)
    return stub


def hidden(stub: SandboxRecord) -> list[str]:
    """The project's sandboxes there share one copy of it."""
    return sorted({glob for each in on_host(stub.host) if each.project == stub.project for glob in each.hide})


def find(server: Server, name: str | None) -> SandboxRecord:
    return record(server.address, server.call(served.describe, name))


def has_grants(stub: SandboxRecord) -> bool:
    return bool(grants.granted(stub) or load_grants(stub) or published(stub) or Pages.of(stub).site)


def connect(stub: SandboxRecord) -> None:
    """Put its grants in force there, and keep serving them after this command has ended."""
    if has_grants(stub) or grants.revoked(stub):
        client.apply_changes(stub)


def send_records(server: Server, stub: SandboxRecord) -> None:
    """Copy what was recorded here to the sandbox's own trail. That has its own records of secrets."""
    progress = stub.folder / "sent"
    with files.locked(stub.folder / "sent.lock"):
        unsent = reader.records(stub.id, after=int(progress.read_text()) if progress.exists() else 0)
        while batch := list(itertools.islice(unsent, _BATCH)):
            if shared := [each for each in batch if each["kind"] not in ("secret", "rotation")]:
                server.call(served.add_records, remote_id(stub), client_id(), shared)
            files.write_atomic(progress, str(batch[-1]["n"]).encode())


def forget_if_gone(host: Host, stub: SandboxRecord) -> None:
    """A machine that cannot be reached may still have the sandbox, so then its stub stays."""
    with contextlib.suppress(SbxError):
        try:
            host.server(remote_id(stub), wake=False).call(served.describe, remote_id(stub))
        except NotFoundError:
            forget(stub)


def forget(stub: SandboxRecord) -> None:
    """Its link then ends."""
    (stub.folder / "sandbox.json").unlink(missing_ok=True)
    with contextlib.suppress(SbxError, OSError):
        client.reload(stub, timeout=10)
    shutil.rmtree(stub.folder, ignore_errors=True)
    shutil.rmtree(stub.run_dir, ignore_errors=True)
    if (paths.data_dir() / "ssh").exists():
        config.known_hosts(stub.alias).unlink(missing_ok=True)
