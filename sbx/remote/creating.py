"""Making sandboxes on another machine. It works on a copy of the project, and this one adds its grants."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from sbx import events
from sbx.agents import profile
from sbx.agents.access import Access
from sbx.agents.host_settings import HostSettings
from sbx.agents.profile import Profile
from sbx.agents.records import Prepared
from sbx.attempts.record import in_turns
from sbx.config.defaults import layered
from sbx.config.options import Options
from sbx.config.settings import load_settings
from sbx.control import client
from sbx.control.routing import handler
from sbx.errors import NoKeyError, NotFoundError, SbxError, UsageError
from sbx.project import file, restrictions, trust
from sbx.project.applied import Applied, follows_a_file
from sbx.provision import model_access, provider
from sbx.provision.reconcile import builder
from sbx.provision.spec import Spec
from sbx.provision.steps.base import Change
from sbx.provision.steps.mcp import McpStep
from sbx.provision.steps.ports import PortStep
from sbx.provision.steps.project import compare_files, is_free
from sbx.provision.steps.secrets import offer_environment
from sbx.remote import hosts, lending, sending, served, stubs
from sbx.remote.calling import Server
from sbx.remote.host import Call, Wanted
from sbx.remote.served import Description
from sbx.secrets import grants
from sbx.state import store
from sbx.state.sandbox import SandboxRecord
from sbx.text import some
from sbx.tree import nofollow
from sbx.workspace.secret_files import normal_glob

_STEPS = (McpStep(), PortStep())
# In a stub's folder: it has got the grants of the settings files.
_GRANTED = "granted"


def _check(options: Options, project: Path) -> Options:
    """Returns them as the other machine should get them."""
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


def _settled(options: Options, project: Path, use_defaults: bool) -> Options:
    if not use_defaults:
        return options
    trusted, stricter = (trust.load(project) or trust.Trusted()).contents(project), Options()
    stricter.hide = _hidden_without_trust(project)
    return layered(Options, load_settings().defaults(), trusted, stricter, options)


def _hidden_without_trust(project: Path) -> list[str]:
    trust.check_restrictions(project)
    with contextlib.suppress(SbxError, OSError):  # the other machine reports it
        return restrictions.of(trust.unreviewed(project) or file.ProjectFile(), Options()).hide
    return []


def _hidden_by_file(project: Path) -> list[str]:
    """The copy is sent before a sandbox that exists there takes these up."""
    trusted = (trust.load(project) or trust.Trusted()).contents(project)
    return [*restrictions.of(trusted, Options()).hide, *_hidden_without_trust(project)]


def _keys(
    address: str, project: Path, settled: Options, agents: Iterable[str], asked: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """The keys that the agents could use here, and the variables that would choose among them."""
    names: list[str] = []
    variables: dict[str, str] = {}
    for name in (each for each in agents if each in profile.sources()):
        agent = profile.load(name)
        host = HostSettings(agent)
        variables |= host.matching(provider.copied(agent))
        if settled.auth != "login":
            variables |= _provider_here(name, agent, host, project, asked)
        clouds = [key for key, access in agent.keys.items() if access.switched_on(host.variables)]
        usable = clouds or [key for key, access in agent.keys.items() if not access.switches]
        # Of several that it may have, the other machine gets only one.
        usable.sort(key=lambda key: (key not in asked, key not in lending.allowed(address)))
        names += [key for key in usable if grants.is_available(key)][:1]
    return names, variables


def _provider_here(
    name: str, agent: Profile, host: HostSettings, project: Path, asked: Sequence[str]
) -> dict[str, str]:
    """Stop for what would stop a run here. Returns the variables that name a cloud's own endpoint."""
    planned = SandboxRecord(id=store.new_id(), name="", project=str(project))
    prepared = Prepared()
    with contextlib.suppress(NoKeyError, NotFoundError):  # the other machine may have a key of its own
        prepared = model_access.choose(planned, name, agent, Spec(secret=list(asked)))
    provider.check(name, agent, host, prepared, project)
    if agent.provider.headers and host.get(agent.provider.headers):
        raise UsageError(
            f"{host.place(agent.provider.headers)} cannot be taken to another machine",
            "unset it, or run here",
        )
    gateway = (agent.keys.get(prepared.key or "") or Access()).gateway
    return host.matching(gateway.named_by if gateway else ())


@contextlib.contextmanager
def prepared(
    server: Server,
    project: Path,
    settled: Options,
    agents: list[str],
    held: Iterable[str] = (),
    new: bool = True,
) -> Iterator[Server]:
    """Send all that the other machine needs. Yields the server with the loans."""
    keys, variables = _keys(server.address, project, settled, agents, [*settled.secret, *held])
    wanted = [*settled.secret, *held, *keys * (settled.auth != "login")]
    server = server.using(project=project)
    server.call(served.prepare, variables)
    sending.settings(server, project)
    if settled.workspace != "none":
        for why, left in sending.project(server, project, settled.hide).items():
            if new:
                events.warn(f"not carried: {some(left)} ({why})")
    for name in (each for each in dict.fromkeys(agents) if each in profile.sources()):
        sending.personal_files(server, name, profile.load(name), report=new)
    with lending.explaining(server.address, wanted):
        yield server.using(loans=lending.loans(server.address, wanted))


def existing(server: Server, name: str | None) -> Description | None:
    with contextlib.suppress(NotFoundError):
        return server.call(served.describe, name)
    return None


def _change(stub: SandboxRecord, options: Options) -> Change:
    return Change(
        sandbox=stub, spec=Spec(mcp=options.mcp, publish=options.publish), new=False, builder=builder
    )


