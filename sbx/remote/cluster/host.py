"""A namespace as a host. Each sandbox is alone in its pod, so each call goes to the pod that it is about."""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec.structs import replace

from sbx import events
from sbx.audit import chain
from sbx.config.settings import load_settings
from sbx.config.units import Size as Bytes
from sbx.errors import (
    AlreadyExistsError,
    NotFoundError,
    NotRunningError,
    SbxError,
    UnreachableError,
    UsageError,
)
from sbx.remote import identity, served, stubs, wire
from sbx.remote.calling import Server
from sbx.remote.cluster import session
from sbx.remote.cluster.manifests import ID, INFO, NAME, PROJECT, WOKEN, Object, Size
from sbx.remote.cluster.namespace import Namespace, instance_of, is_awake, notes
from sbx.remote.host import Call, Host, Placement, Wanted
from sbx.state import files, paths, remotes, store
from sbx.state.sandbox import checked_name
from sbx.workspace.guest_scripts import TransferLimit

_USUAL = Size(cpus=2, memory=4 << 30, disk=40 << 30)
# The modules whose calls are about no one sandbox.
_FOR_A_MACHINE = ("agents", "attempts", "host", "images", "storage", "trash")
_MAX_TRAIL = 1 << 30


class Cluster(Host):
    def __init__(self, address: str) -> None:
        super().__init__(address)
        parts = re.fullmatch(remotes.CLUSTER, address)
        assert parts
        self.namespace = Namespace(address, parts["context"], parts["namespace"])
        # By instance, the sandboxes whose pods this process has started.
        self._woken: dict[str, Object] = {}

    def close(self) -> None:
        """A command that only looked at a sleeping sandbox leaves it without a pod again."""
        while self._woken:
            with contextlib.suppress(SbxError):
                self._settle(self._woken.popitem()[1])
        super().close()

    def _find(self, name: str | None, project: object = None) -> Object:
        key, wanted = (
            (PROJECT, identity.key_of(str(project or store.project_root()))) if name is None else (NAME, name)
        )
        for workload in self.namespace.workloads():
            if notes(workload).get(key) == wanted or notes(workload).get(ID) == wanted:
                return workload
        if name is None:
            raise NotFoundError(
                "this project has no sandbox there", "`sbx run` creates one; `sbx ls` lists the others"
            )
        raise NotFoundError(f'there is no sandbox "{name}"', "`sbx ls` lists them")

    def _exists(self, name: str | None) -> bool:
        with contextlib.suppress(NotFoundError):
            return bool(self._find(name))
        return False

    def _server_of(self, workload: Object, wake: bool = True) -> Server:
        def connect() -> Server:
            if wake and not is_awake(workload):
                self.namespace.scale(workload, awake=True)
                self._woken[instance_of(workload)] = workload
            if pod := self.namespace.await_pod(workload) if wake else self.namespace.ready_pod(workload):
                return session.connect(self.namespace, pod)
            kind = UnreachableError if is_awake(workload) else NotRunningError
            raise kind(f'sandbox "{notes(workload)[NAME]}" has no pod now', "sbx start")

        if not is_awake(workload) and (stale := self._servers.get(instance_of(workload))):
            stale.connection.close()
        return self._connected(instance_of(workload), connect)

    def server(self, name: str | None, wake: bool = True) -> Server:
        return self._server_of(self._find(name), wake)

    def servers(self) -> list[Server]:
        return [server for _, server in self._reached() if server]

    def _reached(self) -> list[tuple[Object, Server | None]]:
        def reach(workload: Object) -> tuple[Object, Server | None]:
            with contextlib.suppress(NotRunningError, UnreachableError):
                return workload, self._server_of(workload, wake=False)
            return workload, None

        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(reach, self.namespace.workloads()))

    def whole(self, what: str) -> Server:
        raise UsageError(
            f"{what} is not possible on Kubernetes, where each sandbox is alone in a pod",
            "use a machine for that: --host ssh://HOST, or --host local",
        )

    def _record(self, workload: Object, server: Server) -> Object | None:
        """Note how it stands, for listings while it has no pod. None if the pod holds no sandbox."""
        found = server.call(served.listed, notes(workload)[NAME])
        if found and (text := json.dumps(found | {"memory_used": 0})) != notes(workload).get(INFO):
            self.namespace.change(workload, {"annotations": {ID: found["id"], INFO: text}})
        return found

    def _settle(self, workload: Object) -> None:
        """Without a running machine it needs no pod."""
        server = self._server_of(self._find(notes(workload)[NAME]), wake=False)
        if (found := self._record(workload, server)) and found["state"] in ("suspended", "stopped"):
            self.namespace.scale(workload, awake=False)
            server.connection.close()
        self._woken.pop(instance_of(workload), None)

    def _listing(self) -> list[Object]:
        listed, patience = [], load_settings().kubernetes.start_timeout
        for workload, server in self._reached():
            live = self._record(workload, server) if server else None
            is_idle = time.time() - float(notes(workload).get(WOKEN, 0)) > patience
            if live and live["state"] == "suspended" and is_idle:
                self._settle(workload)
            if found := live or json.loads(notes(workload).get(INFO, "null")):
                if not live and found["state"] == "running":
                    found |= {"state": "stopped", "reason": "its pod is not ready"}
                listed.append(found)
            else:
                events.warn(f'"{notes(workload)[NAME]}" is still being made, or was left unfinished')
        return sorted(listed, key=lambda each: str(each["name"]))

    def forward(self, call: Call, **context: Any) -> Any:
        module, function = wire.name_of(call.function).split(".")[-2:]
        returned = wire.types_of(call.function)["return"]
        match module, function:
            case "sandboxes", "names":
                return sorted(notes(each)[NAME] for each in self.namespace.workloads())
            case "sandboxes", "list_all":
                return wire.convert(self._listing(), returned)
            case "approvals", "activity" if call.target is None:
                parts = [each.call(call.function, **call.arguments) for each in self.servers()]
                return returned(
                    *([x for each in parts for x in getattr(each, key)] for key in returned.__struct_fields__)
                )
            case "audit", "list_trails":
                return [trail for each in self.servers() for trail in each.call(call.function)]
            case "trash" | "attempts", "list_all":
                return []
            case "lifecycle", "identify":
                return (notes(self._find(call.target))[NAME],) * 2
            case "lifecycle", "remove":
                return self._remove(self._find(call.target), call)
            case "lifecycle", "rename" | "resize":
                self.whole(f"`sbx {function}`")
            case "audit", _ if not self._exists(call.target):
                return call.here()  # the trail of a removed sandbox is kept on this machine
            case _ if module in _FOR_A_MACHINE:
                self.whole("That")
        workload = self._find(call.target)
        result = self._server_of(workload).using(**context).call(call.function, **call.arguments)
        if (module, function) == ("lifecycle", "keep"):
            self.namespace.end_lease(workload)
        elif module == "lifecycle" and function in ("stop", "suspend", "start", "resume"):
            self._settle(workload)
        return result

    def _remove(self, workload: Object, call: Call) -> bool:
        """There is no trash: the volume goes."""
        name, force = notes(workload)[NAME], call.arguments.get("force", False)
        try:
            if ID in notes(workload) or self.namespace.ready_pod(workload):
                server = self._server_of(workload)
                if found := server.call(served.listed, name):
                    server.call(call.function, name, force=force, purge=True)
                    self._keep_trail(server, found["id"])
        except UnreachableError as error:
            if not force:
                raise
            events.warn(f'the audit trail of "{name}" goes with it: {error.message}')
        self._delete(workload)
        return False

    def _delete(self, workload: Object) -> None:
        self._woken.pop(instance_of(workload), None)
        self.namespace.delete(workload)
        if server := self._servers.pop(instance_of(workload), None):
            server.connection.close()

    def _keep_trail(self, server: Server, sandbox_id: str) -> None:
        stubs.id_of(self.address, sandbox_id)
        if (folder := paths.private(chain.trails_dir()) / sandbox_id).exists():
            return
        limit = TransferLimit(_MAX_TRAIL, "remove it with kubectl")
        with files.staging_folder(folder) as draft:
            for name in server.call(served.trail_files, sandbox_id):
                with (draft / checked_name(name, "file")).open("wb") as file:
                    for piece in server.call(served.trail_file, sandbox_id, name):
                        limit.spend(file.write(piece))

    def _new(self, wanted: Wanted, size: Size) -> Object:
        stem = identity.place_of(wanted.project).rpartition("/")[2] + "-tmp" * (wanted.kind == "temporary")
        is_primary = wanted.kind == "ensure" and wanted.name is None
        own = {PROJECT: identity.key_of(wanted.project)} if is_primary else {}
        taken = {notes(each)[NAME] for each in self.namespace.workloads()}
        candidates = (
            [wanted.name] if wanted.name else [stem, *(f"{stem}-{number}" for number in range(2, 1000))]
        )
        for name in (each for each in candidates if each not in taken):
            with contextlib.suppress(AlreadyExistsError):
                annotations = own | {NAME: checked_name(name)}
                return self.namespace.create(annotations, size, leased=wanted.kind == "temporary")
        raise store.name_taken(candidates[0])

    @contextlib.contextmanager
    def placing(self, wanted: Wanted) -> Iterator[Placement]:
        workload, options, settled = None, wanted.options, wanted.settled
        with contextlib.suppress(NotFoundError):
            workload = self._find(wanted.name, wanted.project) if wanted.kind == "ensure" else None
        is_new = workload is None
        if workload is None or ID not in notes(workload):
            # The pod would take the node's size for its own.
            size = Size(
                settled.cpus or _USUAL.cpus, settled.memory or _USUAL.memory, settled.disk or _USUAL.disk
            )
            options = replace(options, cpus=size.cpus, memory=Bytes(size.memory), disk=Bytes(size.disk))
            workload = workload or self._new(wanted, size)
        name, is_leased = notes(workload)[NAME], wanted.kind == "temporary"
        server = None
        try:
            with self.namespace.renewing_lease(workload) if is_leased else contextlib.nullcontext():
                server = self._server_of(workload)
                if PROJECT in notes(workload):
                    server.using(project=wanted.project).call(served.reserve_primary, name)
                yield Placement(server, name, options)
        except KeyboardInterrupt:
            is_new = is_new and (is_leased or server is None)  # or else its pod goes on making it
            raise
        finally:
            with contextlib.suppress(SbxError):
                if is_new and (server is None or not server.call(served.listed, name)):
                    if server and (sandbox_id := notes(self._find(name)).get(ID)):
                        self._keep_trail(server, sandbox_id)
                    self._delete(workload)

    def placed(self, placement: Placement) -> None:
        with contextlib.suppress(SbxError):
            self._record(self._find(placement.name), placement.server)
