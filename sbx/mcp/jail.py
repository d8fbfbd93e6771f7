"""A server under bubblewrap: the system's programs, its installation, its folders and its own network."""

import asyncio
import contextlib
import fcntl
import os
import re
import select
import socket
import struct
import subprocess
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from ipaddress import IPv4Network
from pathlib import Path
from typing import NamedTuple

from sbx.base import distro, namespaces, process
from sbx.base.errors import SbxError
from sbx.base.process import memory_file
from sbx.http.names import classify_address, own_addresses, special_ranges
from sbx.mcp import reach
from sbx.mcp.reach import NO_JAIL, SYSTEM, Jail, Surroundings, is_plugin, is_script, named_paths, writer_of
from sbx.mcp.servers import Folder, ServerConfig

# Reserved for documentation. The usual 10.0.2.0/24 would hide a part of many private networks.
JAIL_RANGE = IPv4Network("198.51.100.0/24")

# A cloud's metadata, multicast, and loopback too: a socket that is bound to the jail's device would send even
# 127.0.0.1 to slirp4netns.
_ALWAYS = [
    each
    for each in special_ranges()
    if isinstance(each, IPv4Network) and each.prefixlen and classify_address(each[0]) != "private"
]
_SIOCADDRT, _RTF_UP, _RTF_REJECT = 0x890B, 0x1, 0x200
_RTMGRP_IPV4_ROUTE = 0x40


class Fence:
    """Keeps a jail from this host's own addresses, by routes that the jail has no right to change.

    slirp4netns connects from the host, so those would arrive over loopback, which firewalls trust.
    """

    def __init__(self, inside: socket.socket) -> None:
        """`inside` is any socket of the jail's network. Call `update` whenever `changes` is readable."""
        self._inside = inside
        self._closed_off: set[IPv4Network] = set()
        self.changes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        self.changes.bind((0, _RTMGRP_IPV4_ROUTE))

    def update(self) -> None:
        # The messages only say when to look, so it does not matter if some were lost.
        with contextlib.suppress(OSError):
            while self.changes.recv(1):
                pass
        own = (IPv4Network(each) for each in own_addresses() if each.version == 4 and each not in JAIL_RANGE)
        for network in {*_ALWAYS, *own} - self._closed_off:
            self._reject(network)
            self._closed_off.add(network)

    def _reject(self, network: IPv4Network) -> None:
        addresses = (network.network_address.packed, bytes(4), network.netmask.packed)
        fields = (struct.pack("HH4s8x", socket.AF_INET, 0, each) for each in addresses)
        # struct rtentry
        route = struct.pack("L16s16s16sHhLPhPLLH0L", 0, *fields, _RTF_UP | _RTF_REJECT, *[0] * 8)
        fcntl.ioctl(self._inside, _SIOCADDRT, route)


_RESOLVER = JAIL_RANGE[3]
_LOCALHOST = ("127.0.0.1", "::1")
_START_TIMEOUT = 30
_MAX_CONNECTIONS = 128
_HINT = "`sbx doctor` checks this host"
_NEEDS_TUN = "a jail's network needs /dev/net/tun, open to all users"
_OFFLINE = "a server that needs no network takes --no-network"


def resolver_settings() -> bytes:
    """The host's, with slirp4netns as the name server: the host's own is often on its loopback."""
    try:
        kept = re.findall(rb"(?m)^(?:search|domain|options)\b.*\n?", Path("/etc/resolv.conf").read_bytes())
    except OSError:
        kept = []
    return f"nameserver {_RESOLVER}\n".encode() + b"".join(kept)


class Network:
    """A jail's own network: slirp4netns leads outside, and the host's loopback is reached only by a relay.

    The namespace is made before the jail, so the server never runs in a half-made one and has no rights over
    it. Abstract Unix sockets belong to a namespace, so the host's are out of reach too.
    """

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
            for handle in process.new_namespaces(("user", "net"), "making a jail", f"{_HINT}; {NO_JAIL}"):
                self.handles.append(handle)
                self._cleanup.callback(os.close, handle)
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

    def _start_slirp(self, otherwise: str) -> None:
        program = distro.program("slirp4netns", "and a jail needs it for a network of its own", otherwise)
        words = [program, "--configure", f"--cidr={JAIL_RANGE}"]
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
                hint = _NEEDS_TUN if b"/dev/net/tun" in said else _HINT
                raise process.failure("slirp4netns", said, f"{hint}; {otherwise}")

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


