"""The hosts that this process uses."""

import importlib.util
import threading

from sbx.base import events
from sbx.base.errors import SbxError
from sbx.remote.host import Host, send_rules
from sbx.sandbox import store

known: dict[str, Host] = {}
_adding = threading.Lock()


def at(address: str) -> Host:
    with _adding:
        if address not in known:
            known[address] = Host(address) if address.startswith("ssh:") else _cluster(address)
        return known[address]


def spread_rules() -> None:
    """Bring the global rules to every host with a sandbox of ours. One that has no grants has no link."""
    for address in sorted({str(each.host) for each in store.stubs()}):
        try:
            for server in at(address).servers():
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
