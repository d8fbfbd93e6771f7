"""sbx's folders. Each is private to the user, and is refused if somebody else owns it."""

import os
import stat
from pathlib import Path

import platformdirs

from sbx.base.errors import SbxError

# The folder of the package `sbx`.
PACKAGE = Path(__file__).resolve().parents[1]

# A socket's path holds 107 bytes, and libvirt puts its monitor this far down.
_MAX_RUN_DIR = 107 - len("/v/lib/qemu/domain-99-sbx/monitor.sock")


def private(folder: Path) -> Path:
    """Create a folder that only this user can enter, or check the one that is there."""
    try:
        found = folder.stat()
    except FileNotFoundError:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.stat()
    if found.st_uid != os.geteuid():
        raise SbxError(
            f"{folder} belongs to another user (uid {found.st_uid})",
            "run sbx as that user, or point the XDG variables or SBX_RUNTIME_DIR at folders of your own",
        )
    if stat.S_IMODE(found.st_mode) & 0o077:
        folder.chmod(0o700)
    return folder


def config_dir() -> Path:
    return private(platformdirs.user_config_path("sbx"))


def data_dir() -> Path:
    return private(platformdirs.user_data_path("sbx"))


def worktrees_dir() -> Path:
    """The worktrees of tasks. It is beside the data folder, since no project may lie inside that."""
    return data_dir().parent.resolve() / "sbx-tasks"


def cache_dir() -> Path:
    return private(platformdirs.user_cache_path("sbx"))


def log_dir() -> Path:
    """Audit trails and debug logs. They outlive their sandboxes."""
    return private(platformdirs.user_state_path("sbx"))


def runtime_dir() -> Path:
    """Sockets. Not XDG_RUNTIME_DIR, which goes away at logout while sandboxes keep running."""
    folder = Path(os.environ.get("SBX_RUNTIME_DIR") or f"/tmp/sbx-{os.geteuid()}").absolute()
    if folder.is_symlink():
        raise SbxError(f"{folder} is a symbolic link", "remove it, or set SBX_RUNTIME_DIR to a short path")
    return private(folder)


def empty_dir() -> Path:
    """Where host programs start, so that no project's settings reach them."""
    return private(runtime_dir() / "empty")


def shipped(name: str) -> Path:
    """A data folder of the project (images, profiles, hooks...), in a wheel or in a checkout."""
    in_wheel = PACKAGE / "data" / name
    return in_wheel if in_wheel.is_dir() else PACKAGE.parent / name


def check_run_dir(run_dir: Path) -> None:
    if len(os.fsencode(run_dir)) > _MAX_RUN_DIR:
        raise SbxError(
            f"{run_dir.parent} is too long a path for sockets", "set SBX_RUNTIME_DIR to a short one"
        )
