"""A namespace as a host. Each sandbox is alone in its pod, so each call goes to the pod that it is about."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

from sbx.base import events
from sbx.base.errors import AlreadyExistsError, NotFoundError, SbxError
from sbx.base.values import checked_name
from sbx.config.settings import load_settings
from sbx.lifecycle.listing import SandboxInfo
from sbx.remote import served
from sbx.remote.cluster import trash, trials
from sbx.remote.cluster.manifests import ID, INFO, NAME, OUTCOME, PROJECT, TRIAL, WOKEN, Object, Size
from sbx.remote.cluster.namespace import notes
from sbx.remote.cluster.pods import Pods, pod_listing, sized
from sbx.remote.connection import Server, key_of, place_of
from sbx.remote.host import Call, Start, Wanted
from sbx.sandbox import store, wire
from sbx.sandbox.routing import CLUSTER_HANDLERS, cluster_handler, route_of
from sbx.vm.status import LOST


def _is_leased(wanted: Wanted) -> bool:
    """An expired lease deletes the volume, so a clone gets none: it may hold work that is not pulled."""
    return wanted.kind == "temporary" and wanted.merged.workspace == "none"


def _is_at_rest(listed: Object) -> bool:
    """One that is being made or restarted is stopped too, but not for a reason of its supervisor's."""
    has_stopped_itself = listed["state"] == "stopped" and listed["reason"] not in (None, LOST)
    return has_stopped_itself or listed["state"] == "suspended"


