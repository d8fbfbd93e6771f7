"""A real Kubernetes control plane on loopback, from conda-forge's builds."""

import contextlib
import json
import socket
import subprocess

from tests.support import conda_forge
from tests.support.cli import REPOSITORY, wait_for

NAMESPACE, HOST = "agents", "k8s://test/agents"


def programs():
    parts = [f"kubernetes-{each}=1.34" for each in ("server", "node", "client")]
    return conda_forge.programs("kubernetes", "etcd", *parts)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class ControlPlane(contextlib.ExitStack):
    """`kubeconfig` is of a user who has only the rights of images/rbac.yaml."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.bin = folder, programs()
        folder.mkdir()
        self.admin, self.kubeconfig = folder / "admin.json", folder / "user.json"

    def start(self, program, *words, **flags):
        argv = [program, *words, *(f"--{key.replace('_', '-')}={value}" for key, value in flags.items())]
        with (self.folder / f"{str(program).rpartition('/')[2]}.log").open("wb") as log:
            child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.callback(child.wait)
        self.callback(child.kill)

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._start()
            on_failure.pop_all()
        return self

    def _start(self):
        folder, port = self.folder, _free_port()
        etcd, peers = (f"http://127.0.0.1:{_free_port()}" for _ in range(2))
        subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
        (folder / "tokens").write_text("admin,admin,1,system:masters\nuser,user,2\n")
        for token, path in (("admin", self.admin), ("user", self.kubeconfig)):
            cluster = {
                "server": f"https://127.0.0.1:{port}",
                "certificate-authority": f"{folder}/apiserver.crt",
            }
            config = {
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": "test", "user": {"token": token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            }
            path.write_text(
                json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test"} | config)
            )
        self.start(
            self.bin / "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peers,
        )
        self.start(
            self.bin / "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            secure_port=port,
            # It wants one that is not loopback. With no endpoints, nothing is ever sent there.
            advertise_address="192.0.2.1",
            endpoint_reconciler_type="none",
            service_cluster_ip_range="10.96.0.0/24",
            cert_dir=folder,
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            service_account_issuer="test",
            service_account_key_file=folder / "key",
            service_account_signing_key_file=folder / "key",
            kubelet_preferred_address_types="InternalIP",
        )
        wait_for(lambda: self.kubectl("get", "--raw", "/readyz", check=False) == "ok", every=1)
        common = {"kubeconfig": self.admin, "leader_elect": "false", "secure_port": 0}
        self.start(self.bin / "kube-controller-manager", **common)
        self.start(self.bin / "kube-scheduler", **common)
        self.kubectl("create", "namespace", NAMESPACE)
        self.kubectl("apply", "-f", REPOSITORY / "images/rbac.yaml")
        self.kubectl("create", "rolebinding", "sbx", "--role", "sbx", "--user", "user")
        wait_for(lambda: self.get("serviceaccounts"), every=1)

    def kubectl(self, *args, check=True, input=None):
        argv = [self.bin / "kubectl", "--kubeconfig", self.admin, "--cache-dir", self.folder / "cache"]
        done = subprocess.run([*argv, "-n", NAMESPACE, *args], input=input, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def apply(self, manifest):
        self.kubectl("create", "-f", "-", input=json.dumps(manifest))

    def get(self, kinds):
        return json.loads(self.kubectl("get", kinds, "-o", "json"))["items"]

    def left(self):
        return self.get("pods,persistentvolumeclaims,statefulsets,jobs")
