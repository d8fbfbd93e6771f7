"""Setting a guest up, in front of the user who waits for it: packages, `setup`, then the first `start`."""

from typing import Any

from sbx.cli import output
from sbx.cli.setup.step import Plan, Step
from sbx.config.defaults import Defaults
from sbx.control import client, messages
from sbx.errors import SbxError
from sbx.state import files
from sbx.state.guest_hooks import GuestHooks
from sbx.state.sandbox import Sandbox


class HookStep(Step):
    def apply(self, plan: Plan) -> None:
        if plan.new and isinstance(plan.options, Defaults):
            set_guest_hooks(plan.sandbox, plan.options)

    def started(self, plan: Plan) -> None:
        if _is_due(GuestHooks.of(plan.sandbox)):
            with files.locked(
                plan.sandbox.folder / "setup.lock", lambda: output.notice("Waiting for set-up")
            ):
                _set_up(plan.sandbox)

    def fork(self, parent: Sandbox, child: Sandbox, inherit_grants: bool) -> None:
        if GuestHooks.path(parent).exists():
            GuestHooks.of(parent).save(GuestHooks.path(child))

    def describe(self, sandbox: Sandbox) -> dict[str, Any]:
        hooks = GuestHooks.of(sandbox)
        return {"packages": hooks.packages, "setup": hooks.setup, "start": hooks.start}


def set_guest_hooks(sandbox: Sandbox, wanted: Defaults) -> None:
    if wanted.packages or wanted.setup or wanted.start or GuestHooks.path(sandbox).exists():
        with GuestHooks.edit(GuestHooks.path(sandbox)) as hooks:
            hooks.packages, hooks.setup, hooks.start = wanted.packages, wanted.setup, wanted.start


def _is_due(hooks: GuestHooks) -> bool:
    missing = set(hooks.packages) - set(hooks.installed) or set(hooks.setup) - set(hooks.done)
    return bool(missing or (hooks.start and not hooks.ready))


def _set_up(sandbox: Sandbox) -> None:
    from sbx.cli.provision import install_packages, run_shown
    from sbx.config.settings import load_settings

    timeout = load_settings().hooks.setup_timeout
    hooks = GuestHooks.of(sandbox)
    try:
        if packages := [name for name in hooks.packages if name not in hooks.installed]:
            install_packages(sandbox, packages, timeout)
            with GuestHooks.edit(GuestHooks.path(sandbox)) as stored:
                stored.installed += packages
        for command in (each for each in hooks.setup if each not in hooks.done):
            run_shown(sandbox, command, user="agent", cwd=sandbox.guest_root, timeout=timeout)
            with GuestHooks.edit(GuestHooks.path(sandbox)) as stored:
                stored.done.append(command)
    except SbxError as error:
        remedy = "mend `packages` or `setup` in sbx.toml (then `sbx trust`) or in your settings"
        raise SbxError(f"set-up failed: {error.message}", error.hint or remedy) from None
    if not hooks.ready:
        with GuestHooks.edit(GuestHooks.path(sandbox)) as stored:
            stored.ready = True
        for problem in client.send(sandbox, messages.RunStartHooks()):
            output.warn(problem)