def _grant(change: Change) -> None:
    if change.spec.mcp and not stubs.is_own(change.sandbox):
        raise foreign(change.sandbox)
    for phase in ("revoke", "check", "apply"):
        for step in _STEPS:
            getattr(step, phase)(change)


def foreign(stub: SandboxRecord) -> SbxError:
    return SbxError(f'"{stub.name}" was made on another machine, from {stub.project}', "run this there")


@contextlib.contextmanager
def _making(call: Call, kind: Literal["ensure", "create", "temporary"]) -> Iterator[Any]:
    given, address = call.arguments, call.host.address
    project, flags = given.get("project") or store.project_root(), given["options"]
    use_defaults = given.get("use_defaults", True)
    settled, options = _settled(flags, project, use_defaults), _check(flags, project)
    lending.allow(address, flags.secret)
    McpStep().check(_change(SandboxRecord(id="planned", name="", project="", workspace="none"), settled))
    wanted = Wanted(given["name"], options, settled, project, kind)
    with call.host.placing(wanted) as placement, contextlib.ExitStack() as owner:
        server, held, is_first = placement.server.using(project=project), [], True
        if before := existing(server, placement.name) if kind == "ensure" else None:
            stub = stubs.record(address, before)
            held, own = lending.held_by(stub), stubs.is_own(stub)
            # Its creation can finish there after the command here was interrupted.
            is_first = stub.project == str(project) and not (
                before.parent or (stub.folder / _GRANTED).exists()
            )
            is_first &= before.project_file == (trust.load(project) or trust.Trusted()).text
            project = Path(stub.project) if own else project
            settled = replace(
                settled if is_first else flags,
                agent=flags.agent or before.agent,
                hide=[*stubs.hidden(stub), *([*flags.hide, *_hidden_by_file(project)] if own else ())],
                workspace=stub.workspace if own else "none",
            )
        agents = [settled.agent] if settled.agent and given.get("with_agent", True) else []
        with prepared(server, project, settled, agents, held, new=not before) as server:
            changes = {"name": placement.name, "options": placement.options}
            arguments = {key: value for key, value in (given | changes).items() if key != "project"}
            try:
                ready = server.call(call.function, **arguments)
                ready = owner.enter_context(ready) if kind == "temporary" else ready
            finally:
                call.host.placed(placement)
        found = server.call(served.describe, ready.id)
        stub = stubs.record(
            address, found, [normal_glob(each, str(project)) for each in settled.hide] * ready.new
        )
        with contextlib.ExitStack() as afterwards:
            if kind == "temporary":
                afterwards.callback(stubs.forget_if_gone, call.host, stub)
                afterwards.enter_context(owner.pop_all())
            lending.settle(stub, server.loans, found.lent)
            if is_first:
                free = [each for each in settled.publish if is_free(each, flags)]
                settled = replace(settled, publish=[*flags.publish, *free])
            _grant(_change(stub, settled))
            (stub.folder / _GRANTED).touch()
            stubs.accompany(stub)
            with contextlib.suppress(SbxError):
                offer_environment(stub)
            yield ready


@handler("ensure")
def ensure(call: Call) -> Any:
    with _making(call, "ensure") as ready:
        return ready


@handler("create")
def create(call: Call) -> Any:
    with _making(call, "create") as ready:
        return ready


@handler("temporary")
def temporary(call: Call) -> Any:
    return _making(call, "temporary")


@handler("upgrade")
def upgrade(call: Call) -> None:
    server = call.host.server(call.target)
    found = server.call(served.describe, call.target)
    stub = stubs.record(server.address, found)
    if not stubs.is_own(stub):
        raise foreign(stub)
    project, settled = Path(stub.project), Options(workspace=stub.workspace, hide=stubs.hidden(stub))
    with prepared(server, project, settled, [], lending.held_by(stub), new=False) as server:
        options = _check(call.arguments["options"], project)
        server.call(call.function, **call.arguments | {"name": found.id, "options": options})
    stubs.accompany(stub)


@handler("start_trial")
def start_trial(call: Call) -> Any:
    project, flags = call.arguments.get("project") or store.project_root(), call.arguments["options"]
    settled, plan = replace(_settled(flags, project, True), workspace="clone"), call.arguments["plan"]
    if flags.mcp:
        raise UsageError("attempts on another machine get no MCP server", "leave out --mcp")
    options, agents = _check(flags, project), plan.agents or list(filter(None, [settled.agent]))
    if not agents:
        with contextlib.suppress(NotFoundError):
            own = call.host.server(None).using(project=project).call(served.describe, None)
            agents = list(filter(None, [own.agent]))
    turns = in_turns(agents, plan.count)
    lending.allow(call.host.address, flags.secret)

    def start(server: Server, options: Options, needed: list[str], part: tuple[str, int] | None) -> Any:
        with prepared(server, project, settled, needed, new=not part or part[1] == 1) as server:
            return server.call(call.function, replace(plan, agents=agents), options, None, part)

    return call.host.start_trial(Wanted(None, options, settled, project, "create"), turns, start)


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
    server = hosts.at(str(stub.host)).server(sandbox_id).using(project=project)
    sending.settings(server, project)
    wanted = file.parse(text, project).secret
    loans = lending.loans(server.address, change.spec.secret)
    with lending.explaining(server.address, wanted):
        server.using(loans=loans).call(served.follow_project_file, sandbox_id, text)
    lending.settle(stub, loans, server.call(served.describe, sandbox_id).lent)
    Applied(text=text).store(stub)
    stubs.accompany(stub)
