"""The settings that a sandbox reads only when it boots."""

from pathlib import Path

from sbx.config.settings import Settings
from sbx.state.booted import Booted
from sbx.state.guest_hooks import GuestHooks
from sbx.state.sandbox import SandboxRecord
from sbx.workspace.record import Workspace


def wanted(sandbox: SandboxRecord, settings: Settings) -> dict[str, bool | list[str]]:
    values: dict[str, bool | list[str]] = {"start": GuestHooks.of(sandbox).start, "nested": settings.nested}
    if sandbox.is_live:
        record = Workspace.of(sandbox)
        values["guest_only"] = sorted({*settings.files.guest_only, *record.guest_only})
        values["own_dependencies"] = settings.files.own_dependencies and record.own_dependencies
    return values


def waiting(sandbox: SandboxRecord, settings: Settings) -> list[str]:
    """The names of those that have changed since."""
    booted = Booted.of(sandbox).settings
    return [key for key, value in wanted(sandbox, settings).items() if booted.get(key, value) != value]


def decide(sandbox: SandboxRecord, settings: Settings) -> None:
    """Call it before a boot."""
    booted = Booted(settings=wanted(sandbox, settings))
    if booted.settings.get("own_dependencies") and sandbox.workspace == "mount":
        from sbx.workspace import dependencies

        earlier = Booted.of(sandbox).dependencies
        found = dependencies.find(sandbox.project, Workspace.of(sandbox), earlier)
        # What the user mounted by name stays shared.
        places = [Path(each) for mount in sandbox.mounts for each in (mount.host, mount.guest)]
        booted.dependencies = [
            path for path in found if not any(each.is_relative_to(path) for each in places)
        ]
    booted.store(sandbox)
