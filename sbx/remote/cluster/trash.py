"""The trash of a namespace: removed sandboxes that keep their volumes, and have no pod.

Such a workload has the annotation REMOVED in place of its name, so nothing else takes it for a sandbox. On
its volume the sandbox lies in the pod's own trash, which takes back its grants when it is restored.
"""

import contextlib
import json
import time
from typing import NamedTuple

import msgspec

from sbx.base import events
from sbx.base.errors import NotFoundError, SbxError
from sbx.base.files import Document
from sbx.config.settings import load_settings
from sbx.lifecycle.removal import count_kept, empty_trash
from sbx.lifecycle.storage import Space, TrashedInfo
from sbx.remote import served
from sbx.remote.cluster.manifests import ID, INFO, NAME, OF_ATTEMPT, PROJECT, REMOVED, Object
from sbx.remote.cluster.namespace import notes
from sbx.remote.cluster.pods import Pods, pod_listing
from sbx.remote.connection import key_of
from sbx.remote.host import Call
from sbx.sandbox import store
from sbx.sandbox.routing import cluster_handler


class Removal(Document, kw_only=True):
    id: str
    name: str
    project: str
    # The key of the project whose own sandbox it was.
    key: str | None
    removed: float
    size: int


class Entry(NamedTuple):
    workload: Object
    removal: Removal


def entries(pods: Pods) -> list[Entry]:
    """The newest first. One that cannot be read is left alone."""
    found = []
    for workload in pods.namespace.workloads(having=REMOVED):
        try:
            removal = Removal.decode(notes(workload)[REMOVED].encode(), workload["metadata"]["name"])
        except SbxError as error:
            events.warn(f"an entry of the trash is left alone: {error.message}")
        else:
            found.append(Entry(workload, removal))
    return sorted(found, key=lambda each: -each.removal.removed)


def matching(pods: Pods, name: str | None) -> list[Entry]:
    """Those of that name or id, or else of this project."""
    if name is not None:
        return [each for each in entries(pods) if name in (each.removal.name, each.removal.id)]
    root = str(store.project_root())
    key = key_of(root)
    return [each for each in entries(pods) if each.removal.key == key or each.removal.project == root]


@cluster_handler("purge")
def _purge(pods: Pods, call: Call) -> None:
    for entry in matching(pods, call.target):
        pods.delete(entry.workload)


@cluster_handler("list_trash")
def _listing(pods: Pods, call: Call) -> list[TrashedInfo]:
    keep = load_settings().trash.keep
    rows = [msgspec.structs.asdict(each) | {"expires": each.removed + keep} for _, each in entries(pods)]
    return msgspec.convert(rows, list[TrashedInfo])


def put(pods: Pods, workload: Object, size: int | None = None) -> bool:
    """Returns whether the limits let it stay. Without `size`, it counts as it was last seen."""
    marks, seen = notes(workload), json.loads(notes(workload).get(INFO, "{}"))
    removal = Removal(
        id=marks.get(ID, ""),
        name=marks[NAME],
        project=seen.get("project", ""),
        key=marks.get(PROJECT),
        removed=time.time(),
        size=seen.get("disk_used", 0) if size is None else size,
    )
    pods.namespace.end_lease(workload)
    # First, so that an interruption cannot leave a pod that no listing shows.
    pods.sleep(workload)
    # An attempt comes back as an ordinary sandbox.
    changed = dict.fromkeys((NAME, PROJECT, *OF_ATTEMPT)) | {REMOVED: msgspec.json.encode(removal).decode()}
    pods.namespace.change(workload, {"annotations": changed})
    due = expired(pods)
    for each in due:
        pods.delete(each.workload)
        events.notice(f'"{each.removal.name}" was past the limits of the trash, and is deleted.')
    return all(each.removal != removal for each in due)


def expired(pods: Pods) -> list[Entry]:
    found = entries(pods)
    sizes = (sum(each.removal.size for each in found[: at + 1]) for at in range(len(found)))
    return found[count_kept([each.removal.removed for each in found], sizes) :]


def restore(pods: Pods, name: str | None) -> Object:
    """Returns the workload, with its pod running. An interrupted call can be repeated."""
    if not (found := matching(pods, name)):
        what = "no sandbox of this project" if name is None else f'no sandbox "{name}"'
        raise NotFoundError(f"the trash holds {what}", "`sbx ls --trash` lists it")
    workload, removal = found[0]
    others = [notes(each) for each in pods.namespace.workloads()]
    taken = {each[NAME] for each in others}
    free = store.name_apart(removal.name, taken) if removal.name in taken else removal.name
    key = None if any(each.get(PROJECT) == removal.key for each in others) else removal.key
    workload["metadata"]["annotations"][NAME] = free
    try:
        pods.server_of(workload).call(served.restore_removed, removal.id or removal.name, free)
    except BaseException:
        with contextlib.suppress(SbxError):
            pods.sleep(workload)
        raise
    pods.namespace.change(workload, {"annotations": {NAME: free, PROJECT: key, REMOVED: None}})
    return workload


@cluster_handler("used")
def _used(pods: Pods, call: Call) -> list[Space]:
    """As `sbx df` has it. No pod is started, so a sandbox without one counts as it was last seen."""
    found = []
    for workload, server in pods.reached():
        name = notes(workload)[NAME]
        seen = (server and pod_listing(server, name)) or json.loads(notes(workload).get(INFO, "{}"))
        removed = server.call(empty_trash, 0, True, True) if server else []
        own = seen.get("disk_used", 0) - sum(size for _, size in removed)
        found += [Space("sandbox", name, max(int(own), 0)), *(Space("trash", *each) for each in removed)]
    return found + [Space("trash", each.name, each.size) for _, each in entries(pods)]


@cluster_handler("prune")
def _prune(pods: Pods, call: Call) -> list[Space]:
    """Removed snapshots are on their sandbox's volume, and so are reached only while it has a pod."""
    freed, older_than = [], call.arguments.get("older_than", 0)
    dry_run, purge = (call.arguments.get(each, False) for each in ("dry_run", "purge"))
    for workload, removal in entries(pods) if purge else expired(pods):
        if time.time() - removal.removed >= older_than:
            freed.append((removal.name, removal.size))
            if not dry_run:
                pods.delete(workload)
    for server in pods.servers():
        freed += server.call(empty_trash, older_than, dry_run, purge)
    return [Space("trash", *each) for each in freed]
