"""Listing and updating agents, signing them in, and running one for an editor."""

import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Literal

import msgspec

from sbx.agents import acp, profile, records
from sbx.agents import install as agent_install
from sbx.agents.profile import Login, Profile
from sbx.agents.step import launch_for_editor
from sbx.audit.log import note
from sbx.base import events
from sbx.base.errors import NotFoundError, SbxError, UsageError
from sbx.base.text import one_line, some
from sbx.base.values import Size
from sbx.channel.packets import STDERR
from sbx.config.reader import read_text
from sbx.programs import operations as programs
from sbx.sandbox import client, remotes, store
from sbx.sandbox.record import SandboxRecord
from sbx.sandbox.routing import forwarded, local_only, on_stub
from sbx.sandbox.sessions import Input
from sbx.sandbox.step import Spec
from sbx.secrets import grants, logins
from sbx.secrets import operations as secrets
from sbx.secrets.logins import Tokens
from sbx.secrets.store import Secret

_MAX_UNREAD, _MAX_RECORDED = 10_000, 100
# Seconds that an agent has to end once its editor has left.
_GRACE = 10


class AgentInfo(msgspec.Struct):
    name: str
    description: str
    version: str | None
    installed: bool
    keys: list[str]
    login: bool
    source: Literal["user", "sbx"]
    path: Path


class VersionChange(msgspec.Struct):
    name: str
    before: str
    after: str


def names() -> list[str]:
    return list(profile.sources())


def info(agent: str) -> AgentInfo:
    found, path = profile.load(agent), profile.sources()[agent]
    install = found.install
    version = records.version_of(agent, install) if install else None
    return AgentInfo(
        name=agent,
        description=found.description,
        version=version,
        installed=agent_install.layer_path(agent, install, version).exists() if install and version else True,
        keys=list(found.keys),
        login=found.login is not None,
        source="user" if path.parent == profile.own_folder() else "sbx",
        path=path,
    )


def list_all() -> list[AgentInfo]:
    found = []
    for agent in names():
        try:
            found.append(info(agent))
        except SbxError as error:
            events.warn(error)
    return found


def read_profile(agent: str) -> tuple[Profile, str]:
    """Parsed, and as text."""
    return profile.load(agent), read_text(profile.sources()[agent])


@forwarded("agents.update", machine_only="Updating agents")
def update(agents: Sequence[str] = (), *, to: str | None = None, reset: bool = False) -> list[VersionChange]:
    """Install, try and pin the newest version of these agents, or of all installed ones.

    `reset` goes back to the version in the profile.
    """
    from sbx.lifecycle.reconcile import builder

    if to is not None and (reset or len(agents) != 1):
        raise UsageError(
            "--to needs exactly one agent, and no --reset", "sbx profile update claude --to 2.1.0"
        )
    if to is not None and not profile.VERSION.fullmatch(to := to.strip().removeprefix("v")):
        raise UsageError(
            f"{to!r} is not an exact version", "write it like 1.2.3; leave out --to for the newest"
        )
    chosen = agents or [each.name for each in list_all() if reset or each.installed]
    profiles = {name: profile.load(name) for name in chosen}
    installs = {
        name: each.install
        for name, each in profiles.items()
        if each.install and (to or reset or each.install.script is None)
    }
    for name in (name for name in agents if name not in installs):
        if profiles[name].install:
            raise SbxError(
                f"{name} is installed by a script, so it has no newest version", "pass --to VERSION"
            )
        raise SbxError(f"{name} installs nothing, so it has no version", "`sbx profile ls` lists the others")
    if not installs:
        events.notice("No agent is installed yet. Name one to install its newest version.")
        return []
    if to or reset:
        versions = {name: to or install.version for name, install in installs.items()}
    else:
        events.notice(f"Looking up the newest version of {', '.join(installs)}...")
        versions = agent_install.latest_versions(installs, builder)
    changes = []
    for name, version in versions.items():
        before = records.version_of(name, installs[name])
        if not reset:
            agent_install.try_version(name, profiles[name], version, builder)
        records.pin(name, installs[name], version)
        changes.append(VersionChange(name, before, version))
    return changes


def login_of(agent: str) -> Login:
    found = profile.load(agent)
    if found.login is None:
        hint = f"sbx secret set {next(iter(found.keys))}" if found.keys else "run it as it is"
        raise UsageError(f"{agent} has no sign-in", hint)
    return found.login


def is_login_shared(agent: str) -> bool:
    """Whether one sign-in serves every sandbox. If not, each sandbox holds its own token."""
    return login_of(agent).shared and not remotes.current()


def login_command(agent: str, args: list[str]) -> programs.Command:
    """The agent runs its own sign-in; sbx has no client for that."""
    return programs.Command([*(login_of(agent).command or profile.load(agent).command), *args])


@local_only("A shared login", "pass --auth login to `sbx run`, to sign in there")
@contextlib.contextmanager
def log_in_on_host(agent: str) -> Iterator[str]:
    """Yields a temporary sandbox in which to run `login_command`. The host then keeps the login."""
    from sbx.lifecycle import reconcile

    if not login_of(agent).shared:
        raise UsageError(f"the host may not keep the login of {agent}", "sign in within a sandbox")
    backend = secrets.chosen_backend()
    logins.check_backend(backend)
    spec = Spec(agent=agent, default_agent=True, sign_in=True, workspace="none", preset=["locked"])
    spec.use_defaults, spec.is_builder, spec.cpus, spec.memory = False, True, 1, Size(2 << 30)
    with reconcile.temporary(spec, f"{agent}-login", purge=True) as change:
        records.begin_sign_in(change.sandbox, agent, for_host=True)
        yield change.sandbox.id
        secret, tokens = msgspec.json.decode(_finish(change.sandbox, agent), type=tuple[Secret, Tokens])
        secret.backend = backend
        logins.put_shared(secret, tokens)
    secrets.announce(grants.holders(secret.name), "changed", secret.name)


