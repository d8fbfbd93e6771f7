"""Making sandboxes on another machine. It works on a copy of the project, and this one adds its grants."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from msgspec.structs import replace

from sbx.agents import model_access, profile, settings_file
from sbx.agents.personal import HostSettings, PersonalFiles, host_folder
from sbx.agents.records import Prepared
from sbx.base import events
from sbx.base.errors import NoKeyError, NotFoundError, SbxError, UsageError
from sbx.base.text import some
from sbx.config.options import Options
from sbx.config.settings import layered, load_settings
from sbx.lifecycle.reconcile import builder
from sbx.mcp.step import McpStep
from sbx.ports import pages
from sbx.ports.step import PortStep
from sbx.project import file, trust
from sbx.project.applied import Applied, follows_a_file
from sbx.project.step import can_publish, compare_files
from sbx.remote import inheritance, loans, mirror, served, stubs
from sbx.remote import operations as remote
from sbx.remote.connection import Server
from sbx.remote.host import Call, Wanted
from sbx.sandbox import client, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import handler, route_of
from sbx.sandbox.step import Change, Spec
from sbx.secrets import grants
from sbx.tree import nofollow
from sbx.trials.record import in_turns
from sbx.workspace.guest_scripts import TAR_END, write_tar_entry
from sbx.workspace.record import writable_folders
from sbx.workspace.secret_files import normal_glob

_STEPS = (McpStep(), PortStep())
# In a stub's folder: it has got the grants of the settings files.
_GRANTED = "granted"


def _send_personal_files(server: Server, name: str, agent: profile.Profile, report: bool) -> None:
    if not agent.personal:
        return
    contents: dict[str, tuple[bytes, bool]] = {}
    if load_settings().agents.personal:
        found = PersonalFiles(agent.personal, host_folder(agent.personal), writable_folders())
        contents = found.files
        for path, values in found.settings.items():
            table: dict[str, Any] = {}
            settings_file.offer(table, values, {}, insist=True)
            contents[path] = settings_file.render(path, b"", table), False
        if report and found.left_out:
            events.warn(f"not copied into the sandbox: {some(found.left_out)}")
    top = f"/{agent.personal.folder}"

    def write(stream: BinaryIO) -> None:
        for path, (data, executable) in contents.items():
            inside = str(nofollow.below(f"/{path}", top))
            write_tar_entry(stream, inside, data, 0o700 if executable else 0o600)
        stream.write(TAR_END)

    server.send(served.set_personal_files, write, name)


def _portable(options: Options, project: Path) -> Options:
    """The options as the other machine gets them. Those that need this machine are refused."""
    for flag, given in (
        (f"--workspace {options.workspace}", options.workspace in ("sync", "mount")),
        ("--mount", options.mount),
        ("--include", options.include),
        ("--env-file", options.env_file),
    ):
        if given:
            raise UsageError(
                f"{flag} needs the sandbox on this machine",
                "leave it out: elsewhere the workspace is a clone",
            )
    source = options.from_
    if source and os.path.isabs(source) and not (source := nofollow.below(source, str(project))):
        raise UsageError(
            f"{options.from_} is outside the project", "move it there, or name a registry's image"
        )
    hide = [nofollow.below(each, str(project)) or each for each in options.hide]
    hide = [f"/{new}" if new != old else old for old, new in zip(options.hide, hide, strict=True)]
    return replace(options, mcp=[], publish=[], from_=source, hide=hide)


def with_defaults(options: Options, planned: SandboxRecord, use_defaults: bool) -> Options:
    if not use_defaults:
        return options
    trusted, stricter = trust.contents_for(planned), Options(hide=_hidden_without_trust(planned))
    merged = layered(Options, load_settings().defaults(), trusted, stricter, options)
    return replace(merged, publish=options.publish) if planned.task else merged


def _hidden_without_trust(sandbox: SandboxRecord) -> list[str]:
    """The other machine reports a file that cannot be read."""
    contents = trust.unreviewed_if_readable(trust.roots_of(sandbox))
    return file.restrictions_of(contents or file.ProjectFile(), Options()).hide


def _hidden_by_file(sandbox: SandboxRecord) -> list[str]:
    """The copy is sent before a sandbox that exists there takes these up."""
    trusted = trust.contents_for(sandbox)
    return [*file.restrictions_of(trusted, Options()).hide, *_hidden_without_trust(sandbox)]


def _globs(hide: Iterable[str], sandbox: SandboxRecord) -> list[str]:
    return [normal_glob(each, sandbox.project, *sandbox.users_folders) for each in hide]


def _keys(
    address: str, project: Path, merged: Options, agents: Iterable[str], asked: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """The keys that the agents could use here, and the variables that would choose among them."""
    names: list[str] = []
    variables: dict[str, str] = {}
    for name in (each for each in agents if each in profile.sources()):
        agent = profile.load(name)
        host = HostSettings(agent)
        variables |= host.matching(model_access.copied_provider_settings(agent))
        if merged.auth != "login":
            variables |= _provider_here(name, agent, host, project, asked)
        clouds = [key for key, access in agent.keys.items() if access.switched_on(host.variables)]
        usable = clouds or [key for key, access in agent.keys.items() if not access.switches]
        # Of several that it may have, the other machine gets only one.
        usable.sort(key=lambda key: (key not in asked, key not in loans.allowed(address)))
        names += [key for key in usable if grants.is_available(key)][:1]
    return names, variables


def _provider_here(
    name: str, agent: profile.Profile, host: HostSettings, project: Path, asked: Sequence[str]
) -> dict[str, str]:
    """Stop for what would stop a run here. Returns the variables that name a cloud's own endpoint."""
    planned = SandboxRecord(id=store.new_id(), name="", project=str(project))
    prepared = Prepared()
    with contextlib.suppress(NoKeyError, NotFoundError):  # the other machine may have a key of its own
        prepared = model_access.choose(planned, name, agent, Spec(secret=list(asked)))
    model_access.check_provider(name, agent, host, prepared, project)
    if agent.provider.headers and host.get(agent.provider.headers):
        raise UsageError(
            f"{host.place(agent.provider.headers)} cannot be taken to another machine",
            "unset it, or run here",
        )
    access = agent.keys.get(prepared.key or "")
    return host.matching(access.gateway.named_by if access and access.gateway else ())


