"""Giving a task the rules and grants of its project, and taking all authority from a sandbox."""

import contextlib
import shutil
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from sbx.agents import records
from sbx.audit import chain
from sbx.audit.log import note
from sbx.base import events, paths
from sbx.base.errors import SbxError
from sbx.base.files import Document
from sbx.config.settings import Defaults, layered, load_settings
from sbx.mcp import step as mcp
from sbx.policy import store as rules
from sbx.policy.step import PolicyStep
from sbx.project import file
from sbx.project.applied import Applied
from sbx.sandbox import client, following, remotes, store
from sbx.sandbox.record import SandboxRecord, TaskRef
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
        if remotes.client_folder(sandbox.project):  # a client lends a secret to this very sandbox
            own["secret"] += [each for each in rest.pop("secret") if not grants.is_withheld(sandbox, each)]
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
            client.reload_tasks(sandbox)

    def listed(self, sandbox: SandboxRecord) -> None:
        for task in following.all_followers(sandbox):
            _empty_stand_in(task)
        client.reload_tasks(sandbox, warn=True)

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        return {"inherits_from": sandbox.task.project} if sandbox.task and following.follows(sandbox) else {}

    def removed(self, sandbox: SandboxRecord) -> None:
        hand_down(sandbox if sandbox.project else _as_in_trail(sandbox))
        if sandbox.created:  # it comes back from the trash without its project, and needs that one's denials
            rules.stop_following(sandbox)
        if sandbox.task and (folder := remotes.client_folder(sandbox.project)):
            shutil.rmtree(following.sent_by(folder, sandbox.task).folder, ignore_errors=True)


def _as_in_trail(sandbox: SandboxRecord) -> SandboxRecord:
    """Its record is damaged, but its audit trail says whether it was a project's own."""
    with contextlib.suppress(SbxError, OSError):
        trail = chain.Trail.load(chain.trails_dir() / sandbox.id / "trail.json")
        return replace(sandbox, project=trail.project, primary=trail.primary)
    return sandbox


def _empty_stand_in(task: SandboxRecord) -> SandboxRecord:
    shutil.rmtree((holder := following.stand_in(task)).folder, ignore_errors=True)
    return holder


def hand_down(sandbox: SandboxRecord) -> None:
    """Before a project loses its sandbox. Its tasks must gain nothing from that.

    So they keep all its restrictions, and of its grants only those that the settings files name.
    """
    for task in following.all_followers(sandbox):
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


class ProjectRules(Document, kw_only=True):
    """What a task takes from a sandbox of its project that is on another machine."""

    policy: rules.PolicyFile = msgspec.field(default_factory=rules.PolicyFile)
    sensitive: list[str] = []
    revoked_secrets: list[str] = []
    has_sandbox: bool = False

    @classmethod
    def of(cls, holder: SandboxRecord) -> Self:
        return cls(
            policy=rules.for_tasks(holder),
            sensitive=list(rules.sensitive_servers(holder)),
            revoked_secrets=grants.lost(holder),
            has_sandbox=bool(holder.created),
        )

    @classmethod
    def combined(cls, parts: list["ProjectRules"]) -> Self:
        """No part's presets open what another's have shut."""
        whole = cls(has_sandbox=any(each.has_sandbox for each in parts))
        for each in parts:
            rules.join(whole.policy, each.policy)
            whole.sensitive = sorted({*whole.sensitive, *each.sensitive})
            whole.revoked_secrets = sorted({*whole.revoked_secrets, *each.revoked_secrets})
        return whole

    def after_removal(self) -> Self:
        kept = rules.PolicyFile(
            presets=self.policy.presets, rules=list(rules.restrictions(self.policy.rules))
        )
        if kept.presets is not None:
            rules.join(kept, rules.PolicyFile(presets=rules.presets_of(None)))
        return replace(self, policy=kept)

    def receive(self, client_folder: Path, task: TaskRef) -> None:
        """On the task's machine. Its own copy is stored last, so an interrupted call is repeated."""
        holder = following.sent_by(client_folder, task)
        path = paths.private(holder.folder) / "sent.json"
        if (before := ProjectRules.load_or_new(path)) == self and path.exists():
            return
        self.policy.save(rules.path_of(holder))
        rules.SensitiveMark(servers=self.sensitive).store(holder)
        grants.withhold(holder, self.revoked_secrets)
        if self.has_sandbox:
            (holder.folder / following.HAS_SANDBOX).touch()
        own = [each for each in store.scan()[0] if each.task == task and following.follows(each)]
        own = [each for each in own if remotes.client_folder(each.project) == client_folder]
        for sandbox in own:
            grants.withdraw(sandbox, *{*self.revoked_secrets} - {*before.revoked_secrets})
            if self.has_sandbox:
                _empty_stand_in(sandbox)
        if not self.has_sandbox:
            (holder.folder / following.HAS_SANDBOX).unlink(missing_ok=True)
        client.reload_each(own, warn=True)
        self.save(path)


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
