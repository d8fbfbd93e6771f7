"""`sbx serve`: it answers the user's calls, and those declared here, which a client makes for itself."""

import contextlib
import os
import re
import shutil
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import IO, Any, ClassVar, NamedTuple

import msgspec

from sbx.agents.model_access import offer_environment
from sbx.audit import chain
from sbx.audit.log import AuditLog
from sbx.base import events, files, paths, process
from sbx.base.errors import ConfirmationNeededError, NotRunningError, SbxError, UsageError, explain
from sbx.base.values import checked_name
from sbx.channel import packets
from sbx.channel.frames import MAX_PAYLOAD, ProtocolError
from sbx.lifecycle import changes, removal, storage
from sbx.lifecycle.inheritance import ProjectRules
from sbx.lifecycle.reconcile import reconcile
from sbx.mcp.grants import McpGrants
from sbx.policy.store import PolicyFile
from sbx.project.applied import Applied, follows_a_file
from sbx.remote import mirror
from sbx.remote.connection import Connection, RemoteRequest, copy, is_context_manager, item_type
from sbx.sandbox import client, following, remotes, store, wire
from sbx.sandbox.record import SandboxRecord, TaskRef, jail_pid
from sbx.sandbox.routing import SERVED, for_clients
from sbx.sandbox.sessions import HELPER, exec_program, keep_program
from sbx.sandbox.step import Spec
from sbx.secrets import bindings, grants
from sbx.trials import record as trials
from sbx.version import __version__
from sbx.vm.calls import adopt_machine
from sbx.vm.records import Machine
from sbx.vm.status import state_of
from sbx.workspace import clone
from sbx.workspace.record import Workspace
from sbx.workspace.undo import inventory

_PIECE = 1 << 20
_CHAIN_FIELDS = ("n", "time", "kind", "generation", "hash")


class Description(msgspec.Struct, kw_only=True):
    sandbox: SandboxRecord
    # The sbx.toml that it follows, if it follows any.
    project_file: str | None = None
    # Where its project is on the machine that made it, and that machine's key for it.
    path: str
    key: str | None
    running: bool
    suspended: bool = False
    lent: list[str]


class TrialDescription(NamedTuple):
    trial: trials.Trial
    path: str
    key: str
    lent: list[str]


class _Received(files.SandboxDocument):
    """How far each stub's audit trail has been copied into the sandbox's."""

    NAME: ClassVar[str] = "received.json"

    last: dict[str, int] = {}
    # The numbers here of the calls that have no outcome yet.
    calls: dict[str, int] = {}


def _client_folder() -> Path:
    return paths.private(paths.private(remotes.clients_dir()) / store.project_root().parents[1].name)


@for_clients("client.set_global_rules")
def set_global_rules(rules: PolicyFile) -> None:
    path = _client_folder() / "policy.json"
    with contextlib.suppress(SbxError):
        if PolicyFile.load_or_new(path) == rules:
            return
    rules.save(path)
    for sandbox in store.sandboxes():
        if remotes.client_folder(sandbox.project) == path.parent:
            try:
                client.reload(sandbox)
            except SbxError as error:
                events.warn(error)


@for_clients("client.project_rules")
def project_rules() -> ProjectRules | None:
    """Of the project's own sandbox here, even if that is only reserved."""
    sandbox = following.sandbox_of(str(store.project_root()))
    return ProjectRules.of(sandbox) if sandbox else None


@for_clients("client.set_project_rules")
def set_project_rules(tasks: list[tuple[TaskRef, ProjectRules]]) -> None:
    for task, rules in tasks:
        rules.receive(_client_folder(), task)


@for_clients("client.set_personal_files")
def set_personal_files(agent: str, upload: IO[bytes]) -> None:
    """`upload` is a tar archive of them."""
    folder = paths.private(_client_folder() / "personal") / checked_name(agent)
    with files.locked(folder.with_name(".lock")), files.staging_folder(folder) as draft:
        process.run(["tar", "-xm", "-C", draft], input=upload.read())
        shutil.rmtree(folder, ignore_errors=True)


