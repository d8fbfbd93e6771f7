"""Giving a task the rules and grants of its project, and taking all authority from a sandbox."""

import shutil
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sbx.agents import records
from sbx.audit.log import note
from sbx.base import events, paths
from sbx.base.errors import SbxError
from sbx.config.settings import Defaults, layered, load_settings
from sbx.mcp import step as mcp
from sbx.policy import store as rules
from sbx.policy.step import PolicyStep
from sbx.project import file
from sbx.project.applied import Applied
from sbx.sandbox import client, following, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.step import Change, Spec, Step
from sbx.secrets import grants
from sbx.secrets.step import SecretStep, SigningStep


class InheritanceStep(Step):
    def resolve(self, change: Change) -> None:
        """Only flags give a task grants of its own. Those of the settings files are its project's."""
        sandbox, spec, flags = change.sandbox, change.spec, change.flags
        if not (sandbox.task and following.follows(sandbox)):
            return
        if sandbox.task.is_check:
            spec = change.spec = replace(spec, mcp=[])
        if not change.defaults:
            return
        asked = {key: getattr(spec, key) for key in ("allow", "secret", "mcp")}
        own = {key: [each for each in asked[key] if each in getattr(flags, key)] for key in asked}
        rest: dict[str, Any] = {key: [each for each in asked[key] if each not in own[key]] for key in asked}
        if not flags.preset and spec.preset == change.defaults.preset:
            own["preset"], rest["preset"] = [], spec.preset
        change.spec = replace(spec, **own)
        if following.holder_of_defaults(sandbox):
            change.inherited = Spec(**rest)

    def check(self, change: Change) -> None:
        for step in (PolicyStep(), SecretStep(), mcp.McpStep()) if change.inherited else ():
            step.check(replace(change, spec=change.inherited))

    def apply(self, change: Change) -> None:
        sandbox, spec = change.sandbox, change.spec
        if change.inherited and (holder := following.holder_of_defaults(sandbox)):
            for step in (PolicyStep(), SecretStep()):
                step.apply(replace(change, sandbox=holder, spec=change.inherited))
            mcp.grant_requested(change.inherited, sandbox, holder)
        if not change.new and (spec.allow or spec.preset or spec.secret or spec.mcp):
            client.reload_each(following.followers(sandbox))

    def listed(self, sandbox: SandboxRecord) -> None:
        for task in (tasks := following.followers(sandbox)):
            _empty_stand_in(task)
        client.reload_each(tasks, warn=True)

    def removed(self, sandbox: SandboxRecord) -> None:
        hand_down(sandbox)
        if sandbox.created:  # it comes back from the trash without its project, and needs that one's denials
            rules.stop_following(sandbox)


def _empty_stand_in(task: SandboxRecord) -> SandboxRecord:
    shutil.rmtree((holder := following.stand_in(task)).folder, ignore_errors=True)
    return holder


def hand_down(sandbox: SandboxRecord) -> None:
    """Before a project loses its sandbox. Its tasks must gain nothing from that.

    So they keep all its restrictions, and of its grants only those that the settings files name.
    """
    for task in following.followers(sandbox):
        holder = _empty_stand_in(task) if sandbox.created else following.stand_in(task)
        paths.private(holder.folder)
        try:
            defaults = _defaults(sandbox)
            rules.hand_down(sandbox, holder, defaults)
            grants.hand_down(sandbox, holder, defaults.secret)
            mcp.hand_down(sandbox, holder, defaults)
        except SbxError as error:
            rules.deny_everything(holder)
            events.warn(
                f'"{task.name}" is denied everything until the project has a sandbox: {error.message}'
            )
        else:
            if sandbox.created:
                events.notice(
                    f'"{task.name}" keeps the limits of "{sandbox.name}", but no grant made by hand.'
                )


def _defaults(sandbox: SandboxRecord) -> Defaults:
    project = file.parse(Applied.of(sandbox).text, Path(sandbox.project))
    project.allow = []  # each task has those under a source of their own
    return layered(Defaults, load_settings().defaults(), project)


def cut_off(sandbox: SandboxRecord, network: bool) -> None:
    """Also changes the record that is given. The caller holds its lock, and reloads it."""
    agents = records.prepared(sandbox)
    rules.stop_following(sandbox)
    if not network:
        rules.deny_everything(sandbox)
    with store.editing(sandbox) as stored:
        for each in (stored, sandbox):
            each.is_cut_off, each.holds_writes, each.agent = True, True, None
    Applied.file(sandbox).unlink(missing_ok=True)  # or `sbx trust` would grant again
    for step in (SecretStep(), SigningStep(), mcp.McpStep()):
        step.withdraw(sandbox)
    for name in agents:
        rules.set_rules(sandbox, f"profile:{name}")
    records.SandboxAgents().store(sandbox)
    note(sandbox, "lifecycle", event="cut-off", network=network)
