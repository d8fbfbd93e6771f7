"""Choosing the machine that sandboxes run on, and being that machine for another."""

import contextlib
import os
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from sbx.base import events
from sbx.base.errors import (
    AlreadyExistsError,
    ConfirmationNeededError,
    NotFoundError,
    SbxError,
    UsageError,
    explain,
)
from sbx.base.units import checked_name
from sbx.channel import packets
from sbx.channel.frames import MAX_PAYLOAD, ProtocolError
from sbx.remote import mirror
from sbx.remote.calling import Connection, RemoteRequest, copy, in_background, is_context_manager, item_type
from sbx.sandbox import client, origin, remotes, store, wire
from sbx.sandbox.remotes import LOCAL, Remotes, using
from sbx.sandbox.routing import SERVED
from sbx.sandbox.sessions import HELPER, exec_program, keep_program
from sbx.secrets import bindings
from sbx.version import __version__
from sbx.workspace.clone import finish
from sbx.workspace.undo import inventory

__all__ = ["using"]


class ContextInfo(msgspec.Struct):
    # None for a host that was only ever named by its address.
    name: str | None
    address: str | None
    current: bool
    # Those that it may hold.
    secrets: list[str]


def names() -> list[str]:
    return [LOCAL, *remotes.load().contexts]


def list_all() -> list[ContextInfo]:
    stored, current = remotes.load(), remotes.current()
    seen = {current, *stored.secrets, *(each.host for each in store.stubs())} - {
        None,
        *stored.contexts.values(),
    }
    places = [
        (LOCAL, None),
        *sorted(stored.contexts.items()),
        *((None, each) for each in sorted(map(str, seen))),
    ]
    return [
        ContextInfo(name, address, address == current, stored.secrets.get(address or "", []))
        for name, address in places
    ]


def add(context: str, address: str) -> None:
    address = remotes.checked_address(address)
    with Remotes.edit(remotes.path()) as stored:
        if checked_name(context, "context") == LOCAL or stored.contexts.get(context, address) != address:
            raise AlreadyExistsError(f'there is a context "{context}" already', "choose another name")
        stored.contexts[context] = address


def use(host: str) -> None:
    """Make a context or an address the default."""
    address = remotes.address_of(host)
    with Remotes.edit(remotes.path()) as stored:
        stored.current = address and (host.strip() if host.strip() in stored.contexts else address)


def remove(host: str) -> None:
    """Forget a context or an address, and end all that this machine grants there. Its sandboxes stay."""
    from sbx.remote import stubs
    from sbx.sandbox import client
    from sbx.secrets import grants

    if (address := remotes.address_of(host)) is None:
        raise UsageError("this machine cannot be removed", "name another context")
    if all(each.address != address for each in list_all()):
        raise NotFoundError(f"nothing is known of {address}", "`sbx context ls` lists the hosts")
    with Remotes.edit(remotes.path()) as stored:
        if stored.contexts.get(stored.current or "", stored.current) == address:
            stored.current = None
        stored.contexts = {name: each for name, each in stored.contexts.items() if each != address}
        stored.secrets.pop(address, None)
    for stub in (each for each in store.stubs() if each.host == address):
        try:
            if grants.revoke_all(stub):
                client.apply_changes(stub)
        except SbxError as error:
            events.warn(f'"{stub.name}" may hold its secrets until it stops: {error.message}')
        stubs.forget(stub)


def _declare_calls() -> Iterator[object]:
    """Each step imports another module of the API, whose marks declare its calls."""
    import sbx.api

    return (getattr(sbx.api, name) for name in sbx.api.__all__)


def serve() -> None:
    """Serve one client on stdin and stdout. The process ends with it."""
    from sbx.base.installation import report_bug

    serve_stdio(_declare_calls(), lambda error: explain(error) or report_bug(error))


# `sbx serve --stdio`: one client's calls, each in a thread, with the rights of whoever started it.

_PIECE = 1 << 20


class _Session:
    def __init__(self, modules: Iterator[object], explain: Callable[[Exception], SbxError]) -> None:
        self._modules, self._explain = modules, explain
        self._importing = threading.Lock()
        self._working: set[threading.Thread] = set()
        self._idle = threading.Condition()
        self.connection: Connection

    def accept(self, stream: socket.socket, header: dict[str, Any]) -> None:
        thread = threading.Thread(target=self._handle, args=(stream, header), daemon=True)
        with self._idle:
            self._working.add(thread)
        thread.start()

    def _let_go(self) -> None:
        """The process need not wait for this thread."""
        with self._idle:
            self._working.discard(threading.current_thread())
            self._idle.notify_all()

    def finish(self) -> None:
        """Calls that change something run to their end, whether or not anybody hears of it."""
        with self._idle:
            self._idle.wait_for(lambda: not self._working)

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
            send(packets.ERROR, wire.encode(self._explain(error)))
        finally:
            stream.close()
            self._let_go()

    def _find(self, name: str) -> Callable[..., Any]:
        with self._importing:
            if name in SERVED or any(name in SERVED for _ in self._modules):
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
        origin.project.set(origin.top() / request.project)
        with (
            remotes.using(remotes.LOCAL),
            bindings.holding_loans(request.loans),
            stream.makefile("rb") as upload,
        ):
            supplied = {"upload": upload} if "upload" in wire.types_of(function) else {}
            result = function(**wire.arguments(function, request, **supplied))
            if is_context_manager(function):
                with result as value:
                    send(packets.RESULT, wire.encode(value))
                    self._await_exit(stream)
                result = None
            elif kind := item_type(function):
                self._let_go()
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
            self._let_go()
            threading.Event().wait()

    def _control(self, stream: socket.socket, sandbox_id: str, may_start: bool) -> None:
        """Pass one request to the sandbox's supervisor, and then whatever follows it both ways."""
        sandbox = store.require(sandbox_id)
        request, spec = wire.decode(wire.receive(stream)[1], wire.Request), None
        if request.op == exec_program.name:
            spec = wire.arguments(exec_program.function, request, sandbox=sandbox)["spec"]
            finish.finish(sandbox)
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
            listening = in_background(inward)
            copy(lambda: supervisor.socket.recv(MAX_PAYLOAD), stream.sendall, stream)
            listening.join(40)


def serve_stdio(modules: Iterator[object], explain: Callable[[Exception], SbxError]) -> None:
    """On stdin and stdout. It ends the process, which alone lets go of what a vanished client held.

    `modules` imports those that declare calls, one at a time. It is read only as far as a call needs.
    """
    source, sink = os.dup(0), os.dup(1)
    for handle in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), handle)
    signal.signal(signal.SIGHUP, lambda *_: None)
    ours, theirs = socket.socketpair()
    session = _Session(modules, explain)
    session.connection = Connection(theirs, session.accept)
    with open(sink, "wb") as output:

        def write(data: bytes) -> None:
            output.write(data)
            output.flush()

        in_background(copy, lambda: os.read(source, MAX_PAYLOAD), ours.sendall, ours)
        in_background(copy, lambda: ours.recv(MAX_PAYLOAD), write, ours)
        session.connection.ended.wait()
        session.finish()
        with contextlib.suppress(SbxError, OSError):
            mirror.remove_unused()
        os._exit(0)