@for_clients("client.prepare")
def prepare(variables: dict[str, str]) -> None:
    """Before a sandbox is made or run. `variables` are those that choose an agent's model."""
    from sbx.supervisor import unit

    os.environ.update(variables)
    if unit.available() and not unit.lingers():
        events.warn(
            "on that machine, sandboxes suspend when your last connection ends; "
            "`loginctl enable-linger` there keeps them running"
        )


@for_clients("client.describe")
def describe(name: str | None) -> Description:
    sandbox = store.require(name)
    source = remotes.origin_of(sandbox.project)
    return Description(
        sandbox=msgspec.structs.replace(sandbox, env={}),  # their values are shown nowhere
        path=source.path if source else sandbox.project,
        key=Path(sandbox.project).parent.name if source else None,
        project_file=Applied.of(sandbox).text if follows_a_file(sandbox) else None,
        running=state_of(sandbox) in ("running", "paused"),
        suspended=state_of(sandbox) == "suspended",
        lent=grants.lent(sandbox),
    )


@for_clients("client.reserve_primary")
def reserve_primary(name: str) -> None:
    """Give the project's own sandbox this name, since a pod cannot know which others are taken."""
    with store.catalogue_lock():
        if store.lookup(name) is None:
            project = str(store.project_root())
            SandboxRecord(id=store.new_id(), name=checked_name(name), project=project, primary=True).store()


@for_clients("client.removed_size")
def removed_size(name: str) -> int | None:
    """The space that it takes in the trash. None if it is not there."""
    return next((files.total_size([each.folder]) for each in removal.matching_in_trash(name)), None)


@for_clients("client.restore_removed")
def restore_removed(which: str, name: str) -> None:
    """Bring a pod's sandbox back under this name."""
    if sandbox := store.lookup(which):  # `rm` could not reach the pod, so it still has its grants
        removal.remove(sandbox)
    if (restored := storage.restore(which)) != name:
        changes.rename(restored, name)


@for_clients("client.workspace")
def workspace(sandbox_id: str) -> tuple[Workspace, int]:
    """With the number of its rollbacks."""
    sandbox = store.require(sandbox_id)
    return Workspace.of(sandbox), Machine.of(sandbox).rollbacks


@for_clients("client.set_pulled")
def set_pulled(sandbox_id: str, pulled: dict[str, dict[str, str]]) -> None:
    """By repository, the branches that the client has. Their commits must be in the project's copy."""
    with Workspace.editing(store.require(sandbox_id)) as record:
        for each in record.repositories:
            each.pulled = pulled.get(each.path, each.pulled)


@for_clients("client.follow_project_file")
def follow_project_file(sandbox_id: str, text: str) -> None:
    if follows_a_file(sandbox := store.require(sandbox_id)) and not Applied.of(sandbox).follows_exactly(text):
        reconcile(sandbox, Spec(project_file=text, start=False))


@for_clients("client.set_grants")
def set_grants(sandbox_id: str, revoked: list[str], servers: McpGrants | None) -> bool:
    """Also takes the call's loans as the present values of those that it has. Returns whether it runs."""
    sandbox = store.require(sandbox_id)
    for name in grants.lent(sandbox):
        if name in revoked:
            grants.withdraw(sandbox, name)
        elif name in bindings.held_loans():
            grants.grant(sandbox, name)
    if servers and remotes.client_folder(sandbox.project):
        servers.store(sandbox)
    client.reload(sandbox)
    with contextlib.suppress(NotRunningError):
        offer_environment(sandbox)
    return state_of(sandbox) in ("running", "paused")


