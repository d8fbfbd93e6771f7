"""A node for the control plane. This process must have a network, mounts and process ids of its own."""

import json
import os
import subprocess
from pathlib import Path

from tests.cluster.images import IMAGE, PAUSE, archive
from tests.support.cli import wait_for

# The node's address on the pods' bridge.
ADDRESS = "10.88.0.1"
# A kubelet would change these for the whole machine, so it is shown the values that it wants.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


def _sh(script):
    subprocess.run(["sh", "-ec", script], check=True)


def isolate():
    assert os.getppid() == 1 and len(Path("/proc/net/route").read_text().splitlines()) <= 1, (
        "use scripts/test-cluster"
    )
    _sh(f"""
        ip link set lo up; ip link add cni0 type bridge
        ip address add {ADDRESS}/24 dev cni0; ip link set cni0 up
        for folder in /run /var/log /var/lib; do mount -t tmpfs tmpfs $folder; done
        mount --make-rshared /
    """)
    for at, (name, value) in enumerate(_SYSCTLS.items()):
        _sh(f"echo {value} >/run/sysctl{at}; mount --bind /run/sysctl{at} /proc/sys/{name}")


def start(plane, volumes=6):
    folder, socket = plane.folder, "/run/containerd/containerd.sock"
    (folder / "cni").mkdir()
    addresses = {"type": "host-local", "subnet": "10.88.0.0/24", "gateway": ADDRESS}
    bridge = {"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "bridge": "cni0", "ipam": addresses}
    (folder / "cni/pods.conf").write_text(json.dumps(bridge))
    (folder / "containerd.toml").write_text(f"""
        version = 2
        root = "{folder}/containerd"
        [plugins."io.containerd.internal.v1.opt"]
        path = "{folder}/opt"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        restrict_oom_score_adj = true
        cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
    """)
    plane.start("containerd", config=folder / "containerd.toml")
    wait_for(lambda: os.path.exists(socket))
    for image in (PAUSE, IMAGE):
        subprocess.run(["ctr", "-n", "k8s.io", "images", "import", archive(image)], check=True)
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": ADDRESS,
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": f"unix://{socket}",
        "volumePluginDir": f"{folder}/plugins",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
        "resolvConf": "",
    }
    (folder / "kubelet.json").write_text(json.dumps(settings))
    plane.start(
        plane.bin / "kubelet",
        config=folder / "kubelet.json",
        kubeconfig=plane.admin,
        root_dir=folder / "kubelet",
        cert_dir=folder / "kubelet",
        hostname_override="node",
        node_ip=ADDRESS,
    )
    here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}]}
    for number in range(volumes):
        (path := folder / f"volume{number}").mkdir()
        spec = {
            "capacity": {"storage": "100Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": str(path)},
        }
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [here]}}
        plane.apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": path.name}, "spec": spec}
        )
    wait_for(lambda: " Ready " in plane.kubectl("get", "nodes"), every=1)
