"""The sandboxes' objects in one namespace, through the official client and the user's kubeconfig."""

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import urllib3
from kubernetes import client, config

from sbx.base import events
from sbx.base.errors import AlreadyExistsError, NotFoundError, SbxError, UnreachableError
from sbx.base.process import in_background
from sbx.base.text import one_line
from sbx.base.values import show_duration
from sbx.config.settings import load_settings
from sbx.http.routes import reachable_first
from sbx.remote.cluster import manifests
from sbx.remote.cluster.manifests import INSTANCE, JOB, SANDBOX, STATEFUL_SET, Kind, Object, Size

_SECONDS = 30
_HOPELESS = ("ErrImageNeverPull", "InvalidImageName", "CrashLoopBackOff")
# How containerd and CRI-O say that a registry has no such image. Other failures of a pull may pass.
_NO_SUCH_IMAGE = re.compile(r"code = NotFound|: not found$|manifest unknown|name unknown")
_ERRORS = {404: NotFoundError, 409: AlreadyExistsError, 0: UnreachableError}
# The statuses of an API server that is busy or restarting.
PASSING = (429, 500, 502, 503, 504)
# Any call here may be repeated: patches set values, and a second creation finds the first.
RETRY = urllib3.Retry(
    4, backoff_factor=0.5, status_forcelist=PASSING, allowed_methods=None, raise_on_status=False
)


def kind_of(workload: Object) -> Kind:
    return SANDBOX if workload["kind"] == SANDBOX.name else STATEFUL_SET


def notes(workload: Object) -> dict[str, str]:
    return dict(workload["metadata"].get("annotations") or {})


def instance_of(workload: Object) -> str:
    return str(workload["metadata"]["labels"][INSTANCE])


def is_awake(workload: Object) -> bool:
    return manifests.scale(kind_of(workload), awake=True).items() <= dict(workload["spec"]).items()


