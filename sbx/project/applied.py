"""The sbx.toml that a sandbox follows, and what is not in force yet. It must be quick, for `ls`."""

import os
from typing import Any, ClassVar

from sbx.base import events
from sbx.base.errors import SbxError
from sbx.base.files import SandboxDocument
from sbx.sandbox.record import SandboxRecord
from sbx.vm.status import State, state_of
from sbx.workspace import clone

RESIZABLE = ("cpus", "memory", "disk")
_CHANGED_BY = {
    "mount": "sbx mount add",
    "hide": "sbx hide add",
    "auth": "sbx run --auth",
    "image": "sbx upgrade --image",
}


class Applied(SandboxDocument):
    """Kept so that a later `sbx trust` can take the file's grants back."""

    NAME: ClassVar[str] = "project.json"

    text: str = ""
    # The file's values that the sandbox could not take over.
    unmet: dict[str, Any] = {}
    # The restrictions that it took from an untrusted file, in words.
    restrictions: list[str] = []

    def follows_exactly(self, text: str) -> bool:
        """Whether trusting this text would change nothing."""
        return self.text == text and not self.restrictions


def follows_a_file(sandbox: SandboxRecord) -> bool:
    """Also while the project has none. Only sandboxes that were made without defaults never do."""
    return Applied.file(sandbox).exists()


def differs(sandbox: SandboxRecord, key: str, value: Any) -> bool:
    if key == "hide":
        from sbx.workspace.secret_files import normal_glob

        try:
            return any(
                normal_glob(glob, sandbox.project, *sandbox.users_folders) not in sandbox.hide
                for glob in value
            )
        except SbxError:  # `run` reports it
            return True
    if key == "mount":
        from sbx.project import file, trust

        hosts = (
            file.resolved_mount(each, trust.roots_of(sandbox).trusted).partition(":")[0] for each in value
        )
        return not set(hosts) <= {each.host for each in sandbox.mounts}
    return bool(value != getattr(sandbox, key, None))


def pending(sandbox: SandboxRecord, state: State) -> list[str]:
    """What was asked of it and is not in force yet, each with its remedy."""
    name, lines = sandbox.name, []
    unmet = [key for key, value in Applied.of(sandbox).unmet.items() if differs(sandbox, key, value)]
    if keys := [key for key in unmet if key not in (*RESIZABLE, *_CHANGED_BY)]:
        lines.append(
            f'"{name}" keeps the {" and ".join(keys)} that it was created with, whatever sbx.toml says; '
            f"`sbx rm {name}` and run again to change that"
        )
    if keys := [key for key in unmet if key in RESIZABLE]:
        lines.append(f'"{name}" keeps its {" and ".join(keys)}; `sbx resize {name}` changes that')
    lines += [
        f'"{name}" keeps its {key}, whatever sbx.toml says; `{_CHANGED_BY[key]}` changes that'
        for key in unmet
        if key in _CHANGED_BY
    ]
    if state != "stopped":
        from sbx.config.settings import load_settings
        from sbx.workspace import boot_settings

        if changed := " and ".join(boot_settings.waiting(sandbox, load_settings())):
            lines.append(f'"{name}" takes up the new {changed} at its next boot: `sbx restart {name}`')
    if clone.is_unfinished(sandbox):
        lines.append(f'the clone in "{name}" is unfinished; the next command that needs it makes it again')
    if sandbox.workspace != "none" and not os.path.isdir(sandbox.project):
        lines.append(f'the project of "{name}" is gone; if you moved it, run `sbx relocate {name}` there')
    return lines


def warn_of_pending(sandbox: SandboxRecord) -> None:
    try:
        lines = pending(sandbox, state_of(sandbox))
    except SbxError as error:
        lines = [error.message]
    for line in lines:
        events.warn(line)
