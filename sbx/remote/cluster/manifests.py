"""The objects that make up one sandbox."""

import hashlib
import itertools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from sbx.config.settings import KubernetesSettings

Object = dict[str, Any]

MANAGED = {"app.kubernetes.io/managed-by": "sbx"}
# A label that ties a sandbox's objects together. Unlike its name it is never used again.
INSTANCE = "sbx/instance"
# Annotations: the sandbox's name and id, the key of the project whose own it is, how it was last seen, and
# when its pod was last asked for.
NAME, ID, PROJECT, INFO, WOKEN = "sbx/name", "sbx/id", "sbx/project", "sbx/info", "sbx/woken"
# Those of an attempt's pod: its trial's id, its number, the key of its project, and how it finished.
TRIAL, ATTEMPT, TRIED, OUTCOME = "sbx/trial", "sbx/attempt", "sbx/tried", "sbx/outcome"
OF_ATTEMPT = (TRIAL, ATTEMPT, TRIED, OUTCOME)
# That of a sandbox in the trash, which has no NAME and no PROJECT.
REMOVED = "sbx/removed"
READY_FILE = "/tmp/ready"
# The argument of a pod that is given no /dev/kvm.
EMULATE = "--emulate"
_USER = 1000
# Beside the guest's memory: QEMU, the proxy, and for a while a second guest that installs an agent.
_USUAL_EXTRA, _MOST_EXTRA = 512 << 20, 3 << 30
# Beside its disk and its saved memory: the image, a template, and agents.
_EXTRA_SPACE = 8 << 30


class Kind(NamedTuple):
    name: str
    group: str
    version: str
    plural: str

    def object(self, metadata: Object, spec: Object) -> Object:
        return {
            "apiVersion": f"{self.group}/{self.version}",
            "kind": self.name,
            "metadata": metadata,
            "spec": spec,
        }


SANDBOX = Kind("Sandbox", "agents.x-k8s.io", "v1beta1", "sandboxes")
STATEFUL_SET = Kind("StatefulSet", "apps", "v1", "statefulsets")
JOB = Kind("Job", "batch", "v1", "jobs")


class Size(NamedTuple):
    cpus: int
    memory: int
    disk: int


def object_name(name: str, held: Collection[str]) -> str:
    """The API server refuses a second object of that name, and so a second sandbox.

    No object can be renamed, so some names are `held` by sandboxes in the trash, or back from it.
    """
    stem = re.sub("[^a-z0-9]+", "-", name.lower())[:30].strip("-")
    seeds = (f"{name}/{number}" if number else name for number in itertools.count())
    names = (f"sbx-{stem}-{hashlib.sha256(seed.encode()).hexdigest()[:6]}" for seed in seeds)
    return next(each for each in names if each not in held)


def owned_by(owner: Object) -> list[Object]:
    return [{key: (owner | owner["metadata"])[key] for key in ("apiVersion", "kind", "name", "uid")}]


def scale(kind: Kind, awake: bool) -> Object:
    if kind == SANDBOX:
        return {"operatingMode": "Running" if awake else "Suspended"}
    return {"replicas": int(awake)}


def _pod(instance: str, size: Size, settings: KubernetesSettings) -> Object:
    kvm = {settings.kvm_resource: "1"} if settings.kvm_resource else {}
    container = {
        "name": "sbx",
        "image": settings.image,
        "args": [] if kvm else [EMULATE],
        "resources": {
            "requests": {"cpu": f"{size.cpus * 250}m", "memory": str(size.memory + _USUAL_EXTRA)},
            "limits": {"cpu": str(size.cpus + 1), "memory": str(size.memory + _MOST_EXTRA), **kvm},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "startupProbe": {
            "exec": {"command": ["test", "-e", READY_FILE]},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
            "failureThreshold": 3600,
        },
        "securityContext": {
            "privileged": False,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            # The runtimes' own profiles forbid the user namespace that confines QEMU.
            "seccompProfile": {"type": "Unconfined"},
            "appArmorProfile": {"type": "Unconfined"},
        },
        "volumeMounts": [
            {"name": "data", "mountPath": "/data"},
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "settings", "mountPath": "/etc/sbx", "readOnly": True},
        ],
    }
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # Time to save the guest's memory.
        "terminationGracePeriodSeconds": 300,
        "securityContext": {
            "runAsNonRoot": True,
            **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _USER),
            "fsGroupChangePolicy": "OnRootMismatch",
        },
        "containers": [container],
        "volumes": [
            {"name": "data", "persistentVolumeClaim": {"claimName": f"sbx-{instance}"}},
            {"name": "tmp", "emptyDir": {}},
            {"name": "settings", "configMap": {"name": "sbx", "optional": True}},
        ],
    }


def workload(
    kind: Kind, name: str, instance: str, annotations: Object, size: Size, settings: KubernetesSettings
) -> Object:
    """It is asleep at first, so that no pod waits for a volume that is not claimed yet."""
    labels = MANAGED | {INSTANCE: instance}
    template = {"metadata": {"labels": labels}, "spec": _pod(instance, size, settings)}
    spec: Object = {"podTemplate": template}
    if kind == STATEFUL_SET:
        # Under the default policy, a pod that never got ready would not be replaced.
        spec = {"selector": {"matchLabels": labels}, "template": template, "podManagementPolicy": "Parallel"}
        spec |= {"serviceName": "sbx", "updateStrategy": {"type": "OnDelete"}}
    metadata = {"name": name, "labels": labels, "annotations": annotations}
    return kind.object(metadata, spec | scale(kind, awake=False))


def claim(owner: Object, size: Size, settings: KubernetesSettings) -> Object:
    labels, space = owner["metadata"]["labels"], size.disk + 2 * size.memory + _EXTRA_SPACE
    spec: Object = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": str(space)}}}
    spec |= {"storageClassName": settings.storage_class} if settings.storage_class else {}
    metadata = {"name": f"sbx-{labels[INSTANCE]}", "labels": labels, "ownerReferences": owned_by(owner)}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def lease(instance: str, settings: KubernetesSettings) -> Object:
    """A Job that starts no pod. The cluster deletes it at its deadline, with all that it owns.

    Nothing acts on an expired Lease object, so that would need a controller of sbx's own.
    """
    pod = {"restartPolicy": "Never", "containers": [{"name": "none", "image": settings.image}]}
    spec = {"parallelism": 0, "activeDeadlineSeconds": int(settings.lease), "ttlSecondsAfterFinished": 0}
    metadata = {"name": f"sbx-{instance}", "labels": MANAGED | {INSTANCE: instance}}
    return JOB.object(metadata, spec | {"template": {"spec": pod}})