@for_clients("client.add_records")
def add_records(sandbox_id: str, source: str, records: list[dict[str, Any]]) -> None:
    """Those that have come before are skipped."""
    sandbox = store.require(sandbox_id)
    with _Received.editing(sandbox) as received, AuditLog(sandbox.id, sandbox.name) as log:
        for record in (each for each in records if each["n"] > received.last.get(source, 0)):
            fields = {key: record[key] for key in record if key not in _CHAIN_FIELDS}
            if "request" in fields:
                fields["request"] = received.calls.pop(f"{source} {fields['request']}", 0)
            number = log.append(record["kind"], fields | {"client_time": record["time"]})
            if record["kind"] == "mcp" and fields.get("decision") == "allow":
                received.calls[f"{source} {record['n']}"] = number
            received.last[source] = record["n"]


@for_clients("client.trail_files")
def trail_files(sandbox_id: str) -> list[str]:
    return [each.name for each in chain.trails_dir().glob(f"{checked_name(sandbox_id)}/[!.]*")]


@for_clients("client.trail_file")
def trail_file(sandbox_id: str, name: str) -> Iterator[bytes]:
    yield (chain.trails_dir() / checked_name(sandbox_id) / checked_name(name)).read_bytes()


@for_clients("client.find_trial")
def find_trial(trial_id: str | None) -> TrialDescription:
    trial = trials.find(trial_id)
    base, source = store.lookup(trial.base_id or ""), remotes.origin_of(trial.project)
    path = source.path if source else trial.project
    return TrialDescription(trial, path, Path(trial.project).parent.name, grants.lent(base) if base else [])


@for_clients("client.cancel_trial")
def cancel_trial(trial_id: str) -> None:
    from sbx.trials import runner

    runner.cancel(trials.by_id(trial_id))


