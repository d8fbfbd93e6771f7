"""A temporary installation of sbx, which has none of the user's sandboxes, rules or secrets."""

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

from sbx import events
from sbx.config.settings import Settings
from sbx.image import store as images
from sbx.provision import removal
from sbx.provision.steps.machine import ensure_image
from sbx.state import files, paths, store
from sbx.vm import faults


def machine_settings(user: Settings) -> str:
    """The start of its config.toml: those of the user's settings that decide whether a machine can run."""
    return (
        f'accel = "{user.accel}"\narch = "{user.arch}"\nnested = {str(user.nested).lower()}\n'
        f'[limits]\nboot_timeout = "{user.limits.boot_timeout:.3f}s"\n'
    )


@contextlib.contextmanager
def temporary(name: str, *, shares_cache: bool, variables: tuple[str, ...] = ()) -> Iterator[Path]:
    """Moves this process and its children there for good. Yields its folder, which is deleted afterwards.

    One that `shares_cache` also keeps QEMU's logs of faults where the user's are. `variables` are kept.
    """
    image = ensure_image(images.DEFAULT)
    folder, runtime = paths.data_dir().resolve() / name, paths.runtime_dir() / name
    wanted = ("PATH", "PYTHON", "LANG", *variables)
    env = {key: value for key, value in os.environ.items() if key.startswith(wanted)}
    env |= {"HOME": str(folder / "home"), "SBX_RUNTIME_DIR": str(runtime)}
    logs = faults.kept_logs_dir() if shares_cache else None
    if shares_cache:
        env["XDG_CACHE_HOME"] = str(paths.cache_dir().parent)
    lock = folder.with_suffix(".lock")
    with files.locked(lock, lambda: events.notice(f"Waiting for another `sbx {name}`")):
        # A run that was killed leaves this behind. Its machines end by themselves.
        shutil.rmtree(folder, ignore_errors=True)
        os.environ.clear()
        os.environ.update(env)
        try:
            paths.private(folder)
            if logs:
                (paths.log_dir() / logs.name).symlink_to(logs)
            if images.default_image() != image:  # it was pulled, or is in the other cache
                images.name_link(images.DEFAULT).symlink_to(image.folder)
            yield folder
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            # An interruption may have cut their removal short.
            for sandbox in store.scan()[0]:
                removal.remove(sandbox, purge=True)
            for each in (folder, runtime):
                shutil.rmtree(each, ignore_errors=True)
            lock.unlink()
