"""A jail's own network: slirp4netns leads outside, and the host's loopback is reached only by a relay.

The namespace is made before the jail, so the server never runs in a half-made one and has no rights over it.
Abstract Unix sockets belong to a namespace, so the host's are out of reach too.
"""

import asyncio
import contextlib
import os
import re
import select
import socket
import subprocess
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path

from sbx import distro, namespaces, process
from sbx.errors import SbxError
from sbx.mcp.fence import JAIL_RANGE, Fence
from sbx.mcp.reach import NO_JAIL

_RESOLVER = JAIL_RANGE[3]
_LOCALHOST = ("127.0.0.1", "::1")
_START_TIMEOUT = 30
_MAX_CONNECTIONS = 128
_HINT = "`sbx doctor` checks this host"
_OFFLINE = "a server that needs no network takes --no-network"


def resolver_settings() -> bytes:
    """The host's, with slirp4netns as the name server: the host's own is often on its loopback."""
    try:
        kept = re.findall(rb"(?m)^(?:search|domain|options)\b.*\n?", Path("/etc/resolv.conf").read_bytes())
    except OSError:
        kept = []
    return f"nameserver {_RESOLVER}\n".encode() + b"".join(kept)


class Network:
    def __init__(
        self, outside: bool, loopback: Iterable[tuple[str, int]] = (), otherwise: str = _OFFLINE
    ) -> None:
        """`loopback` has the addresses of the host's that the jail reaches, under the same names.

        `otherwise` says what to do on a host that cannot give a jail the outside.
        """
        self.handles: list[int] = []
        self._listeners: list[socket.socket] = []
        self._connections: set[asyncio.Task[None]] = set()
        self._fence: Fence | None = None
        self._cleanup = contextlib.ExitStack()
        try:
            self._make_namespaces()
            addresses = {f"{each}:{port}" for host, port in loopback for each in _aliases(host)}
            if outside or addresses:
                inside, *self._listeners = self._open_inside(addresses)
            if outside:
                self._start_slirp(otherwise)
                self._fence = Fence(inside)
                self._cleanup.enter_context(self._fence.changes)
                self._fence.update()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise SbxError(f"the jail's network could not be made: {error}", _HINT) from None
            raise

    def close(self) -> None:
        self._cleanup.close()

    def command(self, *arguments: object, job: str = "start") -> list[str]:
        """Runs a program in this network. It needs `handles`."""
        return namespaces.helper("sbx.mcp.netns", *self.handles, job, *arguments)

    def run(
        self, command: Sequence[str], handles: Sequence[int], timeout: float
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a program in this network, to its end."""

        async def served() -> subprocess.CompletedProcess[bytes]:
            async with self.serving():
                return await asyncio.to_thread(
                    subprocess.run,
                    self.command(*command),
                    env={},
                    input=b"",
                    capture_output=True,
                    pass_fds=(*self.handles, *handles),
                    timeout=timeout,
                )

        return asyncio.run(served())

    def _make_namespaces(self) -> None:
        """bubblewrap makes them, since on Ubuntu it is the one program that may."""
        words = [process.find_program("bwrap"), "--unshare-user", "--unshare-net", "--ro-bind", "/", "/"]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [*words, "/bin/sh", "-c", "echo $$; read _"], stdin=pipe, stdout=pipe, stderr=pipe, env={}
        ) as holder:
            assert holder.stdout and holder.stderr
            if not (pid := holder.stdout.readline().strip()):
                raise process.failure("making a jail", holder.stderr.read(), f"{_HINT}; {NO_JAIL}")
            for kind in ("user", "net"):
                self.handles.append(os.open(f"/proc/{int(pid)}/ns/{kind}", os.O_RDONLY))
                self._cleanup.callback(os.close, self.handles[-1])

    def _start_slirp(self, otherwise: str) -> None:
        try:
            words = [process.find_program("slirp4netns"), "--configure", f"--cidr={JAIL_RANGE}"]
        except SbxError:
            raise SbxError(
                "slirp4netns is not installed, and a jail needs it for a network of its own",
                f"{distro.install_hint('slirp4netns')}; {otherwise}",
            ) from None
        user, network = (f"/proc/self/fd/{handle}" for handle in self.handles)
        words += ["--disable-host-loopback", "--enable-seccomp", "--netns-type=path", f"--userns-path={user}"]
        words += ["--mtu=65520"]
        # It ends when this socket closes, so also when this process is killed.
        lifeline, far_end = socket.socketpair()
        self._cleanup.enter_context(lifeline)
        with far_end, far_end.dup() as ready:
            slirp = self._slirp = subprocess.Popen(
                [*words, f"--exit-fd={far_end.fileno()}", f"--ready-fd={ready.fileno()}", network, "tap0"],
                cwd="/",
                env={},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=(*self.handles, far_end.fileno(), ready.fileno()),
                start_new_session=True,
            )
        self._cleanup.callback(slirp.wait)
        self._cleanup.callback(slirp.kill)
        assert slirp.stderr
        with slirp.stderr as log:
            poller = select.poll()
            poller.register(lifeline, select.POLLIN)
            if not poller.poll(_START_TIMEOUT * 1000) or not lifeline.recv(1):
                os.set_blocking(log.fileno(), False)
                said = log.read() or b""
                if b"/dev/net/tun" in said:
                    hint = f"a jail's network needs /dev/net/tun, open to all users; {otherwise}"
                    raise process.failure("slirp4netns", said, hint)
                raise process.failure("slirp4netns", said, f"{_HINT}; {otherwise}")

    def _open_inside(self, addresses: set[str]) -> list[socket.socket]:
        """A socket of the jail's network, and then one that listens there on each of the addresses."""
        near, far = socket.socketpair()
        with near:
            with far:
                done = subprocess.run(
                    self.command(far.fileno(), *addresses, job="sockets"),
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    pass_fds=(*self.handles, far.fileno()),
                )
            if done.returncode:
                raise process.failure("preparing the jail's network", done.stderr, _HINT)
            opened = []
            while handles := socket.recv_fds(near, 1, 1)[1]:
                os.set_inheritable(handles[0], False)
                opened.append(self._cleanup.enter_context(socket.socket(fileno=handles[0])))
            return opened

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """While this lasts, the granted ports lead to the host's, and its new addresses are closed off."""
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(lambda: [each.cancel() for each in self._connections])
            for listener in self._listeners:
                cleanup.callback((await asyncio.start_server(self._accept, sock=listener.dup())).close)
            if self._fence:
                loop.add_reader(self._fence.changes.fileno(), self._follow_host, self._fence)
                cleanup.callback(loop.remove_reader, self._fence.changes.fileno())
            yield

    def _follow_host(self, fence: Fence) -> None:
        try:
            fence.update()
        except OSError:
            self._slirp.kill()  # no network is better than one that leads to the host
            raise

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= _MAX_CONNECTIONS:
            writer.close()
            return
        self._connections.add(task := asyncio.create_task(_forward(reader, writer)))
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())


def _aliases(host: str) -> Sequence[str]:
    """A service on "localhost" may listen on either address, and its client may try the other."""
    return _LOCALHOST if host in (*_LOCALHOST, "localhost") else (host,)


async def _forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    host, port = writer.get_extra_info("sockname")[:2]
    for address in _aliases(host):
        try:
            answers, requests = await asyncio.open_connection(address, port)
        except OSError:
            continue
        with contextlib.closing(requests), contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as both:
                both.create_task(_copy(reader, requests))
                both.create_task(_copy(answers, writer))
        return


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
