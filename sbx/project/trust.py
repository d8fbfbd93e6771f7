"""The copy of sbx.toml that the user last trusted. Only that copy can grant anything.

It also stays in force while the file is changed or gone. Falling back on the defaults instead would let an
agent undo `workspace = "clone"` or `hide` just by touching the file.
"""

import hashlib
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec

from sbx.base import events, paths
from sbx.base.errors import SbxError
from sbx.base.files import Document
from sbx.base.values import Duration, Size, parse_port, show_duration, show_size
from sbx.config.options import OPTION_FLAGS
from sbx.policy import presets
from sbx.policy.rules import RuleSpec
from sbx.project import file
from sbx.project.file import ProjectFile
from sbx.sandbox.record import SandboxRecord

_WORDING = {key: flag.effect for key, flag in OPTION_FLAGS.items() if flag.effect} | {
    "guest_only": "keeps folders named {} on the guest's disk",
    "deny": "keeps the sandbox from {}",
    "packages": "installs in the guest: {}",
    "setup": "runs in the guest, once: {}",
    "start": "runs in the guest, at each boot: {}",
    "check": "runs in a guest, before a task lands: {}",
}
_WORKSPACES = {
    "mount": "shares the project folder, writable",
    "sync": "keeps the project folder in step with the sandbox's copy, both ways",
    "clone": "gives the sandbox a clone, and shares no project folder",
    "none": "gives the sandbox none of the project",
}


class Trusted(Document, kw_only=True):
    text: str = ""
    # The real path of each mount when the user reviewed it. A folder can later be swapped for a link.
    mounts: list[str] = []

    @classmethod
    def of(cls, text: str, root: Path) -> "Trusted":
        mounts = [file.resolved_mount(each, root) for each in file.parse(text, root).mount]
        return cls(text=text, mounts=mounts)

    def contents(self, root: Path) -> ProjectFile:
        contents = file.parse(self.text, root)
        contents.mount = self.mounts
        return contents


class _Folder(Document):
    """The folder that was trusted. Another project can take its path later."""

    identity: str = ""


def _path(root: Path) -> Path:
    digest = hashlib.sha256(os.fsencode(root)).hexdigest()
    return paths.private(paths.data_dir() / "trusted") / f"{digest}.json"


def _folder_path(root: Path) -> Path:
    return _path(root).with_suffix(".folder.json")


def _identity(root: Path) -> str:
    if sys.platform != "linux":
        return f"{root.stat().st_ino}:{root.stat().st_birthtime}"
    from sbx.tree.reading import identity_of

    return identity_of(os.path.realpath(root))


def load(root: Path) -> Trusted | None:
    try:
        return Trusted.load(_path(root))
    except FileNotFoundError:
        return None


class Roots(NamedTuple):
    """Where a sandbox's sbx.toml is. The two differ only for a linked worktree."""

    # The folder whose trusted copy applies, and where its relative mounts start.
    trusted: Path
    # The folder with the file as it is now, which can only restrict.
    current: Path


def roots_of(sandbox: SandboxRecord) -> Roots:
    """A worktree has its main checkout's trust, unless the user has trusted it by itself."""
    *nearer, main = map(Path, sandbox.users_folders)
    trusted = next((each for each in nearer if _path(each).exists()), main)
    return Roots(trusted, next((each for each in nearer if os.path.lexists(each / file.NAME)), trusted))


def text_for(sandbox: SandboxRecord) -> str:
    return (load(roots_of(sandbox).trusted) or Trusted()).text


def contents_for(sandbox: SandboxRecord) -> ProjectFile:
    root = roots_of(sandbox).trusted
    return (load(root) or Trusted()).contents(root)


def save(root: Path, trusted: Trusted) -> None:
    trusted.save(_path(root))
    _Folder(identity=_identity(root)).save(_folder_path(root))


def revoke(root: Path) -> None:
    _path(root).unlink(missing_ok=True)
    _folder_path(root).unlink(missing_ok=True)


def check_folder(root: Path, trusted: Trusted) -> None:
    """Another folder at the path takes over the trust only if it has the very same file."""
    then, now = _Folder.load_or_new(_folder_path(root)).identity, _identity(root)
    if not trusted.text or then == now:
        return
    if then and file.read_text(root) != trusted.text:
        raise SbxError(
            f"you trusted the {file.NAME} of another folder that was at {root}",
            "`sbx trust` reviews this folder's file, and `sbx trust --revoke` forgets the other's",
        )
    _Folder(identity=now).save(_folder_path(root))


