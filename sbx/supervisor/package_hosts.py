"""Finding a sandbox's package hosts, from its image and from the host's clients."""

import tomllib
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from sbx.image import mirror
from sbx.image import store as images
from sbx.policy import presets
from sbx.policy import store as rules
from sbx.policy.registries import Registries, registries_path
from sbx.state import paths, store
from sbx.state.sandbox import SandboxRecord

if TYPE_CHECKING:
    from sbx.discovery.clients import ClientSettings


def _writable_by_guests(everyone: list[SandboxRecord]) -> list[Path]:
    folders = [each.project for each in everyone if each.is_live]
    folders += [mount.host for each in everyone for mount in each.mounts if not mount.read_only]
    return [Path(folder) for folder in folders]


def _image_defaults(sandbox: SandboxRecord) -> dict[str, list[str]]:
    """Before the sandbox exists, those of the default image, if that is built."""
    image = images.of(sandbox) if (sandbox.folder / "image").exists() else images.default_image()
    try:
        return msgspec.json.decode((image.folder / "registries.json").read_bytes(), type=dict[str, list[str]])
    except FileNotFoundError:
        return {}


def of_host(*untrusted: Path) -> "ClientSettings":
    from sbx.discovery import clients

    return clients.ask_clients([*untrusted, *_writable_by_guests(store.sandboxes())], mirror.find)


def _suite(sandbox: SandboxRecord) -> str:
    stored = Registries.load_or_new(registries_path(sandbox)).suite
    return stored or str(tomllib.loads((paths.shipped("images") / "default.toml").read_text())["suite"])


def find(sandbox: SandboxRecord) -> Registries:
    from sbx.discovery import mirrors

    defaults, before = _image_defaults(sandbox), Registries.load_or_new(registries_path(sandbox))
    chosen = mirrors.choose(of_host(*_writable_by_guests([sandbox])), defaults, _suite(sandbox))
    return mirrors.reset_stale_files(before, chosen, defaults)


def first_files(sandbox: SandboxRecord) -> dict[str, str]:
    """For a guest that lacks them. An image names no mirror, since it may be given to others."""
    from sbx.discovery import mirrors

    return mirrors.default_sources(_image_defaults(sandbox), _suite(sandbox))


def wanted(sandbox: SandboxRecord) -> bool:
    return presets.discovers(rules.chosen_presets(rules.read_shared(sandbox), rules.read(sandbox)))


def current(sandbox: SandboxRecord, afresh: bool) -> Registries:
    """The package hosts of a running sandbox: found at each start, and the same until the next."""
    path = registries_path(sandbox)
    stored = Registries.load_or_new(path)
    if (path.exists() and not afresh) or not wanted(sandbox):
        return stored
    found = find(sandbox)
    if found != stored or not path.exists():
        found.save(path)
    return found
