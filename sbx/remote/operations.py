"""Choosing the machine that sandboxes run on."""

import importlib.util
import threading

import msgspec

from sbx.base import events
from sbx.base.errors import AlreadyExistsError, NotFoundError, SbxError, UsageError
from sbx.base.values import checked_name
from sbx.remote.host import Host, send_rules
from sbx.sandbox import client, remotes, store
from sbx.sandbox.remotes import LOCAL, Remotes


class ContextInfo(msgspec.Struct):
    # None for a host that was only ever named by its address.
    name: str | None
    address: str | None
    current: bool
    # Those that it may hold.
    secrets: list[str]


def names() -> list[str]:
    return [LOCAL, *remotes.load().contexts]


def list_all() -> list[ContextInfo]:
    stored, current = remotes.load(), remotes.current()
    seen = {current, *stored.secrets, *(each.host for each in store.stubs())}
    unnamed = sorted(each for each in seen if each and each not in stored.contexts.values())
    places = [(LOCAL, None), *sorted(stored.contexts.items()), *((None, each) for each in unnamed)]
    return [
        ContextInfo(name, address, address == current, stored.secrets.get(address or "", []))
        for name, address in places
    ]


def add(context: str, address: str) -> None:
    address = remotes.checked_address(address)
    with Remotes.edit(remotes.path()) as stored:
        if checked_name(context, "context") == LOCAL or stored.contexts.get(context, address) != address:
            raise AlreadyExistsError(f'there is a context "{context}" already', "choose another name")
        stored.contexts[context] = address


def use(host: str) -> None:
    """Make a context or an address the default."""
    address = remotes.address_of(host)
    with Remotes.edit(remotes.path()) as stored:
        stored.current = address and (host.strip() if host.strip() in stored.contexts else address)


def remove(host: str) -> None:
    """Forget a context or an address, and end all that this machine grants there. Its sandboxes stay."""
    from sbx.remote import stubs
    from sbx.secrets import grants

    if (address := remotes.address_of(host)) is None:
        raise UsageError("this machine cannot be removed", "name another context")
    if all(each.address != address for each in list_all()):
        raise NotFoundError(f"nothing is known of {address}", "`sbx context ls` lists the hosts")
    with Remotes.edit(remotes.path()) as stored:
        if stored.contexts.get(stored.current or "", stored.current) == address:
            stored.current = None
        stored.contexts = {name: each for name, each in stored.contexts.items() if each != address}
        stored.secrets.pop(address, None)
    for stub in stubs.on_host(address):
        try:
            if grants.revoke_all(stub):
                client.apply_changes(stub)
        except SbxError as error:
            events.warn(f'"{stub.name}" may hold its secrets until it stops: {error.message}')
        stubs.forget(stub)


known: dict[str, Host] = {}
_adding = threading.Lock()


def host_at(address: str) -> Host:
    with _adding:
        if address not in known:
            known[address] = Host(address) if address.startswith("ssh:") else _cluster(address)
        return known[address]


def spread_rules() -> None:
    """Bring the global rules to every host with a sandbox of ours. One that has no grants has no link."""
    for address in sorted({str(each.host) for each in store.stubs()}):
        try:
            for server in host_at(address).servers():
                send_rules(server)
        except SbxError as error:
            events.warn(
                f"sandboxes on {address} keep the earlier global rules: {error.message}; "
                f"`sbx --host {address} ls` sends the new ones"
            )


def _cluster(address: str) -> Host:
    if importlib.util.find_spec("kubernetes") is None:
        raise SbxError(
            "Kubernetes needs its client library",
            "in a clone of sbx: uv tool install '.[kubernetes]', or .venv/bin/pip install kubernetes",
        )
    from sbx.remote.cluster.host import Cluster

    return Cluster(address)
