"""The trash and trials. The API server is a dict, and each pod is a real `sbx serve` with no VM."""

import copy
import json
import socket
import subprocess
from unittest.mock import Mock

import pytest
from kubernetes.client import ApiException

from sbx.audit import reader
from sbx.base.errors import SbxError, UnreachableError
from sbx.config.options import Options
from sbx.lifecycle import operations as lifecycle
from sbx.remote import operations as remote
from sbx.remote.cluster import pods
from sbx.remote.cluster.manifests import ATTEMPT, NAME, PROJECT, REMOVED, TRIAL, TRIED, WOKEN, Size
from sbx.remote.cluster.namespace import Namespace, instance_of, is_awake, notes
from sbx.remote.connection import Connection, Server, key_of, lost
from sbx.remote.host import Wanted
from sbx.sandbox import remotes, store
from sbx.trials import operations as attempts
from sbx.trials.record import Attempt, Trial
from sbx.vm.records import Machine
from tests.support.cli import Sbx, using
from tests.support.inline import cli, stopped_sandbox

HOST = "k8s://test/agents"


def merge(target, patch):
    for key, value in patch.items():
        if value is None:
            target.pop(key, None)
        elif isinstance(value, dict):
            merge(target.setdefault(key, {}), value)
        else:
            target[key] = value


class Objects(dict):
    def list_namespaced_custom_object(self, _group, _version, _namespace, plural, **_):
        if plural == "sandboxes":
            raise ApiException(404)
        return {"items": copy.deepcopy([each for (kind, _), each in self.items() if kind == plural])}

    def create_namespaced_custom_object(self, _group, _version, _namespace, plural, body, **_):
        if (key := (plural, body["metadata"]["name"])) in self:
            raise ApiException(409)
        self[key] = copy.deepcopy(body)
        self[key]["metadata"] |= {"uid": instance_of(body), "creationTimestamp": f"{len(self):09}"}
        return copy.deepcopy(self[key])

    def patch_namespaced_custom_object(self, _group, _version, _namespace, plural, name, body, **_):
        merge(self[plural, name], body)
        return copy.deepcopy(self[plural, name])

    def delete_namespaced_custom_object(self, _group, _version, _namespace, plural, name, **_):
        self.pop((plural, name), None)


class World:
    def __init__(self, user, monkeypatch):
        self.user, self.volumes, self.children, self.is_reachable = user, {}, [], True
        user.configure('[kubernetes]\nimage = "registry.example.test/sbx"\n')
        monkeypatch.setattr(Namespace, "await_pod", lambda _, workload: instance_of(workload))
        monkeypatch.setattr(Namespace, "ready_pod", lambda _, each: is_awake(each) and instance_of(each))
        monkeypatch.setattr(pods, "connect_to_pod", self._connect)
        monkeypatch.setattr(remote, "known", {})
        monkeypatch.setattr(Namespace, "new_client", lambda _: Mock())
        monkeypatch.setattr("kubernetes.client.CustomObjectsApi", lambda _: Objects())
        monkeypatch.setattr("kubernetes.client.CoreV1Api", Mock())
        self.cluster = remote.host_at(HOST)

    def _volume(self, instance):
        if instance not in self.volumes:
            self.volumes[instance] = Sbx()
        return self.volumes[instance]

    def _connect(self, _, pod):
        if not self.is_reachable:
            raise UnreachableError("the pod did not start")
        ours, theirs = socket.socketpair()
        volume = self._volume(pod)
        with theirs:
            argv = [*volume.command, "serve", "--stdio"]
            self.children.append(subprocess.Popen(argv, env=volume.env, stdin=theirs, stdout=theirs))
        return Server(HOST, Connection(ours), lambda: lost(HOST))

    def fill(self, name, **fields):
        """Puts a stopped sandbox on the workload's volume."""
        workload = self.cluster.find(name)
        with using(self._volume(instance_of(workload))):
            sandbox = stopped_sandbox(name, **fields)
            (data := sandbox.folder / "data").write_bytes(b"x" * (1 << 20))
        self.cluster.record_state(workload, self.cluster.server_of(workload))
        return sandbox.id, data

    def make(self, name):
        marks = {NAME: name, PROJECT: key_of(self.user.project)}
        self.cluster.namespace.create(marks, Size(1, 1 << 30, 1 << 30), leased=False)
        return self.fill(name)

    def sbx(self, *args, **how):
        with remotes.using(HOST):
            return cli(*args, **how)

    def names(self, *flags):
        return [each["name"] for each in self.sbx("ls", "--json", *flags).json]

    def objects(self):
        return [*self.cluster.namespace.workloads(), *self.cluster.namespace.workloads(having=REMOVED)]

    def close(self):
        self.cluster.close()
        for each in self.children:
            each.wait()
        for each in self.volumes.values():
            each.destroy()


