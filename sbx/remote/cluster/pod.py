"""`python -m sbx.remote.cluster.pod` is a pod's main program. It suspends the sandbox when the pod ends."""

import shutil
import signal
import sys
import threading
from pathlib import Path

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.config import operations as settings
from sbx.config import reader
from sbx.config.settings import guest_arch, load_settings, settings_path
from sbx.images import store as images
from sbx.remote.cluster.manifests import EMULATE, READY_FILE
from sbx.sandbox import store
from sbx.vm import host
from sbx.vm.calls import start_machine, suspend_machine
from sbx.vm.status import state_of

_GUEST = Path("/usr/share/sbx/guest")
CONFIG_MAP = Path("/etc/sbx")
_MARK = "evicted"
_NODES = 'see "Nodes" in docs/kubernetes.md'
_ALLOW_NAMESPACES = f"the node must allow them, on Ubuntu 24.04 by AppArmor's profile for bwrap: {_NODES}"
_ALLOW_KVM = f"the node must give it to the pod's user, by device_ownership_from_security_context: {_NODES}"


def _take_settings() -> None:
    """From the ConfigMap, whose keys cannot hold a slash. The client's global rules are kept elsewhere."""
    shutil.rmtree(paths.config_dir())
    for source in CONFIG_MAP.glob("[!.]*"):
        folder, _, name = source.name.partition(".")
        target = paths.config_dir() / (f"{folder}/{name}" if folder in ("agents", "presets") else source.name)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)


def _emulate() -> None:
    """The pod sees the node's CPU, so "auto" would insist on a /dev/kvm that it was not given."""
    if load_settings().accel == "auto":
        text = reader.decode(path.read_bytes(), path) if (path := settings_path()).exists() else ""
        path.write_text(settings.with_value(text, ("accel",), "tcg"), encoding="utf-8")


def _check_node() -> None:
    """Nothing in a pod can mend these, so the remedies are for whoever runs the node."""
    accel, guest = load_settings().accel, guest_arch()
    try:
        host.check_namespaces()
    except SbxError as error:
        raise SbxError(error.message, _ALLOW_NAMESPACES) from None
    try:
        host.choose_accel(accel, guest)
    except SbxError as error:
        raise SbxError(error.message, _ALLOW_KVM) from None


def prepare(arguments: list[str]) -> None:
    """Exits with the reason if no sandbox could run here. The client reads it from the pod's status."""
    try:
        _take_settings()
        if EMULATE in arguments:
            _emulate()
        _check_node()
    except SbxError as error:
        sys.exit(f"{error.message}; {error.hint}")


def main() -> None:
    ending = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: ending.set())
    Path(READY_FILE).unlink(missing_ok=True)
    prepare(sys.argv[1:])
    for guest in _GUEST.iterdir():
        images.adopt_default(images.Image(guest))
    for sandbox in store.sandboxes():
        if (sandbox.folder / _MARK).exists():
            try:
                start_machine(sandbox)
            except SbxError as error:
                print(f"error: {error.message}; {error.hint}", file=sys.stderr, flush=True)
            (sandbox.folder / _MARK).unlink()
    Path(READY_FILE).touch()
    ending.wait()
    for sandbox in store.sandboxes():
        if state_of(sandbox) in ("running", "paused"):
            (sandbox.folder / _MARK).touch()
            suspend_machine(sandbox)


if __name__ == "__main__":
    main()
