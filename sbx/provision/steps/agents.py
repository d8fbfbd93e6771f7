"""Preparing a sandbox for an agent, and starting it."""

from typing import Any

from sbx import events
from sbx.agents import profile, records
from sbx.agents.install_scripts import file_name
from sbx.agents.profile import Profile
from sbx.agents.records import Prepared
from sbx.agents.settings_file import fill
from sbx.config.settings import load_settings
from sbx.control import client, messages
from sbx.errors import SbxError
from sbx.provision import briefing
from sbx.provision.agent_install import ensure_layer
from sbx.provision.rules import set_rules
from sbx.provision.steps.base import Change, Step
from sbx.secrets import grants, store
from sbx.state.sandbox import SandboxRecord
from sbx.vm import slots

_MAX_WARNINGS = 5


def launch(
    sandbox: SandboxRecord, agent: str, args: list[str], interactive: bool
) -> tuple[list[str], dict[str, str]]:
    """The command line and the extra variables for `sbx run AGENT -- ARGS`.

    Every command in the guest has the variables of all its agents. Where two differ, this one's win.
    """
    found = profile.load(agent)
    env = {name: value for name, value in found.env.items() if name not in sandbox.env}
    env = fill(env, {"workspace": sandbox.guest_root})
    return [*found.command, *(found.terminal_args if interactive else []), *args], env


def _choose_key(change: Change, name: str, agent: Profile) -> str | None:
    """The one secret that the agent gets. Raises if it needs one and there is none."""
    if not agent.keys:
        return None
    held = [each.secret.name for each in grants.granted(change.sandbox)]
    if change.sandbox.auth == "login":
        _check_login(name, agent, [*change.spec.secret, *held])
        return None
    earlier = records.prepared(change.sandbox).get(name, Prepared()).key
    for key in (*change.spec.secret, *(each for each in held if each == earlier), *held, *agent.keys):
        if key in agent.keys and grants.is_available(key):
            grants.grantable(key, use_environment=True)
            return key
    first, *others = agent.keys
    known = store.find(first)
    ways = [f"`sbx secret set {first}`" + (f" (or {', '.join(others)})" if others else "")]
    ways += [f"set {known.binding.variables[0]}"] if known else []
    ways += ["pass --auth login to use a subscription"] if agent.login and change.new else []
    raise SbxError(f"{name} needs an API key, and none is stored", ", or ".join(ways))


def _check_login(name: str, agent: Profile, secrets: list[str]) -> None:
    if agent.login is None:
        raise SbxError(
            f"{name} cannot sign in by itself, and this sandbox uses --auth login",
            f"give it a sandbox of its own: sbx run {name} --name {name} --auth key",
        )
    if len(agent.keys) == 1 and (key := next(iter(agent.keys))) in secrets:
        raise SbxError(
            f'with the secret "{key}" granted, the proxy would refuse the token that {name} signs in with',
            f"leave out --secret {key}, or `sbx secret revoke {key}`",
        )


def _authorise(sandbox: SandboxRecord, name: str, agent: Profile, key: str | None) -> None:
    login = agent.login if sandbox.auth == "login" else None
    access = login or agent.keys.get(key or "")
    model = [*agent.model, *(access.model if access else [])]
    set_rules(sandbox, f"profile:{name}", allow=login.allow if login else (), model=model)
    if key:
        grants.grant(sandbox, key, use_environment=True, agent=name)


class AgentStep(Step):
    def check(self, change: Change) -> None:
        if change.agent:
            _choose_key(change, change.agent, profile.load(change.agent))

    def apply(self, change: Change) -> None:
        if not change.agent:
            return
        agent = profile.load(change.agent)
        prepared = Prepared(key=_choose_key(change, change.agent, agent), programs=agent.programs)
        if agent.install:
            version = prepared.version = records.version_of(change.agent, agent.install)
            # The sandbox keeps its own link to a layer, so a wiped cache needs no new installation.
            if slots.wanted(change.sandbox).get(change.agent) != file_name(
                change.agent, agent.install, version
            ):
                layer = ensure_layer(change.agent, agent, version, change.builder)
                slots.want(change.sandbox, change.agent, layer)
        _authorise(change.sandbox, change.agent, agent, prepared.key)
        if records.prepared(change.sandbox).get(change.agent) != prepared:
            with records.SandboxAgents.editing(change.sandbox) as roster:
                roster.agents[change.agent] = prepared

    def started(self, change: Change) -> None:
        if not change.agent:
            return
        from sbx.agents.personal import host_folder

        agent = profile.load(change.agent)
        personal = (
            str(host_folder(agent.personal)) if agent.personal and load_settings().agents.personal else None
        )
        note = briefing.text(change.sandbox) if agent.instructions else ""
        left_out = client.send(change.sandbox, messages.PrepareAgent(change.agent, personal, note))
        reported = records.SandboxAgents.of(change.sandbox).reported.get(change.agent, [])
        if left_out != reported:
            with records.SandboxAgents.editing(change.sandbox) as roster:
                roster.reported[change.agent] = left_out
        news = [each for each in left_out if each not in reported]
        for line in news[:_MAX_WARNINGS]:
            events.warn(f"not copied into the sandbox: {line}")
        if len(news) > _MAX_WARNINGS:
            events.warn(f"{len(news) - _MAX_WARNINGS} more files were not copied; `sbx inspect` lists them")

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        agents = records.prepared(parent)
        with records.SandboxAgents.editing(child) as roster:
            roster.agents = agents
        for name, prepared in agents.items():
            # A key that was taken away from the parent does not come back in its copy.
            key = prepared.key if prepared.key and grants.placeholder(parent, prepared.key) else None
            try:
                _authorise(child, name, profile.load(name), key)
            except SbxError as error:
                events.warn(f'{name} cannot reach its model in "{child.name}": {error.message}; {error.hint}')

    def forked(self, child: SandboxRecord) -> None:
        for name in client.send(child, messages.ListAgentLogins()) if records.prepared(child) else []:
            events.warn(
                f'"{child.name}" holds a copy of the login of {name}. Two copies of one login can log each '
                "other out: sign in again in one of them"
            )

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        roster = records.SandboxAgents.of(sandbox)
        return {
            "agents": [
                {
                    "name": name,
                    "version": each.version,
                    "key": each.key,
                    "not_copied": roster.reported.get(name, []),
                }
                for name, each in roster.agents.items()
            ]
        }

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        agents = records.prepared(sandbox).items()
        return [
            f"It has {name} {each.version}, with full permissions." for name, each in agents if each.version
        ]