# Not under /tmp, which a server can be given.
HOME, PACKAGES, _START, _CAS = "/.sbx/home", "/.sbx/packages", "/.sbx/empty", "/.sbx/ca"
_SETTINGS = (
    "alternatives ca-certificates crypto-policies group hosts ld.so.cache localtime nsswitch.conf os-release "
    "passwd pki/ca-trust pki/java pki/tls/cert.pem pki/tls/certs pki/tls/openssl.cnf services "
    "ssl/ca-bundle.pem ssl/cert.pem ssl/certs ssl/openssl.cnf"
)
_MANIFESTS = ("package.json", "pyproject.toml", "requirements.txt")


class RestrictedPaths(NamedTuple):
    """Paths in shared folders that guests may not read or write. A jailed server must not either."""

    hidden: Sequence[str] = ()
    protected: Sequence[str] = ()
    # By the path of a jail's folder: the folder that the server gets there instead.
    replaced: Mapping[str, str] = {}


class Contents(NamedTuple):
    """What a jail has besides its folders."""

    # The command as the user wrote it. Nothing that a package has said or made decides what is bound.
    command: list[str]
    env: Mapping[str, str]
    restricted: RestrictedPaths = RestrictedPaths()
    # Appears at PACKAGES.
    packages: Folder | None = None
    # By their paths in the jail.
    files: Mapping[str, bytes] = {}


def bubblewrap() -> str:
    if not hasattr(os, "O_PATH"):
        raise SbxError("only Linux can jail a server", NO_JAIL)
    return distro.program("bwrap", "so the server cannot be jailed", NO_JAIL)


