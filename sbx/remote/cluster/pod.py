"""`python -m sbx.remote.cluster.pod` is a pod's main program. It suspends the sandbox when the pod ends."""

import shutil
import signal
import sys
import threading
from pathlib import Path

from sbx.control import client, messages
from sbx.control.status import state_of
from sbx.errors import SbxError
from sbx.image import store as images
from sbx.provision import power
from sbx.remote.cluster.manifests import READY_FILE
from sbx.state import paths, store

_GUEST = Path("/usr/share/sbx/guest")
_SETTINGS = Path("/etc/sbx")
_MARK = "evicted"


def _take_settings() -> None:
    """From the ConfigMap, whose keys cannot hold a slash. The client's global rules are kept elsewhere."""
    shutil.rmtree(paths.config_dir())
    for source in _SETTINGS.glob("[!.]*"):
        folder, _, name = source.name.partition(".")
        target = paths.config_dir() / (f"{folder}/{name}" if folder in ("agents", "presets") else source.name)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)


def main() -> None:
    ending = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: ending.set())
    Path(READY_FILE).unlink(missing_ok=True)
    _take_settings()
    for guest in _GUEST.iterdir():
        images.adopt_default(images.Image(guest))
    for sandbox in store.sandboxes():
        if (sandbox.folder / _MARK).exists():
            try:
                power.start(sandbox)
            except SbxError as error:
                print(f"error: {error.message}; {error.hint}", file=sys.stderr, flush=True)
            (sandbox.folder / _MARK).unlink()
    Path(READY_FILE).touch()
    ending.wait()
    for sandbox in store.sandboxes():
        if state_of(sandbox) in ("running", "paused"):
            (sandbox.folder / _MARK).touch()
            client.start_and_send(sandbox, messages.Suspend())


if __name__ == "__main__":
    main()
