"""Finding the pod of a sandbox, starting it if need be, and reaching its `sbx serve`."""

import contextlib
import hashlib
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import websocket
from kubernetes import client, stream
from msgspec.structs import replace

from sbx.audit import chain
from sbx.base import files, paths
from sbx.base.errors import NotFoundError, NotRunningError, UnreachableError
from sbx.base.process import in_background
from sbx.base.text import one_line
from sbx.base.values import Size as Bytes
from sbx.base.values import checked_name
from sbx.channel.frames import MAX_PAYLOAD
from sbx.config.options import Options
from sbx.lifecycle import listing
from sbx.remote import served, stubs
from sbx.remote.cluster.manifests import ID, NAME, PROJECT, Object, Size
from sbx.remote.cluster.namespace import PASSING, RETRY, Namespace, instance_of, is_awake, notes
from sbx.remote.connection import Connection, Server, key_of
from sbx.remote.host import Host, Wanted
from sbx.sandbox import remotes, store, wire
from sbx.workspace.guest_scripts import TransferLimit

# The first byte of each message.
_STDIN, _STDOUT = b"\0", b"\1"
_USUAL = Size(cpus=2, memory=4 << 30, disk=40 << 30)
_MAX_TRAIL = 1 << 30


def _is_passing(cause: BaseException | None) -> bool:
    if isinstance(cause, websocket.WebSocketBadStatusException):
        return cause.status_code in PASSING
    return isinstance(cause, ConnectionError | websocket.WebSocketConnectionClosedException)


def open_exec(namespace: Namespace, pod: str) -> Any:
    # A client of its own, since `stream` swaps out a part of the one that it is given.
    execute = client.CoreV1Api(namespace.new_client()).connect_get_namespaced_pod_exec
    program = {"command": ["sbx", "serve", "--stdio"], "stdin": True, "stdout": True, "stderr": True}
    retry = RETRY
    with namespace.asking():
        while True:
            try:
                return stream.stream(execute, pod, namespace.name, _preload_content=False, **program).sock
            except client.ApiException as error:
                # The library repeats no upgrade, and gives every failure of one the same status.
                if not retry.total or not _is_passing(error.__context__):
                    raise
                retry = retry.increment()
                retry.sleep()


def connect_to_pod(namespace: Namespace, pod: str) -> Server:
    """Through the API server's exec, so that Kubernetes' own rights decide who gets in."""
    web = open_exec(namespace, pod)
    ours, theirs = socket.socketpair()
    said = bytearray()

    def receive() -> None:
        with contextlib.suppress(OSError, websocket.WebSocketException):
            while (message := web.recv_data())[0] != websocket.ABNF.OPCODE_CLOSE:
                if message[1][:1] == _STDOUT:
                    theirs.sendall(message[1][1:])
                else:
                    said[:] = (said + message[1][1:])[-2000:]
        with contextlib.suppress(OSError):
            theirs.shutdown(socket.SHUT_RDWR)

    def send() -> None:
        with theirs, contextlib.suppress(OSError, websocket.WebSocketException):
            while data := theirs.recv(MAX_PAYLOAD):
                web.send_binary(_STDIN + data)
            web.send_close()
        web.abort()
        web.shutdown()

    def explain() -> UnreachableError:
        return UnreachableError(
            f"`sbx serve` did not start in the pod {pod}: {one_line(said.decode(errors='replace'), 400)}",
            "check the setting kubernetes.image",
        )

    server = Server(namespace.address, Connection(ours), explain)
    in_background(receive)
    in_background(send)
    server.check_version()
    return server


def sized(wanted: Wanted) -> tuple[Size, Options]:
    """The options must name the size, or the pod would take the node's for its own."""
    merged = wanted.merged
    size = Size(merged.cpus or _USUAL.cpus, merged.memory or _USUAL.memory, merged.disk or _USUAL.disk)
    return size, replace(wanted.options, cpus=size.cpus, memory=Bytes(size.memory), disk=Bytes(size.disk))


def pod_listing(server: Server, name: str) -> Object | None:
    """As `sbx ls` has it, if it exists."""
    with contextlib.suppress(NotFoundError):
        return dict(wire.to_builtins(server.call(listing.info, name)))
    return None


class Pods(Host):
    def __init__(self, address: str) -> None:
        super().__init__(address)
        parts = re.fullmatch(remotes.CLUSTER, address)
        assert parts
        self.namespace = Namespace(address, parts["context"], parts["namespace"])
        # By instance, the sandboxes whose pods this process has started.
        self.woken: dict[str, Object] = {}

    def find(self, name: str | None, project: Path | None = None) -> Object:
        key = PROJECT if name is None else NAME
        wanted = key_of(project or store.project_root()) if name is None else name
        for workload in self.namespace.workloads():
            if notes(workload).get(key) == wanted or notes(workload).get(ID) == wanted:
                return workload
        if name is None:
            raise NotFoundError(
                "this project has no sandbox there", "`sbx run` creates one; `sbx ls` lists the others"
            )
        raise NotFoundError(f'there is no sandbox "{name}"', "`sbx ls` lists them")

    def server_of(self, workload: Object, wake: bool = True) -> Server:
        def connect() -> Server:
            if wake and not is_awake(workload):
                self.namespace.scale(workload, awake=True)
                self.woken[instance_of(workload)] = workload
            if pod := self.namespace.await_pod(workload) if wake else self.namespace.ready_pod(workload):
                return connect_to_pod(self.namespace, pod)
            kind = UnreachableError if is_awake(workload) else NotRunningError
            raise kind(f'sandbox "{notes(workload)[NAME]}" has no pod now', "sbx start")

        if not is_awake(workload) and (stale := self._servers.get(instance_of(workload))):
            stale.connection.close()
        return self._connected(instance_of(workload), connect)

    def server(self, name: str | None, wake: bool = True) -> Server:
        return self.server_of(self.find(name), wake)

    def servers(self) -> list[Server]:
        return [server for _, server in self.reached() if server]

    def reached(self) -> list[tuple[Object, Server | None]]:
        def reach(workload: Object) -> tuple[Object, Server | None]:
            with contextlib.suppress(NotRunningError, UnreachableError):
                return workload, self.server_of(workload, wake=False)
            return workload, None

        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(reach, self.namespace.workloads()))

    def delete(self, workload: Object) -> None:
        self.woken.pop(instance_of(workload), None)
        self.namespace.delete(workload)
        self._disconnect(workload)

    def keep_trail(self, server: Server, sandbox_id: str) -> None:
        stubs.id_of(self.address, sandbox_id)
        folder = paths.private(chain.trails_dir()) / sandbox_id
        # A pod chooses its id, so only a copy from the same namespace is replaced. It is of an earlier `rm`.
        source = f".from-{hashlib.sha256(self.address.encode()).hexdigest()[:16]}"
        if folder.exists() and not (folder / source).exists():
            return
        limit = TransferLimit(_MAX_TRAIL, "remove it with kubectl")
        with files.staging_folder(folder) as draft:
            for name in server.call(served.trail_files, sandbox_id):
                with (draft / checked_name(name, "file")).open("wb") as file:
                    for piece in server.call(served.trail_file, sandbox_id, name):
                        limit.spend(file.write(piece))
            (draft / source).touch()
            shutil.rmtree(folder, ignore_errors=True)

    def sleep(self, workload: Object) -> None:
        self.namespace.scale(workload, awake=False)
        self.woken.pop(instance_of(workload), None)
        self._disconnect(workload)

    def _disconnect(self, workload: Object) -> None:
        if server := self._servers.pop(instance_of(workload), None):
            server.connection.close()