def wrap(jail: Jail, contents: Contents, around: Surroundings, handles: list[int]) -> list[str]:
    """The words that run the command after them in the jail, in the network that they are started in.

    They need `handles`, which the caller closes.
    """
    env = contents.env

    def data(content: bytes) -> str:
        handles.append(memory_file("jail"))
        os.pwrite(handles[-1], content, 0)
        return str(handles[-1])

    words = [bubblewrap(), "--unshare-all", "--unshare-user", "--share-net", "--cap-drop", "ALL"]
    words += ["--die-with-parent", "--new-session", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    words += ["--dir", HOME, "--dir", _START]
    for path, content in contents.files.items():
        words += ["--ro-bind-data", data(content), path]
    settings = [*(f"/etc/{name}" for name in _SETTINGS.split()), *map(str, Path("/etc").glob("java*"))]
    for path in (*SYSTEM, *settings, "/var/lib/ca-certificates"):
        words += ["--ro-bind-try", path, path]
    if jail.network:
        words += ["--ro-bind-data", data(resolver_settings()), "/etc/resolv.conf"]
    words += _programs(jail, contents.command, env, around)
    words += _folders(jail, contents.restricted, handles)
    if packages := contents.packages:
        words += ["--ro-bind" if packages.read_only else "--bind", packages.path, PACKAGES]

    inside = {"HOME": HOME, **env}
    copies: dict[str, str] = {}
    for key in filter(env.get, reach.CA_VARIABLES):
        if env[key] not in copies:
            copies[env[key]] = f"{_CAS}/{len(copies)}.pem"
            words += ["--ro-bind-data", data(reach.certificates(key, env[key])), copies[env[key]]]
        inside[key] = copies[env[key]]
    # Set only inside, where LD_PRELOAD and its kind do no harm, and from a file, since they hold secrets.
    variables = [word for pair in inside.items() for word in ("--setenv", *pair)]
    if any("\0" in word for word in variables):
        raise SbxError("a variable or secret of the server holds a NUL", "store it again")
    words += ["--args", data(b"".join(os.fsencode(word) + b"\0" for word in variables))]
    return [*words, "--chdir", _START, "--"]


def _programs(jail: Jail, command: list[str], env: Mapping[str, str], around: Surroundings) -> list[str]:
    """Binds what the server runs, and makes the links by which it names its folders."""
    held = [folder.path for folder in jail.folders]
    found = set(_installations(command, env, around))
    for path in named_paths(ServerConfig(command=command, env=dict(env))):
        real = Path(path).resolve()
        links = [each for each in (Path(path), *Path(path).parents) if each.is_symlink()][-1:]
        if any(map(real.is_relative_to, held)):
            found.update(str(each) for each in links if not writer_of(each.parent, around.writable))
    words = []
    for path in _outermost(found):
        if any(map(Path(path).is_relative_to, held)):
            continue
        if os.path.islink(path):
            words += ["--symlink", os.path.realpath(path), path]
        else:
            words += ["--ro-bind", path, path]
    return words


def _folders(jail: Jail, restricted: RestrictedPaths, handles: list[int]) -> list[str]:
    words: list[str] = []

    def bind(path: str, read_only: bool) -> None:
        handles.append(_open_without_links(restricted.replaced.get(path, path)))
        words.extend(["--ro-bind-fd" if read_only else "--bind-fd", str(handles[-1]), path])

    def holders(path: str | Path) -> list[Folder]:
        return [folder for folder in jail.folders if Path(path).is_relative_to(folder.path)]

    def is_writable(path: str | Path) -> bool:
        return not all(folder.read_only for folder in holders(path))

    for folder in jail.folders:
        if any(Path(folder.path).is_relative_to(path) for path in restricted.hidden):
            raise SbxError(f"{folder.path} is hidden from the sandbox", "give the server another folder")
        is_protected = any(map(Path(folder.path).is_relative_to, restricted.protected))
        bind(folder.path, folder.read_only or is_protected)
    hidden = _outermost(path for path in restricted.hidden if holders(path) and _is_real(path))
    protected = _outermost(path for path in restricted.protected if is_writable(path) and _is_real(path))
    # Mount each parent too. A mount point cannot be renamed, so a restricted path cannot be moved away.
    parents = {parent for path in (*hidden, *protected) for parent in Path(path).parents}
    for parent in sorted(parents):
        if is_writable(parent.parent) and not any(map(parent.is_relative_to, protected)):
            bind(str(parent), holders(parent)[-1].read_only)
    for path in protected:
        bind(path, True)
    for path in hidden:
        if os.path.isdir(path):
            words += ["--tmpfs", path, "--remount-ro", path]
        else:
            words += ["--ro-bind", "/dev/null", path]
    return words


def _is_real(path: str) -> bool:
    return os.path.exists(path) and os.path.realpath(path) == path


def _open_without_links(path: str) -> int:
    try:
        handle = os.open(path, os.O_PATH)
    except OSError as error:
        raise SbxError(f"{path}: {error.strerror}", "put the folder back, or add the server again") from None
    if os.readlink(f"/proc/self/fd/{handle}") != path:
        os.close(handle)
        raise SbxError(f"{path} has become a link to another folder", "put it back, or add the server again")
    return handle


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[Path] = []
    for path in sorted(set(map(Path, paths))):
        if not any(map(path.is_relative_to, (*map(Path, SYSTEM), *kept[-1:]))):
            kept.append(path)
    return list(map(str, kept))


def _installations(command: list[str], env: Mapping[str, str], around: Surroundings) -> Iterator[str]:
    """What the program, its interpreter and its scripts need in order to run."""
    # uvx starts the uv beside it, and the scripts of a movable Python environment the Python beside them.
    beside = [str(Path(command[0]).resolve().with_name(name)) for name in ("python", "uv")]
    scripts = filter(is_script, named_paths(ServerConfig(command=command, env=dict(env))))
    for path in (command[0], *scripts, reach.interpreter_of(command[0], env["PATH"]) or "", *beside):
        if os.path.isabs(path) and os.path.isfile(path) and writer_of(path, around.writable) is None:
            while os.path.islink(path):
                yield _installation(Path(path), around)
                path = os.path.normpath(Path(path).parent.resolve() / os.readlink(path))
            if not around.is_private(os.path.realpath(path)):
                yield from (_installation(Path(path), around), _installation(Path(path).resolve(), around))
    if os.path.isdir(pythons := env.get("UV_PYTHON_INSTALL_DIR", "")) and Path(pythons) == reach.uv_pythons():
        yield pythons


def _installation(file: Path, around: Surroundings) -> str:
    """A tree of npm packages, a prefix such as a venv, a plugin or a script's package. Else the file."""
    if "node_modules" in file.parts:
        return str(Path(*file.parts[: file.parts.index("node_modules") + 1]))
    prefix = file.parent.parent
    is_managed = file.parent.name == "shims" and (prefix / "versions").is_dir()  # by pyenv and its kind
    is_prefix = file.parent.name == "bin" and (prefix / "lib").is_dir() and prefix != Path.home() / ".local"
    if is_managed or is_prefix:
        folders = [prefix]
    else:
        near = file.parents[:3] if is_script(str(file)) else ()
        folders = [*filter(is_plugin, file.parents[:4])]
        folders += [each for each in near if any((each / name).is_file() for name in _MANIFESTS)]
    for folder in folders[:1]:
        real = folder.resolve()
        # A workspace has hidden files, which only a jail's own folders mask.
        holds_workspace = any(each.is_relative_to(real) for each in around.writable)
        if not around.is_private(str(real)) and not holds_workspace:
            return str(folder)
    return str(file)