@contextlib.contextmanager
def prepared(
    server: Server,
    sandbox: SandboxRecord,
    merged: Options,
    agents: list[str],
    held: Iterable[str] = (),
    new: bool = True,
) -> Iterator[Server]:
    """Send all that the other machine needs for this sandbox. Yields the server with the loans."""
    project = Path(sandbox.project)
    keys, variables = _keys(server.address, project, merged, agents, [*merged.secret, *held])
    wanted = [*merged.secret, *held, *(keys if merged.auth != "login" else ())]
    server = server.using(project=project)
    server.call(served.prepare, variables)
    mirror.send_settings(server, sandbox)
    if merged.workspace != "none":
        for why, left in mirror.send_project(server, project, _globs(merged.hide, sandbox)).items():
            if new:
                events.warn(f"not carried: {some(left)} ({why})")
    for name in (each for each in dict.fromkeys(agents) if each in profile.sources()):
        _send_personal_files(server, name, profile.load(name), report=new)
    with loans.explaining(server.address, wanted):
        yield server.using(loans=loans.offer(server.address, wanted))


def existing(server: Server, name: str | None) -> served.Description | None:
    with contextlib.suppress(NotFoundError):
        return server.call(served.describe, name)
    return None


def _change(stub: SandboxRecord, options: Options) -> Change:
    spec = Spec(mcp=options.mcp, publish=options.publish)
    return Change(sandbox=stub, spec=spec, new=False, builder=builder)


def _grant(change: Change) -> None:
    if change.spec.mcp:
        stubs.require_own(change.sandbox)
    for phase in ("revoke", "check", "apply"):
        for step in _STEPS:
            getattr(step, phase)(change)


