"""Making sandboxes on another machine. It works on a copy of the project, and this one adds its grants."""

import contextlib
import hashlib
import os
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal, cast

import msgspec
from msgspec.structs import replace

from sbx.agents import model_access, profile, settings_file
from sbx.agents.model_access import offer_environment
from sbx.agents.personal import HostSettings, PersonalFiles, host_folder
from sbx.agents.profile import Access, Profile
from sbx.agents.records import Prepared
from sbx.base import events, files, paths
from sbx.base.errors import NoKeyError, NotFoundError, SbxError, UsageError
from sbx.base.text import some
from sbx.base.units import Size
from sbx.config.options import Options
from sbx.config.settings import layered, load_settings
from sbx.lifecycle.reconcile import builder
from sbx.mcp.step import McpStep
from sbx.ports.step import PortStep
from sbx.project import devcontainer, file, trust
from sbx.project.applied import Applied, follows_a_file
from sbx.project.step import compare_files, is_free
from sbx.remote import hosts, lending, mirror, served, stubs
from sbx.remote.calling import Server
from sbx.remote.host import Call, Wanted
from sbx.remote.served import Description
from sbx.sandbox import client, store
from sbx.sandbox import remotes as known_hosts
from sbx.sandbox.origin import Origin
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.remotes import Remotes
from sbx.sandbox.routing import handler
from sbx.sandbox.step import Change, Spec
from sbx.secrets import grants
from sbx.tasks.record import in_turns
from sbx.tree import nofollow
from sbx.workspace import discovery, git, guest_scripts, identity, mounts, secret_files, trees
from sbx.workspace.clone import seed
from sbx.workspace.clone.seed import capture
from sbx.workspace.record import writable_folders
from sbx.workspace.secret_files import normal_glob
from sbx.workspace.trees import HostRepository

# Sending a project, its settings and the user's files for an agent to another machine.


class Scratch:
    """Stands in for a sandbox, where a repository is opened without one."""

    def __init__(self, project: Path, folder: str) -> None:
        self.project, self.folder = str(project), Path(folder)


def send_settings(server: Server, project: Path) -> None:
    if trusted := trust.load(project):
        trust.check_folder(project, trusted)
    defaults = msgspec.to_builtins(
        load_settings().defaults(),
        enc_hook=lambda unit: f"{unit}B" if isinstance(unit, Size) else f"{unit:f}s",
    )
    source = Origin(
        path=str(project),
        defaults={key: value for key, value in defaults.items() if value is not None},
        locks=devcontainer.lock_files(project),
    )
    server.using(project=project).call(
        mirror.set_origin, source, trusted.text if trusted else None, file.read_text(project)
    )


def send_project(server: Server, root: Path, hide: Sequence[str]) -> seed.Omissions:
    """What a clone would get of it. Hidden and ignored files never leave this machine."""
    mounts.check_shareable(str(root))
    globs = [secret_files.normal_glob(each, str(root)) for each in hide]
    planned = SandboxRecord(id="planned", name="planned", project=str(root), workspace="clone", hide=globs)
    if not (repositories := discovery.discover(planned).repositories):
        raise discovery.no_repository(planned)
    if str(root) not in known_hosts.load().projects.get(server.address, ()):
        with Remotes.edit(known_hosts.path()) as stored:
            stored.projects.setdefault(server.address, []).append(str(root))
    omissions: seed.Omissions = {}
    with files.scratch_folder(paths.private(paths.cache_dir() / "sending")) as folder:
        for record in repositories:
            with trees.open_repository(Scratch(root, folder), record) as source:
                for path, reason in _repository(server.using(project=root), planned, source).items():
                    omissions.setdefault(reason, []).append(source.inside(path))
    return omissions


def _repository(server: Server, planned: SandboxRecord, source: HostRepository) -> dict[str, str]:
    real, path = source.real, source.record.path
    found = capture(real, source.scratch, seed.exclusion_rule(planned, load_settings().files, source))
    own = real.settings()
    carried, _ = identity.carried_settings(own)
    carried += [("remote.client.promisor", "true")] * source.partial
    branch = real.maybe("symbolic-ref", "-q", "HEAD")
    small = seed.small_files(source) | {
        "packed-refs": seed.listed(source.refs),
        "HEAD": os.fsencode(f"ref: {branch}\n" if branch else f"{source.head}\n"),
        "sbx-settings": os.fsencode(git.render_settings(carried)),
    }
    digest = hashlib.sha256(repr((found.staged, found.files, small)).encode()).hexdigest()
    had, tips = server.call(mirror.contents, path)
    if had != digest:
        events.emit(events.Event("progress", f"Sending the project to {server.address}"))
        known = source.existing(each for each in tips if each.isalnum())
        everything = trees.commit(source.scratch, found.files, source.head, "The working files")
        wanted = [*source.tips, everything, found.staged]
        large = seed.large_files(source, git.revision_range([everything, found.staged], known), "--no-walk")
        small["sbx-state"] = " ".join([digest, *source.tips]).encode()
        kind = dict(own).get("extensions.objectformat", "sha1")
        state = mirror.RepositoryState(path, kind, found.staged, found.files)
        with seed.git_archive(source, wanted, known, large, small) as write:
            server.send(mirror.update, lambda stream: write(cast(BinaryIO, stream)), state)
        events.emit(events.Event("progress", ""))
    return found.left_out


def send_personal_files(server: Server, name: str, agent: Profile, report: bool) -> None:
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

    def write(stream: IO[bytes]) -> None:
        archive = guest_scripts.TarWriter(cast(BinaryIO, stream))
        for path, (data, executable) in contents.items():
            inside = str(nofollow.below(f"/{path}", top))
            archive.header(inside, tarfile.REGTYPE, 0o700 if executable else 0o600, len(data))
            stream.write(data + bytes(-len(data) % tarfile.BLOCKSIZE))
        archive.finish()

    server.send(served.set_personal_files, write, name)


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
        return file.restrictions_of(trust.unreviewed(project) or file.ProjectFile(), Options()).hide
    return []


def _hidden_by_file(project: Path) -> list[str]:
    """The copy is sent before a sandbox that exists there takes these up."""
    trusted = (trust.load(project) or trust.Trusted()).contents(project)
    return [*file.restrictions_of(trusted, Options()).hide, *_hidden_without_trust(project)]


def _keys(
    address: str, project: Path, settled: Options, agents: Iterable[str], asked: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """The keys that the agents could use here, and the variables that would choose among them."""
    names: list[str] = []
    variables: dict[str, str] = {}
    for name in (each for each in agents if each in profile.sources()):
        agent = profile.load(name)
        host = HostSettings(agent)
        variables |= host.matching(model_access.copied_provider_settings(agent))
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
    model_access.check_provider(name, agent, host, prepared, project)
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
    send_settings(server, project)
    if settled.workspace != "none":
        for why, left in send_project(server, project, settled.hide).items():
            if new:
                events.warn(f"not carried: {some(left)} ({why})")
    for name in (each for each in dict.fromkeys(agents) if each in profile.sources()):
        send_personal_files(server, name, profile.load(name), report=new)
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
    send_settings(server, project)
    wanted = file.parse(text, project).secret
    loans = lending.loans(server.address, change.spec.secret)
    with lending.explaining(server.address, wanted):
        server.using(loans=loans).call(served.follow_project_file, sandbox_id, text)
    lending.settle(stub, loans, server.call(served.describe, sandbox_id).lent)
    Applied(text=text).store(stub)
    stubs.accompany(stub)