class Namespace:
    def __init__(self, address: str, context: str, name: str) -> None:
        self.address, self._context, self.name = address, context, name
        shared = self.new_client()
        self._objects, self._core = client.CustomObjectsApi(shared), client.CoreV1Api(shared)

    def new_client(self) -> Any:
        settings = client.Configuration()
        settings.retries = RETRY
        try:
            # The library reads KUBECONFIG only once, as it is imported.
            return config.new_client_from_config(
                os.environ.get("KUBECONFIG"), self._context, client_configuration=settings
            )
        except Exception as error:  # the library lets those of YAML and of login plugins through
            raise SbxError(
                f"the kubeconfig has no usable context {self._context}: {one_line(str(error), 200)}",
                "`kubectl config get-contexts` lists them",
            ) from None

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        try:
            with reachable_first(_SECONDS):
                yield
        except client.ApiException as error:
            said = str(error.reason)
            with contextlib.suppress(ValueError, TypeError, LookupError):
                said = json.loads(error.body)["message"]
            if error.status in PASSING:
                raise UnreachableError(
                    f"{self.address} failed: {one_line(said, 400)}", "try again, or `kubectl get pods`"
                ) from None
            kind = _ERRORS.get(error.status, SbxError)
            hint = "docs/kubernetes.md says what the cluster needs, and which rights you do"
            raise kind(f"{self.address} refused: {one_line(said, 400)}", hint) from None
        except urllib3.exceptions.HTTPError as error:
            why = one_line(str(getattr(error, "reason", error)), 200)
            raise UnreachableError(
                f"{self.address} cannot be reached: {why}", "try `kubectl get pods`"
            ) from None

    def _ask(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        with self.asking():
            return method(*args, **options, _request_timeout=_SECONDS)

    def _place(self, kind: Kind) -> tuple[str, ...]:
        return kind.group, kind.version, self.name, kind.plural

    def _list(self, kind: Kind) -> list[Object] | None:
        """None if the cluster lacks the Sandbox resource, or keeps it from the user."""
        selector = ",".join(map("=".join, manifests.MANAGED.items()))
        with self.asking():
            try:
                found = self._objects.list_namespaced_custom_object(
                    *self._place(kind), label_selector=selector, _request_timeout=_SECONDS
                )
            except client.ApiException as error:
                if kind == SANDBOX and error.status in (403, 404):
                    return None
                raise
        return [
            each | {"kind": kind.name}
            for each in found["items"]
            if "deletionTimestamp" not in each["metadata"]
        ]

    def workloads(self, having: str = manifests.NAME) -> list[Object]:
        """Those with that annotation. By default these are the sandboxes."""
        return [each for each in self._all() if having in notes(each)]

    def _all(self) -> list[Object]:
        return [each for kind in (SANDBOX, STATEFUL_SET) for each in self._list(kind) or ()]

    def _create(self, kind: Kind, body: Object) -> Object:
        try:
            return dict(self._ask(self._objects.create_namespaced_custom_object, *self._place(kind), body))
        except AlreadyExistsError:
            # The answer to an earlier try may have been lost. An empty patch reads it with no further right.
            with contextlib.suppress(NotFoundError):
                found = self._patch(kind, body["metadata"]["name"], {"metadata": {}})
                if found["metadata"].get("labels", {}).get(INSTANCE) == instance_of(body):
                    return found
            raise

    def _patch(self, kind: Kind, name: str, body: Object) -> Object:
        return dict(self._ask(self._objects.patch_namespaced_custom_object, *self._place(kind), name, body))

    def _delete(self, kind: Kind, name: str) -> None:
        delete = self._objects.delete_namespaced_custom_object
        with contextlib.suppress(NotFoundError):
            self._ask(delete, *self._place(kind), name, propagation_policy="Background")

    def change(self, workload: Object, metadata: Object, spec: Object | None = None) -> None:
        """It fails for a later sandbox of the same name, since no object's uid can be changed."""
        body = {"metadata": metadata | {"uid": workload["metadata"]["uid"]}, "spec": spec or {}}
        self._patch(kind_of(workload), workload["metadata"]["name"], body)

    def create(self, annotations: dict[str, str], size: Size, *, leased: bool) -> Object:
        settings, instance = load_settings().kubernetes, os.urandom(6).hex()
        if not settings.image:
            raise SbxError(
                "no container image is set for sandboxes on Kubernetes",
                "build one as docs/kubernetes.md says, then `sbx config set kubernetes.image NAME`",
            )
        kind = STATEFUL_SET if self._list(SANDBOX) is None else SANDBOX
        name = annotations[manifests.NAME]
        held = {each["metadata"]["name"] for each in self._all() if notes(each).get(manifests.NAME) != name}
        object_name = manifests.object_name(name, held)
        body = manifests.workload(kind, object_name, instance, annotations, size, settings)
        with contextlib.ExitStack() as undo:
            if leased:
                job = self._create(JOB, manifests.lease(instance, settings))
                undo.callback(self._delete, JOB, job["metadata"]["name"])
                body["metadata"]["ownerReferences"] = manifests.owned_by(job)
            workload = self._create(kind, body)
            undo.callback(self.delete, workload)
            with contextlib.suppress(AlreadyExistsError):
                claim = manifests.claim(workload, size, settings)
                self._ask(self._core.create_namespaced_persistent_volume_claim, self.name, claim)
            undo.pop_all()
        return workload

    def delete(self, workload: Object) -> None:
        """The cluster then deletes its pod and its volume's claim."""
        self._delete(kind_of(workload), workload["metadata"]["name"])
        self._delete(JOB, f"sbx-{instance_of(workload)}")

    @contextlib.contextmanager
    def renewing_lease(self, workload: Object) -> Iterator[None]:
        period, began, ended = load_settings().kubernetes.lease, time.time(), threading.Event()

        def renew() -> None:
            while not ended.wait(min(period / 4, 60)):
                deadline = {"activeDeadlineSeconds": int(time.time() - began + period)}
                with contextlib.suppress(SbxError):
                    self._patch(JOB, f"sbx-{instance_of(workload)}", {"spec": deadline})

        in_background(renew)
        try:
            yield
        finally:
            ended.set()

    def end_lease(self, workload: Object) -> None:
        """It then stays until it is removed."""
        self.change(workload, {"ownerReferences": None})
        self._delete(JOB, f"sbx-{instance_of(workload)}")

    def scale(self, workload: Object, *, awake: bool) -> None:
        woken = {"annotations": {manifests.WOKEN: str(time.time())}} if awake else {}
        self.change(workload, woken, manifests.scale(kind_of(workload), awake))

    def _pods(self, workload: Object) -> list[Object]:
        selector = f"{INSTANCE}={instance_of(workload)}"
        found = self._ask(self._core.list_namespaced_pod, self.name, label_selector=selector)
        return list(self._core.api_client.sanitize_for_serialization(found)["items"])

    def ready_pod(self, workload: Object) -> str | None:
        return next(filter(None, map(_name_if_ready, self._pods(workload))), None)

    def await_pod(self, workload: Object) -> str:
        timeout, name = load_settings().kubernetes.start_timeout, notes(workload)[manifests.NAME]
        deadline = time.monotonic() + timeout
        try:
            while True:
                try:
                    if ready := next(filter(None, map(_name_if_ready, pods := self._pods(workload))), None):
                        return ready
                    reason, why = _state(pods[0]) if pods else ("", self._last_warning(workload))
                except UnreachableError as error:
                    reason, why = "", error.message
                is_pulling = reason in ("ErrImagePull", "ImagePullBackOff")
                is_hopeless = reason in _HOPELESS or (is_pulling and _NO_SUCH_IMAGE.search(why))
                if is_hopeless or time.monotonic() > deadline:
                    late = "" if is_hopeless else f" within {show_duration(timeout)}"
                    raise UnreachableError(
                        f'the pod of "{name}" did not start{late}: {one_line(why, 600)}',
                        f"kubectl -n {self.name} describe pod -l {INSTANCE}={instance_of(workload)}",
                    )
                events.emit(events.Event("progress", f"Waiting for its pod: {why}"))
                time.sleep(1)
        finally:
            events.emit(events.Event("progress", ""))

    def _last_warning(self, workload: Object) -> str:
        """Such as that an admission rule refuses the pod."""
        selector = f"type=Warning,involvedObject.uid={workload['metadata']['uid']}"
        found = self._ask(self._core.list_namespaced_event, self.name, field_selector=selector).items
        return str(found[-1].message) if found else "the cluster has not made it"


def _name_if_ready(pod: Object) -> str | None:
    is_ready = any(each["ready"] for each in pod["status"].get("containerStatuses") or ())
    return pod["metadata"]["name"] if is_ready and not pod["metadata"].get("deletionTimestamp") else None


def _state(pod: Object) -> tuple[str, str]:
    if pod["metadata"].get("deletionTimestamp"):
        return "", "the earlier one is ending"
    containers = pod["status"].get("containerStatuses") or ()
    waiting = [each["state"].get("waiting") for each in containers]
    for each, state in zip(containers, waiting, strict=True):
        said = each.get("lastState", {}).get("terminated", {}).get("message", "").strip()
        if state and state.get("reason") == "CrashLoopBackOff" and said:
            return state["reason"], said.splitlines()[-1]
    unmet = [each for each in pod["status"].get("conditions") or () if each["status"] != "True"]
    for each in filter(None, (*waiting, *unmet)):
        return each.get("reason", ""), each.get("message") or each.get("reason", "")
    return "", "it is not placed yet"
