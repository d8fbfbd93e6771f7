"""Preparing a sandbox for an agent, and starting it."""

from typing import Any

from msgspec.structs import replace

from sbx.agents import model_access, profile, records
from sbx.agents.install import LAYERS, attach_layer
from sbx.agents.personal import host_folder
from sbx.agents.profile import Editor, Profile
from sbx.agents.records import Prepared, list_logins, prepare_agent
from sbx.agents.settings_file import fill
from sbx.audit.log import note
from sbx.base import events
from sbx.base.errors import SbxError, UsageError
from sbx.base.text import one_line, some
from sbx.config.settings import load_settings
from sbx.policy import store
from sbx.policy.step import describe_reach
from sbx.ports import pages
from sbx.sandbox import client, remotes
from sbx.sandbox import store as sandbox_store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.setup import Container, workspace_folder
from sbx.sandbox.step import Change, Step
from sbx.secrets import bindings, grants, logins
from sbx.secrets.bindings import known_services

_MAX_WARNINGS = 5
_FILES = {
    "mount": "is the user's real project: your edits appear on their machine at once. Their secret files are "
    "hidden, and git's hooks and config are read-only. Dependency folders such as node_modules and .venv may "
    "be mount points of this machine's own: empty them instead of removing them.",
    "sync": "is kept in step with the user's real project, both ways, within a second. What git ignores, "
    "secret files such as .env, git's hooks and config, and databases in use are this machine's own. "
    "Changes to the settings of agents and editors wait for the user's `sbx approve`. "
    "A file named *.sbx-conflict-* is left when you and the user change a file at the same time.",
    "clone": "is a private clone. The user fetches your work with `sbx pull`, except for ignored files.",
    "none": "is a folder of this machine alone. The user fetches files from it with `sbx cp`.",
}
_SYNCED_TASK = (
    "Your branch is sbx/{name}. The user lands what you have checked out with `sbx task land`, so do not "
    "merge it into their branches. "
    "Those follow their repository, so you can rebase on them, but you cannot change them. If "
    "you check one out or commit on it, you are moved to sbx/{name}+BRANCH with your commits. The user sees "
    "a branch that you make under such a name too. Your tags and stashes stay in this machine."
)


def _about_workspace(sandbox: SandboxRecord) -> list[str]:
    folder, files = workspace_folder(sandbox), _FILES[sandbox.workspace]
    if not sandbox.task:
        return [f"{folder} {files}"]
    if sandbox.workspace != "sync":
        return [
            f"{folder} is a private clone. Commit your work on the branch that is checked out: the user "
            "lands it with `sbx task land`. Ignored files stay in this machine."
        ]
    files = files.replace("the user's real project", "this task's worktree on the user's machine")
    return [f"{folder} {files}", _SYNCED_TASK.format(name=sandbox.task.name)]


def _briefing(sandbox: SandboxRecord) -> str:
    """Tells an agent where it is. It is advice: nothing that protects the user depends on it."""
    places = describe_reach(store.load(sandbox), 40)
    lines = [
        "This is the project's container, in a virtual machine made by sbx. You may install what you need."
        if Container.of(sandbox).source
        else "This is a virtual machine made by sbx. You may use sudo, Docker and package managers in it.",
        *_about_workspace(sandbox),
        f"A proxy decides what you can reach. When this session began, that was: {places}.",
        "A denied request gets an answer with the reason and an `sbx ...` command. That command works "
        "only on the user's machine: show it to them, and do not look for a way around the denial.",
    ]
    if pages.wanted_name(sandbox.task):
        site = pages.Pages.of(sandbox).site
        lines.append(
            f"The user opens a web server that listens here at {site.url() if site else 'an address'}, "
            f"which ${pages.VARIABLE} holds: replace PORT with the server's port, and give them that. "
            "Any port will do, also on 127.0.0.1. From here, use http://localhost:PORT."
        )
    lines += [
        f"${secret.binding.variables[0]} holds a placeholder. Use it as the key: the proxy swaps it in the "
        f"header {' or '.join(secret.binding.headers)} of HTTPS requests to {some(secret.binding.hosts)}, "
        "and nowhere else."
        for secret, _, _ in grants.granted(sandbox)
        if secret.binding.variables and not secret.binding.signs
    ]
    if any(each.secret.binding.signs for each in grants.granted(sandbox)):
        lines.append(
            "The AWS variables hold placeholders. Use them as they are: the proxy signs each request anew."
        )
    return "# You are in a sandbox\n\n" + "".join(f"- {one_line(line)}\n" for line in lines)


