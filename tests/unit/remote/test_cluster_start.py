"""Starting a pod. The real client talks to an API server on loopback that fails as each test tells it to."""

import base64
import hashlib
import http.server
import json
import threading
import time
from urllib.parse import urlsplit

import pytest

from sbx.base import distro
from sbx.base.arch import X86_64
from sbx.base.errors import AlreadyExistsError, SbxError, UnreachableError
from sbx.config.settings import KubernetesSettings, load_settings
from sbx.remote.cluster import manifests, pod, pods
from sbx.remote.cluster.manifests import NAME, STATEFUL_SET, Size
from sbx.remote.cluster.namespace import Namespace
from sbx.vm import host
from tests.support.addresses import Addresses

SIZE = Size(1, 1 << 30, 1 << 30)
# The server does what was asked, and hangs up before it answers.
LOST = "lost"


def status(ready=False, **more):
    container = {"name": "sbx", "image": "", "imageID": "", "restartCount": 0, "ready": ready, "state": {}}
    return {"metadata": {"name": "shop-0"}, "status": {"containerStatuses": [container | more]}}


def waiting(reason, message, **more):
    return status(state={"waiting": {"reason": reason, "message": message}}, **more)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def respond(self):
        path = urlsplit(self.path).path.partition("/agents/")[2]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        faults = self.server.faults.get(f"{self.command} {path}")
        fault = faults.pop(0) if faults else None
        code, answer = self.act(path, body) if fault in (None, LOST) else (fault, {"message": "etcd is away"})
        self.close_connection = True
        if fault != LOST:
            self.send_response(code)
            headers = answer if code == 101 else {"Content-Type": "application/json", "Connection": "close"}
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"" if code == 101 else json.dumps(answer).encode())

    do_GET = do_POST = do_PATCH = do_DELETE = respond

    def act(self, path, body):
        objects, pods = self.server.objects, self.server.pods
        match self.command, path:
            case "GET", "pods":
                return 200, {"items": [pods.pop(0) if pods else status(ready=True)]}
            case "GET", "pods/shop-0/exec":
                key = f"{self.headers['Sec-WebSocket-Key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
                accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
                return 101, {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept}
            case "GET", "statefulsets":
                return 200, {"items": [each for key, each in objects.items() if key.startswith(path)]}
            case "POST", _ if (key := f"{path}/{body['metadata']['name']}") not in objects:
                body["metadata"]["uid"] = key
                return 201, objects.setdefault(key, body)
            case "POST", _:
                return 409, {}
            case "PATCH", _:
                return 200, objects[path]
            case "DELETE", _ if path in objects:
                return 200, objects.pop(path)
        return 404, {}