class _Session:
    """One client's calls. Each runs in a thread, with the rights of whoever started `sbx serve`."""

    def __init__(self, api: ModuleType) -> None:
        self._api = api
        self._importing = threading.Lock()
        self._working: dict[socket.socket, threading.Event] = {}
        self.connection: Connection

    def accept(self, stream: socket.socket, header: dict[str, Any]) -> None:
        self._working[stream] = threading.Event()
        process.in_background(self._handle, stream, header)

    def _detach(self, stream: socket.socket) -> None:
        """The process need not wait for this stream's call."""
        if done := self._working.pop(stream, None):
            done.set()

    def finish(self) -> None:
        """Calls that change something run to their end, whether or not anybody hears of it."""
        for done in self._working.copy().values():
            done.wait()

    def _handle(self, stream: socket.socket, header: dict[str, Any]) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the programs that it starts inherit this
        sending = threading.Lock()

        def send(kind: int, payload: bytes = b"") -> None:
            with sending, contextlib.suppress(ConnectionError):
                wire.send(stream, kind, payload)

        try:
            with events.listening(lambda event: send(packets.NOTICE, wire.encode(event))):
                if header.get("op") == "control":
                    self._control(stream, str(header.get("sandbox")), bool(header.get("start")))
                elif header.get("op") == "call":
                    self._call(stream, wire.decode(wire.receive(stream)[1], RemoteRequest), send)
                else:
                    send(packets.RESULT, wire.encode(([wire.PROTOCOL], __version__)))
        except (EOFError, ConnectionError, ProtocolError):
            pass
        except Exception as error:
            send(packets.ERROR, wire.encode(explain(error) or files.report_bug(error)))
        finally:
            stream.close()
            self._detach(stream)

    def _find(self, name: str) -> Callable[..., Any]:
        with self._importing:
            getattr(self._api, name.partition(".")[0], None)  # its marks declare its calls as it loads
        if name in SERVED:
            return SERVED[name]
        raise UsageError(
            f"the other machine's sbx has no call {name}", "install the same version on both machines"
        )

    def _call(
        self, stream: socket.socket, request: RemoteRequest, send: Callable[[int, bytes], None]
    ) -> None:
        function = self._find(request.op)
        if not re.fullmatch(r"\w+/\w+/[\w-]+", request.project, re.ASCII):
            raise UsageError(f"{request.project!r} is no project", "use the sbx command")
        remotes.client_project.set(remotes.clients_dir() / request.project)
        with (
            remotes.using(remotes.LOCAL),
            bindings.holding_loans(request.loans),
            stream.makefile("rb") as upload,
            contextlib.ExitStack() as owner,
        ):
            supplied: dict[str, Any] = {"upload": upload} if "upload" in wire.types_of(function) else {}
            if request.is_owned:
                supplied["owner"] = owner
            result = function(**wire.arguments(function, request, **supplied))
            if request.is_owned or is_context_manager(function):
                send(packets.RESULT, wire.encode(result if request.is_owned else owner.enter_context(result)))
                self._await_exit(stream)
                result = None
            elif kind := item_type(function):
                self._detach(stream)
                for item in result:
                    for start in range(0, len(item), _PIECE) if kind is bytes else [0]:
                        piece = item[start : start + _PIECE] if kind is bytes else wire.encode(item)
                        wire.send(stream, packets.STDOUT, piece)
                result = None
        send(packets.RESULT, wire.encode(result))

    def _await_exit(self, stream: socket.socket) -> None:
        """A client that vanishes has not left its block. As if it was killed here, nothing is removed."""
        try:
            wire.receive(stream)
        except (EOFError, ConnectionError):
            self._detach(stream)
            threading.Event().wait()

    def _control(self, stream: socket.socket, sandbox_id: str, may_start: bool) -> None:
        """Pass one request to the sandbox's supervisor, and then whatever follows it both ways."""
        sandbox = store.require(sandbox_id)
        request, spec = wire.decode(wire.receive(stream)[1], wire.Request), None
        if request.op == exec_program.name:
            spec = wire.arguments(exec_program.function, request, sandbox=sandbox)["spec"]
            clone.finish(sandbox)
            if spec.is_run:
                try:
                    inventory.before_run(sandbox, spec.label)
                except ConfirmationNeededError as question:  # the request cannot carry an answer
                    raise SbxError(
                        "the run was not started, since the other machine could not take a checkpoint",
                        f"there, {question.hint}",
                    ) from None
        if may_start:
            supervisor, reply = client.connect(sandbox, request, may_start=True)
            with contextlib.suppress(ConnectionError):
                wire.send(stream, packets.RESULT, reply)
        else:
            supervisor, reply = client.Connection(sandbox), None
            supervisor.send(packets.REQUEST, wire.encode(request))

        def inward() -> None:
            with contextlib.suppress(OSError):
                while data := stream.recv(MAX_PAYLOAD):
                    supervisor.socket.sendall(data)
            is_users = spec and not spec.label.startswith(HELPER)
            if is_users and reply and self.connection.closed:
                with contextlib.suppress(SbxError):
                    keep_program(sandbox, exec_program.result(reply))
            with contextlib.suppress(OSError):
                supervisor.socket.shutdown(socket.SHUT_WR)

        with supervisor:
            listening = process.in_background(inward)
            copy(lambda: supervisor.socket.recv(MAX_PAYLOAD), stream.sendall, stream)
            listening.join(40)
        # A supervisor of another version leaves when it is called, and its machine needs a new one.
        if not client.socket_path(sandbox).exists() and jail_pid(sandbox.run_dir):
            adopt_machine(sandbox)


def serve(api: ModuleType) -> None:
    """Serve one client on stdin and stdout. It ends the process, which alone frees what a lost client held.

    `api` is the index of the subjects' operations.
    """
    source, sink = os.dup(0), os.dup(1)
    for handle in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), handle)
    signal.signal(signal.SIGHUP, lambda *_: None)
    ours, theirs = socket.socketpair()
    session = _Session(api)
    session.connection = Connection(theirs, session.accept)
    with open(sink, "wb") as output:

        def write(data: bytes) -> None:
            output.write(data)
            output.flush()

        process.in_background(copy, lambda: os.read(source, MAX_PAYLOAD), ours.sendall, ours)
        process.in_background(copy, lambda: ours.recv(MAX_PAYLOAD), write, ours)
        session.connection.ended.wait()
        session.finish()
        with contextlib.suppress(SbxError, OSError):
            mirror.remove_unused()
        os._exit(0)