@forwarded("agents.begin_login")
def begin_login(name: str | None, agent: str) -> None:
    """Let the agent sign in once, within the next half hour. The sandbox must be prepared for it."""
    records.begin_sign_in(store.require(name), agent)


@forwarded("agents.finish_login")
def finish_login(name: str | None, agent: str) -> None:
    _finish(store.require(name), agent)


def _finish(sandbox: SandboxRecord, agent: str) -> bytes:
    if (result := records.finish_sign_in(sandbox, agent)) is None:
        raise SbxError(f"{agent} did not sign in", f"run `sbx login {agent}` again")
    return result


@forwarded("agents.sign_out")
def sign_out(agent: str) -> None:
    """Delete the host's login, and stop accepting those that sandboxes hold."""
    login_of(agent)
    holders = []
    for sandbox in store.sandboxes():
        prepared, pinned = records.prepared(sandbox).get(agent), logins.GuestLogins.of(sandbox).digests
        if pinned.get(agent, prepared and records.signs_in(sandbox, prepared)):
            logins.forget_guest_login(sandbox, agent)
            holders.append(sandbox)
    client.reload_all()
    for sandbox in holders:
        note(sandbox, "secret", event="revoked", secret=logins.shared_name(agent))
        events.notice(f'The token in "{sandbox.name}" no longer passes the proxy.')
    if logins.find_shared(agent):
        secrets.remove([logins.shared_name(agent)])
    elif not holders:
        raise NotFoundError(
            f"{agent} is not signed in", "`sbx secret rm NAME` removes a key or a script's token"
        )


class _Relay:
    def __init__(self, sandbox: SandboxRecord, sink: IO[bytes]) -> None:
        self._sandbox, self._sink = sandbox, sink
        self._filter = acp.Filter(
            sandbox.project, sandbox.guest_root, [(each.host, each.guest) for each in sandbox.mounts]
        )
        # None ends the agent's input. A queue, since the thread that refuses a request also feeds the guest.
        self._for_agent: queue.Queue[bytes | None] = queue.Queue()
        self._writing = threading.Lock()
        self._unfinished = bytearray()
        self._refused: set[str] = set()
        self.failure: SbxError | None = None

    def _send(self, passed: acp.Passed) -> None:
        if self._for_agent.qsize() > _MAX_UNREAD:
            raise SbxError("the agent does not read its input", "start it again")
        if passed.to_agent:
            self._for_agent.put(passed.to_agent)
        if passed.to_editor:
            with self._writing:
                self._sink.write(passed.to_editor)
                self._sink.flush()
        if passed.servers:
            left_out = one_line(some(passed.servers))
            events.warn(
                f"the editor's MCP servers stay outside: {left_out}. `sbx mcp grant` gives it a server"
            )
        if passed.refused and passed.refused not in self._refused and len(self._refused) < _MAX_RECORDED:
            self._refused.add(passed.refused)
            note(self._sandbox, "editor", decision="deny", method=passed.refused)
            events.warn(f"the agent asked the editor for {one_line(passed.refused)}, which sbx refuses")

    def read_editor(self, source: int, on_end: Callable[[], None]) -> None:
        unfinished = bytearray()
        try:
            while data := os.read(source, 1 << 16):
                for line in acp.whole_lines(unfinished, data, "editor"):
                    self._send(self._filter.from_editor(line))
        except SbxError as error:
            self.failure = error
        finally:
            self.end_input()
            on_end()

    def end_input(self) -> None:
        self._for_agent.put(None)

    def feed_agent(self, pipe: int) -> None:
        with contextlib.suppress(BrokenPipeError), open(pipe, "wb") as file:
            while line := self._for_agent.get():
                file.write(line)
                file.flush()

    def from_agent(self, data: bytes) -> None:
        for line in acp.whole_lines(self._unfinished, data, "agent"):
            self._send(self._filter.from_agent(line))


@on_stub
def serve_editor(name: str, agent: str, source: IO[bytes], sink: IO[bytes]) -> int:
    """Speak the Agent Client Protocol on these streams until either side ends. Returns the exit status.

    The sandbox must be prepared for it: `lifecycle.ensure(..., for_editor=True)`.
    """
    sandbox = store.require(name)
    argv, env = launch_for_editor(sandbox, agent)
    relay, (reading, writing) = _Relay(sandbox, sink), os.pipe()
    command = programs.Command(argv, env=env, label=f"{agent}-acp", is_run=True)
    with open(reading, "rb", buffering=0) as pipe, programs.start(sandbox.id, command) as session:
        ending = threading.Timer(_GRACE, session.signal, [9])
        ending.daemon = True
        for work in (
            lambda: relay.read_editor(source.fileno(), ending.start),
            lambda: relay.feed_agent(writing),
        ):
            threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
        try:
            for kind, data in session.output(Input.of(pipe)):
                if kind != STDERR:
                    relay.from_agent(data)
                    continue
                for line in data.decode(errors="replace").splitlines():
                    events.notice(f"  | {one_line(line, 2000)}")
        finally:
            ending.cancel()
            relay.end_input()
    if relay.failure:
        raise relay.failure
    assert session.exit
    return session.exit.status
