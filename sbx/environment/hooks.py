"""Hooks: the user's own programs, which run on the host when something happens to a sandbox."""

import asyncio
import contextlib
import json
import os
import re
import signal
import stat
import tempfile
from pathlib import Path
from typing import Any, Literal

import msgspec

from sbx.base import events, files, paths, process
from sbx.base.errors import AlreadyExistsError, SbxError, UsageError
from sbx.base.text import one_line
from sbx.workspace.record import writable_folders

EVENTS = {
    "before-start": "before a sandbox starts or wakes; a failure refuses the start",
    "after-stop": "after its VM is gone",
    "on-denial": "when a request is refused",
    "on-approval-request": "when a request waits for your answer",
    "on-state-change": "when an agent works, waits for you, is done or has failed",
}

# Enough to reach the desktop and to call sbx. Keys in the supervisor's environment stay there.
_INHERITED = ("HOME", "USER", "LOGNAME", "LANG", "TZ", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY")
_INHERITED_PREFIXES = ("LC_", "XDG_", "DBUS_", "SBX_RUNTIME_DIR")


def hook_path(event: str) -> Path:
    return paths.config_dir() / "hooks" / event


def misnamed_hooks() -> list[str]:
    """A warning for each file that is surely meant as a hook, and that no event would run."""
    warnings = []
    for path in sorted((paths.config_dir() / "hooks").glob("*")):
        meant = re.sub(r"\.(sh|bash|py|js|rb|pl)$", "", path.name.lower()).replace("_", "-")
        if meant in EVENTS and not os.path.lexists(hook_path(meant)):
            warnings.append(f"the hook {path} never runs; rename it to {meant}")
    return warnings


def _checked_environment(hook: Path) -> dict[str, str]:
    """The variables to run a hook with. Raises unless only the user can have written the hook."""
    untrusted = writable_folders()
    try:
        real = hook.resolve(strict=True)
    except (OSError, RuntimeError):
        raise SbxError(f"the hook {hook} is a broken link", "fix it or remove it") from None
    for top in untrusted:
        if real.is_relative_to(top):
            raise SbxError(
                f"the hook {hook} leads into {top}, which a sandbox can write", "use a copy, not a link"
            )
    found = real.stat()
    if found.st_uid not in (0, os.geteuid()) or found.st_mode & stat.S_IWOTH:
        raise SbxError(f"another user can change the hook {hook}", "make it yours, and chmod o-w it")
    if not real.is_file() or not os.access(real, os.X_OK):
        raise SbxError(f"the hook {hook} is not executable", f"chmod +x {hook}")
    kept = {
        key: value
        for key, value in os.environ.items()
        if key in _INHERITED or key.startswith(_INHERITED_PREFIXES)
    }
    return kept | {"PATH": process.clean_path(untrusted), "SBX_HOST": "local"}


async def run_hook(event: str, message: dict[str, Any], timeout: float) -> None:
    """Run the hook for an event, if there is one. Raises unless it succeeds in time."""
    hook = hook_path(event)
    if not os.path.lexists(hook):
        return
    env = await asyncio.to_thread(_checked_environment, hook)
    # Files, not pipes: a hook need not read its input, and what it leaves running may keep its output open.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
        given.write(json.dumps({"event": event} | message).encode() + b"\n")
        given.seek(0)
        try:
            child = await asyncio.create_subprocess_exec(
                hook,
                stdin=given,
                stdout=said,
                stderr=said,
                cwd=paths.empty_dir(),
                env=env,
                start_new_session=True,
            )
        except OSError as error:
            raise SbxError(
                f"the hook {hook} cannot be run: {error.strerror}",
                "its first line must name an interpreter, like #!/bin/sh, and end without a carriage return",
            ) from None
        try:
            status = await asyncio.wait_for(child.wait(), timeout)
        except TimeoutError:
            raise SbxError(
                f"the {event} hook did not end within {timeout:g} s",
                f"fix {hook}, or `sbx config set hooks.timeout 2m`",
            ) from None
        finally:
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                await child.wait()
        if status:
            said.seek(max(0, said.seek(0, os.SEEK_END) - 1000))
            last_output = one_line(" ".join(said.read(1000).decode(errors="replace").splitlines()[-3:]))
            verb = "refused the start" if event == "before-start" else "failed"
            raise SbxError(f"the {event} hook {verb}: {last_output or f'status {status}'}", f"see {hook}")


class HookInfo(msgspec.Struct):
    event: str
    state: Literal["none", "ready", "refused"]
    path: Path
    runs: str


def list_all() -> list[HookInfo]:
    found = [HookInfo(event, "none", hook_path(event), when) for event, when in EVENTS.items()]
    for hook in (each for each in found if os.path.lexists(each.path)):
        try:
            _checked_environment(hook.path)
            hook.state = "ready"
        except SbxError as error:
            hook.state = "refused"
            events.warn(error)
    for warning in misnamed_hooks():
        events.warn(warning)
    return found


def add_example(event: str) -> Path:
    if event not in EVENTS:
        raise UsageError(f"there is no event {event!r}", f"there are: {', '.join(EVENTS)}")
    path = hook_path(event)
    if os.path.lexists(path):
        raise AlreadyExistsError(f"{path} already exists", "edit it, or move it away")
    paths.private(path.parent)
    files.write_atomic(path, (paths.shipped("hooks") / event).read_bytes(), 0o700)
    return path