@pytest.fixture
def api(folders, monkeypatch):
    """Its name also has an IPv6 address that is dead."""
    folders.configure('[kubernetes]\nimage = "registry.example.test/sbx"\n')
    config = {
        "clusters": [{"name": "test", "cluster": {"server": "http://api.test"}}],
        "users": [{"name": "test", "user": {"token": "made-up"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folders.top / "kubeconfig").write_text(json.dumps(config | {"current-context": "test"}))
    monkeypatch.setenv("KUBECONFIG", str(folders.top / "kubeconfig"))
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr("sbx.http.routes.HEAD_START", 0.001)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, Addresses(monkeypatch) as dns:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        dns.names["api.test"] = [dns.dead(), server.server_address]
        server.faults, server.objects, server.pods = {}, {}, []
        server.namespace = Namespace("k8s://test/agents", "test", "agents")
        yield server
        server.shutdown()


def start(api):
    workload = api.namespace.create({NAME: "shop"}, SIZE, leased=True)
    api.namespace.scale(workload, awake=True)
    name = api.namespace.await_pod(workload)
    pods.open_exec(api.namespace, name).shutdown()
    return name


@pytest.mark.parametrize("fault", [429, 500, 503, LOST])
def test_a_start_outlasts_a_fault_at_each_step_and_makes_each_object_once(api, fault):
    steps = ["GET statefulsets", "POST jobs", "POST statefulsets", "POST persistentvolumeclaims"]
    steps += [f"PATCH statefulsets/{manifests.object_name('shop', ())}", "GET pods", "GET pods/shop-0/exec"]
    api.faults = {step: [fault, fault] for step in steps}
    assert start(api) == "shop-0"
    assert not any(api.faults.values())
    job, workload, claim = api.objects.values()
    assert workload["metadata"]["ownerReferences"] == manifests.owned_by(job)
    assert claim["metadata"]["ownerReferences"] == manifests.owned_by(workload)


def test_a_name_that_someone_else_took_is_still_refused(api):
    start(api)
    before = list(api.objects)
    with pytest.raises(AlreadyExistsError):
        start(api)
    assert list(api.objects) == before


def test_the_wait_for_a_pod_outlasts_an_outage_and_a_failed_pull(api):
    api.faults["GET pods"] = [503] * 12 + [LOST] * 12
    api.pods = [
        waiting("ErrImagePull", "failed to pull and unpack image: 429 Too Many Requests"),
        waiting("ImagePullBackOff", 'Back-off pulling image "registry.example.test/sbx"'),
    ]
    assert start(api) == "shop-0"
    assert api.faults["GET pods"] == api.pods == []


def test_an_outage_that_lasts_is_named(api, folders):
    folders.configure('[kubernetes]\nimage = "registry.example.test/sbx"\nstart_timeout = "1s"\n')
    api.faults["GET pods"] = [503] * 100_000
    with pytest.raises(UnreachableError, match=r"within 1s: .*etcd is away"):
        start(api)


@pytest.mark.parametrize("step", ["POST statefulsets", "GET pods", "GET pods/shop-0/exec"])
def test_a_refusal_is_not_repeated(api, step):
    api.faults[step] = [403]
    with pytest.raises(SbxError, match="refused"):
        start(api)


@pytest.mark.parametrize(
    ("state", "said"),
    [
        (waiting("ErrImagePull", "rpc error: code = NotFound desc = sbx:2: not found"), "sbx:2: not found"),
        (waiting("ImagePullBackOff", "reading manifest 2: manifest unknown"), "manifest unknown"),
        (
            waiting(
                "CrashLoopBackOff", "back-off", lastState={"terminated": {"exitCode": 1, "message": "a\nb\n"}}
            ),
            "b",
        ),
    ],
)
def test_what_cannot_get_better_ends_the_wait_with_its_reason(api, state, said):
    api.pods = [state]
    with pytest.raises(UnreachableError, match=f"did not start: .*{said}$"):
        start(api)


@pytest.fixture
def node(folders, tmp_path, monkeypatch):
    """One whose CPU has virtualisation, as a pod without /dev/kvm sees it. Returns the ConfigMap's folder."""
    (tmp_path / "cpuinfo").write_text("flags\t: fpu vmx\n\n")
    (settings := tmp_path / "settings").mkdir()
    monkeypatch.setattr(host, "CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(host, "DEVICE", str(tmp_path / "absent"))
    monkeypatch.setattr(host, "native", lambda: X86_64)
    monkeypatch.setattr(pod, "guest_arch", lambda: X86_64)
    monkeypatch.setattr(pod, "CONFIG_MAP", settings)
    return settings


def prepare(**settings):
    made = manifests.workload(STATEFUL_SET, "shop", "1", {}, SIZE, KubernetesSettings(**settings))
    pod.prepare(made["spec"]["template"]["spec"]["containers"][0]["args"])


@pytest.mark.parametrize("config", [None, 'accel = "auto"\n', '[network]\nno_proxy = ["a.test"]\n'])
def test_a_pod_that_asks_for_no_kvm_emulates_whatever_the_cpu(node, config):
    if config:
        (node / "config.toml").write_text(config)
    prepare(kvm_resource="")
    assert load_settings().accel == "tcg"
    assert bool(load_settings().network.no_proxy) == ("no_proxy" in str(config))


@pytest.mark.parametrize(("config", "settings"), [("", {}), ('accel = "kvm"', {"kvm_resource": ""})])
def test_a_pod_that_should_have_kvm_never_emulates(node, config, settings):
    (node / "config.toml").write_text(config)
    with pytest.raises(SystemExit, match=r"cannot be opened.*the node must"):
        prepare(**settings)


def test_a_node_that_denies_user_namespaces_is_told_what_to_load(node, tmp_path, monkeypatch):
    (bwrap := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'uid map: Permission denied' >&2; exit 1\n")
    bwrap.chmod(0o700)
    monkeypatch.setattr(distro, "program", lambda _: str(bwrap))
    with pytest.raises(SystemExit, match=r"uid map: Permission denied; the node must .*AppArmor's profile"):
        prepare(kvm_resource="")
