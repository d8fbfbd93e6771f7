"""Where templates are kept. A template is the snapshot of a guest that has only just booted."""

import contextlib
import hashlib
import shutil
import time
from pathlib import Path

import msgspec

from sbx.state import paths
from sbx.vm import host
from sbx.vm.domain import KERNEL_ARGS
from sbx.vm.records import Hardware

_MAX_UNUSED = 14 * 86400
_RETRY_AFTER = 3600


def templates_dir() -> Path:
    return paths.private(paths.cache_dir() / "templates")


def software_key(guest_code: bytes) -> str:
    return hashlib.sha256(guest_code + f"{host.qemu_identity()} {KERNEL_ARGS}".encode()).hexdigest()[:12]


def folder_for(image_digest: str, built: float, guest_code: bytes, hardware: Hardware, disk: int) -> Path:
    """The name holds everything that makes a template valid. Two builds of one image differ in `built`."""
    shape = hashlib.sha256(msgspec.json.encode((built, hardware, disk))).hexdigest()[:12]
    return templates_dir() / f"{image_digest}-{software_key(guest_code)}-{shape}"


def _failure_note(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.failed")


def note_failure(folder: Path) -> None:
    """So that on a host where templates do not work, not every new sandbox waits for one."""
    with contextlib.suppress(OSError):
        _failure_note(folder).touch()


def failed_lately(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return abs(time.time() - _failure_note(folder).stat().st_mtime) < _RETRY_AFTER
    return False


def forget_unused() -> None:
    """A template's folder is touched at each use."""
    for folder in templates_dir().glob("[!.]*"):
        if folder.is_dir() and time.time() - folder.stat().st_mtime > _MAX_UNUSED:
            shutil.rmtree(folder, ignore_errors=True)