def launch(
    sandbox: SandboxRecord, agent: str, args: list[str], interactive: bool
) -> tuple[list[str], dict[str, str]]:
    """The command line and the extra variables for `sbx run AGENT -- ARGS`.

    Every command in the guest has the variables of all its agents. Where two differ, this one's win.
    """
    found = profile.load(agent)
    if args and found.provider.profile_flags:
        model_access.check_provider_arguments(agent, found, model_access.host_settings(sandbox, found), args)
    env = {name: value for name, value in found.env.items() if name not in sandbox.env}
    env = fill(env, {"workspace": workspace_folder(sandbox)})
    return [*found.command, *(found.terminal_args if interactive else []), *args], env


def _editor_of(name: str) -> Editor:
    if editor := profile.load(name).acp:
        return editor
    raise UsageError(f"{name} has no server for editors", "docs/editors.md lists the agents that have one")


def launch_for_editor(sandbox: SandboxRecord, agent: str) -> tuple[list[str], dict[str, str]]:
    editor, (_, env) = _editor_of(agent), launch(sandbox, agent, [], interactive=False)
    program, *args = editor.command
    if adapter := editor.adapter:
        program = f"{LAYERS}/{agent}-acp/{adapter.programs[program]}"
    return [program, *args], env | editor.env


def _choose(change: Change, name: str, agent: Profile) -> Prepared:
    sandbox = replace(change.sandbox, auth=change.spec.auth or change.sandbox.auth)
    return model_access.choose(sandbox, name, agent, change.spec)


def _drop_earlier_key(change: Change, name: str, agent: Profile, prepared: Prepared) -> None:
    """Of two credentials for one service, the agent might prefer the earlier one's placeholder."""
    agents = records.prepared(change.sandbox)
    earlier, key = agents.pop(name, Prepared()).key, prepared.key
    if not earlier or earlier in (key, *change.spec.secret, *(each.key for each in agents.values())):
        return
    old, new = (known_services().get(each or "") for each in (earlier, key))
    is_login = prepared.signs_in or logins.shared_name(name) in (earlier, key)
    is_for_cloud = any(agent.keys[each].switches for each in (earlier, key) if each in agent.keys)
    # AWS's credentials may be granted for other uses too, and the agent prefers any other to them.
    is_replaced = (is_for_cloud and not (old and old.signs)) or (
        old and new and old.url_from.keys() & new.url_from.keys()
    )
    if (is_login or is_replaced) and grants.withdraw(change.sandbox, earlier):
        now = "its login" if prepared.signs_in or key == logins.shared_name(name) else f'the key "{key}"'
        events.notice(f'{name} now uses {now}, so "{earlier}" is revoked.')
        client.reload_tasks(change.sandbox)


def _switch_auth(change: Change) -> None:
    """Each agent loses what the old way gave it, and gets the new way's when it is next run."""
    for name, prepared in records.prepared(change.sandbox).items():
        if change.spec.auth == "login":  # or it would pass for one that signed in before sbx kept digests
            logins.pin_guest_login(change.sandbox, name)
        grants.withdraw(change.sandbox, prepared.key, bindings.headers_name(name))
        store.set_rules(change.sandbox, f"profile:{name}")
    with records.SandboxAgents.editing(change.sandbox) as stored:
        stored.agents = {
            name: replace(each, key=None, url=None, chosen=False, signs_in=False)
            for name, each in stored.agents.items()
        }
    with sandbox_store.editing(change.sandbox) as change.sandbox:
        change.sandbox.auth = change.spec.auth or "key"
    note(change.sandbox, "lifecycle", event="auth", auth=change.sandbox.auth)
    client.reload(change.sandbox)
    events.notice(f'"{change.sandbox.name}" uses --auth {change.sandbox.auth} from now on.')