class Cluster(Pods):
    def close(self) -> None:
        """A command that only looked at a sleeping sandbox leaves it without a pod again."""
        while self.woken:
            with contextlib.suppress(SbxError):
                self._scale_down_if_idle(self.woken.popitem()[1])
        super().close()

    def record_state(self, workload: Object, server: Server) -> Object | None:
        """Note how it stands, for listings while it has no pod. None if the pod holds no sandbox."""
        found = pod_listing(server, notes(workload)[NAME])
        if found and (text := json.dumps(found | {"memory_used": 0})) != notes(workload).get(INFO):
            self.namespace.change(workload, {"annotations": {ID: found["id"], INFO: text}})
        return found

    def _scale_down_if_idle(self, workload: Object) -> None:
        """Without a running machine it needs no pod."""
        workload = self.find(notes(workload)[NAME])
        found = self.record_state(workload, self.server_of(workload, wake=False))
        is_needed = TRIAL in notes(workload) and OUTCOME not in notes(workload)
        if found and found["state"] in ("suspended", "stopped") and not is_needed:
            self.sleep(workload)

    @cluster_handler("list")
    def _listing(self, call: Call) -> Any:
        listed, patience = [], load_settings().kubernetes.start_timeout
        for workload, server in self.reached():
            live = self.record_state(workload, server) if server else None
            is_idle = time.time() - float(notes(workload).get(WOKEN, 0)) > patience
            if live and _is_at_rest(live) and is_idle:
                self._scale_down_if_idle(workload)
            if found := live or json.loads(notes(workload).get(INFO, "null")):
                if not live and found["state"] == "running":
                    found |= {"state": "stopped", "reason": "its pod is not ready"}
                listed.append(found)
            elif TRIAL not in notes(workload):
                events.warn(f'"{notes(workload)[NAME]}" is still being made, or was left unfinished')
        return wire.convert(sorted(listed, key=lambda each: str(each["name"])), list[SandboxInfo])

    def forward(self, call: Call) -> Any:
        name = route_of(call.function).cluster
        return CLUSTER_HANDLERS[name](self, call) if name else super().forward(call)

    @cluster_handler("power")
    def _power(self, call: Call) -> None:
        call.on(self.server_of(workload := self.find(call.target)))
        self._scale_down_if_idle(workload)

    @cluster_handler("keep")
    def _keep(self, call: Call) -> None:
        call.on(self.server_of(workload := self.find(call.target)))
        self.namespace.end_lease(workload)

    @cluster_handler("names")
    def _names(self, call: Call) -> list[str]:
        return sorted(notes(each)[NAME] for each in self.namespace.workloads())

    @cluster_handler("identify")
    def _identify(self, call: Call) -> tuple[str, str]:
        return (notes(self.find(call.target))[NAME],) * 2

    @cluster_handler("activity")
    def _activity(self, call: Call) -> Any:
        if call.target is not None:
            return call.on(call.server())
        parts = list(map(call.on, self.servers()))
        kind = wire.types_of(call.function)["return"]
        return kind(*([x for each in parts for x in getattr(each, key)] for key in kind.__struct_fields__))

    @cluster_handler("trails")
    def _trails(self, call: Call) -> list[Any]:
        return [trail for each in self.servers() for trail in each.call(call.function)]

    @cluster_handler("trail")
    def _trail(self, call: Call) -> Any:
        """The trail of a removed sandbox is kept on this machine."""
        try:
            workload = self.find(call.target)
        except NotFoundError:
            return call.here()
        return call.on(self.server_of(workload))

    @cluster_handler("restore")
    def _restore(self, call: Call) -> str:
        self._scale_down_if_idle(workload := trash.restore(self, call.target))
        return notes(workload)[NAME]

    def attempt(self, trial: str | None, number: int) -> tuple[Server, str | None]:
        part = trials.part_of(self, trial, number)
        return self.server_of(part), notes(part)[TRIAL]

    def start_trial(self, wanted: Wanted, agents: list[str], start: Start) -> Any:
        return trials.start(self, wanted, agents, start)

    @cluster_handler("remove")
    def _remove(self, call: Call) -> bool:
        """Returns whether it is in the trash."""
        if TRIAL in notes(workload := self.find(call.target)):
            return bool(call.on(self.server_of(workload)))
        name, force = notes(workload)[NAME], call.arguments.get("force", False)
        purge = call.arguments.get("purge", False)
        try:
            if not force or ID in notes(workload) or self.namespace.ready_pod(workload):
                server = self.server_of(workload)
                if self.record_state(workload, server):
                    server.call(call.function, name, force=force, purge=purge)
                return self._retire(self.find(name), server, purge)
        except SbxError as error:
            if not force:
                raise
            events.warn(f'the audit trail of "{name}" goes with it: {error.message}')
        if purge:
            self.delete(workload)
            return False
        return trash.put(self, workload)

    def _retire(self, workload: Object, server: Server, purge: bool = False) -> bool:
        """Its pod has no sandbox any more. The volume stays, in the trash, if the pod's own trash has it."""
        if sandbox_id := notes(workload).get(ID):
            self.keep_trail(server, sandbox_id)
        if purge or (size := server.call(served.removed_size, notes(workload)[NAME])) is None:
            self.delete(workload)
            return False
        return trash.put(self, workload, size)

    def _new(self, wanted: Wanted, size: Size) -> Object:
        stem = place_of(wanted.project).rpartition("/")[2]
        if wanted.kind == "temporary":
            stem += "-tmp"
        is_primary = wanted.kind == "ensure" and wanted.name is None
        own = {PROJECT: key_of(wanted.project)} if is_primary else {}
        taken = {notes(each)[NAME] for each in self.namespace.workloads()}
        numbered = (f"{stem}-{number}" for number in range(2, 1000))
        candidates = [wanted.name] if wanted.name else [stem, *numbered]
        for name in (each for each in candidates if each not in taken):
            with contextlib.suppress(AlreadyExistsError):
                annotations = own | {NAME: checked_name(name)}
                return self.namespace.create(annotations, size, leased=_is_leased(wanted))
        raise store.name_taken(candidates[0])

    @contextlib.contextmanager
    def placing(self, wanted: Wanted) -> Iterator[tuple[Server, Wanted]]:
        workload, options = None, wanted.options
        with contextlib.suppress(NotFoundError):
            workload = self.find(wanted.name, wanted.project) if wanted.kind == "ensure" else None
        is_new = workload is None
        if workload is None or ID not in notes(workload):
            size, options = sized(wanted)
            workload = workload or self._new(wanted, size)
        name, is_temporary = notes(workload)[NAME], wanted.kind == "temporary"
        server = None
        try:
            with self.namespace.renewing_lease(workload) if _is_leased(wanted) else contextlib.nullcontext():
                server = self.server_of(workload)
                if PROJECT in notes(workload):
                    server.using(project=wanted.project).call(served.reserve_primary, name)
                yield server, wanted._replace(name=name, options=options)
        except KeyboardInterrupt:
            is_new = is_new and (is_temporary or server is None)  # or else its pod goes on making it
            raise
        finally:
            with contextlib.suppress(SbxError):
                if is_new and server is None:
                    self.delete(workload)
                elif is_new and server and not pod_listing(server, name):
                    self._retire(self.find(name), server)

    def placed(self, server: Server, name: str | None) -> None:
        with contextlib.suppress(SbxError):
            self.record_state(self.find(name), server)
