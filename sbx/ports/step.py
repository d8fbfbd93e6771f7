"""The ways into a sandbox: ports, by `--publish` and by `sbx port`, and its entry for ssh."""

import contextlib
import socket
from typing import Any

import msgspec

from sbx.audit.log import note
from sbx.base import events, files, paths
from sbx.base.errors import SbxError
from sbx.base.values import Port, parse_port
from sbx.ports.pages import Pages, pages_of
from sbx.ports.record import Published, bind_port, published
from sbx.sandbox import client, remotes, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.step import Change, Step


class PortStep(Step):
    def revoke(self, change: Change) -> None:
        for dropped in map(parse_port, change.dropped.publish):
            if stale := [port for port in published(change.sandbox) if _satisfies(port, dropped)]:
                unpublish(change.sandbox, *stale)

    def check(self, change: Change) -> None:
        _choose_host_ports(change.sandbox, [parse_port(text) for text in change.spec.publish])

    def apply(self, change: Change) -> None:
        if change.spec.publish:
            add(change.sandbox, [parse_port(text) for text in change.spec.publish])

    def listed(self, sandbox: SandboxRecord) -> None:
        _list_for_ssh(sandbox, present=True)

    def withdraw(self, sandbox: SandboxRecord) -> None:
        Published.file(sandbox).unlink(missing_ok=True)
        Pages.file(sandbox).unlink(missing_ok=True)  # another sandbox may have its name by now

    def removed(self, sandbox: SandboxRecord) -> None:
        _list_for_ssh(sandbox, present=False)

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        return {
            "ports": [str(port) for port in published(sandbox)],
            "pages": msgspec.to_builtins(pages_of(sandbox)),
        }

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        ports = ", ".join(f"{port.guest_port} at {port.endpoint}" for port in published(sandbox))
        lines = [f"Publishes port {ports}."] if ports else []
        if (site := Pages.of(sandbox).site) and not remotes.client_folder(sandbox.project):
            lines.append(f"Each of its web servers is at {site.url()}, where PORT is that server's port.")
            lines += [f"Serves {page.url}" for page in pages_of(sandbox)]
        return lines


def _list_for_ssh(sandbox: SandboxRecord, *, present: bool) -> None:
    if not (paths.data_dir() / "ssh").exists():
        return
    from sbx.ssh import config

    try:
        with files.locked(config.key_folder() / "config.lock"):
            others = [each.name for each in store.sandboxes() if each.id != sandbox.id]
            config.refresh(sorted([*others, sandbox.name]) if present else others)
        if not present:
            config.known_hosts(sandbox.name).unlink(missing_ok=True)
    except (SbxError, OSError) as error:  # no reason to fail a creation, still less a removal
        events.warn(f"the entries for ssh are out of date: {error}")


def unpublish(sandbox: SandboxRecord, *unwanted: Port) -> None:
    """Open connections end too."""
    with Published.editing(sandbox) as document:
        _record(sandbox, "unpublished", [port for port in document.ports if port in unwanted])
        document.ports = [port for port in document.ports if port not in unwanted]
    client.reload(sandbox)


def _choose_host_ports(sandbox: SandboxRecord, wanted: list[Port]) -> list[Port]:
    """The ports with their host ports chosen. Raises for one that cannot be had. Stores nothing."""
    present = published(sandbox) if wanted else []
    chosen = []
    with contextlib.ExitStack() as held:
        for port in wanted:
            same = [each for each in present if _satisfies(each, port)]
            if not same:
                sockets = [held.enter_context(each) for each in _bind(sandbox, port, present)]
                same = [Port(port.address, sockets[0].getsockname()[1], port.guest_port)]
                present += same
            chosen.append(same[0])
    return list(dict.fromkeys(chosen))


def _satisfies(present: Port, wanted: Port) -> bool:
    return present == Port(wanted.address, wanted.host_port or present.host_port, wanted.guest_port)


def _bind(sandbox: SandboxRecord, port: Port, present: list[Port]) -> list[socket.socket]:
    for each in present:
        if each.endpoint == port.endpoint:
            raise SbxError(
                f"{port.endpoint} already leads to port {each.guest_port} of this sandbox",
                f"choose another host port, or `sbx port unpublish {each}`",
            )
    try:
        return bind_port(port)
    except SbxError as error:
        for other in store.grantees():
            if other.id != sandbox.id and any(each.endpoint == port.endpoint for each in published(other)):
                raise SbxError(f'{error.message}: sandbox "{other.name}" publishes it', error.hint) from None
        raise


def add(sandbox: SandboxRecord, wanted: list[Port]) -> list[Port]:
    """Returns them with their host ports. The supervisor is not told."""
    with Published.editing(sandbox) as document:
        ports = _choose_host_ports(sandbox, wanted)
        added = [port for port in ports if port not in document.ports]
        _record(sandbox, "published", added)
        document.ports += added
    for port in added:
        if not port.is_local:
            events.warn(f"other machines can reach the sandbox's port {port.guest_port} at {port.endpoint}")
    return ports


def _record(sandbox: SandboxRecord, event: str, ports: list[Port]) -> None:
    for port in ports:
        note(sandbox, "port", event=event, host=port.endpoint, guest=port.guest_port)