class AgentStep(Step):
    def check(self, change: Change) -> None:
        if change.agent:
            _choose(change, change.agent, profile.load(change.agent))
        if change.spec.for_editor:
            _editor_of(change.agent or "shell")

    def apply(self, change: Change) -> None:
        if change.spec.auth not in (None, change.sandbox.auth):
            _switch_auth(change)
        sandbox, name = change.sandbox, change.agent
        if not name:
            return
        agent = profile.load(name)
        prepared = replace(_choose(change, name, agent), programs=agent.programs)
        if agent.install:
            prepared.version = records.version_of(name, agent.install)
            attach_layer(sandbox, name, agent, prepared.version, change.builder)
        if change.spec.for_editor and (adapter := _editor_of(name).adapter) and adapter.install:
            attach_layer(sandbox, f"{name}-acp", adapter, adapter.install.version, change.builder)
        earlier = records.prepared(sandbox).get(name)
        if prepared.signs_in and not (earlier and sandbox.auth == "login" and not earlier.key):
            logins.pin_guest_login(sandbox, name)  # what lies in the guest now is not the user's
        _drop_earlier_key(change, name, agent, prepared)
        model_access.warn_of_other_account(sandbox, name, prepared)
        hosts = model_access.authorize(sandbox, name, agent, prepared)
        variable = agent.provider.headers
        if variable and model_access.host_settings(sandbox, agent).headers()[1]:
            grants.grant_headers(sandbox, name, variable, hosts)
        else:
            grants.withdraw(sandbox, bindings.headers_name(name))
        if records.prepared(sandbox).get(name) != prepared:
            with records.SandboxAgents.editing(sandbox) as stored:
                stored.agents[name] = prepared

    def started(self, change: Change) -> None:
        model_access.offer_environment(change.sandbox)

    def ready(self, change: Change) -> None:
        if not change.agent or (change.spec.is_builder and change.spec.sign_in):
            return
        agent, personal = profile.load(change.agent), None
        if folder := remotes.client_folder(change.sandbox.project):
            personal = str(folder / "personal" / change.agent)
        elif agent.personal and load_settings().agents.personal:
            personal = str(host_folder(agent.personal))
        briefing = _briefing(change.sandbox) if agent.instructions else ""
        left_out = prepare_agent(change.sandbox, change.agent, personal, briefing)
        reported = records.SandboxAgents.of(change.sandbox).reported.get(change.agent, [])
        if left_out != reported:
            with records.SandboxAgents.editing(change.sandbox) as stored:
                stored.reported[change.agent] = left_out
        news = [each for each in left_out if each not in reported]
        for line in news[:_MAX_WARNINGS]:
            events.warn(f"not copied into the sandbox: {line}")
        if len(news) > _MAX_WARNINGS:
            events.warn(f"{len(news) - _MAX_WARNINGS} more files were not copied; `sbx inspect` lists them")

    def fork(self, parent: SandboxRecord, child: SandboxRecord, inherit_grants: bool) -> None:
        agents = records.prepared(parent)
        with records.SandboxAgents.editing(child) as stored:
            stored.agents = agents
        if (pinned := logins.GuestLogins.of(parent)).digests:
            pinned.store(child)
        for name, prepared in agents.items():
            # A key that was taken away from the parent does not come back in its copy.
            key = prepared.key if prepared.key and grants.placeholder(parent, prepared.key) else None
            keyless = Prepared(settings=prepared.settings, signs_in=prepared.signs_in)
            try:
                agent = profile.load(name)
                hosts = model_access.authorize(child, name, agent, prepared if key else keyless)
                if agent.provider.headers and grants.placeholder(parent, bindings.headers_name(name)):
                    grants.grant_headers(child, name, agent.provider.headers, hosts)
            except SbxError as error:
                events.warn(f'{name} cannot reach its model in "{child.name}": {error.message}; {error.hint}')

    def forked(self, child: SandboxRecord) -> None:
        model_access.offer_environment(child)
        for name in list_logins(child) if records.prepared(child) else []:
            events.warn(
                f'"{child.name}" holds a copy of the login of {name}. Two copies of one login can log each '
                "other out: sign in again in one of them"
            )

    def describe(self, sandbox: SandboxRecord) -> dict[str, Any]:
        stored = records.SandboxAgents.of(sandbox)
        return {
            "agents": [
                {
                    "name": name,
                    "version": each.version,
                    "key": each.key,
                    "gateway": each.url,
                    "not_copied": stored.reported.get(name, []),
                }
                for name, each in stored.agents.items()
            ]
        }

    def overview(self, sandbox: SandboxRecord) -> list[str]:
        agents = records.prepared(sandbox).items()
        return [
            f"It has {name} {each.version}, with full permissions." for name, each in agents if each.version
        ]
