"""What needs only a real control plane. There is no node, so no pod starts; tests/cluster has one."""

import os
import time
from pathlib import Path

import pytest
import yaml
from kubernetes.client import CustomObjectsApi

from sbx.base.errors import AlreadyExistsError
from sbx.remote.cluster.manifests import NAME, Size, owned_by
from sbx.remote.cluster.namespace import Namespace, is_awake
from tests.support.cli import using, wait_for
from tests.support.kubernetes import HOST, NAMESPACE, ControlPlane

SIZE = Size(2, 4 << 30, 40 << 30)


@pytest.fixture(scope="module")
def plane(module_sbx):
    with ControlPlane(module_sbx.top / "cluster") as plane:
        yield plane


@pytest.fixture
def user(plane, sbx):
    sbx.configure('[kubernetes]\nimage = "registry.example.test/sbx"\nstart_timeout = "4s"\nlease = "10s"\n')
    sbx.env |= {"KUBECONFIG": str(plane.kubeconfig), "SBX_HOST": HOST}
    sbx.init_repository()
    return sbx


@pytest.fixture
def namespace(user):
    with using(user):
        yield Namespace(HOST, "test", NAMESPACE)


def test_a_pod_asks_for_kvm_and_has_no_privilege_or_token(plane, namespace):
    made = namespace.create({NAME: "Shop_1"}, SIZE, leased=False)
    with pytest.raises(AlreadyExistsError):
        namespace.create({NAME: "Shop_1"}, SIZE, leased=True)
    namespace.scale(made, awake=True)
    (pod,) = wait_for(lambda: plane.get("pods"))
    (container,) = pod["spec"]["containers"]
    assert container["resources"]["requests"]["devices.kubevirt.io/kvm"] == "1"
    assert not container["securityContext"]["privileged"] and pod["spec"]["securityContext"]["runAsNonRoot"]
    assert [each["name"] for each in pod["spec"]["volumes"]] == ["data", "tmp", "settings"]
    namespace.scale(made, awake=False)
    wait_for(lambda: not plane.get("pods"))
    assert len(plane.get("persistentvolumeclaims")) == 1
    namespace.delete(made)
    wait_for(lambda: not plane.left())


def test_a_creation_that_is_sent_twice_finds_its_own_objects(plane, namespace, monkeypatch):
    create = CustomObjectsApi.create_namespaced_custom_object

    def create_twice(*args, **options):
        create(*args, **options)
        return create(*args, **options)

    monkeypatch.setattr(CustomObjectsApi, "create_namespaced_custom_object", create_twice)
    made = namespace.create({NAME: "twice"}, SIZE, leased=True)
    (job,) = plane.get("jobs")
    assert made["metadata"]["ownerReferences"] == owned_by(job)
    namespace.delete(made)
    wait_for(lambda: not plane.left())


@pytest.mark.slow
def test_the_cluster_removes_what_its_owner_abandoned(plane, namespace):
    renewed, abandoned, kept = (namespace.create({NAME: name}, SIZE, leased=True) for name in "abc")
    namespace.scale(abandoned, awake=True)
    namespace.end_lease(kept)
    with namespace.renewing_lease(renewed):
        wait_for(lambda: len(plane.get("persistentvolumeclaims")) == 2)
        time.sleep(2)
        assert sorted(each["metadata"]["annotations"][NAME] for each in namespace.workloads()) == ["a", "c"]
    namespace.delete(kept)
    wait_for(lambda: not plane.left())


def test_a_pod_that_cannot_start_is_explained_and_removed(plane, user):
    said = user("create", check=False).stderr
    assert 'the pod of "shop" did not start within 4s' in said and "no nodes available" in said
    wait_for(lambda: not plane.left())
    assert "is forbidden" in user("--host", "k8s://test/default", "ls", check=False).stderr
    assert "no usable context other" in user("--host", "k8s://other/default", "ls", check=False).stderr
    assert "alone in a pod" in user("fork", "copy", check=False).stderr


def definition():
    """SBX_TEST_SANDBOX_CRD names the Agent Sandbox project's own file, whose schema then applies."""
    if published := os.environ.get("SBX_TEST_SANDBOX_CRD"):
        found = yaml.safe_load(Path(published).read_text())
        del found["spec"]["conversion"]
        return found
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "sandboxes.agents.x-k8s.io"},
        "spec": {
            "group": "agents.x-k8s.io",
            "names": {"kind": "Sandbox", "plural": "sandboxes"},
            "scope": "Namespaced",
            "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.mark.slow
def test_the_sandbox_resource_is_used_where_the_cluster_has_it(plane, namespace):
    namespace.create({NAME: "earlier"}, SIZE, leased=False)
    plane.apply(definition())
    plane.kubectl("wait", "--for", "condition=established", "crd", "--all")
    made = namespace.create({NAME: "later"}, SIZE, leased=False)
    # The API server drops the fields that a schema lacks.
    (earlier,) = plane.get("statefulsets")
    assert made["spec"]["podTemplate"]["spec"]["containers"][0].keys() >= {"securityContext", "startupProbe"}
    assert made["spec"]["podTemplate"]["spec"]["automountServiceAccountToken"] is False
    namespace.scale(made, awake=True)
    assert [(each["kind"], is_awake(each)) for each in namespace.workloads()] == [
        ("Sandbox", True),
        (earlier["kind"], False),
    ]
    for each in namespace.workloads():
        namespace.delete(each)
    wait_for(lambda: not plane.left() and not plane.get("sandboxes"))
    plane.kubectl("delete", "crd", "--all")
