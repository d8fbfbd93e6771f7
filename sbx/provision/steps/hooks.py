"""Setting a guest up: its container, packages, `setup`, then the first `start`."""

import time
from typing import Any

from sbx import events
from sbx.config.defaults import Defaults
from sbx.config.settings import load_settings
from sbx.errors import SbxError
from sbx.project.calls import run_start_hooks
from sbx.provision.guest_commands import install_packages, run_shown
from sbx.provision.steps import container, warm
from sbx.provision.steps.base import Change, Step
from sbx.state import files
from sbx.state.booted import Booted
from sbx.state.container import Container
from sbx.state.guest_hooks import GuestHooks
from sbx.state.sandbox import SandboxRecord

_LOCK = "setup.lock"


def set_up_began(sandbox: SandboxRecord) -> bool:
    return (sandbox.folder / _LOCK).exists()


class HookStep(Step):
    def apply(self, change: Change) -> None:
        if change.defaults:
            _set_commands(change.sandbox, change.defaults)

    def started(self, change: Change) -> None:
        lock = change.sandbox.folder / _LOCK
        if _is_due(change.sandbox) or files.is_locked(lock):
            with files.locked(lock, lambda: events.notice("Waiting for set-up")):
                _set_up(change)

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        if GuestHooks.file(parent).exists():
            GuestHooks.of(parent).store(child)

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        hooks = GuestHooks.of(sandbox)
        return {"packages": hooks.packages, "setup": hooks.setup, "start": hooks.start}


def _set_commands(sandbox: SandboxRecord, wanted: Defaults) -> None:
    if wanted.packages or wanted.setup or wanted.start or GuestHooks.file(sandbox).exists():
        with GuestHooks.editing(sandbox) as hooks:
            hooks.packages, hooks.setup, hooks.start = wanted.packages, wanted.setup, wanted.start


def _is_due(sandbox: SandboxRecord) -> bool:
    hooks, stored = GuestHooks.of(sandbox), Container.of(sandbox)
    missing = set(hooks.packages) - set(hooks.installed) or set(hooks.setup) - set(hooks.done)
    return bool(missing or (hooks.start and not hooks.ready) or (stored.source and not stored.built))


def _report_blocked(sandbox: SandboxRecord, since: float) -> bool:
    from sbx.provision import account

    lines = account.blocked_since(sandbox, since)
    for line in lines:
        events.notice(line)
    return bool(lines)


def _set_up(change: Change) -> None:
    sandbox, timeout = change.sandbox, load_settings().hooks.setup_timeout
    if change.is_warm:
        warm.mark_done(change)
    hooks, began = GuestHooks.of(sandbox), time.time()
    try:
        container.build(sandbox, timeout)
        if packages := [name for name in hooks.packages if name not in hooks.installed]:
            install_packages(sandbox, packages, timeout)
            with GuestHooks.editing(sandbox) as stored:
                stored.installed += packages
        for command in (each for each in hooks.setup if each not in hooks.done):
            run_shown(sandbox, command, user="agent", cwd=sandbox.guest_root, timeout=timeout)
            with GuestHooks.editing(sandbox) as stored:
                stored.done.append(command)
    except SbxError as error:
        remedy = "fix `packages` or `setup` in sbx.toml (then `sbx trust`) or in your settings"
        if _report_blocked(sandbox, began):
            remedy = f"allow what was blocked, as shown above or with `allow` in sbx.toml; or {remedy}"
        stored_container = Container.of(sandbox)
        shell = f"sbx shell {sandbox.name}" + " --vm" * bool(
            stored_container.source and not stored_container.built
        )
        kept = "" if sandbox.temporary else f"; the sandbox is kept, so you can `{shell}`"
        raise SbxError(f"set-up failed: {error.message}", (error.hint or remedy) + kept) from None
    _report_blocked(sandbox, began)  # installers often go on without a download
    if not change.is_warm:
        warm.save(change)
    if not hooks.ready:
        with GuestHooks.editing(sandbox) as stored:
            stored.ready = True
        with Booted.editing(sandbox) as booted:
            booted.settings["start"] = hooks.start
        for problem in run_start_hooks(sandbox):
            events.warn(problem)