@handler("temporary")
@contextlib.contextmanager
def making(call: Call) -> Iterator[Any]:
    given, address, kind = call.arguments, call.host.address, route_of(call.function).via
    project, flags = given.get("project") or store.project_root(), given["options"]
    use_defaults, planned = given.get("use_defaults", True), store.planned_for(project, given.get("task"))
    merged, options = with_defaults(flags, planned, use_defaults), _portable(flags, project)
    loans.allow(address, flags.secret)
    McpStep().check(_change(SandboxRecord(id="planned", name="", project="", workspace="none"), merged))
    wanted = Wanted(given["name"], options, merged, project, kind)
    with call.host.placing(wanted) as (server, placed), contextlib.ExitStack() as owner:
        server, held, is_first = server.using(project=project), [], True
        if before := existing(server, placed.name) if kind == "ensure" else None:
            stub = stubs.record(address, before)
            held, own = loans.held_by(stub), stubs.is_own(stub)
            # Its creation can finish there after the command here was interrupted.
            is_granted = before.sandbox.parent or (stub.folder / _GRANTED).exists()
            is_same = before.project_file == trust.text_for(stub) and stub.project == str(project)
            is_first = is_same and not is_granted
            planned = stub if own else planned
            merged = replace(
                merged if is_first else flags,
                agent=flags.agent or before.sandbox.agent,
                hide=[*stubs.hidden(stub), *([*flags.hide, *_hidden_by_file(planned)] if own else ())],
                workspace=stub.workspace if own else "none",
            )
        if task := given.get("task"):
            inheritance.prepare(call.host, server, task)
        agents = [merged.agent] if merged.agent and given.get("with_agent", True) else []
        with prepared(server, planned, merged, agents, held, new=not before) as server:
            changes = {"name": placed.name, "options": placed.options}
            arguments = {key: value for key, value in (given | changes).items() if key != "project"}
            try:
                ready = server.call(call.function, **arguments)
                ready = owner.enter_context(ready) if kind == "temporary" else ready
            finally:
                call.host.placed(server, placed.name)
        found = server.call(served.describe, ready.id)
        hidden = _globs(merged.hide, planned) if ready.new else ()
        stub = stubs.record(address, found, hidden, planned if ready.new else None)
        with contextlib.ExitStack() as afterwards:
            if kind == "temporary":
                afterwards.callback(stubs.forget_if_gone, call.host, stub)
                afterwards.enter_context(owner.pop_all())
            loans.record(stub, server.loans, found.lent)
            if is_first:
                free = [each for each in merged.publish if can_publish(each, flags)]
                merged = replace(merged, publish=[*flags.publish, *free])
            if task:
                merged = replace(merged, mcp=inheritance.grant_servers(stub, task, merged.mcp, flags.mcp))
                inheritance.send(server)  # what was revoked meanwhile could not reach it without a stub
            if site_name := pages.wanted_name(task):
                pages.reserve_site(stub, site_name)
            _grant(_change(stub, merged))
            (stub.folder / _GRANTED).touch()
            stubs.connect(stub)
            with contextlib.suppress(SbxError):
                model_access.offer_environment(stub)
            yield ready


@handler("ensure")
@handler("create")
def make(call: Call) -> Any:
    with making(call) as ready:
        return ready


@handler("upgrade")
def upgrade(call: Call) -> None:
    stubs.require_own(stub := stubs.find(server := call.server(), call.target))
    project, merged = Path(stub.project), Options(workspace=stub.workspace, hide=stubs.hidden(stub))
    with prepared(server, stub, merged, [], loans.held_by(stub), new=False) as server:
        options = _portable(call.arguments["options"], project)
        call.changed(name=stubs.remote_id(stub), options=options).on(server)
    stubs.connect(stub)


@handler("start_trial")
def start_trial(call: Call) -> Any:
    project, flags = call.arguments.get("project") or store.project_root(), call.arguments["options"]
    planned = store.planned_for(project)
    merged, plan = replace(with_defaults(flags, planned, True), workspace="clone"), call.arguments["plan"]
    if flags.mcp:
        raise UsageError("attempts on another machine get no MCP server", "leave out --mcp")
    options, agents = _portable(flags, project), plan.agents or list(filter(None, [merged.agent]))
    if not agents:
        with contextlib.suppress(NotFoundError):
            own = call.host.server(None).using(project=project).call(served.describe, None)
            agents = list(filter(None, [own.sandbox.agent]))
    turns = in_turns(agents, plan.count)
    loans.allow(call.host.address, flags.secret)

    def start(server: Server, options: Options, needed: list[str], part: tuple[str, int] | None) -> Any:
        with prepared(server, planned, merged, needed, new=not part or part[1] == 1) as server:
            return server.call(call.function, replace(plan, agents=agents), options, None, part)

    return call.host.start_trial(Wanted(None, options, merged, project, "create"), turns, start)


def follow_project_file(stub: SandboxRecord, text: str) -> None:
    """As `reconcile` does for a sandbox here. What the earlier text granted is taken back first.

    The same text goes there too: only that machine knows what the sandbox took from an untrusted file.
    """
    if not follows_a_file(stub):
        return
    change = _change(stub, Options())
    compare_files(change, text)
    for name in change.dropped.secret:
        grants.revoke(stub, name)
    try:
        _grant(change)
    finally:
        client.reload(stub)
    project, sandbox_id = Path(stub.project), stubs.remote_id(stub)
    server = remote.host_at(str(stub.host)).server(sandbox_id).using(project=project)
    mirror.send_settings(server, stub)
    wanted = file.parse(text, project).secret
    offered = loans.offer(server.address, change.spec.secret)
    with loans.explaining(server.address, wanted):
        server.using(loans=offered).call(served.follow_project_file, sandbox_id, text)
    loans.record(stub, offered, server.call(served.describe, sandbox_id).lent)
    Applied(text=text).store(stub)
    stubs.connect(stub)