@pytest.fixture
def world(folders, monkeypatch):
    made = World(folders, monkeypatch)
    yield made
    made.close()


def test_rm_keeps_the_volume_and_undo_brings_the_sandbox_back_without_its_grants(world):
    sandbox_id, data = world.make("shop")
    world.sbx("policy", "allow", "a.test", "-n", "shop")
    assert "sbx rm --undo shop" in world.sbx("rm", "--yes").err
    assert (world.names(), world.names("--trash")) == ([], ["shop"])
    (kept,) = world.objects()
    assert not is_awake(kept) and json.loads(notes(kept)[REMOVED])["format"] == 1
    assert [(each["kind"], each["size"] >> 20) for each in world.sbx("df", "--json").json] == [("trash", 1)]

    assert world.sbx("rm", "--undo").out == "shop\n"
    assert (world.names(), world.names("--trash"), data.exists()) == (["shop"], [], True)
    assert not is_awake(*world.objects())
    assert "a.test" not in world.sbx("policy", "ls", "-n", "shop").out
    assert [(each["kind"], each["size"] >> 20) for each in world.sbx("df", "--json").json] == [("sandbox", 1)]

    world.sbx("rm", "--yes", "--purge")
    assert world.objects() == []
    events = [each["event"] for each in reader.records(sandbox_id, ["lifecycle"])]
    assert events == ["remove", "undo-remove", "remove"]


def test_the_name_is_free_meanwhile_and_stays_the_newer_sandboxs(world):
    old, _ = world.make("shop")
    world.sbx("rm", "--force")
    new, _ = world.make("shop")
    assert world.sbx("rm", "--undo", "shop").out == "shop-2\n"
    assert {each["name"]: each["id"] for each in world.sbx("ls", "--json").json} == {
        "shop": new,
        "shop-2": old,
    }
    assert [notes(each)[NAME] for each in world.objects() if PROJECT in notes(each)] == ["shop"]


def test_the_limits_and_purges_delete_volumes(world):
    world.user.configure('[kubernetes]\nimage = "registry.example.test/sbx"\n[trash]\nmax_size = "2500K"\n')
    for name in "abc":
        world.make(name)
        world.sbx("rm", "--force", name)
    assert world.names("--trash") == ["c", "b"]
    world.sbx("rm", "--force", "--purge", "c")
    assert world.sbx("prune", "--json").json == []
    world.sbx("prune", "--purge", "--dry-run")
    assert world.names("--trash") == ["b"]
    world.sbx("prune", "--purge")
    assert world.objects() == []
    assert "the trash holds no" in world.sbx("rm", "--undo", "b", status=1).err


def test_one_whose_pod_does_not_start_is_kept_too(world):
    world.make("shop")
    world.sbx("policy", "allow", "a.test", "-n", "shop")
    world.cluster.sleep(world.cluster.find("shop"))
    world.is_reachable = False
    world.sbx("rm", "--force")
    world.sbx("rm", "--undo", status=1)
    assert world.names("--trash") == ["shop"] and not is_awake(*world.objects())
    world.is_reachable = True
    world.sbx("rm", "--undo")
    assert "a.test" not in world.sbx("policy", "ls", "-n", "shop").out


