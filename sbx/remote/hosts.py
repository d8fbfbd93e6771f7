"""The hosts that this process uses."""

import importlib.util
import threading

from sbx.errors import SbxError
from sbx.remote.host import Host

_known: dict[str, Host] = {}
_adding = threading.Lock()


def at(address: str) -> Host:
    with _adding:
        if address not in _known:
            _known[address] = Host(address) if address.startswith("ssh:") else _cluster(address)
        return _known[address]


def _cluster(address: str) -> Host:
    if importlib.util.find_spec("kubernetes") is None:
        raise SbxError(
            "Kubernetes needs its client library",
            "in a clone of sbx: uv tool install '.[kubernetes]', or .venv/bin/pip install kubernetes",
        )
    from sbx.remote.cluster.host import Cluster

    return Cluster(address)