def checked(root: Path) -> Trusted:
    """The trusted copy, or an empty one. The folder and the mounts must still be those that were reviewed."""
    trusted = load(root) or Trusted()
    check_folder(root, trusted)
    for then, now in zip(trusted.mounts, Trusted.of(trusted.text, root).mounts, strict=True):
        if then != now:
            raise SbxError(
                f"a mount in {file.NAME} led to {then} when it was trusted, and now leads to {now}",
                "look at that path, then `sbx trust`",
            )
    return trusted


def unreviewed(roots: Roots) -> ProjectFile | None:
    """The file, if there is one and it is not the trusted one."""
    text, trusted = file.read_text(roots.current), load(roots.trusted)
    return None if text is None or (trusted and trusted.text == text) else file.parse(text, roots.current)


def unreviewed_if_readable(roots: Roots, *, decides_workspace: bool = False) -> ProjectFile | None:
    """A mistake elsewhere in the file must not let a run start without its `deny`, `hide` or clone."""
    text = ""
    try:
        text = file.read_text(roots.current) or ""
        return unreviewed(roots)
    except (SbxError, OSError) as error:
        if re.search(r"""^\s*["']?(deny|hide)\b""", text, re.MULTILINE | re.IGNORECASE):
            message = f"what {file.NAME} denies or hides cannot be applied: {error}"
            raise SbxError(message, getattr(error, "hint", "check its owner and permissions")) from None
        if decides_workspace:
            raise SbxError(
                f"{file.NAME} may ask for a clone, and cannot be read: {error}",
                "correct it, or choose with --clone or --workspace sync",
            ) from None
        return None  # `warn_if_untrusted` names the error


def warn_if_untrusted(roots: Roots) -> None:
    trusted = load(roots.trusted)
    try:
        text = file.read_text(roots.current)
    except (SbxError, OSError) as error:
        events.warn(f"{error}; {'the copy that you trusted applies' if trusted else 'it has no effect'}")
        return
    if trusted is None and text is not None:
        events.warn(f"{file.NAME} grants nothing until you have reviewed it: sbx trust")
    elif trusted and text is None:
        events.warn(f"{file.NAME} is gone, but the copy that you trusted applies until `sbx trust --revoke`")
    elif trusted and text != trusted.text and roots.current != roots.trusted:
        events.warn(
            f"this worktree's {file.NAME} is not the one that you trusted in {roots.trusted}, "
            "which applies until you review this one: sbx trust"
        )
    elif trusted and text != trusted.text:
        events.warn(
            f"{file.NAME} has changed; the copy that you trusted applies until you review it: sbx trust"
        )


def effects(contents: ProjectFile) -> list[str]:
    """What the file does, in words: a line for each thing that it sets."""
    lines = []
    for key, value in msgspec.structs.asdict(contents).items():
        if isinstance(value, dict):
            value = [f"{name}={text}" for name, text in value.items()]
        for item in value if isinstance(value, list) else [value]:
            if item is not None and item is not False:
                lines.append(_effect(key, item))
    return lines


def _effect(key: str, item: object) -> str:
    if isinstance(item, RuleSpec):
        limits = [
            f"{name.replace('_', '-')} {_shown(value)}".removesuffix(" True")
            for name, value in msgspec.structs.asdict(item).items()
            if name != "host" and value is not None and value is not False and value != []
        ]
        return _WORDING["allow"].format(item.host) + (f" ({'; '.join(limits)})" if limits else "")
    text = _shown(item)
    if key == "workspace":
        return _WORKSPACES[text]
    if key == "include" and text.startswith("!"):
        return f"excepts {text[1:]} from what it includes"
    if key == "mount":
        host, _, guest = text.removesuffix(":ro").partition(":")
        access = "read-only" if text.endswith(":ro") else "WRITABLE"
        return f"shares the host folder {host}, {access}" + (f", at {guest}" if guest else "")
    if key == "publish":
        port = parse_port(text)
        reach = "" if port.is_local else ", OPEN TO OTHER MACHINES"
        return f"publishes port {port.guest_port} at {port.endpoint}{reach}"
    if key == "preset":
        is_open = "open" in presets.expand(presets.checked([text]))
        return f"uses the network preset {text}" + (": ANY public address" if is_open else "")
    return _WORDING.get(key, f"sets {key} to {{}}").format(text)


def _shown(value: object) -> str:
    if isinstance(value, Size):
        return show_size(value)
    if isinstance(value, Duration):
        return show_duration(value)
    return ",".join(value) if isinstance(value, list) else str(value)