@pytest.mark.parametrize("purge", [False, True])
def test_a_temporary_one_goes_there_and_loses_its_lease(world, purge):
    wanted = Wanted("brief", Options(), Options(workspace="none"), world.user.project, "temporary")
    with world.cluster.placing(wanted) as (server, _):
        sandbox_id, _ = world.fill("brief", temporary=True, skips_trash=purge)
        server.call(lifecycle.remove_if_temporary, sandbox_id)
        assert pods.pod_listing(server, "brief") is None
    assert world.names("--trash") == ([] if purge else ["brief"])
    assert ["ownerReferences" in each["metadata"] for each in world.objects()] == ([] if purge else [False])


@pytest.mark.parametrize("workspace", [None, "clone", "none"])
def test_the_cluster_never_deletes_a_temporary_clone(world, workspace):
    wanted = Wanted("brief", Options(), Options(workspace=workspace), world.user.project, "temporary")
    with world.cluster.placing(wanted):
        assert ("ownerReferences" in world.objects()[0]["metadata"]) == (workspace == "none")


@pytest.mark.parametrize("reason", [None, "the command that made it is gone"])
def test_one_that_stopped_itself_loses_its_pod_at_the_next_listing(world, reason):
    world.make("shop")
    world.cluster.namespace.change(workload := world.cluster.find("shop"), {"annotations": {WOKEN: "0"}})
    with using(world.volumes[instance_of(workload)]), Machine.editing(store.require("shop")) as machine:
        machine.stop_reason = reason
    assert world.names() == ["shop"]
    assert is_awake(*world.objects()) == (reason is None)


def test_a_discarded_attempt_comes_back_as_a_sandbox(world):
    marks = {NAME: "try-1", TRIAL: "abc123", ATTEMPT: "1", TRIED: key_of(world.user.project)}
    world.cluster.namespace.create(marks, Size(1, 1 << 30, 1 << 30), leased=False)
    _, data = world.fill("try-1")
    with remotes.using(HOST):
        attempts.discard(None)
    assert (world.names(), world.names("--trash")) == ([], ["try-1"])
    world.sbx("rm", "--undo", "try-1")
    assert world.names() == ["try-1"] and data.exists() and TRIAL not in notes(*world.objects())


def test_a_trial_is_joined_from_its_attempts_pods(world):
    for number in (1, 2):
        name, key = f"try-{number}", key_of(world.user.project)
        marks = {NAME: name, TRIAL: "abc123", ATTEMPT: str(number), TRIED: key}
        workload = world.cluster.namespace.create(marks, Size(1, 1 << 30, 1 << 30), leased=False)
        sandbox_id, _ = world.fill(name)
        with using(world.volumes[instance_of(workload)]):
            limits = {"timeout": 1, "check_timeout": 1, "jobs": 1}
            trial = Trial(id="abc123", project="/", created=0, task="", base="b", snapshot="s", **limits)
            trial.attempts = [
                Attempt(number=number, agent="shell", sandbox=name, sandbox_id=sandbox_id, state="finished")
            ]
            trial.folder.mkdir(parents=True)
            trial.store()
            trial.log(number, "agent").write_text(name)
    with remotes.using(HOST):
        found = attempts.info(None)
        assert (found.state, [each.number for each in found.attempts]) == ("finished", [1, 2])
        assert attempts.list_all() == list(attempts.watch("ABC123")) == [found]
        assert attempts.review(None, 2).attempt == found.attempts[1]
        assert b"".join(attempts.output(None, 2, "agent")) == b"try-2"
        with pytest.raises(SbxError, match="cannot be compared"):
            attempts.patch(None, 1, 2)
        with pytest.raises(SbxError, match="accepted attempt's actions"):
            attempts.send(None, [])
        attempts.check_again(None, "true")
        assert attempts.info(None).check == "true"


def test_an_entry_of_a_newer_sbx_is_left_alone(world):
    world.make("shop")
    world.sbx("rm", "--force")
    world.cluster.namespace.change(*world.objects(), {"annotations": {REMOVED: '{"format": 99}'}})
    assert "newer sbx" in world.sbx("prune", "--purge").err
    assert len(world.objects()) == 1
